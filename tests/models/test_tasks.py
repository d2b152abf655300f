"""Heads for masks, keypoints and rotated boxes, and the newer YOLOs, against their own libraries."""

from dataclasses import replace

import numpy as np
import onnxruntime as ort
import pytest
import torch
from torchvision.models.shufflenetv2 import InvertedResidual

from detbake import Detector, InputError, build_engine, export_onnx
from detbake.images.scenes import make_scene
from detbake.models.families.yolo import yolov8
from detbake.models.loading import load_checkpoint
from detbake.models.norm_statistics import doubts
from tests.support import tasks
from tests.support.seeded import SIZE, as_batch

IMAGE = make_scene(SIZE, 7).pixels
KINDS = ["Segment", "Pose", "OBB"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def task(upstream, tmp_path_factory):
    return tasks.maker(tmp_path_factory.getbasetemp())


@pytest.mark.parametrize("name", [*tasks.WITH_FIELDS, "stock-blocks", *map(slow, ["v6", "v9", "v10", "12", "world"])])
def test_finds_what_upstream_finds(name, task, exported):
    model = task(name)
    conf = tasks.threshold(model, IMAGE)
    tasks.assert_matches(model.detect(IMAGE, conf), Detector(exported(model.path, size=SIZE, conf=conf))(IMAGE, "rgb"))


@pytest.mark.parametrize("name", [*(name for name in tasks.NEWER if name != "v9e"), slow("v9e")])
def test_newer_layers_load_without_trust_and_compute_the_same(name, task):
    rebuilt, own = (load_checkpoint(task(name).path, trust=trust).model for trust in (False, True))
    assert own.reference == "own_code"
    for head, expected in zip(rebuilt.network(as_batch(IMAGE)), own.network(as_batch(IMAGE)), strict=True):
        assert expected.std() > 0.1
        torch.testing.assert_close(head, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {"target": "cpu"}) for name in [*KINDS, "v5-seg"]),
        *((name, {"batch": "dynamic", "dynamic_size": True}) for name in KINDS),
        ("OBB", {"nms": "none", "batch": 2}),
        ("stock-blocks", {"batch": "dynamic", "dynamic_size": True}),
        *(slow(name, {"target": "cpu"}) for name in ["Segment26", "Pose26", "OBB26", "v7-pose-deep"]),
        slow("Segment", {"nms": "onnx", "batch": 2}),
        slow("Pose-plain", {"nms": "static", "batch": 2}),
        slow("OBB26", {"nms": "plugin", "batch": 2}),
        slow("OBB", {"target": "cpu", "batch": 2}),
    ],
    ids=str,
)
def test_each_image_of_a_batch_gets_its_own_results(name, options, true_batches, task, exported):
    model, images = task(name), [IMAGE, make_scene(SIZE, 8).pixels, make_scene(SIZE, 9).pixels]
    conf = tasks.threshold(model, IMAGE)
    detector = Detector(exported(model.path, size=SIZE, conf=conf, **options), batch=1 if len(options) == 1 else 2)
    for image, found in zip(images, detector.stream(images, "rgb"), strict=True):
        tasks.assert_matches(model.detect(image, conf), found, least=3)


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", [slow(name) for name in [*KINDS, "stock-blocks"]])
def test_builds_on_tensorrt(name, precision, rtx, task, exported, shapes, tmp_path):
    options = {"calib": shapes, "min_agreement": 0} if precision == "int8" else {}
    file = exported(task(name).path, size=64, precision=precision, **options)
    built = build_engine(file, tmp_path / "a.engine")
    assert [field.name for field in built.fields] == [task(name).field] * (name != "stock-blocks")


@pytest.mark.parametrize("name", [slow(name) for name in [*KINDS, "stock-blocks", "v6", "v9", "v10", "12", "world"]])
def test_builds_on_tensorrt_for_any_batch_and_size(name, rtx, task, exported, tmp_path):
    file = exported(task(name).path, size=64, batch="dynamic", dynamic_size=True)
    assert build_engine(file, tmp_path / "a.engine").dynamic_size


@pytest.mark.parametrize("name", [slow(name) for name in KINDS])
def test_the_cpus_int8_keeps_the_field(name, task, exported, shapes):
    options = {"size": 128, "conf": 0.1, "precision": "int8", "calib": shapes, "min_agreement": 0}
    metadata = Detector(exported(task(name).path, target="cpu", **options)).metadata
    assert metadata.quantization.fidelity.field_agreement[task(name).field] > 60


