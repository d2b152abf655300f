"""Arithmetic on a tensor before its Q, put where it costs no kernel: right after the activation that makes it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.units import is_variable, maker_of
from detbake.export.precision.int8.layout import MOVES_VALUES
from detbake.graph.builder import Builder

GAINED = ".gained"
"""Ends the name of a map whose channels are those of the FP32 network's, each times a gain."""
_SILU_FLOOR, _HARD_SWISH_FLOOR = -0.2785, -0.375
_COMMUTES_WITH_GAIN = ("Relu", "LeakyRelu")


def own_channels(tensor: gs.Tensor, count: int) -> tuple[np.ndarray, float]:
    """bool [count], the channels that their makers compute for `tensor` alone, and a value that none goes below."""
    own, floors = np.zeros(count, bool), []
    if not any(reader.op in MOVES_VALUES for reader in tensor.outputs):
        for part, channels in _parts(tensor):
            if not is_copy(part) and (part is tensor or len(part.outputs) == 1):
                own[channels] = True
                floors.append(floor_of(part))
    return own, min(floors, default=-math.inf)


def is_copy(tensor: gs.Tensor) -> bool:
    """Whether it only holds the values of other tensors, so that TensorRT quantizes those in its place."""
    return any(maker.op in MOVES_VALUES for maker in tensor.inputs)


def floor_of(tensor: gs.Tensor) -> float:
    """A value that `tensor` cannot go below, whatever the image, or else minus infinity.

    ReLU counts as having none: TensorRT builds it into a convolution, which further arithmetic might undo.
    """
    for maker in tensor.inputs:
        if maker.op == "HardSwish":
            return _HARD_SWISH_FLOOR
        if maker.op == "Mul" and any(_is_sigmoid_of(*pair) for pair in (maker.inputs, maker.inputs[::-1])):
            return _SILU_FLOOR
        if maker.op == "Add":
            return sum(map(floor_of, maker.inputs))
        if maker.op in ("Concat", "Max"):
            return min(map(floor_of, maker.inputs))
        if maker.op in ("MaxPool", "Split", "Slice"):
            return floor_of(maker.inputs[0])
    return -math.inf


def _is_sigmoid_of(gate: gs.Tensor, value: gs.Tensor) -> bool:
    return (sigmoid := maker_of(gate, "Sigmoid")) is not None and sigmoid.inputs[0] is value


def _parts(tensor: gs.Tensor) -> Iterator[tuple[gs.Tensor, slice]]:
    """The maps that it concatenates, each with its channels; or else itself."""
    concat = maker_of(tensor, "Concat")
    widths: list[Any] = [
        part.shape[1] if len(part.shape or ()) == 4 else None for part in (concat.inputs if concat else ())
    ]
    if concat is None or concat.attrs["axis"] != 1 or not all(isinstance(width, int) for width in widths):
        yield tensor, slice(None)
    else:
        stops = np.cumsum(widths)
        yield from zip(concat.inputs, map(slice, stops - widths, stops), strict=True)


def add_epilogue(
    b: Builder, tensor: gs.Tensor, gains: np.ndarray, offsets: np.ndarray, layout: tuple[int, ...], by_part: bool
) -> gs.Tensor:
    """`tensor * gains - offsets`, for [C] of each, whose axis is the -1 of `layout`.

    With `by_part`, a concatenation is made again from its changed parts.
    """
    parts = list(_parts(tensor)) if by_part else [(tensor, slice(None))]
    changed = []
    for part, channels in parts:
        for kind, values, neutral in (("Mul", gains[channels], 1), ("Add", -offsets[channels], 0)):
            if (values != neutral).any():
                operand = values.reshape(layout) if np.ptp(values) else values[0]
                part = b.op(kind, part, np.asarray(operand, tensor.dtype))
        changed.append(part)
    if all(new is old for new, (old, _) in zip(changed, parts, strict=True)):
        return tensor
    return changed[0] if len(changed) == 1 else b.op("Concat", *changed, axis=1)


def fold_gains(graph: gs.Graph, scope: str) -> None:
    """Move each Mul of `scope` into the convolution before it, where the activation between allows that."""
    for mul in [node for node in graph.nodes if node.op == "Mul" and node.name.startswith(f"{scope}/")]:
        chain = [mul.inputs[0]]
        if chain[0].inputs and chain[0].inputs[0].op in _COMMUTES_WITH_GAIN:
            chain.append(chain[0].inputs[0].inputs[0])
        conv = maker_of(chain[-1], "Conv")
        if conv is None or any(len(tensor.outputs) > 1 or tensor in graph.outputs for tensor in chain):
            continue
        dequantize = maker_of(conv.inputs[1], "DequantizeLinear")
        # An INT8 layer's weights are scaled through their steps.
        places = [(dequantize or conv, 1), *((conv, index) for index in range(2, len(conv.inputs)))]
        if mul.inputs[1].values.ndim == 1 or any(is_variable(node.inputs[index]) for node, index in places):
            continue
        for node, index in places:
            values = node.inputs[index].values
            scaled = values * mul.inputs[1].values.reshape(-1, *[1] * (values.ndim - 1))
            node.inputs[index] = gs.Constant(f"{node.name}.gained{index}", scaled)
        for tensor in chain:
            tensor.name += GAINED
        for reader in list(mul.outputs[0].outputs):
            reader.inputs[reader.inputs.index(mul.outputs[0])] = mul.inputs[0]
