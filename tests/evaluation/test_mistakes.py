"""Figures for each class, the confusion matrix and the worst images, on a case that is worked out by hand."""

import json
from pathlib import Path

import numpy as np
import pytest

from detbake import Detections
from detbake.evaluation.metrics.accuracy import measure_accuracy
from detbake.labels.dataset import Dataset, Label, LabelledImage
from tests.support.commands import run

NAMES = ["cat", "dog", "fox"]


def box(place):
    return 20 * place, 0, 20 * place + 10, 10


def found(*rows):
    places, scores, class_ids = zip(*rows, strict=True)
    boxes, names = np.array(list(map(box, places)), "f"), [NAMES[n] for n in class_ids]
    return Detections(boxes, np.array(scores, "f"), np.array(class_ids), names, 200, 20)


def test_by_hand():
    labels = [
        [Label(box(0), 0), Label(box(1), 0), Label(box(2), 1), Label(box(3), 1), Label(box(4), 0, is_ignored=True)],
        [Label(box(0), 1)],
    ]
    images = [LabelledImage(Path(f"{n}.png"), n, rows) for n, rows in enumerate(labels)]
    results = [
        # A dog on a cat that is also found, a cat in a crowd, a cat on a dog, and a class that has no labels.
        found((0, 0.95, 1), (0, 0.9, 0), (4, 0.85, 0), (2, 0.8, 0), (7, 0.7, 2), (1, 0.6, 0), (8, 0.1, 0)),
        found((0, 0.5, 1)),
    ]
    accuracy = measure_accuracy(Dataset(Path("x"), "", NAMES, range(3), images), results, np.arange(3))
    rows = [[row.conf, row.precision, row.recall, row.f1] for row in accuracy.classes.values()]
    assert rows == [pytest.approx([0.6, 2 / 3, 1, 0.8]), pytest.approx([0.5, 1 / 2, 1 / 3, 0.4])]
    assert accuracy.mistakes.conf == 0.5
    assert {(cell.labelled, cell.detected): cell.count for cell in accuracy.mistakes.confusion} == {
        ("cat", "cat"): 2,
        ("dog", "dog"): 1,
        ("dog", "cat"): 1,
        ("dog", None): 1,
        (None, "dog"): 1,
    }
    assert [vars(image) for image in accuracy.mistakes.worst_images] == [{"path": "0.png", "missed": 2, "false": 2}]


def test_the_command_shows_wrong_labels(exported, labelled_shapes, tmp_path):
    labels = labelled_shapes(("square", "circle", "triangle"))["yolo"]
    done = run("eval", exported(), "--data", labels, "--json", tmp_path / "a.json", "--report", tmp_path / "a.html")
    assert "square as circle" in " ".join(done.output.split())
    figures, page = json.loads((tmp_path / "a.json").read_text()), (tmp_path / "a.html").read_text()
    assert figures["classes"]["triangle"]["recall"] > 0.8
    assert "Confusion matrix" in page
    worst = figures["mistakes"]["worst_images"][0]
    assert f"{Path(worst['path']).name}: {worst['missed']} missed, {worst['false']} false" in page
    assert "data:image/jpeg" in page
