"""`--target cpu`. tests/models/ holds it to every family's own inference too."""

import shlex
from collections import Counter

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
import pytest

from detbake import CheckError, Detector, InputError, export_onnx, validate
from detbake.core.tensors import THRESHOLD_NAME
from detbake.demo import CHECKPOINTS
from detbake.graph.artifact import read_artifact
from detbake.images.scenes import make_scene
from detbake.serving.triton_repository import package_triton
from tests.support import seeded
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.faults import plant_in_exports
from tests.support.matrix import slow_except

IMAGE = make_scene(seeded.SIZE, 7).pixels


@pytest.mark.parametrize("name", slow_except(["v5"], ["11", "x", "v5", "retinanet-pickled"]))
@pytest.mark.parametrize(
    "options",
    [{"conf": 0.001}, {"conf": 1}, {"multi_label": True, "max_candidates": 50}, {"agnostic": True, "max_det": 7}],
    ids=str,
)
def test_selecting_by_score_changes_no_detection(name, options, seeded_model, exported):
    path = seeded_model(name).path
    files = [
        exported(path, size=seeded.SIZE, **options | {"conf": 0.2}, **target) for target in ({}, {"target": "cpu"})
    ]
    dense, sparse = (columns(Detector(file, conf=options.get("conf"))(IMAGE, "rgb")) for file in files)
    assert_same(dense, sparse, least=5 * (options.get("conf") != 1))


@pytest.mark.parametrize(
    ("image", "canvas"), [((100, 400), (64, 256)), ((500, 333), (256, 192)), ((1, 900), (32, 256))]
)
def test_an_image_is_padded_no_more_than_needed(image, canvas, exported):
    pixels = np.resize(make_scene((512, 912), 3).pixels[: image[0], : image[1]], (*image, 3))
    tight = Detector(exported(target="cpu", conf=0.05))
    assert tight.runner.prepare(pixels, "rgb").payload.shape[:2] == canvas
    expected = Detector(exported(size=canvas, conf=0.05))(pixels, "rgb")
    assert_same(columns(expected), columns(tight(pixels, "rgb")), least=int(image[0] > 1))  # one row shows nothing


@pytest.mark.parametrize(
    "options",
    [{"batch": 3}, {"batch": "dynamic", "nms": "static"}, {"nms": "none"}, {"input": "float", "nms": "static"}],
    ids=str,
)
def test_other_options_work_and_validate(options, exported, few_shapes):
    result = validate(CHECKPOINTS["fcos"], exported("fcos", target="cpu", **options), images=few_shapes)
    assert result.passed, result.verdict


def test_a_stream_on_several_workers_keeps_its_order(exported, shapes, monkeypatch):
    monkeypatch.setattr("detbake.deploy.backends.onnxruntime.runner.usable_cores", lambda: 3)
    with Detector(exported(target="cpu")) as detector:
        images = sorted(shapes.iterdir())
        assert detector.runner.streaming().depth == 6
        for path, found in zip(images, detector.stream(iter(images)), strict=True):
            assert found.source == str(path)
            assert_same(columns(detector(path)), columns(found))


def test_a_live_frame_is_answered_before_the_next_is_taken(exported, monkeypatch):
    monkeypatch.setattr("detbake.deploy.backends.onnxruntime.runner.usable_cores", lambda: 3)
    taken = []
    next(Detector(exported(target="cpu")).stream((taken.append(n) or IMAGE for n in range(9)), "rgb"))
    assert taken == [0]


def test_a_gate_that_shuts_out_good_cells_fails_the_check(monkeypatch, tmp_path):
    def plant(graph):
        (slack,) = graph.tensors()[THRESHOLD_NAME].outputs
        slack.inputs[1] = gs.Constant("planted", np.array(50, np.float32))

    plant_in_exports(monkeypatch, plant)
    with pytest.raises(CheckError, match="decode check failed"):
        export_onnx(CHECKPOINTS["retinanet"], tmp_path / "a.onnx", target="cpu")


@pytest.mark.parametrize("name", slow_except(["retinanet"], ["retinanet", "fcos", "v5-leaky", "v8"]))
def test_int8_runs_on_integer_kernels(name, seeded_model, exported, shapes, few_shapes, tmp_path):
    checkpoint = CHECKPOINTS.get(name) or seeded_model(name).path
    gate = {"calib": shapes} if name in CHECKPOINTS else {"calib": few_shapes, "min_agreement": 0, "size": seeded.SIZE}
    file = exported(checkpoint, target="cpu", precision="int8", **gate)
    graph = gs.import_onnx(read_artifact(file)[0])
    quantized = sum(node.op == "Conv" and not isinstance(node.inputs[1], gs.Constant) for node in graph.nodes)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    ort.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    assert (
        Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)["QLinearConv"] == quantized > 3
    )
    exact = ort.SessionOptions()
    exact.add_session_config_entry("session.x64quantprecision", "1")
    feed, cpu = {"images": make_scene(read_artifact(file)[1].size, 7).pixels[None]}, ["CPUExecutionProvider"]
    np.testing.assert_equal(*(ort.InferenceSession(file, each, cpu).run(None, feed) for each in (None, exact)))
    package_triton(file, tmp_path / "models")  # whose backend has no such setting
    if name in CHECKPOINTS:
        result = validate(checkpoint, file, images=shapes)
        assert result.passed, result.verdict


def test_build_refuses_it_with_the_command_that_makes_the_right_file(rtx, exported, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / CHECKPOINTS["retinanet"].name).symlink_to(CHECKPOINTS["retinanet"])
    done = run("build", exported(target="cpu"), "-o", "a.engine")
    assert done.exit_code == 2
    assert run(*shlex.split(done.stderr.partition("with: detbake ")[2])).exit_code == 0
    assert run("build", "gpu.onnx", "-o", "a.engine").exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"), [({"precision": "fp16"}, "fp32 or int8"), ({"nms": "plugin"}, "for TensorRT")]
)
def test_what_it_cannot_do_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_onnx(CHECKPOINTS["fcos"], tmp_path / "a.onnx", target="cpu", **options)
