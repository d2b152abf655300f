"""Placement, gates and errors, on the demo and on seeded models. Accuracy on trained ones is in test_real_models.py."""

import shutil
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from PIL import Image

from detbake import CheckError, Detector, InputError, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.evaluation.metrics.fidelity import measure_fidelity
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.export.precision.int8 import quantize, symmetric
from detbake.export.precision.int8.layout import count_boundaries, find_layers, scale_groups
from detbake.export.precision.int8.rounding import round_weights
from detbake.export.precision.int8.rules import check_quantization
from detbake.export.precision.int8.statistics import Statistics
from detbake.export.precision.simulator import execute
from detbake.graph.artifact import read_artifact
from detbake.graph.builder import Builder
from detbake.images.scenes import make_scene
from tests.support import seeded
from tests.support.commands import run, run_fresh

FCOS = CHECKPOINTS["fcos"]


@pytest.fixture
def int8(exported, shapes):
    return exported("fcos", precision="int8", calib=shapes, conf=0.5)


@pytest.fixture
def few(shapes, tmp_path):
    (tmp_path / "few").mkdir()
    for path in sorted(shapes.iterdir())[:12]:
        shutil.copy(path, tmp_path / "few")
    return tmp_path / "few"


def maker(tensor):
    return tensor.inputs[0].op if tensor.inputs else None


def test_the_demo_keeps_its_accuracy_on_new_images(int8, exported):
    images = [make_scene((480, 640), seed).pixels for seed in range(30)]
    expected, found = (list(Detector(path, conf=0.001).stream(images, "rgb")) for path in (exported("fcos"), int8))
    fidelity = measure_fidelity(expected, found, 0.5)
    assert fidelity.agreement > 90
    assert abs(fidelity.score_drift) < 0.01


def test_the_report_describes_the_graph(int8):
    model, metadata = read_artifact(int8)
    onnx.checker.check_model(model, full_check=True)
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(model, data_prop=True))
    convs = [node for node in graph.nodes if node.op == "Conv"]
    work = {conv.name: np.prod(conv.outputs[0].shape) * np.prod(conv.inputs[1].shape[1:]) for conv in convs}
    quantized = [conv.name for conv in convs if maker(conv.inputs[0]) == "DequantizeLinear"]
    report = metadata.quantization
    assert report.int8_share == pytest.approx(sum(work[name] for name in quantized) / sum(work.values()), abs=1e-3)
    assert report.int8_share >= 0.9
    assert len(report.float_layers) == len(convs) - len(quantized)
    assert (report.photos, report.fidelity.photos) == (18, 6)
    assert {conv.inputs[1].dtype for conv in convs} == {np.dtype(np.float16)}
    assert model.opset_import[0].version == 19


@pytest.mark.slow
def test_a_larger_share_can_be_asked_for(exported, few_shapes):
    file = exported("fcos", precision="int8", calib=few_shapes, min_int8=100, min_agreement=0)
    report = read_artifact(file)[1].quantization
    assert (report.int8_share, report.float_layers, report.boundaries) == (1, (), 0)


@pytest.mark.gpu
def test_calibration_on_a_gpu(shapes, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU that torch can use")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    metadata = export_onnx(FCOS, tmp_path / "a.onnx", precision="int8", calib=shapes, conf=0.5)
    assert torch.cuda.max_memory_allocated() > before
    assert metadata.quantization.int8_share >= 0.9


@pytest.mark.slow
def test_it_is_repeatable(int8, shapes, tmp_path):
    done = run_fresh(
        "export", FCOS, "-o", tmp_path / "again.onnx", "--precision", "int8", "--calib", shapes, "--conf", 0.5
    )
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "again.onnx").read_bytes() == int8.read_bytes()


@pytest.mark.parametrize("name", ["11", "x-one-class"])
@pytest.mark.slow
def test_dynamic_shapes(name, true_batches, seeded_model, few, exported):
    options = {"precision": "int8", "calib": few, "min_agreement": 0, "size": seeded.SIZE, "conf": 0.1}
    path = exported(seeded_model(name).path, batch="dynamic", dynamic_size=True, **options)
    images = sorted(few.iterdir())[:3]
    assert all(map(len, Detector(path, size=320, batch=3).stream(images)))


@pytest.mark.slow
def test_an_unmet_budget_fails_and_writes_nothing(few, tmp_path, monkeypatch):
    honest = symmetric._quantize
    monkeypatch.setattr(
        symmetric, "_quantize", lambda b, x, by, *rest: honest(b, x, replace(by, step=by.step * 100), *rest)
    )
    result = run("export", FCOS, "-o", tmp_path / "a.onnx", "--precision", "int8", "--calib", few)
    assert result.exit_code == 1
    assert all(text in result.stderr for text in ("agreement is under 90", "The best try had", "/Conv"))
    assert not (tmp_path / "a.onnx").exists()


@pytest.mark.slow
def test_sunken_scores_fail_although_the_ranking_holds(few, tmp_path, monkeypatch):
    monkeypatch.setattr(quantize, "confidence_shift", lambda *_: -1.5)
    with pytest.raises(CheckError, match="scores drift") as failure:
        export_onnx(FCOS, tmp_path / "a.onnx", precision="int8", calib=few, conf=0.7, min_agreement=80)
    assert "recall at the threshold" in str(failure.value)
    assert "agreement is under" not in str(failure.value)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("missing", "does not exist"),
        ("empty", "holds no images"),
        ("three", "at least 8 .* got 3"),
        ("blank", "finds nothing"),
        ("unreadable", "cannot decode .*05.png"),
        ("fraction", "scale to 100"),
    ],
)
def test_unusable_calibration(case, message, few, tmp_path):
    paths = sorted(few.iterdir())
    for path in {"empty": paths, "three": paths[3:]}.get(case, ()):
        path.unlink()
    for path in paths if case == "blank" else ():
        Image.new("RGB", (256, 256), "black").save(path)
    if case == "unreadable":
        paths[5].write_text("not an image")
    options = {
        "calib": tmp_path / "absent" if case == "missing" else few,
        "min_agreement": 0.9 if case == "fraction" else 90,
    }
    with pytest.raises(InputError, match=message):
        export_onnx(FCOS, tmp_path / "a.onnx", precision="int8", conf=0.5, **options)


