"""Doing without copies of feature maps, by cutting up the weights around them."""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.units import (
    add_conv,
    find_units,
    geometry_of,
    has_fixed_weights,
    maker_of,
    take_over,
    weights_of,
)
from detbake.graph.builder import Builder


def split_weights(graph: gs.Graph) -> None:
    """A convolution whose output is only split by channel becomes one for each part."""
    for unit in find_units(graph):
        geometry, readers = geometry_of(unit.conv), unit.output.outputs
        if geometry["group"] > 1 or len(readers) != 1 or (readers[0].op, readers[0].attrs.get("axis")) != ("Split", 1):
            continue
        split, (weights, bias) = readers[0], weights_of(unit.conv)
        if len(split.inputs) < 2 or not isinstance(split.inputs[1], gs.Constant):
            continue
        parts = np.split(np.arange(len(bias)), split.inputs[1].values.cumsum()[:-1])
        for number, (rows, output) in enumerate(zip(parts, list(split.outputs), strict=True)):
            conv = add_conv(
                graph, f"{unit.conv.name}.{number}", unit.conv.inputs[0], weights[rows], bias[rows], **geometry
            )
            take_over(unit.activate(graph, conv, f".{number}"), output)


def convolve_before_upsampling(graph: gs.Graph) -> None:
    """A 1x1 convolution of an enlarged map beside others does that map's share first, at a fraction of its size."""
    b = Builder(graph, "coarse")
    for concat in [node for node in graph.nodes if node.op == "Concat" and node.attrs["axis"] == 1]:
        readers, resizes = list(concat.outputs[0].outputs), [maker_of(part, "Resize") for part in concat.inputs]
        if (
            len(resizes) != 2
            or sum(resize is not None for resize in resizes) != 1
            or not all(map(_is_pointwise, readers))
        ):
            continue
        side = 0 if resizes[0] is not None else 1
        resize, channels = resizes[side], _channels(concat.inputs[side], concat.inputs[1 - side], readers[0])
        if resize is None or channels is None or len(resize.inputs) != 3:  # sizes, unlike scales, name the channels
            continue
        for conv in readers:
            weights, bias = weights_of(conv)
            shares = np.split(weights, [channels if side == 0 else weights.shape[1] - channels], axis=1)
            coarse = add_conv(graph, f"{conv.name}.coarse", resize.inputs[0], shares[side], bias)
            fine = add_conv(graph, f"{conv.name}.fine", concat.inputs[1 - side], shares[1 - side], bias * 0)
            enlarged = b.op("Resize", coarse.outputs[0], *resize.inputs[1:], **resize.attrs)
            take_over(b.node("Add", (fine.outputs[0], enlarged), 1, {}), conv.outputs[0])


def _is_pointwise(node: gs.Node) -> bool:
    plain = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "group": 1}
    return has_fixed_weights(node) and node.inputs[1].values.shape[2:] == (1, 1) and geometry_of(node) == plain


def _channels(tensor: gs.Tensor, other: gs.Tensor, reader: gs.Node) -> int | None:
    """Of `tensor`, which `reader` takes together with `other`."""
    own, others = ((t.shape or [None] * 2)[1] for t in (tensor, other))
    return own if isinstance(own, int) else reader.inputs[1].shape[1] - others if isinstance(others, int) else None