@pytest.mark.parametrize("name", tasks.WITH_FIELDS)
def test_a_trusted_head_is_held_to_its_own_code(name, task):
    assert load_checkpoint(task(name).path, trust=True).model.reference == "own_code"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [("Pose26", {"offset": 0.0}, "other keypoints"), ("OBB26", {"angle": "sigmoid"}, "other boxes")],
)
def test_own_code_shows_the_elder_heads_decode_to_be_wrong(name, change, message, task, monkeypatch):
    honest = yolov8._field_coding
    monkeypatch.setattr(yolov8, "_field_coding", lambda *given: replace(honest(*given), **change))
    with pytest.raises(InputError, match=message):
        load_checkpoint(task(name).path, trust=True)


def test_own_code_shows_other_prototypes(task, monkeypatch):
    head = type(task("Segment").module.model[-1])
    honest = head.forward

    def forward(self, features):
        (table, prototypes), raw = honest(self, features)
        return (table, prototypes.relu()), raw

    monkeypatch.setattr(head, "forward", forward)
    with pytest.raises(InputError, match="other masks"):
        load_checkpoint(task("Segment").path, trust=True)


@pytest.mark.parametrize("form", ["plugin", "onnx"])
def test_a_form_for_upright_boxes_is_refused(form, task, tmp_path):
    with pytest.raises(InputError, match="--nms static"):
        export_onnx(task("OBB").path, tmp_path / "a.onnx", nms=form)


def test_a_threshold_for_an_nms_free_rotated_model_is_one_of_probiou(task, exported):
    assert Detector(exported(task("OBB26").path, size=64, iou=0.5)).metadata.nms.rule == "probiou"


def test_an_open_vocabulary_without_classes_says_how_to_set_them(task, tmp_path):
    contents = torch.load(task("YOLOESegment26").path, weights_only=False)
    del contents["model"].pe
    torch.save(contents, tmp_path / "a.pt")
    with pytest.raises(InputError, match="set_classes"):
        load_checkpoint(tmp_path / "a.pt")


def test_a_landmark_fork_equals_its_authors_export(data):
    loaded = load_checkpoint(data / "third-party/yolov5-landmarks.pt")
    assert "landmarks" in [guess.key for guess in loaded.model.assumptions]
    pixels = as_batch(make_scene((640, 640), 0).pixels)
    ours = loaded.model.decoder.decode_all(loaded.model.network(pixels), (640, 640))
    session = ort.InferenceSession(data / "third-party/yolov5-landmarks.onnx", providers=["CPUExecutionProvider"])
    table = session.run(None, {"input": pixels.numpy()})[0][0]
    np.testing.assert_allclose(ours["keypoints"][0, :, :, :2].flatten(1), table[:, 5:13], atol=0.05)
    np.testing.assert_allclose(ours["scores"][0], table[:, 4:5] * table[:, 13:], atol=1e-4)
    np.testing.assert_allclose(ours["boxes"][0, :, :2], table[:, :2] - table[:, 2:4] / 2, atol=0.05)


def test_yolov5_lite_is_made_of_torchvisions_shuffle_units(data):
    model, checked = load_checkpoint(data / "third-party/yolov5-lite.pt").model, set()
    for block in (layer for layer in model.network.modules() if hasattr(layer, "branch2")):
        inputs, outputs = block.branch2[0].in_channels * (3 - block.stride), 2 * block.branch2[0].out_channels
        unit = InvertedResidual(inputs, outputs, block.stride).eval()
        unit.branch1, unit.branch2, x = block.branch1, block.branch2, torch.randn(2, inputs, 6, 10)
        torch.testing.assert_close(block(x), unit(x))
        checked.add(block.stride)
    assert checked == {1, 2}
    assert not list(doubts(model, []))  # its trained norms receive the values that they recorded


@pytest.mark.parametrize("place", ["before_classes", "after_classes"])
def test_further_values_that_the_file_does_not_explain_need_a_flag(place, seeded_model, tmp_path):
    module = torch.load(seeded_model("v5").path, weights_only=False)["model"]
    module.model[-1].nc, module.names = 1, ["face"]  # which leaves two further values
    torch.save({"model": module}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="--set landmarks=before_classes"):
        load_checkpoint(tmp_path / "a.pt")
    model = load_checkpoint(tmp_path / "a.pt", overrides={"landmarks": place}).model
    table = seeded_model("v5").module(as_batch(IMAGE))[0][0].detach()
    scores = model.decoder.decode_all(model.network(as_batch(IMAGE)), SIZE)["scores"][0, :, 0]
    np.testing.assert_allclose(scores, table[:, 4] * table[:, 7 if place == "before_classes" else 5], atol=1e-4)
