"""EfficientNMS and the other rules of suppression in NumPy: the meaning that every graph form is held to."""

from collections.abc import Sequence

import numpy as np

from detbake.core.fields import Field
from detbake.core.geometry import box_iou
from detbake.core.settings import NmsSettings
from detbake.core.tensors import Tensors, detection_layouts, map_names

LAST_PIXEL = np.array([0, 0, 1, 1], np.float32)
"""What an inclusive box has beyond its corners."""


def efficient_nms(candidates: Tensors, settings: NmsSettings, fields: Sequence[Field] = ()) -> dict[str, np.ndarray]:
    """Suppress each image's candidates. Equal scores go in order of box, then class; the plugin promises no order.

    Args:
        candidates: float32 corner `boxes` [B, N, 4] and `scores` [B, N, C], with the fields and their image maps.
        settings: Only the `candidate_cap` best pairs of an image take part.
        fields: Each is gathered for the survivors.

    Returns:
        The outputs that a graph with NMS has, by name.
    """
    layouts = detection_layouts(len(candidates["boxes"]), settings.max_det, fields)
    outputs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in layouts.items()}
    for image, (boxes, scores) in enumerate(zip(candidates["boxes"], candidates["scores"], strict=True)):
        cells, classes = ranked_pairs(scores, settings, settings.candidate_cap())
        grown, ordered, groups = _boxes_and_groups(boxes[cells], classes, settings)
        final = scores[cells, classes]
        if settings.rule == "matrix":
            final = final * _decay(ordered, groups, settings.inclusive)
            kept = np.argsort(-final, kind="stable")[: np.count_nonzero(final >= np.float32(settings.conf))]
        else:
            kept = np.arange(len(cells)) if settings.rule == "none" else _suppress(ordered, groups, settings)
        kept = kept[: settings.max_det]
        rows = {
            "num_dets": [len(kept)],
            "det_boxes": grown[kept] - LAST_PIXEL * settings.inclusive,
            "det_scores": final[kept],
            "det_classes": classes[kept],
            **{field.output_name: candidates[field.name][image, cells[kept]] for field in fields},
        }
        for name, values in rows.items():
            outputs[name][image, : len(values)] = values
    return outputs | {name: candidates[name] for name in map_names(fields)}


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
