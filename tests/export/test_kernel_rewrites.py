"""The rewrites for TensorRT: each against PyTorch's run of its module, and against the plan that RTX builds."""

from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from detbake.core.tensors import PIXELS
from detbake.export.passes import rewrite, siblings
from detbake.export.passes.fusing import join_pools_at_once, keep_small_convolutions, standardise_attention
from detbake.export.passes.masks import masked_tensors, narrow_masks
from detbake.export.passes.siblings import merge_heads, merge_siblings
from detbake.export.precision.half import plan_half, to_half
from detbake.export.tracing import trace
from detbake.graph.artifact import to_onnx
from detbake.models.layers.blocks import Wired, chain
from tests.support.nms import run_graph

X = torch.randn(1, 32, 16, 16, generator=torch.Generator().manual_seed(0))


def unit(inputs, outputs, kernel=1, activation=None, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, **options)
    return nn.Sequential(conv, nn.SiLU() if activation is None else activation)


def network(wiring, **parts):
    """Between two convolutions, so that a plan has no kernels for the layout of its own ends there."""
    return nn.Sequential(unit(32, 32, 3), Wired(wiring, **parts))


def csp(depth=1, second=None, inner=None, between=lambda x: x):
    def wiring(m, x):
        worked = between(m.first(x))
        for step in m.steps:
            worked = worked + step(worked)
        return m.tail(m.last(torch.cat([worked, m.second(x)], 1)))

    steps = nn.ModuleList(nn.Sequential(inner or unit(16, 16, 3), unit(16, 16)) for _ in range(depth))
    first = unit(32, 16, activation=nn.LeakyReLU(0.1) if second else None)
    return network(wiring, first=first, second=second or unit(32, 16), steps=steps, last=unit(32, 32), tail=unit(32, 8))


def heads():
    convs = nn.ModuleList(nn.Conv2d(32, width, 1) for width in (12, 21, 3))
    return network(lambda m, x: [conv(x) for conv in m.convs], convs=convs)


def attention(key_width, scale_first):
    def wiring(m, x):
        queries, keys, values = m.qkv(x).reshape(1, 2, -1, 256).split([key_width, key_width, 64], 2)
        logits = (queries * 0.2).transpose(2, 3) @ keys if scale_first else (queries.transpose(2, 3) @ keys) * 0.2
        return m.last((values @ logits.softmax(-1).transpose(2, 3)).reshape(1, 128, 16, 16))

    return network(wiring, qkv=nn.Conv2d(32, 4 * key_width + 128, 1), last=unit(128, 8))


def pyramid():
    return network(lambda m, x: m.last(torch.cat(chain(x, [nn.MaxPool2d(5, 1, 2)] * 3), 1)), last=unit(128, 8))


def wide():
    def wiring(m, x):
        return m.last(m.product(torch.cat([m.first(x), m.second(x)], 1)))

    return network(wiring, first=unit(32, 128), second=unit(32, 128, 3), product=unit(256, 256), last=unit(256, 8, 3))


def graphs(module, change):
    """Before and after. Asserts that the second still computes `module`."""
    expected = module(X)
    expected = expected if isinstance(expected, list) else [expected]
    before = trace(module, {PIXELS: X}, [f"y{n}" for n in range(len(expected))], {}, 18)
    after = rewrite(before.copy(), [change])
    for got, wanted in zip(run_graph(after, **{PIXELS: X.numpy()}), expected, strict=True):
        np.testing.assert_allclose(got, wanted.detach(), rtol=0, atol=1e-5 * float(wanted.detach().abs().max()))
    return before, after


def convs_saved(module, change=merge_siblings):
    before, after = (Counter(node.op for node in graph.nodes) for graph in graphs(module, change))
    return before["Conv"] - after["Conv"]


@pytest.mark.parametrize("depth", [0, 1, 3])
def test_siblings_merge_through_residuals_and_concatenations(depth):
    assert convs_saved(csp(depth)) == 1


@pytest.mark.parametrize(
    ("module", "saved"),
    [
        (csp(second=unit(32, 16, activation=nn.LeakyReLU(0.1))), 1),
        (csp(second=unit(32, 16, activation=nn.LeakyReLU(0.2))), 0),
        (csp(second=unit(32, 16, 3, nn.LeakyReLU(0.1))), 0),
        (csp(inner=unit(16, 16, 3, groups=16)), 0),
        (csp(between=nn.MaxPool2d(3, 1, 1)), 0),
        (csp(between=lambda x: x + torch.ones(1, 16, 16, 16).cumsum(1)), 0),
    ],
    ids=["alike", "other slope", "other kernel", "depthwise reader", "pooled", "constant added"],
)
def test_only_alike_siblings_that_lead_to_plain_convolutions_merge(module, saved):
    assert convs_saved(module) == saved


@pytest.mark.parametrize(("spare", "saved"), [(0, 1), (-1, 0)])
def test_siblings_stay_apart_where_merging_wastes_too_much(spare, saved, monkeypatch):
    reads_16_more = 16 * 16 * 3 * 3 * 256 + 16 * 32 * 256  # the step's first convolution, and the last one
    monkeypatch.setattr(siblings, "KERNEL_COST", reads_16_more + spare)
    assert convs_saved(csp()) == saved


def test_heads_of_one_map_merge():
    assert convs_saved(heads(), merge_heads) == 2


@pytest.mark.parametrize("hidden", [-1e9, -np.inf])
def test_only_a_mask_before_a_softmax_is_narrowed(hidden):
    before, after = graphs(network(lambda m, x: x.masked_fill(x < -0.1, hidden).softmax(1)), narrow_masks)
    assert masked_tensors(before)
    (where,) = (node for node in after.nodes if node.op == "Where")
    assert where.inputs[1].values == -3e4
    assert not plan_half(after, [X.numpy()]).fragile
    _, pooled = graphs(network(lambda m, x: x.masked_fill(x < -0.1, hidden).amax(1, True)), narrow_masks)
    assert plan_half(pooled, [X.numpy()]).fragile


@pytest.mark.parametrize(
    ("module", "change", "saved"),
    [
        (csp(2), merge_siblings, 1),
        (heads(), merge_heads, 2),
        (attention(32, True), standardise_attention, 2),
        (attention(64, False), standardise_attention, 2),
        (pyramid(), join_pools_at_once, 3),
        (wide(), keep_small_convolutions, 1),
    ],
    ids=["siblings", "heads", "narrow keys", "scaled logits", "pools", "small convolution"],
)
def test_the_plan_has_fewer_kernels(module, change, saved, rtx):
    from rtx_plan import plan_kernels

    halves = (to_half(graph, plan_half(graph, [X.numpy()])) for graph in graphs(module, change))
    before, after = (len(plan_kernels(to_onnx(graph).SerializeToString())) for graph in halves)
    assert before - after >= saved
