"""Odd images give their clean twins' results by every route. tests/serving/ has the served one."""

import json

import numpy as np
import pytest
from PIL import Image

from detbake import Detector, evaluate, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.images.scenes import make_scene
from detbake.images.sources import list_images
from tests.support.commands import run_fresh
from tests.support.compare import assert_same, columns
from tests.support.images import write_twins


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    return write_twins(tmp_path_factory.mktemp("twins"))


def test_predict(twins, exported):
    runs = [run_fresh("predict", exported(), folder, "--jsonl", "-") for folder in twins]
    odd, clean = ([json.loads(line) | {"source": ""} for line in done.stdout.splitlines()] for done in runs)
    assert odd == clean
    assert sum(len(line["scores"]) for line in clean) > 10
    assert [len(done.stderr.splitlines()) for done in runs] == [1, 1]  # where it runs, and no library's warning


def test_eval(twins, exported, tmp_path):
    scene, figures = make_scene((240, 320), 5), []
    boxes = [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in scene.boxes.tolist()]
    for folder in twins:
        names = [str(path.relative_to(folder)) for path in list_images(folder)[:-1]]
        labels = {
            "images": [{"id": name, "file_name": name, "width": 320, "height": 240} for name in names],
            "categories": [{"id": n, "name": name} for n, name in enumerate(("circle", "square", "triangle"))],
            "annotations": [
                {"image_id": name, "category_id": int(class_id), "bbox": box}
                for name in names
                for box, class_id in zip(boxes, scene.class_ids, strict=True)
            ],
        }
        (tmp_path / "a.json").write_text(json.dumps(labels))
        figures.append(evaluate(exported(), tmp_path / "a.json", images=folder).accuracy.map)
    assert figures[0] == figures[1] > 0.3


@pytest.mark.slow
def test_calibration_follows_the_pixels_and_never_an_earlier_run(twins, few_shapes, tmp_path):
    files = []
    for folder in (*twins, few_shapes):
        export_onnx(CHECKPOINTS["fcos"], tmp_path / "a.onnx", size=128, precision="int8", calib=folder, min_agreement=0)
        files.append((tmp_path / "a.onnx").read_bytes())
    assert files[0] == files[1] != files[2]


def test_fifty_megapixels(exported, tmp_path):
    pixels, detector = make_scene((256, 256), 5).pixels, Detector(exported())
    Image.fromarray(pixels.repeat(28, axis=0).repeat(28, axis=1)).save(tmp_path / "a.bmp")
    expected, found = detector(pixels, "rgb"), detector(tmp_path / "a.bmp")
    assert_same(columns(expected), (found.boxes / np.float32(28), found.scores, found.class_ids))
