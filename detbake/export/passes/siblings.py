"""Merging convolutions of one input, since a small model at batch 1 spends its time on a GPU in launching kernels.

A slice of the merged map would cost the kernel that the merge saves. So none is taken: each later convolution reads
the merged map whole, with zero weights on the channels that it does not want. Concatenations and residual sums on the
way there are linear, and go into its weights too.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import FP32_WEIGHTS, graph_pass
from detbake.export.passes.units import Unit, add_conv, find_units, geometry_of, has_fixed_weights, has_size, weights_of
from detbake.graph.builder import Builder

KERNEL_COST = 32e6
"""The multiply-adds by zero that one kernel fewer is worth: 3 microseconds at 20 TFLOPS."""
_ALIGNMENT = 8
"""Tensor cores want a multiple of this many channels, and TensorRT spends a kernel on padding any other number."""

_Mix = dict[str, np.ndarray]
"""A map as a sum over stored maps, by name: for each, the matrix [its channels, the stored map's]."""


@dataclass(frozen=True)
class _Merge:
    units: Sequence[Unit]
    name: str
    """Of the merged map."""
    readers: list[tuple[gs.Node, _Mix]]
    """The convolutions that the units' outputs lead to, each with what it reads."""

    def wasted_work(self) -> int:
        def added(conv: gs.Node, mix: _Mix) -> int:
            _, channels, *kernel = conv.inputs[1].shape
            unwanted = sum(matrix.shape[1] for matrix in mix.values()) - channels
            return unwanted * math.prod([*kernel, *conv.outputs[0].shape])

        return sum(itertools.starmap(added, self.readers))


@graph_pass(needs=[FP32_WEIGHTS])
def merge_siblings(graph: gs.Graph) -> None:
    """Make one convolution of those that differ only in their weights, where that wastes less than `KERNEL_COST`."""
    b = Builder(graph, "siblings")
    while merge := next(_worthwhile_merges(graph), None):
        _apply(b, merge)
        graph.cleanup().toposort()


@graph_pass(needs=[FP32_WEIGHTS])
def merge_heads(graph: gs.Graph) -> None:
    """Make one convolution of those that give heads from one map. The split fuses into the decode's first kernel."""
    b = Builder(graph, "heads")
    for group in _siblings([unit for unit in find_units(graph) if _is_head(unit.output, graph)]):
        widths = [unit.conv.inputs[1].shape[0] for unit in group]
        spare = -sum(widths) % _ALIGNMENT
        split = b.node("Split", (_merged(graph, group, spare), widths + [spare] * bool(spare)), 0, {"axis": 1})
        for unit in group:
            head = unit.output
            head.inputs.clear()
            split.outputs.append(head)
        if spare:
            split.outputs.append(gs.Variable(f"{split.name}.spare", np.float32))


def _is_head(tensor: gs.Tensor, graph: gs.Graph) -> bool:
    return not tensor.outputs and tensor in graph.outputs


def _siblings(units: Sequence[Unit]) -> list[list[Unit]]:
    groups: dict[str, list[Unit]] = {}
    for unit in units:
        if geometry_of(unit.conv)["group"] == 1:
            likeness = unit.conv.inputs[0].name, unit.conv.inputs[1].shape[2:], geometry_of(unit.conv), _formula(unit)
            groups.setdefault(repr(likeness), []).append(unit)
    return [group for group in groups.values() if len(group) > 1]


def _formula(unit: Unit) -> list[object]:
    """Equal for two units only if their activations compute the same."""
    steps = [node.outputs[0].name for node in (unit.conv, *unit.activation)]

    def operand(tensor: gs.Tensor) -> object:
        return [tensor.values.item()] if isinstance(tensor, gs.Constant) else tensor.name and steps.index(tensor.name)

    return [(node.op, sorted(node.attrs.items()), list(map(operand, node.inputs))) for node in unit.activation]


def _merged(graph: gs.Graph, units: Sequence[Unit], spare: int = 0) -> gs.Tensor:
    """The units' outputs as one map, with `spare` more channels."""
    first = units[0]
    weights, bias = map(np.concatenate, zip(*(weights_of(unit.conv) for unit in units), strict=True))
    weights, bias = np.pad(weights, [(0, spare), (0, 0), (0, 0), (0, 0)]), np.pad(bias, (0, spare))
    conv = add_conv(graph, f"{first.conv.name}.merged", first.conv.inputs[0], weights, bias, **geometry_of(first.conv))
    merged = first.activate(graph, conv, ".merged").outputs[0]
    if shape := first.output.shape:
        conv.outputs[0].shape = merged.shape = [shape[0], len(bias), *shape[2:]]
    return merged


def _worthwhile_merges(graph: gs.Graph) -> Iterator[_Merge]:
    for group in _siblings(find_units(graph)):
        for pair in itertools.combinations(group, 2):
            if (merge := _trace(graph, pair)) and merge.wasted_work() <= KERNEL_COST:
                yield merge


def _trace(graph: gs.Graph, units: Sequence[Unit]) -> _Merge | None:
    """None if the units' outputs reach anything but convolutions, or a size is not known."""
    if not all(has_size(unit.output) for unit in units):
        return None
    widths, name = [unit.output.shape[1] for unit in units], f"{units[0].output.name}.merged"
    parts = np.split(np.eye(sum(widths), dtype=np.float32), np.cumsum(widths)[:-1])
    mixes = {unit.output.name: {name: part} for unit, part in zip(units, parts, strict=True)}
    readers = []
    for node in graph.nodes:
        if not any(tensor.name in mixes for tensor in node.inputs):
            continue
        if not has_size(node.outputs[0]):
            return None
        if has_fixed_weights(node) and geometry_of(node)["group"] == 1:
            readers.append((node, mixes[node.inputs[0].name]))
        elif _is_linear(node):
            mixes[node.outputs[0].name] = _mix_of(node, mixes)
        else:
            return None
    return None if any(output.name in mixes for output in graph.outputs) else _Merge(units, name, readers)


def _is_linear(node: gs.Node) -> bool:
    if not all(isinstance(tensor, gs.Variable) and has_size(tensor) for tensor in node.inputs):
        return False
    is_sum = node.op == "Add" and list(node.inputs[0].shape) == list(node.inputs[1].shape)
    return is_sum or (node.op == "Concat" and node.attrs["axis"] == 1)


def _mix_of(node: gs.Node, mixes: dict[str, _Mix]) -> _Mix:
    total, start, mix = node.outputs[0].shape[1], 0, _Mix()
    for tensor in node.inputs:
        width = tensor.shape[1]
        for name, matrix in mixes.get(tensor.name, {tensor.name: np.eye(width, dtype=np.float32)}).items():
            mix[name] = mix.get(name, 0) + np.pad(matrix, [(start, total - start - width), (0, 0)])
        start += width if node.op == "Concat" else 0
    return mix


def _apply(b: Builder, merge: _Merge) -> None:
    stored = b.graph.tensors() | {merge.name: _merged(b.graph, merge.units)}
    # In the order that they are computed, each concatenation extends the one before, and TensorRT copies nothing.
    order = [merge.name, *(t.name for t in b.graph.inputs), *(t.name for node in b.graph.nodes for t in node.outputs)]
    joined: dict[tuple[str, ...], gs.Tensor] = {(name,): tensor for name, tensor in stored.items()}
    for conv, mix in merge.readers:
        names = tuple(sorted(mix, key=order.index))
        weights = conv.inputs[1].values.transpose(0, 2, 3, 1) @ np.concatenate([mix[name] for name in names], 1)
        if names not in joined:
            done = max(count for count in range(1, len(names)) if names[:count] in joined)
            joined[names] = whole = b.op("Concat", joined[names[:done]], *map(stored.get, names[done:]), axis=1)
            whole.dtype, whole.shape = np.dtype(np.float32), [*conv.inputs[0].shape]
            whole.shape[1] = weights.shape[3]
        wide = gs.Constant(f"{conv.name}.{joined[names].name}", np.ascontiguousarray(weights.transpose(0, 3, 1, 2)))
        conv.inputs = [joined[names], wide, *conv.inputs[2:]]
