"""Detections against labels: COCO's figures, and the threshold of best F1."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.fields import kind_of
from detbake.evaluation.metrics.average_precision import COCO_CAP, detection_cap, mean_of, precision_table
from detbake.evaluation.metrics.fidelity import USUAL_THRESHOLD
from detbake.evaluation.metrics.field_accuracy import FieldAccuracy, measure_fields
from detbake.evaluation.metrics.matching import Matches, Truth, box_areas, match_boxes
from detbake.evaluation.metrics.mistakes import Mistakes, find_mistakes
from detbake.labels.box_formats import COCO_FORMAT, to_corners
from detbake.labels.dataset import Dataset, LabelledImage

_IMAGES_FOR_BOX_FORMAT = 200


@dataclass(frozen=True)
class ClassAccuracy:
    """One class's count of labels, the average precision of its boxes, and its own threshold of best F1."""

    labels: int
    map: float | None
    map50: float | None
    conf: float | None = None
    """It and the figures at it are at IoU 0.5. They are None if no detection of the class is right."""
    f1: float | None = None
    precision: float | None = None
    recall: float | None = None

    def at_best_f1(self) -> list[str]:
        """The threshold, and the precision and recall at it, as cells of a table."""
        if self.conf is None:
            return ["none", "none", "0.000" if self.labels else "none"]
        return [f"{_rounded_down(self.conf):g}", f"{self.precision:.3f}", f"{self.recall:.3f}"]


@dataclass(frozen=True)
class OperatingPoint:
    """A threshold, and the figures at it, at IoU 0.5."""

    conf: float
    f1: float
    precision: float
    recall: float

    def describe(self) -> str:
        """The figures in one line."""
        conf = _rounded_down(self.conf)
        return f"{self.f1:.3f} at --conf {conf:g}, with precision {self.precision:.3f} and recall {self.recall:.3f}"


def _rounded_down(conf: float) -> float:
    """Rounding up would drop the detection that set the threshold."""
    return math.floor(conf * 1000) / 1000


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
    detection_cap: int | None
    """The most detections of each class that counted in an image. None if the labels exceed COCO's 100."""
    notes: list[str]
    """What limits the figures, other than the model."""
    mistakes: Mistakes
    """At the threshold of `best_f1`, or at 0.25 if there is none."""
    fields: dict[str, FieldAccuracy | None] = field(default_factory=dict)
    """Under "mask", "keypoint" or "rotated", for a model that gives such. None if the labels lack them."""

    @property
    def measured_fields(self) -> dict[str, FieldAccuracy]:
        """Those of `fields` that the labels have."""
        return {title: figures for title, figures in self.fields.items() if figures}

    @property
    def mask_map(self) -> float | None:
        """None if the model or the labels have no masks."""
        return self.field_figures().get("mask_map")

    @property
    def keypoint_map(self) -> float | None:
        """None if the model or the labels have no keypoints."""
        return self.field_figures().get("keypoint_map")

    @property
    def rotated_map(self) -> float | None:
        """None if the model or the labels have no rotated boxes."""
        return self.field_figures().get("rotated_map")

    def field_figures(self) -> dict[str, float | None]:
        """`fields` as `mask_map`, `mask_map50`, `mask_map75` and the like."""
        return {
            f"{title}_{name}": getattr(figures, name, None)
            for title, figures in self.fields.items()
            for name in ("map", "map50", "map75")
        }


def measure_accuracy(
    dataset: Dataset, found: Sequence[Detections], categories: np.ndarray, max_det: int | None = None
) -> Accuracy:
    """Score detections against labels.

    Args:
        dataset: The labels.
        found: One entry for each of the data set's images.
        categories: The data set's category for each class of the model, or -1.
        max_det: The most detections that the model could return for an image.

    Returns:
        COCO's figures, and the threshold of best F1.

    Raises:
        InputError: An image is not of its labelled size, or the labels' boxes are evidently in another format.
    """
    truths = [_truth(image, result) for image, result in zip(dataset.images, found, strict=True)]
    categories = categories.astype(np.int32)
    found = [replace(result, class_ids=categories[result.class_ids]) for result in found]
    _check_box_format(dataset, truths, found)
    by_image, cap = list(map(match_boxes, truths, found)), detection_cap(truths)
    notes = _max_det_notes(dataset, by_image, max_det) if max_det else []
    matches = Matches.joined(by_image)
    del by_image
    fields, unmeasured = measure_fields(dataset, truths, found)
    labelled, table = precision_table(matches, cap)
    counts = np.bincount(matches.label_class_ids[matches.label_counts[:, 0]], None, len(dataset.names))
    names, any_size = [dataset.names[category] for category in labelled], table[..., 0]
    best, own_best = _best_f1(matches, counts, np.flatnonzero(counts)), {}
    for category in labelled:
        point = _best_f1(matches, counts, np.array([category]))
        own_best[category] = asdict(point) if point else {}
    return Accuracy(
        map=mean_of(any_size) or 0.0,
        map50=mean_of(any_size[0]) or 0.0,
        map75=mean_of(any_size[5]) or 0.0,
        map_small=mean_of(table[..., 1]),
        map_medium=mean_of(table[..., 2]),
        map_large=mean_of(table[..., 3]),
        classes={
            name: ClassAccuracy(
                int(counts[category]), mean_of(any_size[..., n]), mean_of(any_size[0, :, n]), **own_best[category]
            )
            for n, (name, category) in enumerate(zip(names, labelled, strict=True))
        },
        best_f1=best,
        curves={name: any_size[0, :, n].tolist() for n, name in enumerate(names) if any_size[0, 0, n] > -1},
        detection_cap=cap,
        notes=notes + unmeasured,
        mistakes=find_mistakes(dataset, truths, found, best.conf if best else USUAL_THRESHOLD),
        fields=fields,
    )


