"""COCO's matching of detections to labels. Average precision and F1 are both read from its result."""

from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from detbake.core.detections import Detections
from detbake.core.geometry import box_iou

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
AREA_RANGES = np.array([(0, np.inf), (0, 32**2), (32**2, 96**2), (96**2, np.inf)])
"""Any size, small, medium and large, in square pixels. Both ends are included."""
_THRESHOLD_BITS = (1 << np.arange(len(IOU_THRESHOLDS))).astype(np.uint16)


@dataclass(frozen=True)
class Truth:
    """One image's labels."""

    boxes: np.ndarray
    """float64 [N, 4] corners in the image's pixels."""
    class_ids: np.ndarray
    is_crowd: np.ndarray
    """bool [N]: regions that absorb any number of detections, and that need not be found."""
    areas: np.ndarray
    """[N]: they decide the size range."""
    is_optional: np.ndarray | np.bool_ = np.False_
    """bool [N]: objects that need not be found either, and that absorb one detection each."""

    @property
    def must_be_found(self) -> np.ndarray:
        """bool [N]"""
        return ~(self.is_crowd | self.is_optional)

    @classmethod
    def from_detections(cls, detections: Detections) -> "Truth":
        """Take another model's detections as the labels."""
        boxes = detections.boxes.astype(float)
        return cls(boxes, detections.class_ids, np.zeros(len(boxes), bool), box_areas(boxes))


@dataclass(frozen=True)
class Matches:
    """The outcome of each of D detections, and the N labels that there were to find."""

    scores: np.ndarray
    class_ids: np.ndarray
    ranks: np.ndarray
    """[D]: how many better detections of the same class its image has."""
    correct: np.ndarray
    """uint16 [D, area range]: bit t is set for a true positive at the t-th IoU threshold."""
    ignored: np.ndarray
    """The same, for a detection that is neither a true nor a false positive."""
    label_class_ids: np.ndarray
    label_counts: np.ndarray
    """bool [N, area range]: whether the label must be found."""

    @classmethod
    def joined(cls, images: Iterable["Matches"]) -> "Matches":
        """The matches of one or more images together."""
        images = list(images)
        return cls(*(np.concatenate([getattr(image, column.name) for image in images]) for column in fields(cls)))

    def outcomes(self, rows: np.ndarray, threshold: int = 0, area_range: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Those of `rows` that are not ignored, and whether each is a true positive. By default at IoU 0.5."""
        bit = _THRESHOLD_BITS[threshold]
        rows = rows[self.ignored[rows, area_range] & bit == 0]
        return rows, self.correct[rows, area_range] & bit > 0


def box_areas(boxes: np.ndarray) -> np.ndarray:
    """[N] areas of [N, 4] corners."""
    return (boxes[:, 2:] - boxes[:, :2]).prod(axis=1)


def match_boxes(truth: Truth, found: Detections) -> Matches:
    """Match one image's detections by the IoU of their boxes."""
    return match_overlaps(truth, found, box_overlaps(truth, found), box_areas(found.boxes.astype(float)))


def box_overlaps(truth: Truth, found: Detections) -> np.ndarray:
    """[D, N]: the IoU of each detection's box with each label's."""
    boxes = found.boxes.astype(float)
    areas, overlaps = box_areas(boxes), box_iou(boxes, truth.boxes)
    if truth.is_crowd.any():  # a crowd's overlap is the share of the detection that lies inside it
        crowds = truth.boxes[truth.is_crowd]
        sides = np.minimum(boxes[:, None, 2:], crowds[:, 2:]) - np.maximum(boxes[:, None, :2], crowds[:, :2])
        overlaps[:, truth.is_crowd] = sides.clip(min=0).prod(axis=2) / np.where(areas > 0, areas, 1)[:, None]
    return overlaps


def match_overlaps(truth: Truth, found: Detections, overlaps: np.ndarray, areas: np.ndarray) -> Matches:
    """Give each detection, best first, the free label of its class that it overlaps most.

    Args:
        truth: One image's N labels.
        found: Its D detections, with class ids in the labels' numbering.
        overlaps: [D, N] similarity from 0 to 1, such as IoU.
        areas: [D] areas of the detections.

    Returns:
        The outcomes at every IoU threshold and in every area range.
    """
    must_find = _in_ranges(truth.areas) & truth.must_be_found[:, None]
    is_near = (overlaps >= IOU_THRESHOLDS[0]) & (found.class_ids[:, None] == truth.class_ids)
    # For each label, area range and threshold: 2 if it is free and must be found, 1 if it is free and ignored, else 0.
    priority = np.repeat(1 + must_find[..., None].astype(np.int8), len(IOU_THRESHOLDS), axis=2)
    taken = np.zeros((len(found), *priority.shape[1:]), np.int8)
    for row in np.flatnonzero(is_near.any(axis=1)):
        labels = np.flatnonzero(is_near[row])
        labels = labels[np.argsort(overlaps[row, labels], kind="stable")[::-1]]  # COCO gives a tie to the last
        offers = priority[labels] * (overlaps[row, labels, None, None] >= IOU_THRESHOLDS)
        chosen, taken[row] = labels[offers.argmax(axis=0)], offers.max(axis=0)
        is_used = (taken[row] > 0) & ~truth.is_crowd[chosen]
        priority[(chosen[is_used], *np.nonzero(is_used))] = 0
    is_ignored = (taken == 1) | ((taken == 0) & ~_in_ranges(areas)[..., None])
    correct, ignored = (flags @ _THRESHOLD_BITS for flags in (taken == 2, is_ignored))
    return Matches(found.scores, found.class_ids, _ranks(found.class_ids), correct, ignored, truth.class_ids, must_find)


def _in_ranges(areas: np.ndarray) -> np.ndarray:
    return (areas[:, None] >= AREA_RANGES[:, 0]) & (areas[:, None] <= AREA_RANGES[:, 1])


def _ranks(class_ids: np.ndarray) -> np.ndarray:
    order, ranks = np.argsort(class_ids, kind="stable"), np.empty(len(class_ids), np.int32)
    ranks[order] = np.arange(len(order)) - np.searchsorted(class_ids[order], class_ids[order])
    return ranks
