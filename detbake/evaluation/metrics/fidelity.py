"""How well one model repeats another's detections. Needs no labels."""

from collections.abc import Sequence

import numpy as np

from detbake.core.detections import Detections
from detbake.core.geometry import box_iou
from detbake.core.metadata import Fidelity
from detbake.evaluation.metrics.average_precision import average_precision, detection_cap
from detbake.evaluation.metrics.matching import Matches, Truth, match_boxes

FLOOR = 0.001
"""The score threshold at which both models must have been run."""
USUAL_THRESHOLD = 0.25
MOST_DRIFT = 0.03
LEAST_RECALL = 0.85
"""Scores that straddle the threshold cost even a good INT8 model some 5% of its detections, and gain it as many."""
_FOLDS = 8


def deployed_threshold(conf: float) -> float:
    """A threshold near zero is for measuring mAP; nobody acts on what is found there."""
    return conf if conf >= 0.05 else USUAL_THRESHOLD


def measure_fidelity(reference: Sequence[Detections], found: Sequence[Detections], conf: float) -> Fidelity | None:
    """None if the reference finds nothing at the threshold, since then nothing can be shown."""
    conf = deployed_threshold(conf)
    pairs = np.concatenate([_paired_scores(r.above(conf), f) for r, f in zip(reference, found, strict=True)])
    if not len(pairs):
        return None
    matched = pairs[pairs[:, 1] > 0]
    truths = [Truth.from_detections(image.above(min(conf, USUAL_THRESHOLD))) for image in reference]
    matches, cap = list(map(match_boxes, truths, found)), detection_cap(truths)
    return Fidelity(
        photos=len(reference),
        detections=len(pairs),
        agreement=round(100 * average_precision(Matches.joined(matches), cap), 2),
        agreement_error=round(100 * _standard_error(matches, cap), 2),
        score_drift=round(float(np.diff(matched).mean()), 4) if len(matched) else -1.0,
        recall=round(float((pairs[:, 1] >= conf).mean()), 4),
    )


def shortfalls(fidelity: Fidelity, min_agreement: float, leeway: float = 0) -> list[str]:
    """Agreement sees only ranking, so the scores' level has gates of its own. Each allows for a small sample."""
    sample = fidelity.detections**0.5
    faults = {
        f"agreement is under {min_agreement:g}": fidelity.agreement + leeway < min_agreement,
        f"scores drift by over {MOST_DRIFT}": abs(fidelity.score_drift) > MOST_DRIFT + 0.1 / sample,
        f"recall at the threshold is under {LEAST_RECALL:.0%}": fidelity.recall < LEAST_RECALL - 0.5 / sample,
    }
    return [fault for fault, applies in faults.items() if applies]


def match(reference: Detections, found: Detections, min_iou: float = 0.5) -> np.ndarray:
    """For each of the reference's detections, best first, the free one of its class that overlaps it most, or -1."""
    same_class = reference.class_ids[:, None] == found.class_ids
    # Clipping can leave a box without area, or two alike, so equal boxes overlap fully and scores break ties.
    is_equal = np.abs(reference.boxes[:, None] - found.boxes).max(axis=2) < 0.1
    overlaps = np.maximum(box_iou(reference.boxes, found.boxes), is_equal)
    return _pair_off((overlaps - 1e-3 * np.abs(reference.scores[:, None] - found.scores)) * same_class, min_iou)


def _pair_off(overlaps: np.ndarray, least: float) -> np.ndarray:
    """For each row in turn, the free column where it is highest, or -1 if that is under `least`."""
    partners, free = np.full(len(overlaps), -1), np.ones(overlaps.shape[1], bool)
    for index in np.flatnonzero((overlaps >= least).any(axis=1)):
        row = overlaps[index] * free
        if row[best := row.argmax()] >= least:
            partners[index], free[best] = best, False
    return partners


def _paired_scores(reference: Detections, found: Detections) -> np.ndarray:
    """[N, 2]: each reference score and its partner's, which is 0 where there is none."""
    return np.stack([reference.scores, np.pad(found.scores, (0, 1))[match(reference, found)]], axis=1)


def _standard_error(images: Sequence[Matches], cap: int | None) -> float:
    """By the jackknife: leave out one fold of the images at a time."""
    if (folds := min(_FOLDS, len(images))) == 1:
        return 0.0
    kept = ((image for index, image in enumerate(images) if index % folds != fold) for fold in range(folds))
    values = [average_precision(Matches.joined(part), cap) for part in kept]
    return float(np.sqrt((folds - 1) * np.var(values)))