def test_judging_images_are_never_fitted(shapes, exported):
    fitting, held_out = CalibrationImages.find(shapes, read_artifact(exported())[1]).split(8)
    assert sorted([*fitting.paths, *held_out.paths]) == sorted(shapes.iterdir())
    assert len(held_out) == 6


def first(graph, op, where=lambda node: True):
    return next(node for node in graph.nodes if node.op == op and where(node))


def quantized_conv(graph):
    return first(graph, "Conv", lambda node: maker(node.inputs[1]) == "DequantizeLinear")


def set_input(node, index, value):
    node.inputs[index] = value if isinstance(value, gs.Tensor) else gs.Constant("planted", np.asarray(value))


def add_pair(graph, node, index):
    b, step, zero = Builder(graph, "planted"), np.float16(0.1), np.int8(0)
    node.inputs[index] = b.op("DequantizeLinear", b.op("QuantizeLinear", node.inputs[index], step, zero), step, zero)


def quantize_both_sides(graph):
    add = first(graph, "Add", lambda node: "DequantizeLinear" in map(maker, node.inputs))
    add_pair(graph, add, [maker(tensor) for tensor in add.inputs].index("Conv"))


BREACHES = {
    "not symmetric": lambda g: set_input(first(g, "QuantizeLinear"), 2, np.int8(3)),
    "not a positive number": lambda g: set_input(first(g, "QuantizeLinear"), 1, np.float16(0)),
    "same scale": lambda g: set_input(first(g, "QuantizeLinear"), 1, np.float16(7)),
    "more than one scale": lambda g: set_input(first(g, "QuantizeLinear"), 1, np.ones(3, np.float16)),
    "each output channel": lambda g: quantized_conv(g).inputs[1].inputs[0].attrs.update(axis=1),
    "only one of": lambda g: set_input(quantized_conv(g), 1, np.zeros(1, np.float16)),
    "quantized bias": lambda g: set_input(quantized_conv(g), 2, quantized_conv(g).inputs[1]),
    "both inputs": quantize_both_sides,
    "inside decode": lambda g: add_pair(g, first(g, "Sigmoid", lambda node: node.name.startswith("decode")), 0),
}


@pytest.mark.parametrize("breach", BREACHES)
def test_the_graph_check_holds_each_rule(breach, int8):
    graph = gs.import_onnx(onnx.load(int8))
    heads = [name for name in graph.tensors() if name.startswith("head")]
    check_quantization(graph, heads)
    BREACHES[breach](graph)
    with pytest.raises(CheckError, match=breach):
        check_quantization(graph.toposort(), heads)


def test_residuals_concats_and_boundaries_are_found_by_structure():
    graph = gs.Graph(inputs=[gs.Variable("x", np.float32)])
    b = Builder(graph, "n")

    def conv(x, inputs=4):
        y = b.op("Conv", x, np.zeros((4, inputs, 1, 1)))
        return b.op("Mul", y, b.op("Sigmoid", y))

    skip = conv(graph.inputs[0])
    inner = conv(skip)
    joined = b.op("Concat", skip, b.op("Add", skip, conv(inner)), axis=1)
    graph.outputs = [conv(joined, 8)]
    layers = find_layers(graph)
    assert [[node.inputs[index] for node, index in layer.reads] for layer in layers[1:]] == [
        [skip],
        [inner, skip],
        [joined],
    ]
    assert scale_groups(graph, [skip.name, inner.name, joined.name]) == [[skip.name, joined.name], [inner.name]]
    names = [layer.name for layer in layers]
    assert [count_boundaries(layers, floats) for floats in ((), names[:1], names[1:2], names)] == [0, 1, 2, 0]


@pytest.mark.parametrize(
    "attributes", [{"pads": [1] * 4}, {"group": 8, "strides": [2, 2]}, {"group": 2, "dilations": [2, 2]}]
)
def test_rounding_beats_nearest_on_smooth_inputs(attributes):
    torch.manual_seed(0)
    weights = torch.randn(16, 8 // attributes.get("group", 1), 3, 3)
    graph = gs.Graph(inputs=[gs.Variable("x", np.float32)])
    graph.outputs = [Builder(graph, "n").op("Conv", graph.inputs[0], weights.numpy(), **attributes)]
    (layer,), statistics = find_layers(graph), Statistics()
    *fitted, unseen = torch.nn.functional.interpolate(torch.randn(9, 8, 6, 6), 48, mode="bilinear").split(1)
    for inputs in fitted:
        statistics.on_output(layer, inputs, None, torch.ones_like(execute(layer.conv, [inputs, weights])[0]))
    rounded = round_weights(layer, statistics.moments[layer.name], None)
    steps = rounded.steps.view(-1, 1, 1, 1)
    ours, nearest = (
        execute(layer.conv, [unseen, candidate - weights])[0].std()
        for candidate in (rounded.dequantize(), (weights / steps).round() * steps)
    )
    assert ours < 0.7 * nearest
