"""What is done to activations and weights so that they use their 8 bits well, on small networks against PyTorch."""

import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from detbake.core.settings import Preprocess
from detbake.core.tensors import PIXELS
from detbake.export.precision.half import HalfPlan
from detbake.export.precision.int8 import symmetric_scales
from detbake.export.precision.int8.calibration import calibrate
from detbake.export.precision.int8.rules import check_quantization
from detbake.export.precision.int8.symmetric import TensorRtScheme
from detbake.export.precision.int8.unsigned import CpuScheme
from detbake.export.tracing import trace
from detbake.models.layers.blocks import Wired
from tests.support.nms import run_graph


def pixels(seed):
    return (np.random.default_rng(seed).integers(0, 256, (1, 3, 32, 32)) / 255).astype(np.float32)


class Images:
    """As much of `CalibrationImages` as a calibration needs."""

    def __init__(self, seeds=range(8)):
        self.seeds = seeds

    def __len__(self):
        return len(self.seeds)

    def halves(self):
        return Images(self.seeds[::2]), Images(self.seeds[1::2])

    def at_most(self, count):
        return Images(self.seeds[:count])

    def inputs(self, title):
        return map(pixels, self.seeds)


def decode_all(heads, size):
    rows = heads[0].flatten(2).mT
    return {"boxes": rows[..., :4], "scores": (rows[..., 4:] / 100).sigmoid()}


def unit(inputs, outputs, kernel=1, activation=nn.SiLU, spread=0):
    """Its outputs reach about 10, and with `spread` its channels differ by that many octaves."""
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2)
    conv.weight.data *= 8 * torch.logspace(0, -spread, outputs, 2).view(-1, 1, 1, 1)
    conv.bias.data.zero_()
    return nn.Sequential(conv, activation())


def reader(loudness, kernel=1):
    """A last convolution, to which every channel matters alike."""
    conv = nn.Conv2d(len(loudness), 8, kernel, padding=kernel // 2)
    conv.weight.data /= loudness.view(1, -1, 1, 1)
    return conv


def calibrated(module, scheme):
    graph = trace(module, {PIXELS: torch.from_numpy(pixels(0))}, ["y"], {}, 19)
    scheme = scheme(graph)
    return scheme, calibrate(scheme, SimpleNamespace(decode_all=decode_all, head_names=["y"], fields=()), Images())


def quantized(module, first_in_float=True):
    """The INT8 graph, and its error as a share of the output's spread on an image that it was not fitted to."""
    plan = HalfPlan(frozenset(), frozenset(), {})
    scheme, calibration = calibrated(module, lambda graph: TensorRtScheme(graph, plan, Preprocess()))
    firsts = [layer.name for layer in calibration.layers if layer.conv.inputs[0].name == PIXELS]
    graph = scheme.rewrite(calibration, firsts if first_in_float else ())
    check_quantization(graph, ())
    expected = module(torch.from_numpy(pixels(99))).detach().numpy()
    return graph, float((run_graph(graph, **{PIXELS: pixels(99)})[0] - expected).std() / expected.std((2, 3)).mean())


def added(graph):
    """Each operator that was put before a Q, with the one that it follows."""
    ours = [node for node in graph.nodes if node.name.startswith("int8/") and node.op in ("Mul", "Add")]
    return [(node.inputs[0].inputs[0].op, node.op) for node in ours]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_silu_before_a_pointwise_convolution_uses_the_negative_levels(monkeypatch):
    module = nn.Sequential(unit(3, 32, 3), reader(torch.ones(32)))
    monkeypatch.setattr(symmetric_scales, "_STRENGTHS", (0,))
    graph, error = quantized(module)
    assert added(graph) == [("Mul", "Add")]
    monkeypatch.setattr(symmetric_scales, "_WORTH_A_NUMBER", 1e9)
    assert error < 0.75 * quantized(module)[1]


@pytest.mark.parametrize(("activation", "kernel"), [(nn.SiLU, 3), (nn.ReLU, 1), (nn.LeakyReLU, 1), (nn.Identity, 1)])
def test_no_offset_where_it_would_be_wrong_or_undo_a_fusion(activation, kernel):
    graph, error = quantized(nn.Sequential(unit(3, 32, 3, activation), reader(torch.ones(32), kernel)))
    assert "Add" not in dict(added(graph)).values()
    assert error < 0.03


def test_an_image_loses_nothing_even_at_its_padded_border():
    conv = nn.Conv2d(3, 8, 3, 2, 1)
    conv.weight.data = torch.randint(-127, 128, (8, 3, 3, 3)) / 128
    conv.weight.data[:, 0, 0, 0] = 127 / 128  # so the weights lose nothing either
    assert quantized(nn.Sequential(conv), first_in_float=False)[1] < 0.001  # without the offset, 0.007


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.Identity])
@pytest.mark.parametrize("first_in_float", [True, False])
def test_equalisation_goes_into_the_convolution_before(activation, first_in_float):
    module = nn.Sequential(unit(3, 32, 3, activation, spread=6), reader(torch.logspace(0, -6, 32, 2), 3))
    graph, error = quantized(module, first_in_float)
    assert "Mul" not in dict(added(graph)).values()
    assert error < 0.04  # without equalisation, over 0.1


def test_a_concatenation_is_changed_in_its_parts_and_never_in_one_that_others_read():
    def wiring(m, x):
        shared = m.shared(x)
        return m.last(torch.cat([shared, m.quiet(x), m.next(shared)], 1))

    quiet, following = unit(3, 16, 3, spread=5), unit(16, 16, 3)
    following[0].weight.data /= 8
    loudness = torch.cat([torch.ones(16), torch.logspace(0, -5, 16, 2), torch.ones(16)])
    graph, error = quantized(Wired(wiring, shared=unit(3, 16, 3), quiet=quiet, next=following, last=reader(loudness)))
    concat = next(node for node in graph.nodes if node.op == "Concat")
    assert [reader.op for reader in concat.outputs[0].outputs] == ["QuantizeLinear"]
    assert [part.name.startswith("int8/") for part in concat.inputs] == [False, True, True]
    assert error < 0.04


@pytest.mark.parametrize("inputs", [3, 16])
def test_no_two_neighbouring_weights_for_the_cpu_can_overflow_16_bits(inputs):
    module = nn.Sequential(unit(3, inputs, 3), unit(inputs, 16, 3), reader(torch.ones(16)))
    module[1][0].weight.data.abs_()
    for weights in calibrated(module, CpuScheme)[1].weights.values():
        columns = weights.values.numpy().astype(int).transpose(0, 2, 3, 1).reshape(len(weights.steps), -1)
        sums = np.add.reduceat(columns, np.arange(0, columns.shape[1], 2), 1)
        assert 30_000 < 255 * max(np.abs(sums).max(), np.abs(columns).max()) < 2**15


COUNT_THREADS = """
import os, time, torch
from detbake.export.precision.sharing import yielding_threads
count = lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(2)
torch.ones(1 << 20)
before = count()
with yielding_threads():
    print(count() - before)
while count() > before:
    time.sleep(0.01)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_openmp_has_more_threads_than_cpus_only_during_a_calibration():
    added_threads = int(subprocess.check_output([sys.executable, "-c", COUNT_THREADS], timeout=120))
    assert added_threads == 2 * len(os.sched_getaffinity(0))
