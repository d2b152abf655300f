"""Writing FP16 into a network graph, around the tensors that would not survive it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.passes.masks import HIDDEN, masked_tensors
from detbake.export.passes.units import has_fixed_weights
from detbake.export.precision.sensitive import sensitive_nodes, since_last_product
from detbake.export.precision.simulator import Simulator, execute, is_opaque, operands_of
from detbake.graph.builder import Builder

_LARGEST = float(np.finfo(np.float16).max)
_LARGEST_SAFE = _LARGEST / 8
"""The margin is for images that drive a tensor harder than the measured ones did."""
_SMALLEST_SAFE = float(np.finfo(np.float16).smallest_normal) * 16
"""A tensor whose peak is below this has most of its values among the subnormals."""
_SOFTMAX_ERROR = 0.005
"""Of the weights' norm. Logits up to 16 give a third of this at most."""
_FLOAT32_OPERANDS = {"Resize": (1, 2)}
"""Operands whose type ONNX fixes."""


def value_nodes(graph: gs.Graph) -> list[gs.Node]:
    """The nodes that compute on pixel values, as opposed to shapes."""
    carrying, nodes = {graph.inputs[0].name}, []
    for node in graph.nodes:
        if node.op != "Shape" and any(tensor.name in carrying for tensor in operands_of(node)):
            nodes.append(node)
            carrying.update(tensor.name for tensor in node.outputs)
    return nodes


@dataclass(frozen=True)
class HalfPlan:
    """Which nodes stay in FP32, and what corrects the biases of the others."""

    keep_float32: frozenset[str]
    """The `fragile` nodes, those of a kind that FP16 is too coarse for, and those that cannot be simulated."""
    fragile: frozenset[str]
    """The nodes that read or write a tensor outside FP16's range."""
    input_means: Mapping[str, np.ndarray]
    """For each convolution, float32 [input channels]."""


@torch.no_grad()
def plan_half(graph: gs.Graph, inputs: Iterable[np.ndarray]) -> HalfPlan:
    """Measure the FP32 graph on float32 `inputs` [1, 3, H, W].

    onnxruntime's CPU provider runs FP16 convolutions in FP32, so running the converted graph would show no overflow.
    """
    convs = [node for node in graph.nodes if has_fixed_weights(node)]
    sums = {conv.name: np.zeros(conv.inputs[1].shape[1] * conv.attrs.get("group", 1), np.float32) for conv in convs}
    peaks: dict[str, float] = {}
    opaque: set[str] = set()
    coarse: set[str] = set()
    masked = masked_tensors(graph)

    def measure(node: gs.Node, operands: list[Any]) -> list[Tensor]:
        results = execute(node, operands)
        if is_opaque(node, operands):
            # A branch reads its outer tensors by name, where no cast can be put, so their makers stay in FP32 too.
            outer = {tensor.name for tensor in operands_of(node)[len(node.inputs) :]}
            opaque.update([node.name], (n.name for n in graph.nodes if outer.intersection(t.name for t in n.outputs)))
        if node.op == "Softmax" and _is_too_sharp(operands[0], results[0], node.attrs.get("axis", -1)):
            coarse.update([node.name], since_last_product(node.inputs))
        if node.name in sums:
            sums[node.name] += operands[0].mean((0, 2, 3)).cpu().numpy()
        for tensor, result in zip(node.outputs, results, strict=True):
            if result.is_floating_point() and result.numel():
                shown = result.where(result > HIDDEN / 2, 0) if tensor.name in masked else result
                peaks[tensor.name] = max(peaks.get(tensor.name, 0), -float(shown.amin()), float(shown.amax()))
        return results

    simulator = Simulator(graph)
    count = 0
    for pixels in inputs:
        simulator.run(pixels, measure)
        count += 1

    def is_fragile(tensor: gs.Tensor, is_weight: bool) -> bool:
        if isinstance(tensor, gs.Constant) and tensor.name not in masked:
            peak = float(np.abs(tensor.values).max(initial=0)) if tensor.dtype == np.float32 else 0
            return peak > _LARGEST_SAFE or (is_weight and 0 < peak < _SMALLEST_SAFE)
        peak = peaks.get(tensor.name, 0)
        return peak > _LARGEST_SAFE or 0 < peak < _SMALLEST_SAFE

    def operands(node: gs.Node) -> list[gs.Tensor]:
        """Without the bounds of a Clip, if FP16 holds them: D-FINE clips to FP16's own limits."""
        bounds = [tensor for tensor in node.inputs[1:] if isinstance(tensor, gs.Constant)] if node.op == "Clip" else []
        is_held = bounds and all(abs(bound.values) == _LARGEST for bound in bounds)
        return node.inputs[:1] if is_held else node.inputs

    sensitive = sensitive_nodes(graph)
    fragile = frozenset(
        node.name
        for node in value_nodes(graph)
        if node.name not in sensitive
        and any(is_fragile(tensor, index == 1) for index, tensor in enumerate([*operands(node), *node.outputs]))
    )
    means = {name: total / count for name, total in sums.items()}
    # A product writes its result in its own type, so the one that makes the logits must stay in FP32 too.
    coarse |= {n.name for n in graph.nodes if n.op == "MatMul" and any(r.name in coarse for r in n.outputs[0].outputs)}
    return HalfPlan(fragile | sensitive | coarse | opaque, fragile, means)


