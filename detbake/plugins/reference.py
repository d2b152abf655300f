"""EfficientNMS and the other rules of suppression in NumPy: the meaning that every graph form is held to."""

from collections.abc import Sequence

import numpy as np

from detbake.core.errors import InputError
from detbake.core.fields import Field
from detbake.core.geometry import box_iou
from detbake.core.settings import NmsSettings
from detbake.core.tensors import Tensors, detection_layouts, map_names

LAST_PIXEL = np.array([0, 0, 1, 1], np.float32)
"""What an inclusive box has beyond its corners."""
_BLOCK = 128
"""Rotated boxes are judged this many at a time, until there are enough survivors."""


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
        elif settings.rule == "probiou":
            kept = _suppress_rotated(candidates[rotated_field(fields).name][image, cells], groups, settings)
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


def rotated_field(fields: Sequence[Field]) -> Field:
    """The field that the rule "probiou" compares.

    Raises:
        InputError: There is none.
    """
    for field in fields:
        if field.kind == "rotated_boxes":
            return field
    raise InputError("NMS by ProbIoU needs rotated boxes, and this model has none")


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


def _suppress_rotated(rotated: np.ndarray, groups: np.ndarray, settings: NmsSettings) -> np.ndarray:
    """The indices that Fast-NMS keeps, of boxes [N, 5] that come best first: those that no better box overlaps."""
    kept: list[int] = []
    for start in range(0, len(rotated), _BLOCK):
        own = np.arange(start, min(start + _BLOCK, len(rotated)))
        for group in np.unique(groups[own]):
            members, rivals = own[groups[own] == group], np.flatnonzero(groups[: own[-1] + 1] == group)
            beats = (probiou(rotated[members], rotated[rivals]) > settings.iou) & (rivals < members[:, None])
            kept.extend(members[~beats.any(1)])
        if len(kept) >= settings.max_det:
            break
    return np.array(sorted(kept), np.int64)


def probiou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """[N, M]: one minus the Hellinger distance between the Gaussians of rotated boxes [N, 5] and [M, 5]."""

    def moments(boxes: np.ndarray) -> np.ndarray:
        x, y, width, height, angle = boxes.astype(np.float64).T
        along, across, cos, sin = width**2 / 12, height**2 / 12, np.cos(angle), np.sin(angle)
        variances = along * cos**2 + across * sin**2, along * sin**2 + across * cos**2
        return np.stack([x, y, *variances, (along - across) * cos * sin, np.sqrt(along * across)])

    own, other = moments(first)[:, :, None], moments(second)[:, None]
    (dx, dy), (xx, yy, xy) = own[:2] - other[:2], own[2:5] + other[2:5]
    with np.errstate(all="ignore"):  # an empty box overlaps nothing
        determinant = xx * yy - xy**2
        distance = (yy * dx**2 + xx * dy**2 - 2 * xy * dx * dy) / (4 * determinant)
        affinity = np.exp(-distance) * np.sqrt(4 * own[5] * other[5] / determinant)
    return 1 - np.sqrt(1 - np.nan_to_num(affinity).clip(0, 1))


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
