from dataclasses import replace

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detections
from detbake.evaluation.metrics.fidelity import measure_fidelity


def images(noise, count=16):
    results = []
    for seed in range(count):
        rng, jitter = np.random.default_rng(seed), np.random.default_rng(100 + seed)
        corners = np.arange(12)[:, None] * 150 + rng.uniform(0, 30, (12, 2))
        boxes = np.hstack([corners, corners + rng.uniform(40, 90, (12, 2))]) + noise * jitter.normal(size=(12, 4))
        scores, classes = np.sort(rng.uniform(0, 1, 12))[::-1], rng.integers(0, 4, 12)
        results.append(Detections(boxes.astype("f"), scores.astype("f"), classes, [""] * 12, 2000, 2000))
    return results


def as_coco(found, conf):
    rows = [(i, *row) for i, f in enumerate(found) for row in zip(f.boxes.tolist(), f.scores, f.class_ids, strict=True)]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(found))],
        "categories": [{"id": index} for index in range(4)],
        "annotations": [
            {
                "id": n,
                "image_id": i,
                "category_id": c,
                "score": s,
                "bbox": [x, y, x2 - x, y2 - y],
                "area": 1,
                "iscrowd": 0,
            }
            for n, (i, (x, y, x2, y2), s, c) in enumerate(rows, 1)
            if s >= conf
        ],
    }
    coco.createIndex()
    return coco


def test_agreement_is_pycocotools_average_precision():
    evaluation = COCOeval(as_coco(images(0), 0.25), as_coco(images(3), 0), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 30 < 100 * evaluation.stats[0] < 90
    assert measure_fidelity(images(0), images(3), 0.25).agreement == pytest.approx(100 * evaluation.stats[0], abs=0.01)


def test_sunken_scores_show_only_in_drift_and_recall():
    fidelity = measure_fidelity(images(0), [replace(f, scores=f.scores * 0.2) for f in images(0)], 0.25)
    assert (fidelity.agreement, fidelity.recall) == (100, 0)
    assert fidelity.score_drift < -0.4


def test_more_images_leave_less_doubt():
    few, many = (measure_fidelity(images(0, n), images(3, n), 0.25).agreement_error for n in (8, 200))
    assert few > 2 * many > 0


def test_finding_nothing_is_no_agreement():
    nothing = [found.above(1) for found in images(0)]
    assert measure_fidelity(nothing, nothing, 0.25) is None
    assert measure_fidelity(images(0), nothing, 0.25).agreement == 0