def _is_too_sharp(logits: Tensor, weights: Tensor, axis: int) -> bool:
    """Whether rounding a softmax's `logits` to FP16 would move its `weights`, as it does when logits are large."""
    return bool((logits.half().float().softmax(axis) - weights).norm() > _SOFTMAX_ERROR * weights.norm())


@torch.no_grad()
def run_rounded(graph: gs.Graph, keep_float32: Collection[str], pixels: np.ndarray) -> list[np.ndarray]:
    """The heads of the FP32 `graph` as a GPU would give them in FP16: sums in FP32, everything stored rounded."""
    rounding = {node.name for node in value_nodes(graph)} - set(keep_float32)

    def rounded(values: Iterable[Any]) -> list[Any]:
        return [v.half().float() if v is not None and v.is_floating_point() else v for v in values]

    def visit(node: gs.Node, operands: list[Any]) -> list[Tensor]:
        return rounded(execute(node, rounded(operands))) if node.name in rounding else execute(node, operands)

    return [head.cpu().numpy() for head in Simulator(graph).run(pixels, visit)]


def to_half(graph: gs.Graph, plan: HalfPlan) -> gs.Graph:
    """A copy that computes in FP16 wherever the plan allows. Its input and outputs stay FP32."""
    graph = graph.copy()
    b = Builder(graph, "half")
    converted: dict[tuple[str, type], gs.Tensor] = {}

    def as_type(tensor: gs.Tensor, dtype: type) -> gs.Tensor:
        if tensor.dtype not in (np.float16, np.float32) or tensor.dtype == dtype:
            return tensor
        if (tensor.name, dtype) not in converted:
            is_constant = isinstance(tensor, gs.Constant)
            converted[tensor.name, dtype] = (
                gs.Constant(f"{tensor.name}.half", tensor.values.astype(dtype))
                if is_constant
                else b.cast(tensor, dtype)
            )
        return converted[tensor.name, dtype]

    for node in value_nodes(graph):
        dtype = np.float32 if node.name in plan.keep_float32 else np.float16
        if dtype == np.float16 and node.name in plan.input_means and len(node.inputs) > 2:
            node.inputs[2] = gs.Constant(f"{node.name}.bias", _corrected_bias(node, plan.input_means[node.name]))
        fixed = _FLOAT32_OPERANDS.get(node.op, ())
        node.inputs = [tensor if index in fixed else as_type(tensor, dtype) for index, tensor in enumerate(node.inputs)]
        for output in node.outputs:
            if output.dtype == np.float32 and node.op != "Cast":
                output.dtype = np.dtype(dtype)

    for index, head in enumerate(graph.outputs):
        if head.dtype == np.float16:
            graph.outputs[index] = wide = as_type(head, np.float32)
            wide.name, head.name = head.name, f"{head.name}.half"
    return graph.cleanup().toposort()


def _corrected_bias(conv: gs.Node, input_means: np.ndarray) -> np.ndarray:
    """With the mean effect of rounding the weights taken out, which is a fifth of FP16's error in the scores."""
    groups, weights = conv.attrs.get("group", 1), conv.inputs[1].values
    lost = (weights - weights.astype(np.float16)).sum((2, 3)).reshape(groups, -1, weights.shape[1])
    return conv.inputs[2].values + (lost @ input_means.reshape(groups, -1, 1)).ravel()
