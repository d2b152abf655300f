"""Operators that the simulator does not know, or knows only in part."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from torch import nn

from detbake import CustomModel, Detector, Distances, Preprocess, export_onnx
from detbake.export.passes.padding import make_padding_explicit
from detbake.export.precision.simulator import Simulator, execute
from detbake.graph.artifact import OPSET, to_onnx
from detbake.graph.session import cpu_session
from detbake.images.scenes import make_scene

RANDOM = np.random.default_rng(0)
PIXELS = RANDOM.standard_normal((1, 4, 9, 10), np.float32)
WEIGHTS = RANDOM.standard_normal((4, 4, 3, 2), np.float32)
SCALES = np.float32([1, 1, 1.5, 2])


def single(op, constants, attributes):
    inputs = [gs.Variable.empty() if v is None else gs.Constant(f"c{n}", np.array(v)) for n, v in enumerate(constants)]
    pixels, output = gs.Variable("pixels", np.float32, PIXELS.shape), gs.Variable("output", np.float32)
    return gs.Graph(
        [gs.Node(op, "node", dict(attributes), [pixels, *inputs], [output])], [pixels], [output], opset=OPSET
    )


def on_onnxruntime(graph):
    return cpu_session(to_onnx(graph).SerializeToString()).run(None, {"pixels": PIXELS})[0]


@pytest.mark.parametrize(
    ("op", "constants", "attributes"),
    [
        ("Resize", [None, SCALES], {"mode": "nearest", "nearest_mode": "ceil"}),
        ("Resize", [None, SCALES], {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}),
        ("Resize", [None, SCALES], {"mode": "cubic", "cubic_coeff_a": -0.5}),
        ("Pad", [[0, 0, 1, 2, 0, 0, 2, 1]], {"mode": "reflect"}),
        ("Pad", [[1, 2], None, [2]], {}),
        ("Conv", [WEIGHTS], {"auto_pad": "SAME_LOWER"}),
        ("ConvTranspose", [WEIGHTS], {"pads": [0, 1, 1, 0]}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "pads": [0, 0, 1, 1]}),
        ("MaxPool", [], {"kernel_shape": [2, 2], "auto_pad": "SAME_UPPER"}),
        ("Slice", [[-1], [-99], [3], [-1]], {}),
        ("ReduceSum", [], {"noop_with_empty_axes": 1}),
        ("DepthToSpace", [], {"blocksize": 2}),
    ],
)
def test_no_attribute_is_ignored(op, constants, attributes):
    graph = single(op, constants, attributes)
    np.testing.assert_allclose(Simulator(graph).run(PIXELS, execute)[0].cpu(), on_onnxruntime(graph), atol=1e-5)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_automatic_padding_becomes_numbers(mode, stride):
    graph = single("Conv", [WEIGHTS], {"auto_pad": mode, "strides": [stride] * 2})
    expected = on_onnxruntime(graph)
    make_padding_explicit(graph)
    assert "auto_pad" not in graph.nodes[0].attrs
    np.testing.assert_allclose(on_onnxruntime(graph), expected, atol=1e-5)


def test_an_unknown_operator_passes_on_a_gradient_of_the_right_size():
    pixels = torch.tensor(PIXELS, requires_grad=True)
    (Simulator(single("Sin", [], {})).run(pixels, execute)[0].sum() * 3).backward()
    assert float(pixels.grad.norm()) == pytest.approx(np.linalg.norm(3 * np.cos(PIXELS)), rel=0.02)


@torch.jit.script
def branching(x):
    return x.tanh() if bool(x.mean() > -100) else x * 2


class Unusual(nn.Module):
    def __init__(self, branches):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.branches = nn.Conv2d(3, 32, 8, 8), branches
        self.middle = nn.Sequential(
            nn.PixelShuffle(2), nn.Conv2d(8, 32, 3, 2, 1, padding_mode="reflect"), nn.Conv2d(32, 32, 2, padding="same")
        )
        self.gate, self.after_gate = nn.Conv2d(32, 1, 1), nn.Conv2d(1, 32, 1)
        self.mixer, self.head = nn.Conv2d(32, 32, 3, 1, 1), nn.Conv2d(32, 6, 1)

    def forward(self, x):
        x = self.middle(self.stem(x)).sin()
        x = self.mixer(branching(x) if self.branches else x)
        x = x + 0.01 * self.after_gate((self.gate(x) > 0).float())  # no gradient reaches the gate
        return self.head(x.flip(1).cumsum(1).atan()) + 0.5


@pytest.mark.parametrize(
    ("precision", "target", "branches"),
    [("fp16", "tensorrt", False), ("fp16", "tensorrt", True), ("int8", "tensorrt", False), ("int8", "cpu", False)],
)
def test_unknown_operators_stay_in_float(precision, target, branches, shapes, tmp_path):
    network, image = Unusual(branches), make_scene((64, 64), 0).pixels
    options = {"calib": shapes, "min_agreement": 0} if precision == "int8" else {}
    model = CustomModel(network, 64, Preprocess(), Distances())
    metadata = export_onnx(model, tmp_path / "a.onnx", precision=precision, target=target, **options)
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "a.onnx")))
    assert [node.inputs[0].dtype for node in graph.nodes if node.op in ("Sin", "Atan")] == [np.float32] * 2
    if precision == "int8":
        assert metadata.quantization.int8_share > 0.5
    else:
        assert {node.inputs[1].dtype for node in graph.nodes if node.op == "Conv"} == {np.dtype(np.float16)}
    best = network(torch.from_numpy(image).permute(2, 0, 1)[None] / 255)[0, 4:].max().sigmoid().item()
    found = Detector(tmp_path / "a.onnx")(image, "rgb")
    assert found.scores[0] == pytest.approx(best, abs=0.001 if precision == "fp16" else 0.01)
