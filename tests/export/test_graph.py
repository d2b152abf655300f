"""The file's contract, in every shape and form."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image

from detbake import Detector, InputError, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.export.checks.probe import with_outputs
from detbake.images.reading import read_image
from detbake.images.scenes import make_scene
from tests.support import seeded
from tests.support.compare import assert_same, columns
from tests.support.matrix import slow_except

FORMS = ["plugin", "onnx", "static"]


def run(path, images):
    """On a stock session, as a user without detbake would."""
    return ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, {"images": images})


def row(outputs, index):
    count = outputs[0][index, 0]
    return [output[index, :count] for output in outputs[1:]]


def describe(values):
    return {value.name: onnx.helper.printable_type(value.type) for value in values}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_contract(form, precision, exported):
    path = exported("fcos", nms=form, precision=precision, size="192x320", max_det=50)
    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    assert (model.ir_version, model.opset_import[0].version) == (9, 18)
    assert describe(model.graph.input) == {"images": "UINT8, 1x192x320x3"}
    assert describe(model.graph.output) == {
        "num_dets": "INT32, 1x1",
        "det_boxes": "FLOAT, 1x50x4",
        "det_scores": "FLOAT, 1x50",
        "det_classes": "INT32, 1x50",
    }
    operators = {node.op_type for node in model.graph.node}
    assert ("EfficientNMS_TRT" in operators, "NonMaxSuppression" in operators) == (form == "plugin", form == "onnx")
    assert not operators & {"Loop", "If", "NonZero"}
    assert json.loads({entry.key: entry.value for entry in model.metadata_props}["detbake"])["version"] == 3
    count, *outputs = run(path, make_scene((192, 320), 0).pixels[None])
    assert 0 < count[0, 0] < 50
    assert not any(output[0, count[0, 0] :].any() for output in outputs)


@pytest.mark.parametrize(("name", "cells"), slow_except([("v8-p2", 34000)], [("v8-p2", 34000), ("v8-p6", 8500)]))
def test_no_nms_gives_every_cell(name, cells, exported, seeded_model):
    boxes, scores = run(exported(seeded_model(name).path, nms="none", size=640), np.zeros((1, 640, 640, 3), np.uint8))
    assert (boxes.shape, scores.shape) == ((1, cells, 4), (1, cells, 3))


@pytest.mark.parametrize("options", [{"nms": "none"}, {"nms": "onnx"}, {"nms": "static"}, {"input": "float"}])
@pytest.mark.parametrize("name", slow_except(["fcos"], ["x", "v5", "fcos"]))
def test_forms_and_inputs_find_the_same(name, options, exported, seeded_model):
    checkpoint, pixels = name if name == "fcos" else seeded_model(name).path, make_scene((300, 400), 1).pixels
    expected, found = (Detector(exported(checkpoint, size=seeded.SIZE, **o))(pixels, "rgb") for o in ({}, options))
    assert_same(columns(expected), columns(found))


@pytest.mark.parametrize("form", FORMS)
def test_a_dynamic_batch_is_a_true_one(form, exported):
    images = np.stack([make_scene((256, 256), seed).pixels for seed in range(5)])
    images[1] = 0
    options = {"nms": form, "max_det": 3, "max_candidates": 200}
    batched, solo = exported(batch="dynamic", **options), exported(**options)
    for order in ([0], [3, 0], [0, 1, 2, 3, 4], [4, 1, 0]):
        outputs = run(batched, images[order])
        for index, image in enumerate(order):
            assert_same(row(run(solo, images[[image]]), 0), row(outputs, index), least=image != 1)
    assert run(batched, images)[0][1] == 0


@pytest.mark.parametrize("name", slow_except(["v7"], ["v5", "v7", "11", "x", "fcos", "retinanet"]))
@pytest.mark.parametrize("form", ["plugin", "none"])
def test_a_dynamic_size_equals_each_fixed_one(name, form, exported, seeded_model):
    checkpoint = name if name in CHECKPOINTS else seeded_model(name).path
    dynamic = exported(checkpoint, size=96, dynamic_size=True, batch="dynamic", conf=0.1, nms=form)
    for size in [(64, 96), (416, 544)]:  # fewer cells than the cap, and more
        pixels = make_scene(size, 3).pixels
        expected = Detector(exported(checkpoint, size=size, conf=0.1))(pixels, "rgb")
        assert_same(columns(expected), columns(Detector(dynamic, size=size)(pixels, "rgb")), least=size[0] > 64)


@pytest.mark.parametrize(
    ("name", "family", "first"),
    [("v5", None, [1, 0, 0]), ("x", None, [0, 0, 255]), ("x", "yolox-legacy", [2.249, -2.036, -1.804])],
)
def test_what_red_becomes(name, family, first, exported, seeded_model, tmp_path):
    path = exported(seeded_model(name).path, size=seeded.SIZE, family=family)
    model, (height, width) = onnx.load(path), seeded.SIZE
    pixels = next(node for node in model.graph.node if node.op_type == "Conv").input[0]
    onnx.save(onnx.load_from_string(with_outputs(model, [pixels])), tmp_path / "a.onnx")
    Image.new("RGB", (width, height), "red").save(tmp_path / "red.png")
    given = run(tmp_path / "a.onnx", read_image(tmp_path / "red.png")[None])[-1]
    assert given[0, :, 0, 0] == pytest.approx(first, abs=1e-3)


def test_only_the_selected_cells_are_decoded(exported, seeded_model):
    model = onnx.shape_inference.infer_shapes(onnx.load(exported(seeded_model("v8").path, size=640)))
    (softmax,) = [node for node in model.graph.node if node.op_type == "Softmax"]
    assert describe(model.graph.value_info)[softmax.output[0]] == "FLOAT, 1x3840x4x16"


def test_names_travel_in_the_file(tmp_path):
    export_onnx(CHECKPOINTS["fcos"], tmp_path / "a.onnx", names=["épi", "猫", '"<b>'])
    assert Detector(tmp_path / "a.onnx").metadata.class_names == ("épi", "猫", '"<b>')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1080x1920"}, "stride, 32; use 1088x1920"),
        ({"size": "big"}, "HEIGHTxWIDTH"),
        ({"size": 0}, "from 1 to 8192"),
        ({"size": 64000}, "from 1 to 8192"),
        ({"batch": 0}, "batch"),
        ({"conf": 25}, "conf must be from 0 to 1"),
        ({"conf": float("nan")}, "conf must be from 0 to 1"),
        ({"iou": 0}, "iou must be above 0"),
        ({"max_det": 5000}, "at most --max-det 3840.*--target cpu"),
        ({"precision": "bf16"}, "one of fp32, fp16, int8"),
        ({"precision": "int8"}, "needs --calib"),
        ({"calib": "."}, "no effect on fp32"),
        ({"nms": "fast"}, "one of auto"),
        ({"input": "half"}, "one of uint8"),
        ({"family": "yolov99"}, "unknown family"),
        ({"names": ["one"]}, "3 classes but 1 names"),
    ],
)
def test_bad_options_write_nothing(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_onnx(CHECKPOINTS["fcos"], tmp_path / "a.onnx", **options)
    assert not list(tmp_path.iterdir())


def test_a_p6_model_needs_multiples_of_64(seeded_model, tmp_path):
    with pytest.raises(InputError, match="stride, 64; use 448x448"):
        export_onnx(seeded_model("v5-p6").path, tmp_path / "a.onnx", size=416)
