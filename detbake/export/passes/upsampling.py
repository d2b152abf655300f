"""A 3x3 convolution of a map that has just been doubled, as mask prototypes have, computed on the coarse map.

Each fine pixel sees only 2x2 coarse ones. So a 2x2 convolution gives the four fine pixels around each coarse corner,
as four groups of channels, with 4/9 of the multiply-adds. A transposed convolution that does the doubling folds in too.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import FP32_WEIGHTS, Condition, graph_pass
from detbake.export.passes.units import Unit, add_conv, find_units, geometry_of, take_over, weights_of
from detbake.graph.builder import Builder

_PLAIN = {"strides": [1, 1], "dilations": [1, 1], "pads": [0] * 4, "group": 1}
_NEAREST = {"mode": "nearest", "nearest_mode": "floor", "coordinate_transformation_mode": "asymmetric"}


def repeats_pixels(node: gs.Node) -> bool:
    """Whether it is a Resize that turns each pixel into 2x2 equal ones."""
    scales = node.inputs[-1] if node.op == "Resize" and len(node.inputs) == 3 else None
    is_nearest = all(node.attrs.get(name) == value for name, value in _NEAREST.items())
    return is_nearest and isinstance(scales, gs.Constant) and scales.values.tolist() == [1, 1, 2, 2]


def _doubles(node: gs.Node) -> bool:
    if node.op != "ConvTranspose":
        return repeats_pixels(node)
    is_fixed = all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])
    is_padded = any(node.attrs.get("output_padding", ())) or {"output_shape", "auto_pad"} & set(node.attrs)
    return is_fixed and not is_padded and _has_shape(node, 2, strides=[2, 2])


def _has_shape(conv: gs.Node, kernel: int, **geometry: list[int]) -> bool:
    return tuple(conv.inputs[1].shape[2:]) == (kernel, kernel) and geometry_of(conv) == _PLAIN | geometry


def _is_private(tensor: gs.Tensor, graph: gs.Graph) -> bool:
    return len(tensor.outputs) == 1 and tensor not in graph.outputs


def _after_doubling(graph: gs.Graph) -> Iterator[Unit]:
    for unit in find_units(graph):
        source = unit.conv.inputs[0]
        if _has_shape(unit.conv, 3, pads=[1] * 4) and _is_private(source, graph) and any(map(_doubles, source.inputs)):
            yield unit


_COARSE = Condition("no 3x3 convolution of a doubled map", lambda graph: (unit.conv for unit in _after_doubling(graph)))


@graph_pass(needs=[FP32_WEIGHTS], leaves=[_COARSE])
def fold_doubling(graph: gs.Graph) -> None:
    """Compute each 3x3 convolution of a doubled map, and a 1x1 convolution after it, before the doubling."""
    b = Builder(graph, "doubling")
    while unit := next(_after_doubling(graph), None):
        last, phases = unit, unit.activate(graph, _by_phase(b, unit.conv), ".phases").outputs[0]
        after = next((other for other in find_units(graph) if other.conv.inputs[0] is unit.output), None)
        if after and _is_private(unit.output, graph) and _has_shape(after.conv, 1):
            weights, bias = (np.concatenate([values] * 4) for values in weights_of(after.conv))
            conv = add_conv(graph, f"{after.conv.name}.phases", phases, weights, bias, group=4)
            last, phases = after, after.activate(graph, conv, ".phases").outputs[0]
        fine = b.op("DepthToSpace", phases, blocksize=2)
        take_over(b.node("Slice", (fine, [1, 1], [-1, -1], [2, 3]), 1, {}), last.output)
        graph.cleanup().toposort()


def _by_phase(b: Builder, conv: gs.Node) -> gs.Node:
    """A node that gives `conv`'s output as [B, 4 * channels, h + 1, w + 1], with one fine pixel too many all round."""
    doubling, (weights, bias) = conv.inputs[0].inputs[0], weights_of(conv)
    coarse, channels = doubling.inputs[0], weights.shape[1]
    if doubling.op == "Resize":
        spread, offsets = np.broadcast_to(np.eye(channels)[..., None, None], (channels, channels, 2, 2)), None
    else:
        spread, offsets = doubling.inputs[1].values, doubling.inputs[2].values if len(doubling.inputs) > 2 else None
    kernels = _compose(weights, spread)
    node = add_conv(b.graph, f"{conv.name}.phases", coarse, kernels, np.tile(bias, 4), pads=[1] * 4)
    if offsets is None:
        return node
    # The padding of the fine map lacks the transposed convolution's bias, so that counts as a channel of ones.
    ones = b.op("Expand", 1.0, b.op("Concat", [1, 1], b.op("Shape", coarse, start=2), axis=0))
    kernels = _compose(weights, np.broadcast_to(offsets[None, :, None, None], (1, channels, 2, 2)))
    border = add_conv(b.graph, f"{conv.name}.border", ones, kernels, np.zeros(len(kernels)), pads=[1] * 4)
    return b.node("Add", (node.outputs[0], border.outputs[0]), 1, {})


def _compose(weights: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """[4 * O, C, 2, 2] from a convolution's `weights` [O, M, 3, 3] and the doubling's `spread` [C, M, 2, 2]."""
    kernels = np.zeros((2, 2, len(weights), len(spread), 2, 2))
    for phase_y, phase_x, tap_y, tap_x in itertools.product(range(2), range(2), range(3), range(3)):
        (row, within_y), (column, within_x) = divmod(phase_y + tap_y, 2), divmod(phase_x + tap_x, 2)
        kernels[phase_y, phase_x, :, :, row, column] += weights[..., tap_y, tap_x] @ spread[..., within_y, within_x].T
    return kernels.reshape(-1, len(spread), 2, 2)
