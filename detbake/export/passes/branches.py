"""Re-parameterised blocks, as in YOLOv7 and PP-YOLOE: a sum of convolutions of one input is one convolution."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import FP32_WEIGHTS, Condition, graph_pass
from detbake.export.passes.units import add_conv, geometry_of, has_fixed_weights, keeps_centered, take_over, weights_of


@dataclass(frozen=True)
class _Branch:
    source: gs.Tensor
    weights: np.ndarray
    bias: np.ndarray
    strides: Any


def _sums_of_branches(graph: gs.Graph) -> Iterator[tuple[gs.Node, _Branch, _Branch]]:
    for add in [node for node in graph.nodes if node.op == "Add"]:
        first, second = map(_branch, add.inputs)
        if not first or not second or first.source is not second.source:
            continue
        if (first.strides, first.weights.shape[:2]) == (second.strides, second.weights.shape[:2]):
            yield add, first, second


_MERGED = Condition("no sum of two convolutions of one input", lambda graph: (s[0] for s in _sums_of_branches(graph)))


@graph_pass(needs=[FP32_WEIGHTS], leaves=[_MERGED])
def merge_branches(graph: gs.Graph) -> None:
    """Replace each sum of centred convolutions, batch norms and scalings of one input by a single convolution."""
    # A merged sum can be a branch of the next one, which shows only once its old nodes are gone.
    while sums := list(_sums_of_branches(graph)):
        for add, first, second in sums:
            _merge(graph, add, first, second)
        graph.cleanup().toposort()


def _merge(graph: gs.Graph, add: gs.Node, first: _Branch, second: _Branch) -> None:
    half = max(first.weights.shape[2], second.weights.shape[2]) // 2
    weights = sum(
        np.pad(w, [(0, 0)] * 2 + [(half - w.shape[2] // 2,) * 2] * 2) for w in (first.weights, second.weights)
    )
    geometry = {"strides": first.strides, "pads": [half] * 4}
    conv = add_conv(graph, f"{add.name}/Conv", first.source, np.asarray(weights), first.bias + second.bias, **geometry)
    take_over(conv, add.outputs[0])


def _branch(tensor: gs.Tensor) -> _Branch | None:
    """`tensor` as a centred convolution of another, if it is one and nothing else reads it."""
    if not tensor.inputs or len(tensor.outputs) > 1:
        return None
    node = tensor.inputs[0]
    source, *constants = node.inputs
    if not constants or not all(isinstance(constant, gs.Constant) for constant in constants):
        return None
    if has_fixed_weights(node) and keeps_centered(node) and geometry_of(node)["group"] == 1:
        return _Branch(source, *weights_of(node), geometry_of(node)["strides"])
    if node.op == "BatchNormalization" and len(source.shape or ()) == 4:
        scale, bias, mean, variance = (constant.values for constant in constants)
        gain = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return _Branch(source, np.diag(gain)[..., None, None], bias - mean * gain, [1, 1])
    if node.op == "Mul" and constants[0].values.size == 1 and (inner := _branch(source)):
        factor = constants[0].values.item()
        return _Branch(inner.source, inner.weights * factor, inner.bias * factor, inner.strides)
    return None
