"""Folding what comes before the first convolution into its weights."""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import Preprocess
from detbake.export.passes.contract import FP32_WEIGHTS, Condition, graph_pass
from detbake.export.passes.units import (
    add_conv,
    geometry_of,
    has_fixed_weights,
    keeps_centered,
    maker_of,
    take_over,
    weights_of,
)
from detbake.graph.builder import Builder

_ARITHMETIC = {
    "Mul": lambda gain, shift, value: (gain * value, shift * value),
    "Div": lambda gain, shift, value: (gain / value, shift / value),
    "Sub": lambda gain, shift, value: (gain, shift - value),
    "Add": lambda gain, shift, value: (gain, shift + value),
}
"""What each does to `x * gain + shift`."""


def _focus_convs(graph: gs.Graph) -> Iterator[tuple[gs.Node, gs.Tensor, tuple[tuple[int, ...], ...]]]:
    """Each convolution of stacked 2x2 patches, with the map that they come from and the order of their corners."""
    for conv in [node for node in graph.nodes if has_fixed_weights(node) and keeps_centered(node)]:
        concat = maker_of(conv.inputs[0], "Concat")
        if concat is None or concat.attrs["axis"] != 1 or geometry_of(conv)["group"] > 1:
            continue
        sources, corners = zip(*map(_every_other, concat.inputs), strict=True)
        if sorted(corners) == [(0, 0), (0, 1), (1, 0), (1, 1)] and all(source is sources[0] for source in sources):
            yield conv, sources[0], corners


_FOLDED = Condition("no convolution of stacked 2x2 patches", lambda graph: (found[0] for found in _focus_convs(graph)))
_RGB_INPUT = Condition(
    "an input [B, 3, H, W]", lambda graph: (t for t in graph.inputs[:1] if len(t.shape or ()) != 4 or t.shape[1] != 3)
)


@graph_pass(needs=[FP32_WEIGHTS], leaves=[_FOLDED])
def fold_focus(graph: gs.Graph) -> None:
    """Replace stacking every 2x2 patch and convolving by one convolution of twice the size and stride."""
    for conv, source, corners in _focus_convs(graph):
        weights, bias = weights_of(conv)
        outputs, inputs, height, width = weights.shape
        wide = np.zeros((outputs, inputs // 4, 2 * height, 2 * width), np.float32)
        for (row, column), part in zip(corners, np.split(weights, 4, axis=1), strict=True):
            wide[..., row::2, column::2] = part
        doubled = {name: [2 * n for n in geometry_of(conv)[name]] for name in ("strides", "pads")}
        take_over(add_conv(graph, f"{conv.name}.focus", source, wide, bias, **doubled), conv.outputs[0])


def _every_other(tensor: gs.Tensor) -> tuple[gs.Tensor, tuple[int, ...]]:
    """The map of which `tensor` is every other row and column, and the first of each; -1 where it is not."""
    corner = {2: -1, 3: -1}
    while (node := maker_of(tensor, "Slice")) is not None:
        if len(node.inputs) < 5 or not all(isinstance(operand, gs.Constant) for operand in node.inputs[1:]):
            break
        cuts = list(zip(*(operand.values.tolist() for operand in node.inputs[1:]), strict=True))
        if not all(step == 2 and end > 1 << 30 and corner.get(axis % 4) == -1 for _, end, axis, step in cuts):
            break
        corner |= {axis % 4: start for start, _, axis, _ in cuts}
        tensor = node.inputs[0]
    return tensor, tuple(corner.values())


@graph_pass(needs=[FP32_WEIGHTS, _RGB_INPUT], leaves=[FP32_WEIGHTS])
def fold_normalisation(graph: gs.Graph, rule: Preprocess) -> None:
    """Make the network take RGB from 0 to 255, in place of what `rule` makes of it.

    The mean stays a subtraction: the convolution pads with zeros, which must go on standing for the mean.
    """
    gain = 1 / (rule.divisor * np.array(rule.std))
    shift, tensor = -np.array(rule.mean) / rule.std, graph.inputs[0]
    while len(readers := _value_readers(tensor)) == 1 and readers[0].op in _ARITHMETIC:
        operand = readers[0].inputs[1]
        is_by_channel = isinstance(operand, gs.Constant) and (
            operand.values.size == 1 or operand.values.shape[-3:] == (3, 1, 1)
        )
        if not is_by_channel or not operand.values.all():
            break
        gain, shift = _ARITHMETIC[readers[0].op](gain, shift, operand.values.ravel())
        tensor = readers[0].outputs[0]

    b, pixels, order = Builder(graph, "pixels"), graph.inputs[0], [2, 1, 0] if rule.color == "bgr" else [0, 1, 2]
    if shift.any():
        pixels = b.op("Add", pixels, (shift / gain)[order].reshape(1, 3, 1, 1))
    for node in readers:
        if has_fixed_weights(node) and geometry_of(node)["group"] == 1:
            weights = (node.inputs[1].values * gain.reshape(3, 1, 1))[:, order].astype(np.float32, order="C")
            node.inputs = [pixels, gs.Constant(f"{node.name}.folded", weights), *node.inputs[2:]]
        else:
            normalised = b.op("Mul", b.op("Gather", pixels, order, axis=1), gain.reshape(1, 3, 1, 1))
            node.inputs = [normalised if operand is tensor else operand for operand in node.inputs]


def _value_readers(tensor: gs.Tensor) -> list[gs.Node]:
    return [node for node in tensor.outputs if node.op != "Shape"]
