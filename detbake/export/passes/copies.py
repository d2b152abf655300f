"""Doing without copies of feature maps, by cutting up the weights around them."""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import FP32_WEIGHTS, Condition, graph_pass
from detbake.export.passes.units import (
    Unit,
    add_conv,
    find_units,
    geometry_of,
    has_fixed_weights,
    maker_of,
    take_over,
    weights_of,
)
from detbake.graph.builder import Builder


def _joins_channels(node: gs.Node) -> bool:
    return node.op == "Concat" and node.attrs["axis"] == 1


def _units_before_a_split(graph: gs.Graph) -> Iterator[tuple[Unit, gs.Node]]:
    for unit in find_units(graph):
        readers = [reader for reader in unit.output.outputs if not _joins_channels(reader)]
        if geometry_of(unit.conv)["group"] > 1 or len(readers) != 1 or unit.output in graph.outputs:
            continue
        split = readers[0]
        if (split.op, split.attrs.get("axis"), len(split.inputs)) == ("Split", 1, 2) and isinstance(
            split.inputs[1], gs.Constant
        ):
            yield unit, split


_SPLIT = Condition(
    "no convolution that is only split by channel",
    lambda graph: (unit.conv for unit, _ in _units_before_a_split(graph)),
)


@graph_pass(needs=[FP32_WEIGHTS], leaves=[_SPLIT])
def split_weights(graph: gs.Graph) -> None:
    """Replace each convolution whose output is only split by channel by one convolution for each part.

    A concatenation may read the whole output too, as onnxslim leaves it. It then takes the parts.
    """
    while found := list(_units_before_a_split(graph)):  # a part may be split again
        for unit, split in found:
            _split(graph, unit, split)
        graph.cleanup().toposort()


def _split(graph: gs.Graph, unit: Unit, split: gs.Node) -> None:
    geometry, (weights, bias) = geometry_of(unit.conv), weights_of(unit.conv)
    parts = np.split(np.arange(len(bias)), split.inputs[1].values.cumsum()[:-1])
    for concat in list(filter(_joins_channels, unit.output.outputs)):
        concat.inputs = [part for t in concat.inputs for part in (split.outputs if t is unit.output else [t])]
    for number, (rows, output) in enumerate(zip(parts, list(split.outputs), strict=True)):
        conv = add_conv(graph, f"{unit.conv.name}.{number}", unit.conv.inputs[0], weights[rows], bias[rows], **geometry)
        take_over(unit.activate(graph, conv, f".{number}"), output)


def _upsampled_concats(graph: gs.Graph) -> Iterator[tuple[gs.Node, gs.Node, int, int]]:
    """Each concatenation that only 1x1 convolutions read, with its Resize, that one's side, and its channels."""
    for concat in [node for node in graph.nodes if _joins_channels(node)]:
        readers, resizes = list(concat.outputs[0].outputs), [maker_of(part, "Resize") for part in concat.inputs]
        sides = [side for side, resize in enumerate(resizes) if resize is not None]
        if len(resizes) != 2 or len(sides) != 1 or not readers or not all(map(_is_pointwise, readers)):
            continue
        side, resize = sides[0], resizes[sides[0]]
        channels = _channels(concat.inputs[side], concat.inputs[1 - side], readers[0])
        if resize is not None and channels is not None and len(resize.inputs) == 3:  # with sizes it would name channels
            yield concat, resize, side, channels


_COARSE = Condition(
    "no 1x1 convolution of an upsampled concatenation", lambda graph: (found[0] for found in _upsampled_concats(graph))
)


@graph_pass(needs=[FP32_WEIGHTS], leaves=[_COARSE])
def convolve_before_upsampling(graph: gs.Graph) -> None:
    """Where a 1x1 convolution reads an upsampled map beside another, convolve that map before it is upsampled."""
    b = Builder(graph, "coarse")
    while found := next(_upsampled_concats(graph), None):  # one change can make another possible
        concat, resize, side, channels = found
        for conv in list(concat.outputs[0].outputs):
            weights, bias = weights_of(conv)
            shares = np.split(weights, [channels if side == 0 else weights.shape[1] - channels], axis=1)
            coarse = add_conv(graph, f"{conv.name}.coarse", resize.inputs[0], shares[side], bias)
            fine = add_conv(graph, f"{conv.name}.fine", concat.inputs[1 - side], shares[1 - side], bias * 0)
            enlarged = b.op("Resize", coarse.outputs[0], *resize.inputs[1:], **resize.attrs)
            take_over(b.node("Add", (fine.outputs[0], enlarged), 1, {}), conv.outputs[0])
        graph.cleanup().toposort()


def _is_pointwise(node: gs.Node) -> bool:
    plain = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "group": 1}
    return has_fixed_weights(node) and node.inputs[1].values.shape[2:] == (1, 1) and geometry_of(node) == plain


def _channels(tensor: gs.Tensor, other: gs.Tensor, reader: gs.Node) -> int | None:
    """Of `tensor`, which `reader` takes together with `other`."""
    own, others = ((t.shape or [None] * 2)[1] for t in (tensor, other))
    return own if isinstance(own, int) else reader.inputs[1].shape[1] - others if isinstance(others, int) else None
