"""Mask, keypoint and rotated mAP. Each is COCO's average precision with its own overlap in place of box IoU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from detbake.core.detections import Detections
from detbake.core.fields.keypoints import COCO_KEYPOINTS
from detbake.core.fields.rotated_boxes import polygon_areas, shared_areas
from detbake.core.fields.runs import area_of_runs, bounds_of_runs, shared_area
from detbake.core.geometry import box_iou, boxes_around
from detbake.evaluation.metrics.average_precision import COCO_CAP, detection_cap, mean_of, precision_table
from detbake.evaluation.metrics.matching import Matches, Truth, box_areas, match_overlaps
from detbake.labels.dataset import Dataset, LabelledImage
from detbake.labels.shapes import corners_of, keypoints_of, mask_of

_COCO_SIGMAS = np.array([26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89]) / 1000
_KEYPOINT_CAP = 20
_PERSON_IN_BOX = 0.53
"""The share of a box that is taken for its object's area where the labels record none, as Ultralytics takes it."""


@dataclass(frozen=True)
class FieldAccuracy:
    """Each average precision is from 0 to 1."""

    map: float
    map50: float
    map75: float
    classes: dict[str, float | None]
    """Each labelled class's mAP."""
    protocol: str
    """What was measured, in words."""


class _Unmeasurable(Exception):
    """The labels lack what the model gives. The message says how."""


_Overlaps = Callable[[Dataset, LabelledImage, Truth, Detections], tuple[Truth, np.ndarray]]
"""Gives an image's N labels as they count for a field, and the [D, N] overlaps of its detections with them."""


def measure_fields(
    dataset: Dataset, truths: Sequence[Truth], found: Sequence[Detections]
) -> tuple[dict[str, FieldAccuracy | None], list[str]]:
    """Score the masks, keypoints and rotated boxes that a model gives.

    Args:
        dataset: The labels.
        truths: Their boxes, for each image.
        found: The detections in each image, with class ids in the labels' numbering.

    Returns:
        The figures under "mask", "keypoint" or "rotated", or None where the labels allow none; and a note for each
        of those that says why.

    Raises:
        InputError: A label's mask or keypoints are malformed.
    """
    figures: dict[str, FieldAccuracy | None] = {}
    notes = []
    for name in found[0].fields if found else ():
        if name not in _METRICS:
            continue
        title, describe, overlaps_of, usual_cap = _METRICS[name]
        try:
            protocol, matches, counted = describe(dataset, found[0]), [], []
            for image, truth, result in zip(dataset.images, truths, found, strict=True):
                truth, overlaps = overlaps_of(dataset, image, truth, result)
                counted.append(truth)
                matches.append(match_overlaps(truth, result, overlaps, box_areas(result.boxes)))
            figures[title] = _figures(dataset, Matches.joined(matches), detection_cap(counted, usual_cap), protocol)
        except _Unmeasurable as reason:
            figures[title] = None
            gives = f"The model gives {name.replace('_', ' ')}, but there is no {title} mAP"
            notes.append(f"{gives}: {reason}. The mAP that is given is that of upright boxes")
    return figures, notes


def _figures(dataset: Dataset, matches: Matches, cap: int | None, protocol: str) -> FieldAccuracy:
    labelled, table = precision_table(matches, cap, area_ranges=1)
    if (overall := mean_of(table)) is None:
        raise _Unmeasurable(f"no label in {dataset.source} has any that count")
    classes = {dataset.names[category]: mean_of(table[:, :, n]) for n, category in enumerate(labelled)}
    counted = "all detections" if cap is None else f"the {cap} best detections for each class and image"
    return FieldAccuracy(overall, mean_of(table[0]) or 0, mean_of(table[5]) or 0, classes, f"{protocol}; {counted}")


def _place(dataset: Dataset, image: LabelledImage, index: int) -> str:
    return f"{dataset.source}, label {index + 1} of {image.path.name}"


def _may_overlap(found: Detections, truth: Truth, bounds: np.ndarray) -> tuple[np.ndarray, ...]:
    """The detections and labels of one class whose upright boxes meet, given the labels' [N, 4] `bounds`."""
    corners = found.corners
    boxes = found.boxes + np.array([-1, -1, 1, 1]) if corners is None else boxes_around(corners)
    return np.nonzero((box_iou(boxes, bounds) > 0) & (found.class_ids[:, None] == truth.class_ids))


def _describe_masks(dataset: Dataset, found: Detections) -> str:
    lacking = [image.path for image in dataset.images for label in image.labels if not label.segmentation]
    total = sum(len(image.labels) for image in dataset.images)
    if len(lacking) == total:
        raise _Unmeasurable(f"the labels in {dataset.source} have no polygons or RLE")
    if lacking:
        raise _Unmeasurable(f"{len(lacking)} of the {total} labels have only a box, such as one in {lacking[0]}")
    return "IoU of masks at the image's resolution"


