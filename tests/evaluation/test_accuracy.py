"""Our matching and average precision against pycocotools'."""

from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detections
from detbake.evaluation.metrics.accuracy import coco_results, measure_accuracy
from detbake.evaluation.metrics.fidelity import measure_fidelity
from detbake.labels.dataset import Dataset, Label, LabelledImage

CATEGORIES = np.arange(3)


def detections(boxes, scores, class_ids):
    order = np.argsort(-np.asarray(scores), kind="stable")
    columns = (np.array(boxes, "f").reshape(-1, 4), np.array(scores, "f"), np.array(class_ids, "i"))
    return Detections(*(column[order] for column in columns), [""] * len(order), 2000, 2000)


def dataset_of(labels):
    images = [LabelledImage(Path(f"{n}.jpg"), n, rows) for n, rows in enumerate(labels)]
    return Dataset(Path("labels"), "", ["a", "b", "c"], [0, 1, 2], images)


def random_image(rng, most_labels, most_found):
    """Coarse coordinates and scores make ties, and boxes on the very limits of the IoU and area ranges."""
    count, guesses = rng.integers(0, most_labels), rng.integers(0, most_found)
    corners = 8 * rng.integers(0, 8, (count + 1, 2))
    boxes = np.hstack([corners, corners + rng.choice([0, 16, 32, 64, 96, 128], (count + 1, 2))])
    classes = rng.choice(3, count + 1, p=[0.8, 0.1, 0.1])
    labels = [
        Label(tuple(box), int(c), rng.random() < 0.1, rng.choice([None, 900.0]))
        for box, c in zip(boxes[:count].tolist(), classes, strict=False)
    ]
    near = rng.integers(0, count + 1, guesses)
    found = boxes[near] + rng.choice([0, 0, 4, 8], (guesses, 4)) * [-1, -1, 1, 1]
    return labels, detections(found, rng.integers(1, 30, guesses) / 30, classes[near])


def by_pycocotools(dataset, found, cap):
    truth = COCO()
    rows = [(image.id, label, *label.box) for image in dataset.images for label in image.labels]
    truth.dataset = {
        "info": {},
        "images": [{"id": image.id} for image in dataset.images],
        "categories": [{"id": n} for n in range(3)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": label.category, "iscrowd": int(label.is_ignored)}
            | {"bbox": [x, y, r - x, b - y], "area": label.area or (r - x) * (b - y)}
            for n, (i, label, x, y, r, b) in enumerate(rows, 1)
        ],
    }
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(list(coco_results(dataset, found, CATEGORIES))), "bbox")
    evaluation.params.maxDets = [cap]
    evaluation.evaluate()
    evaluation.accumulate()
    table = evaluation.eval["precision"][..., 0]
    parts = (table[..., 0], table[0, ..., 0], table[5, ..., 0], table[..., 1], table[..., 2], table[..., 3])
    return [part[part > -1].mean() for part in parts]


@pytest.mark.parametrize(
    ("seed", "images", "most_labels", "cap"), [(0, 12, 12, 100), (1, 6, 30, 100), (2, 20, 4, 100), (4, 2, 220, None)]
)
def test_every_figure_is_pycocotools(seed, images, most_labels, cap):
    rng = np.random.default_rng(seed)
    labels, found = zip(*(random_image(rng, most_labels, 250) for _ in range(images)), strict=True)
    ours = measure_accuracy(dataset := dataset_of(labels), found, CATEGORIES)
    assert ours.detection_cap == cap
    assert max(np.sum(image.class_ids == 0) for image in found) > 100
    figures = [ours.map, ours.map50, ours.map75, ours.map_small, ours.map_medium, ours.map_large]
    assert figures == pytest.approx(by_pycocotools(dataset, found, cap or 1000), abs=1e-9)
    assert 0.02 < ours.map < 0.9


def grid(count):
    return [(20 * (n % 50), 20 * (n // 50), 20 * (n % 50) + 10, 20 * (n // 50) + 10) for n in range(count)]


def perfect(count):
    return detections(grid(count), np.linspace(0.9, 0.5, count), [0] * count)


@pytest.mark.parametrize("count", [100, 101, 156, 300])
def test_a_perfect_model_scores_full_marks_in_a_crowd(count):
    accuracy = measure_accuracy(dataset_of([[Label(box, 0) for box in grid(count)]]), [perfect(count)], CATEGORIES, 300)
    assert (accuracy.map, accuracy.best_f1.f1, accuracy.notes) == (1, 1, [])
    assert measure_fidelity([perfect(count)] * 2, [perfect(count)] * 2, 0.25).agreement == 100


def test_a_full_output_is_named_only_where_it_cost_objects():
    crowd = measure_accuracy(dataset_of([[Label(box, 0) for box in grid(400)]]), [perfect(300)], CATEGORIES, 300)
    assert crowd.map == pytest.approx(76 / 101)
    assert "--max-det 300 limits mAP: 1 of 1 images" in crowd.notes[0]
    noise = detections(grid(300), np.linspace(0.1, 0.001, 300), [0] * 300)
    assert not measure_accuracy(dataset_of([[Label((5, 5, 90, 90), 0)]]), [noise], CATEGORIES, 300).notes
