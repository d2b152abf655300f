"""COCO average precision, by a maintained evaluator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from detbake.core.detections import Detections


@dataclass(frozen=True)
class Truth:
    """One picture's labels."""

    boxes: np.ndarray
    """[N, 4] corners"""
    class_ids: np.ndarray
    is_ignored: np.ndarray | bool = False
    areas: np.ndarray | float = np.nan
    """NaN stands for the box's own."""


def average_precision(labels: Sequence[Detections], found: Sequence[Detections]) -> float:
    """AP50-95 from 0 to 1, over the classes that `labels` holds. Both have one entry for each picture."""
    truths = [Truth(picture.boxes, picture.class_ids) for picture in labels]
    return mean_of(precision_table(truths, found)[1][..., 0]) or 0.0


def precision_table(truths: Sequence[Truth], found: Sequence[Detections]) -> tuple[list[int], np.ndarray]:
    """The labelled classes, and precision by [IoU 0.5 to 0.95, recall 0 to 1, class, size].

    The sizes are any, small, medium and large. A picture counts its 100 best detections of each class. Where there is
    nothing to find, the entry is -1.
    """
    classes = sorted({class_id for truth in truths for class_id in truth.class_ids.tolist()})
    if not classes:
        return [], np.zeros((10, 101, 0, 4))
    labelled = [(t.boxes, t.class_ids, 1.0, t.is_ignored, t.areas) for t in truths]
    detected = [(d.boxes, d.class_ids, d.scores, False, np.nan) for d in found]
    dataset = {"images": [{"id": index} for index in range(len(truths))], "categories": [{"id": n} for n in classes]}
    sides = (COCO(dataset | {"annotations": _records(side)}, print_function=_silent) for side in (labelled, detected))
    evaluation = COCOeval_faster(*sides, "bbox", print_function=_silent)
    evaluation.params.maxDets = [100]
    evaluation.evaluate()
    evaluation.accumulate()
    return classes, evaluation.eval["precision"][..., -1]


def mean_of(precisions: np.ndarray) -> float | None:
    known = precisions[precisions > -1]
    return float(known.mean()) if known.size else None


def _records(pictures: Sequence[tuple[Any, ...]]) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for index, (corners, class_ids, scores, is_ignored, areas) in enumerate(pictures):
        boxes = corners.astype(float)
        boxes[:, 2:] -= boxes[:, :2]
        areas = np.where(np.isnan(areas), boxes[:, 2:].prod(axis=1), areas)
        columns = (column.tolist() for column in np.broadcast_arrays(class_ids, scores, is_ignored, areas))
        records += [
            {"id": n, "image_id": index, "category_id": c, "score": s, "bbox": box, "area": a, "iscrowd": int(crowd)}
            for n, (box, c, s, crowd, a) in enumerate(zip(boxes.tolist(), *columns, strict=True), len(records) + 1)
        ]
    return records


def _silent(*arguments: object) -> None:
    pass