def coco_results(dataset: Dataset, found: Sequence[Detections], categories: np.ndarray) -> Iterator[dict[str, Any]]:
    """COCO's results format, under the data set's own ids, with every further field."""
    for image, result in zip(dataset.images, found, strict=True):
        fields = {each.coco_key: kind_of(each).to_coco(column) for each, column in result.columns.items()}
        columns = (result.boxes.tolist(), result.scores.tolist(), categories[result.class_ids].tolist())
        for row, ((x1, y1, x2, y2), score, category) in enumerate(zip(*columns, strict=True)):
            if category >= 0:
                yield {
                    "image_id": image.id,
                    "category_id": dataset.category_ids[category],
                    "bbox": [x1, y1, x2 - x1, y2 - y1],
                    "score": score,
                    **{key: values[row] for key, values in fields.items()},
                }


def _truth(image: LabelledImage, found: Detections) -> Truth:
    columns = np.array([label[1:4] for label in image.labels], float).reshape(-1, 3)
    boxes = image.boxes((found.height, found.width))
    areas = np.where(np.isnan(columns[:, 2]), box_areas(boxes), columns[:, 2])
    return Truth(boxes, columns[:, 0].astype(int), columns[:, 1].astype(bool), areas)


def _best_f1(matches: Matches, counts: np.ndarray, categories: np.ndarray) -> OperatingPoint | None:
    """Over `categories` together. `counts` has each category's labels."""
    rows, is_correct = matches.outcomes(np.flatnonzero(np.isin(matches.class_ids, categories)))
    if not is_correct.any():
        return None
    scores, labels = matches.scores[rows], counts[categories].sum()
    thresholds = np.unique(scores[is_correct])[::-1]  # F1 only rises at a true positive
    given, correct = (len(part) - np.searchsorted(np.sort(part), thresholds) for part in (scores, scores[is_correct]))
    f1 = 2 * correct / (given + labels)
    best = f1.argmax()
    return OperatingPoint(
        *map(float, (thresholds[best], f1[best], correct[best] / given[best], correct[best] / labels))
    )


def _max_det_notes(dataset: Dataset, by_image: Sequence[Matches], max_det: int) -> list[str]:
    """Near threshold 0 most images fill the output with noise. That matters only if it may have cost an object."""
    limited = {}
    for image, matches in zip(dataset.images, by_image, strict=True):
        if len(matches.scores) < max_det:
            continue
        labels = int(matches.label_counts[:, 0].sum())
        is_tight = max_det < max(COCO_CAP, 2 * labels) or matches.scores[-1] >= USUAL_THRESHOLD
        if is_tight and matches.outcomes(np.arange(len(matches.scores)))[1].sum() < labels:
            limited[image.path] = labels
    if not limited:
        return []
    worst = max(limited, key=limited.__getitem__)
    return [
        f"The artifact's --max-det {max_det} limits mAP: {len(limited)} of {len(by_image)} images filled the output "
        f"with labels still not found, such as {worst} with {limited[worst]} labels. Export with a higher --max-det"
    ]


def _check_box_format(dataset: Dataset, truths: Sequence[Truth], found: Sequence[Detections]) -> None:
    """Where the numbers alone allow another format, the detections can show that it is the true one."""
    if not dataset.other_box_formats:
        return
    sample = [pair for pair in zip(truths, found, strict=True) if len(pair[0].boxes)][:_IMAGES_FOR_BOX_FORMAT]

    def labels_found(box_format: str) -> int:
        total = 0
        for truth, result in sample:
            written = np.hstack([truth.boxes[:, :2], truth.boxes[:, 2:] - truth.boxes[:, :2]])
            sure = result.above(USUAL_THRESHOLD)
            matches = match_boxes(replace(truth, boxes=to_corners(written, box_format)), sure)
            total += int(matches.outcomes(np.arange(len(sure)))[1].sum())
        return total

    as_read = labels_found(COCO_FORMAT)
    for other in dataset.other_box_formats:
        if (count := labels_found(other)) > 2 * as_read + 1 and count > sum(len(t.boxes) for t, _ in sample) / 5:
            raise InputError(
                f"the boxes in {dataset.source} seem to be {other}: read so, the model finds {count} labels, and as "
                f"COCO's {COCO_FORMAT} it finds {as_read}. Rewrite each bbox as {COCO_FORMAT} in pixels"
            )
