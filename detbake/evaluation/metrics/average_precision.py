"""COCO average precision."""

from collections.abc import Iterable

import numpy as np

from detbake.evaluation.metrics.matching import AREA_RANGES, IOU_THRESHOLDS, Matches, Truth

COCO_CAP = 100
"""COCO's protocol counts this many detections of each class in an image."""
_RECALLS = np.linspace(0, 1, 101)


def detection_cap(truths: Iterable[Truth], usual: int = COCO_CAP) -> int | None:
    """The `usual` cap, or None if an image has more labels of one class, so that a perfect model would lose by it."""
    most = max(np.bincount(truth.class_ids[truth.must_be_found]).max(initial=0) for truth in truths)
    return usual if most <= usual else None


def average_precision(matches: Matches, cap: int | None) -> float:
    """AP50-95 from 0 to 1, over the classes that have labels."""
    return mean_of(precision_table(matches, cap, area_ranges=1)[1]) or 0.0


def precision_table(
    matches: Matches, cap: int | None, area_ranges: int = len(AREA_RANGES)
) -> tuple[list[int], np.ndarray]:
    """Compute interpolated precision as pycocotools does.

    Args:
        matches: Those of all the images.
        cap: The most detections of each class that count in an image, or None for all.
        area_ranges: How many of the area ranges to compute.

    Returns:
        The labelled classes, and precision by [IoU 0.5 to 0.95, recall 0 to 1, class, area range]. Where there is
        nothing to find, the entry is -1.
    """
    classes = np.unique(matches.label_class_ids).tolist()
    table = np.full((len(IOU_THRESHOLDS), len(_RECALLS), len(classes), area_ranges), -1.0)
    for column, class_id in enumerate(classes):
        rows = np.flatnonzero(matches.class_ids == class_id)
        rows = rows if cap is None else rows[matches.ranks[rows] < cap]
        rows = rows[np.argsort(-matches.scores[rows], kind="stable")]
        labels = matches.label_counts[matches.label_class_ids == class_id, :area_ranges].sum(axis=0)
        for area_range in np.flatnonzero(labels).tolist():
            for threshold in range(len(IOU_THRESHOLDS)):
                is_correct = matches.outcomes(rows, threshold, area_range)[1]
                table[threshold, :, column, area_range] = _precision_by_recall(is_correct, labels[area_range])
    return classes, table


def mean_of(precisions: np.ndarray) -> float | None:
    """The mean of a part of the precision table, or None if it had nothing to find."""
    known = precisions[precisions > -1]
    return float(known.mean()) if known.size else None


def _precision_by_recall(is_correct: np.ndarray, labels: int) -> np.ndarray:
    given = np.flatnonzero(is_correct) + 1
    correct = np.arange(1, len(given) + 1)
    best_from_here = np.maximum.accumulate(np.append(correct / given, 0)[::-1])[::-1]
    return best_from_here[np.searchsorted(correct / labels, _RECALLS)]
