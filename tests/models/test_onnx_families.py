"""ONNX files that other tools exported."""

import copy
import json

import numpy as np
import onnx
import pytest
import torch

from detbake import Detector, InputError, build_engine, export_onnx
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import seeded
from tests.support.compare import assert_same, columns, count_matches

PICTURE = make_scene(seeded.SIZE, 7).pixels


def traced(module, path, opset=12):
    torch.onnx.export(module.eval(), torch.zeros(1, 3, *seeded.SIZE), path, opset_version=opset, dynamo=False)
    return path


def v5_export(model, path, change=lambda head: None):
    """As YOLOv5's and YOLOv7's export scripts do it."""
    module = copy.deepcopy(model.module)
    module.model[-1].export = model.family == "yolov5"
    module.model[-1].concat, module.model[-1].inplace = True, False
    change(module.model[-1])
    return traced(module, path)


def assert_finds_the_same(model, file, **options):
    conf = float(model.detect(PICTURE, 0.05)[1][:60][-2:].mean())
    metadata = export_onnx(file, file.with_name("ours.onnx"), conf=conf, **options)
    assert metadata.family == model.family
    assert_same(model.detect(PICTURE, conf), columns(Detector(file.with_name("ours.onnx"))(PICTURE, "rgb")), least=20)
    return metadata


def test_yolox_nano_gives_the_detections_of_its_checkpoint(data, val_photos, exported):
    files = exported(data / "weights/yolox_nano.onnx", family="yolox"), exported(data / "weights/yolox_nano.pth")
    from_onnx, from_checkpoint = (list(Detector(file).stream(val_photos)) for file in files)
    upstream = map(json.loads, (data / "expected/yolox_nano.jsonl").read_text().splitlines())
    for found, twin, line in zip(from_onnx, from_checkpoint, upstream, strict=True):
        assert_same(columns(twin), columns(found), least=0)
        expected = [line[key] for key in ("boxes", "scores", "class_ids")]
        assert count_matches(expected, columns(found), 1, 0.005) == len(found)
    assert sum(map(len, from_onnx)) > 1000


@pytest.mark.parametrize(
    ("name", "theirs", "ours"),
    [
        ("v8", {"opset": 12}, {"size": seeded.SIZE, "dynamic_size": True}),
        ("11", {}, {"batch": "dynamic"}),
        ("11-one-class", {"dynamic": True}, {"batch": 2}),
        ("11", {"nms": True, "batch": 2}, {}),
        ("26", {"nms": False}, {}),
        ("v8", {}, {"target": "cpu"}),
    ],
)
def test_ultralytics_exports(name, theirs, ours, seeded_model, tmp_path):
    from ultralytics import YOLO

    model = seeded_model(name)
    (tmp_path / "a.pt").write_bytes(model.path.read_bytes())
    YOLO(tmp_path / "a.pt").export(format="onnx", imgsz=seeded.SIZE, **theirs)
    assert len(assert_finds_the_same(model, tmp_path / "a.onnx", **ours).class_names) == model.module.model[-1].nc


@pytest.mark.parametrize(("name", "options"), [("v5", {}), ("v5-p2", {}), ("v7-fused", {"family": "yolov7"})])
def test_anchors_are_measured(name, options, seeded_model, tmp_path):
    model = seeded_model(name)
    assert_finds_the_same(model, v5_export(model, tmp_path / "a.onnx"), **options)


@pytest.mark.parametrize("decoded", [True, False])
def test_yolox_with_one_class(decoded, seeded_model, tmp_path):
    model = seeded_model("x-one-class")
    module = copy.deepcopy(model.module)
    module.head.decode_in_inference = decoded
    assert_finds_the_same(model, traced(module, tmp_path / "a.onnx", opset=11))


def test_int8_is_as_good_as_from_the_checkpoint(rtx, data, tmp_path):
    (tmp_path / "photos").mkdir()
    for photo in sorted((data / "coco/calib").iterdir())[:24]:
        (tmp_path / "photos" / photo.name).symlink_to(photo)
    options = {"precision": "int8", "calib": tmp_path / "photos", "min_agreement": 0, "size": 256}
    from_checkpoint, from_onnx = (
        export_onnx(data / f"weights/yolox_nano.{kind}", tmp_path / "a.onnx", **options).quantization.fidelity
        for kind in ("pth", "onnx")
    )
    assert from_onnx.agreement >= from_checkpoint.agreement - 2 * from_checkpoint.agreement_error > 50
    assert build_engine(tmp_path / "a.onnx", tmp_path / "a.engine").precision == "int8"


def test_a_modified_decode_is_refused(seeded_model, tmp_path):
    def shift_the_grid(head):
        make = head._make_grid
        head.dynamic, head._make_grid = True, lambda *level: (make(*level)[0] + 0.5, make(*level)[1])

    with pytest.raises(InputError, match="its decode is not that of yolov5"):
        load_checkpoint(v5_export(seeded_model("v5"), tmp_path / "a.onnx", shift_the_grid))


def test_files_that_cannot_be_used(seeded_model, exported, data, tmp_path):
    with pytest.raises(InputError, match="already a detbake export"):
        load_checkpoint(exported())
    with pytest.raises(InputError, match="head of yolox or yolox-legacy, not of yolov8"):
        load_checkpoint(data / "weights/yolox_nano.onnx", "yolov8")
    with pytest.raises(InputError, match="it holds no anchors"):
        load_checkpoint(traced(torch.nn.Conv2d(3, 18, 32, 32), tmp_path / "raw.onnx"))
    with pytest.raises(InputError, match="does not end in the convolutions"):
        load_checkpoint(traced(torch.nn.ReLU(), tmp_path / "other.onnx"))


def test_weights_outside_the_files_folder_are_not_read(tmp_path):
    (tmp_path / "inner").mkdir()
    np.zeros(18 * 3 * 32 * 32, np.float32).tofile(tmp_path / "private")
    model = onnx.load(traced(torch.nn.Conv2d(3, 18, 32, 32), tmp_path / "inner/a.onnx"))
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../private")
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "inner/a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="external weights cannot be read"):
        load_checkpoint(tmp_path / "inner/a.onnx")
