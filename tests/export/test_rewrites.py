"""Each rewrite against PyTorch's run of the module that it was traced from."""

from collections import Counter
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
import pytest
import torch
from torch import nn

from detbake.core.settings import Preprocess
from detbake.core.tensors import PIXELS
from detbake.export.passes import rewrite
from detbake.export.passes.branches import merge_branches
from detbake.export.passes.copies import convolve_before_upsampling, split_weights
from detbake.export.passes.mish import vectorise_mish
from detbake.export.passes.stem import fold_focus, fold_normalisation
from detbake.export.tracing import trace
from detbake.graph.artifact import read_artifact
from detbake.images.letterbox import normalise
from detbake.models.layers.blocks import Wired, doubled, space_to_depth
from tests.support.matrix import slow_except
from tests.support.nms import run_graph

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 24, 40, 3), np.uint8)


def conv(inputs, outputs, kernel=1, stride=1, **options):
    return nn.Conv2d(inputs, outputs, kernel, stride, **({"padding": kernel // 2} | options))


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        values.data.uniform_(0.5, 2)
    return layer


def operators_after(change, module, rule=None):
    """Asserts that the rewritten graph still computes `module`, at a size other than the traced one."""
    graph = trace(module, {PIXELS: torch.zeros(1, 3, 8, 8)}, ["y"], {PIXELS: {0: "n", 2: "h", 3: "w"}}, 18)
    rewrite(graph, [change])
    expected = module(torch.from_numpy(normalise(IMAGES, rule or Preprocess()))).detach().numpy()
    (got,) = run_graph(graph, **{PIXELS: normalise(IMAGES, Preprocess(divisor=1 if rule else 255))})
    np.testing.assert_allclose(got, expected, rtol=0, atol=1e-5 * np.abs(expected).max())
    return Counter(node.op for node in graph.nodes)


@pytest.mark.parametrize(
    ("wiring", "convs"),
    [
        (lambda m, x: m.wide(x) + m.narrow(x) + m.norm(x), 1),
        (lambda m, x: m.wide(x) + m.narrow(x) * 0.7, 1),
        (lambda m, x: m.strided(x) + m.strided_narrow(x), 1),
        (lambda m, x: m.wide(x) + m.narrow(x.relu()), 2),
        (lambda m, x: m.dilated(x) + m.narrow(x), 2),
        (lambda m, x: (y := m.wide(x)) + m.narrow(x) + y.relu(), 2),
    ],
)
def test_branches_of_one_input_merge(wiring, convs):
    parts = {"wide": nn.Sequential(conv(3, 3, 3), norm(3)), "narrow": conv(3, 3), "norm": norm(3)}
    parts |= {
        "strided": conv(3, 4, 3, 2),
        "strided_narrow": conv(3, 4, 1, 2),
        "dilated": conv(3, 3, 3, padding=2, dilation=2),
    }
    operators = operators_after(merge_branches, Wired(wiring, **parts))
    assert (operators["Conv"], operators["BatchNormalization"]) == (convs, 0)


def other_order(x):
    return torch.cat([x[..., row::2, column::2] for row in (1, 0) for column in (0, 1)], 1)


@pytest.mark.parametrize(
    ("stack", "kernel", "stride"), [(space_to_depth, 3, 1), (other_order, 1, 1), (other_order, 3, 2)]
)
def test_focus_becomes_one_convolution(stack, kernel, stride):
    assert operators_after(fold_focus, Wired(lambda m, x: m.conv(stack(x)), conv=conv(12, 5, kernel, stride))) == {
        "Conv": 1
    }


def test_slices_that_are_not_focus_stay():
    module = Wired(
        lambda m, x: m.conv(torch.cat([x[..., n % 2 :: 2, n % 2 :: 2] for n in range(4)], 1)), conv=conv(12, 5)
    )
    assert operators_after(fold_focus, module)["Slice"]


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.LeakyReLU(0.1), nn.Identity()])
@pytest.mark.parametrize("whole_is", ["unused", "concatenated", "computed on"])
def test_a_split_moves_into_the_weights(activation, whole_is):
    def wiring(m, x):
        first, second = (whole := m.first(x)).split([2, 4], 1)
        rest = {"unused": [], "concatenated": [whole, whole], "computed on": [whole.exp()]}[whole_is]
        return torch.cat([m.second(second), first, *rest], 1)

    module = Wired(wiring, first=nn.Sequential(conv(3, 6, 3, 2), activation), second=conv(4, 4))
    assert operators_after(split_weights, module)["Split"] == (whole_is == "computed on")


@pytest.mark.parametrize(("order", "kernel"), [(1, 1), (-1, 1), (1, 3)])
def test_a_coarse_map_is_convolved_before_it_is_enlarged(order, kernel):
    def wiring(m, x):
        joined = torch.cat([doubled(m.down(x)), x][::order], 1)
        return m.first(joined).relu() * m.second(joined)

    module = Wired(wiring, down=nn.Sequential(conv(3, 5, 3, 2), nn.ReLU()), first=conv(8, 4), second=conv(8, 4, kernel))
    assert operators_after(convolve_before_upsampling, module)["Concat"] == (kernel > 1)


@pytest.mark.parametrize("gain", [1, 500])
def test_mish_needs_no_softplus(gain):
    module = Wired(lambda m, x: nn.functional.mish(m.conv(x) * gain), conv=conv(3, 8))
    assert not {"Softplus", "Mish"} & set(operators_after(vectorise_mish, module))


MEAN = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)


@pytest.mark.parametrize(
    ("rule", "before", "left"),
    [
        (Preprocess(), lambda x: x, set()),
        (Preprocess(color="bgr", divisor=1), lambda x: x, set()),
        (Preprocess(color="bgr", mean=(0.1, 0.5, 0.9), std=(1, 2, 3)), lambda x: x, {"Add"}),
        (Preprocess(), lambda x: (x - MEAN) / MEAN, {"Add"}),
        (Preprocess(color="bgr", mean=(0.1, 0.5, 0.9)), torch.tanh, {"Add", "Gather", "Mul", "Tanh"}),
    ],
)
def test_normalisation_folds_into_a_padded_convolution(rule, before, left):
    module = Wired(lambda m, x: m.conv(before(x)), conv=conv(3, 4, 3))
    assert set(operators_after(partial(fold_normalisation, rule=rule), module, rule)) == {"Conv", *left}


@pytest.mark.parametrize("name", slow_except(["v7", "11"], ["v5-old-blocks", "v7", "11", "x", "retinanet"]))
def test_a_static_export_holds_no_shape_arithmetic_or_needless_copy(name, seeded_model, exported):
    graph = gs.import_onnx(read_artifact(exported(seeded_model(name).path, size=(192, 256)))[0])
    assert not {"Shape", "Range", "ConstantOfShape"} & {node.op for node in graph.nodes}
    network = [node for node in graph.nodes if node.name.startswith("network/")]
    assert not [n.name for n in network if n.op == "Slice" or (n.op == "Split" and n.attrs["axis"] == 1)]
    assert name != "v7" or "BatchNormalization" not in {node.op for node in network}