def _mask_overlaps(dataset: Dataset, image: LabelledImage, truth: Truth, found: Detections) -> tuple[Truth, np.ndarray]:
    masks, size = found.fields["masks"], (found.height, found.width)
    labels = [mask_of(label, size, _place(dataset, image, n)) for n, label in enumerate(image.labels)]
    bounds = np.array([bounds_of_runs(runs, found.height) for runs in labels], float).reshape(-1, 4)
    rows, columns = (side.tolist() for side in _may_overlap(found, truth, bounds))
    runs, overlaps = {row: masks.runs(row) for row in set(rows)}, np.zeros((len(found), len(labels)))
    for row, column in zip(rows, columns, strict=True):
        if shared := shared_area(runs[row], labels[column]):
            # A crowd's overlap is the share of the detection that lies inside it.
            rest = 0 if truth.is_crowd[column] else area_of_runs(labels[column]) - shared
            overlaps[row, column] = shared / (area_of_runs(runs[row]) + rest)
    return truth, overlaps


def _sigmas(dataset: Dataset, count: int) -> tuple[np.ndarray, str]:
    if dataset.keypoint_sigmas is not None:
        if len(dataset.keypoint_sigmas) != count:
            raise _Unmeasurable(f"it has {count}, and kpt_oks_sigmas has {len(dataset.keypoint_sigmas)} values")
        return np.array(dataset.keypoint_sigmas), "the labels' kpt_oks_sigmas"
    if count == COCO_KEYPOINTS:
        return _COCO_SIGMAS, "COCO's sigmas for a person"
    return np.full(count, 1 / count), f"a sigma of 1/{count} for every keypoint"


def _describe_keypoints(dataset: Dataset, found: Detections) -> str:
    labels = [label for image in dataset.images for label in image.labels if label.keypoints]
    if not labels:
        raise _Unmeasurable(f"the labels in {dataset.source} have no keypoints")
    areas = "recorded areas"
    if any(label.area is None for label in labels):
        areas = f"{_PERSON_IN_BOX} of a box as its object's area"
    return f"OKS with {_sigmas(dataset, found.fields['keypoints'].shape[1])[1]} and {areas}"


def _keypoint_overlaps(
    dataset: Dataset, image: LabelledImage, truth: Truth, found: Detections
) -> tuple[Truth, np.ndarray]:
    points = found.fields["keypoints"][..., :2].astype(float)
    variances = np.square(2 * _sigmas(dataset, points.shape[1])[0])
    overlaps, has_none = np.zeros((len(found), len(image.labels))), np.zeros(len(image.labels), bool)
    for n, (label, box, box_area) in enumerate(zip(image.labels, truth.boxes, box_areas(truth.boxes), strict=True)):
        keypoints = keypoints_of(label, (found.height, found.width), _place(dataset, image, n))
        if len(keypoints) not in (0, len(variances)):
            raise _Unmeasurable(f"it has {len(variances)}, and a label of {image.path} has {len(keypoints)}")
        if (is_labelled := keypoints[:, 2] > 0).any():
            misses, weights = points - keypoints[:, :2], is_labelled
        else:  # such an object need not be found, and excuses a detection that lies in or around its box
            has_none[n], sides = True, box[2:] - box[:2]
            misses, weights = points - points.clip(box[:2] - sides, box[2:] + sides), None
        area = (label.area or _PERSON_IN_BOX * box_area) + np.spacing(1)
        overlaps[:, n] = np.average(np.exp(-np.square(misses).sum(axis=2) / variances / area / 2), 1, weights)
    return replace(truth, is_optional=has_none), overlaps


def _rotated_overlaps(
    dataset: Dataset, image: LabelledImage, truth: Truth, found: Detections
) -> tuple[Truth, np.ndarray]:
    polygons = truth.boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    for n, label in enumerate(image.labels):
        if (corners := corners_of(label, (found.height, found.width), _place(dataset, image, n))) is not None:
            polygons[n] = corners
        elif not label.is_ignored:
            raise _Unmeasurable(f"every label needs four corners, and label {n + 1} of {image.path} has not")
    rows, columns = _may_overlap(found, truth, boxes_around(polygons))
    boxes, overlaps = found.fields["rotated_boxes"][rows].astype(float), np.zeros((len(found), len(polygons)))
    shared = shared_areas(boxes, polygons[columns])
    union = np.abs(boxes[:, 2] * boxes[:, 3]) + polygon_areas(polygons)[columns] - shared
    overlaps[rows, columns] = shared / np.maximum(union, np.spacing(1))
    return truth, overlaps


_METRICS: dict[str, tuple[str, Callable[[Dataset, Detections], str], _Overlaps, int]] = {
    "masks": ("mask", _describe_masks, _mask_overlaps, COCO_CAP),
    "keypoints": ("keypoint", _describe_keypoints, _keypoint_overlaps, _KEYPOINT_CAP),
    "rotated_boxes": ("rotated", lambda *_: "exact IoU with the labels' four corners", _rotated_overlaps, COCO_CAP),
}
"""By field: the first word of its figures, its protocol in words, its overlap, and how many detections count."""
