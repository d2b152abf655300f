"""COCO average precision, by a maintained evaluator."""

from collections.abc import Sequence
from typing import Any

from faster_coco_eval import COCO, COCOeval_faster

from detbake.core.detections import Detections


def average_precision(labels: Sequence[Detections], found: Sequence[Detections]) -> float:
    """AP50-95 from 0 to 1, over the classes that `labels` holds. Both have one entry for each picture."""
    truth, results = _records(labels), _records(found)
    if not truth or not results:
        return 0.0
    dataset = {
        "images": [{"id": index} for index in range(len(labels))],
        "categories": [{"id": class_id} for class_id in sorted({record["category_id"] for record in truth})],
    }
    sides = (COCO(dataset | {"annotations": records}, print_function=_silent) for records in (truth, results))
    evaluation = COCOeval_faster(*sides, "bbox", print_function=_silent)
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][..., 0, -1]  # any area, and up to 100 detections
    return float(precision[precision > -1].mean())


def _records(pictures: Sequence[Detections]) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for index, found in enumerate(pictures):
        for (x1, y1, x2, y2), score, class_id in zip(
            found.boxes.tolist(), found.scores.tolist(), found.class_ids.tolist(), strict=True
        ):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            records.append({"id": len(records) + 1, "image_id": index, "category_id": class_id, "score": score, **box})
    return records


def _silent(*arguments: object) -> None:
    pass
