"""EfficientNMS and the other rules of suppression in NumPy: the meaning that every graph form is held to."""

import numpy as np

from detbake.core.geometry import box_iou
from detbake.core.settings import NmsSettings

NmsOutputs = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""num_dets int32 [B, 1], det_boxes float32 [B, M, 4], det_scores float32 [B, M], det_classes int32 [B, M]."""
LAST_PIXEL = np.array([0, 0, 1, 1], np.float32)
"""What an inclusive box has beyond its corners."""


def efficient_nms(boxes: np.ndarray, scores: np.ndarray, settings: NmsSettings, cap: int) -> NmsOutputs:
    """Suppress float32 corner boxes [B, N, 4] with scores [B, N, C], among each image's `cap` best pairs.

    Equal scores go in order of box, then class. The plugin itself promises no order for them.
    """
    rows = (len(boxes), settings.max_det)
    counts, kept_boxes = np.zeros((len(boxes), 1), np.int32), np.zeros((*rows, 4), np.float32)
    kept_scores, kept_classes = np.zeros(rows, np.float32), np.zeros(rows, np.int32)
    for image, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
        cells, classes = ranked_pairs(image_scores, settings, cap)
        grown, ordered, groups = _boxes_and_groups(image_boxes[cells], classes, settings)
        final = image_scores[cells, classes]
        if settings.rule == "matrix":
            final = final * _decay(ordered, groups, settings.inclusive)
            kept = np.argsort(-final, kind="stable")[: np.count_nonzero(final >= np.float32(settings.conf))]
        else:
            kept = np.arange(len(cells)) if settings.rule == "none" else _suppress(ordered, groups, settings)
        kept = kept[: settings.max_det]
        counts[image] = count = len(kept)
        kept_boxes[image, :count] = grown[kept] - LAST_PIXEL * settings.inclusive
        kept_scores[image, :count], kept_classes[image, :count] = final[kept], classes[kept]
    return counts, kept_boxes, kept_scores, kept_classes


def static_demand(boxes: np.ndarray, scores: np.ndarray, settings: NmsSettings, cap: int, most: int) -> tuple[int, int]:
    """What one image's `boxes` [N, 4] and `scores` [N, C] ask of the static form.

    Returns:
        The rounds that it takes to settle them, counted up to `most`, and how many are undecided after two.
    """
    cells, classes = ranked_pairs(scores, settings, cap)
    _, ordered, groups = _boxes_and_groups(boxes[cells], classes, settings)
    overlaps = overlap(ordered, ordered, settings) >= np.float32(settings.iou)
    better, worse = np.nonzero(np.triu(overlaps & (groups[:, None] == groups), 1))
    keep, undecided = np.ones(len(cells), bool), 0
    for rounds in range(most):
        keep, before = np.bincount(worse[keep[better]], minlength=len(keep)) == 0, keep
        if np.array_equal(keep, before):
            return rounds, undecided
        if rounds == 1:
            undecided = int(np.count_nonzero(keep != before))
    return most, undecided


def _boxes_and_groups(boxes: np.ndarray, classes: np.ndarray, settings: NmsSettings) -> tuple[np.ndarray, ...]:
    """The boxes as NMS sees them, the same with flipped corners put in order, and the group that each competes in."""
    grown = boxes + LAST_PIXEL * settings.inclusive
    return grown, np.sort(grown.reshape(-1, 2, 2), axis=1).reshape(-1, 4), classes * (not settings.agnostic)


def ranked_pairs(scores: np.ndarray, settings: NmsSettings, cap: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows and columns of the `cap` best of one image's `scores` [N, C] that reach the threshold, best first."""
    threshold = np.float32(settings.conf)
    if settings.multi_label:
        cells, classes = np.nonzero(scores >= threshold)
    else:
        cells = np.flatnonzero(scores.max(axis=1) >= threshold)
        classes = scores[cells].argmax(axis=1)
    order = np.argsort(-scores[cells, classes], kind="stable")[:cap]
    return cells[order], classes[order]


def _suppress(boxes: np.ndarray, groups: np.ndarray, settings: NmsSettings) -> np.ndarray:
    """The indices that greedy suppression keeps, of boxes that come best first and compete within their group."""
    waiting = np.arange(len(boxes))
    kept: list[int] = []
    while len(waiting) and len(kept) < settings.max_det:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero(groups[waiting] == groups[best])
        overlaps = overlap(boxes[[best]], boxes[waiting[rivals]], settings)[0]
        waiting = np.delete(waiting, rivals[overlaps >= np.float32(settings.iou)])
    return np.array(kept, np.int64)


def overlap(first: np.ndarray, second: np.ndarray, settings: NmsSettings) -> np.ndarray:
    """[N, M]: what greedy suppression compares with its threshold, for corner boxes [N, 4] and [M, 4]."""
    iou = box_iou(first, second)
    if settings.rule != "diou":
        return iou
    first = first[:, None]
    apart = ((first[..., :2] + first[..., 2:]) - (second[:, :2] + second[:, 2:])) / 2
    span = np.maximum(first[..., 2:], second[:, 2:]) - np.minimum(first[..., :2], second[:, :2])
    return iou - (np.square(apart).sum(2) / np.square(span).sum(2).clip(min=1e-30)) ** np.float32(settings.diou_power)


def _decay(boxes: np.ndarray, groups: np.ndarray, inclusive: bool) -> np.ndarray:
    """Matrix NMS's factor for each box: its worst overlap with a better one, excused by that one's own.

    Paddle counts the pixel that inclusive boxes gain only if they touch without it.
    """
    factors = np.ones(len(boxes), np.float32)
    for group in np.unique(groups):
        members = groups == group
        iou = np.triu(box_iou(boxes[members], boxes[members], least_side=inclusive), 1)
        factors[members] = ((1 - iou) / (1 - iou.max(0)).clip(min=1e-30)[:, None]).min(0)
    return factors
