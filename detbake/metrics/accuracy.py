"""Detections against labels: COCO's figures, and the threshold of best F1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detbake.core.detections import Detections
from detbake.core.geometry import box_iou
from detbake.labels.dataset import Dataset, LabelledPicture
from detbake.metrics.average_precision import Truth, mean_of, precision_table
from detbake.metrics.fidelity import pair_off


@dataclass(frozen=True)
class ClassAccuracy:
    labels: int
    map: float | None
    map50: float | None


@dataclass(frozen=True)
class OperatingPoint:
    """Over all classes together, at IoU 0.5."""

    conf: float
    f1: float
    precision: float
    recall: float

    def describe(self) -> str:
        conf = math.floor(self.conf * 1000) / 1000  # rounding up would drop the detection that set it
        return f"{self.f1:.3f} at --conf {conf:g}, with precision {self.precision:.3f} and recall {self.recall:.3f}"


@dataclass(frozen=True)
class Accuracy:
    """Each average precision is from 0 to 1, or None where no label is of that kind."""

    map: float
    map50: float
    map75: float
    map_small: float | None
    map_medium: float | None
    map_large: float | None
    classes: dict[str, ClassAccuracy]
    best_f1: OperatingPoint | None
    curves: dict[str, list[float]]
    """For each class, the precision at IoU 0.5 for recall 0, 0.01 and so on."""


def measure_accuracy(dataset: Dataset, found: Sequence[Detections], categories: np.ndarray) -> Accuracy:
    """`found` has an entry for each of the data set's pictures. `categories` gives each model class's, or -1."""
    truths = [_truth(picture, result) for picture, result in zip(dataset.pictures, found, strict=True)]
    found = [replace(result, class_ids=categories[result.class_ids]) for result in found]
    labelled, table = precision_table(truths, found)
    counts = np.bincount(
        np.concatenate([t.class_ids[~np.asarray(t.is_ignored)] for t in truths]), None, len(dataset.names)
    )
    names, any_size = [dataset.names[category] for category in labelled], table[..., 0]
    return Accuracy(
        map=mean_of(any_size) or 0.0,
        map50=mean_of(any_size[0]) or 0.0,
        map75=mean_of(any_size[5]) or 0.0,
        map_small=mean_of(table[..., 1]),
        map_medium=mean_of(table[..., 2]),
        map_large=mean_of(table[..., 3]),
        classes={
            name: ClassAccuracy(int(counts[category]), mean_of(any_size[..., n]), mean_of(any_size[0, :, n]))
            for n, (name, category) in enumerate(zip(names, labelled, strict=True))
        },
        best_f1=_best_f1(truths, found, counts),
        curves={name: any_size[0, :, n].tolist() for n, name in enumerate(names) if any_size[0, 0, n] > -1},
    )


def coco_results(dataset: Dataset, found: Sequence[Detections], categories: np.ndarray) -> list[dict[str, Any]]:
    """COCO's results format, under the data set's own ids."""
    return [
        {
            "image_id": picture.id,
            "category_id": dataset.category_ids[category],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for picture, result in zip(dataset.pictures, found, strict=True)
        for (x1, y1, x2, y2), score, category in zip(
            result.boxes.tolist(), result.scores.tolist(), categories[result.class_ids].tolist(), strict=True
        )
        if category >= 0
    ]


def _truth(picture: LabelledPicture, found: Detections) -> Truth:
    columns = np.array([label[1:] for label in picture.labels], float).reshape(-1, 3)
    boxes = picture.boxes((found.height, found.width))
    return Truth(boxes, columns[:, 0].astype(int), columns[:, 1].astype(bool), columns[:, 2])


def _best_f1(truths: Sequence[Truth], found: Sequence[Detections], counts: np.ndarray) -> OperatingPoint | None:
    """`counts` has each category's labels. As in mAP, one with none is left out: a VOC set cannot even name it."""
    labels, judged = int(counts.sum()), np.flatnonzero(counts)
    outcomes = np.concatenate([_outcomes(truth, result, judged) for truth, result in zip(truths, found, strict=True)])
    if not outcomes[:, 1].any():
        return None
    scores, is_right = outcomes[np.argsort(-outcomes[:, 0], kind="stable")].T
    right, given = is_right.cumsum(), np.arange(1, len(scores) + 1)
    f1 = 2 * right / (given + labels) * np.append(scores[1:] < scores[:-1], True)  # a threshold cannot split a tie
    best = f1.argmax()
    return OperatingPoint(*map(float, (scores[best], f1[best], right[best] / given[best], right[best] / labels)))


def _outcomes(truth: Truth, found: Detections, judged: np.ndarray) -> np.ndarray:
    """[N, 2]: each detection's score, and whether it is right. Those that lie in an ignored object are left out."""
    is_ignored, same_class = np.asarray(truth.is_ignored), found.class_ids[:, None] == truth.class_ids
    is_right = pair_off(box_iou(found.boxes, truth.boxes) * (same_class & ~is_ignored), 0.5) >= 0
    boxes, crowds = found.boxes[:, None], truth.boxes[is_ignored]
    shared = (np.minimum(boxes[..., 2:], crowds[:, 2:]) - np.maximum(boxes[..., :2], crowds[:, :2])).clip(min=0).prod(2)
    is_inside = (shared >= 0.5 * (boxes[..., 2:] - boxes[..., :2]).prod(2)) & same_class[:, is_ignored]
    return np.stack([found.scores, is_right], axis=1)[(is_right | ~is_inside.any(1)) & np.isin(found.class_ids, judged)]
