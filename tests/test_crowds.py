"""Trained weights on crowded images, where the limits of NMS would show."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from measuring import CHECKPOINTS

from detbake import Detections, Detector, build_engine
from detbake.graph.artifact import read_artifact, to_onnx
from detbake.graph.session import cpu_session, run_by_name
from detbake.images.letterbox import letterbox
from detbake.images.reading import read_image
from detbake.plugins.reference import efficient_nms
from tests.support.commands import run
from tests.support.compare import assert_same, columns, count_matches
from tests.support.nms import nms_graph


@pytest.fixture(scope="session")
def crowd(data):
    """Makes an RGB grid of the clocks and stop signs in the labelled images."""
    labels = json.loads((data / "coco/val.json").read_text())
    files = {image["id"]: data / "coco/val" / image["file_name"] for image in labels["images"]}
    wanted = {category["id"] for category in labels["categories"] if category["name"] in ("clock", "stop sign")}
    boxes = [(a["image_id"], *map(int, a["bbox"])) for a in labels["annotations"] if a["category_id"] in wanted]
    crops = [read_image(files[n])[y : y + h, x : x + w] for n, x, y, w, h in boxes if 0.7 < w / h < 1.4 and w > 40]

    def make(per_side, size):
        image, step = np.full((size, size, 3), 200, np.uint8), size // per_side
        for index in range(per_side**2):
            top, left, side = *(n * step + step // 8 for n in divmod(index, per_side)), step * 3 // 4
            image[top : top + side, left : left + side] = cv2.resize(crops[index % len(crops)], (side, side))
        return image

    return make


def rtx_file(exported_file, folder):
    """Runs the very graph that TensorRT-RTX is given. `Detector` would trim its NMS first."""
    assert run("build", exported_file, "-o", folder / "a.engine", "--print-command", "--for", "rtx").exit_code == 0
    model, metadata = read_artifact(folder / "a.rtx.onnx")
    assert metadata.nms_form == "static"
    session = cpu_session(model.SerializeToString())

    def detect(image):
        canvas, at = letterbox(image, metadata.size, metadata.preprocess)
        return Detections.from_outputs(run_by_name(session, {"images": canvas[None]}), 0, at, metadata)

    return detect


@pytest.mark.parametrize("name", ["yolo11n", "yolov5n"])
@pytest.mark.slow
def test_the_rtx_file_gives_upstreams_detections(name, data, val_images, exported, tmp_path):
    """On the most crowded tenth of the images."""
    detect = rtx_file(exported(data / "weights" / CHECKPOINTS[name]), tmp_path)
    records = map(json.loads, (data / f"expected/{name}.jsonl").read_text().splitlines())
    for path, record in sorted(zip(val_images, records, strict=True), key=lambda pair: -len(pair[1]["scores"]))[:20]:
        expected = [record[key] for key in ("boxes", "scores", "class_ids")]
        assert_same(expected, columns(detect(read_image(path))), pixels=1, score=0.005, least=10)


@pytest.mark.parametrize("name", ["yolo11n", "yolov5n"])
@pytest.mark.slow
def test_the_rtx_file_gives_the_default_files_detections_in_crowds(name, data, crowd, exported, tmp_path):
    file = exported(data / "weights" / CHECKPOINTS[name], size=1280)
    detect, default = rtx_file(file, tmp_path), Detector(file)
    for image in (crowd(14, 1280), crowd(18, 1280)):
        assert_same(columns(default(image, "rgb")), columns(detect(image)), least=100)


@pytest.mark.parametrize("target", ["cpu", "tensorrt"])
@pytest.mark.slow
def test_a_large_max_det_finds_what_ultralytics_finds(target, data, crowd, exported, upstream):
    from ultralytics import YOLO

    checkpoint, image = data / "weights/yolo11n.pt", crowd(22, 1920)
    boxes = YOLO(checkpoint).predict(image[..., ::-1].copy(), imgsz=1920, max_det=1000, verbose=False)[0].boxes
    found = Detector(exported(checkpoint, size=1920, max_det=1000, target=target))(image, "rgb")
    expected = boxes.xyxy.numpy(), boxes.conf.numpy(), boxes.cls.numpy()
    assert count_matches(expected, columns(found), 1, 0.005) >= 0.99 * len(found) > 300
    assert abs(len(found) - len(boxes)) <= 0.01 * len(boxes)
    assert not found.truncated


@pytest.mark.slow
def test_nms_in_passes_builds(rtx, exported, tmp_path):
    file = exported(max_det=500, multi_label=True, size=512, batch="dynamic")
    assert sum(node.op_type == "EfficientNMS_TRT" for node in read_artifact(file)[0].graph.node) == 2
    assert build_engine(file, tmp_path / "a.engine").nms_form == "static"


def test_an_image_that_fills_max_det_is_truncated(shapes, exported):
    images = sorted(shapes.iterdir())[:6]
    whole = list(Detector(exported()).stream(images))
    cut = list(Detector(exported(max_det=3)).stream(images))
    assert [found.truncated for found in cut] == [len(found) >= 3 for found in whole]
    full = next(found for found in cut if found.truncated)
    assert full.to_dict()["truncated"] is True
    assert "truncated" not in whole[0].to_dict()
    assert not full.above(float(full.scores[0])).truncated


@pytest.mark.slow
def test_the_static_form_is_exact_on_every_image(data, val_images, exported):
    """The reference sees every cell, with the plugin's own cap of 5,000 pairs. Trimming changes no result."""
    model, metadata = read_artifact(exported(data / "weights/yolo11n.pt", nms="none"))
    network = cpu_session(model.SerializeToString())
    settings = [replace(metadata.nms, conf=conf) for conf in (0.25, 0.001)]
    graphs = (nms_graph("static", setting, 8400, 80, fixed_shapes=False) for setting in settings)
    forms, total = [cpu_session(to_onnx(graph).SerializeToString()) for graph in graphs], 0
    for path in val_images:
        canvas, _ = letterbox(read_image(path), metadata.size, metadata.preprocess)
        candidates = run_by_name(network, {"images": canvas[None]})
        for form, setting in zip(forms, settings, strict=True):
            expected = efficient_nms(candidates, replace(setting, max_candidates=5000))
            np.testing.assert_equal(run_by_name(form, candidates), expected, err_msg=f"{path.name} at {setting.conf}")
            total += expected["num_dets"].sum()
    assert total > 10_000
