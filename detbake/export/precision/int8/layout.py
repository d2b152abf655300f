"""Where Q/DQ goes so that TensorRT can fuse it. Found from the graph's structure, never from names."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.units import ACTIVATIONS, has_fixed_weights
from detbake.export.precision.half import value_nodes
from detbake.export.precision.simulator import operands_of

MOVES_VALUES = frozenset({"Concat", "Split", "Slice", "MaxPool", "Resize", "Identity"})
"""TensorRT runs these on INT8 as it is, provided that both sides have one scale."""


@dataclass(frozen=True, eq=False)
class Layer:
    """What TensorRT makes one kernel of: a convolution, its activation, and the residual Add that may follow."""

    conv: gs.Node
    add: gs.Node | None
    skip: int
    """Which of the Add's inputs comes from elsewhere. That one is quantized, and the convolution's own is not."""
    feeders: frozenset[str]
    """The nearest convolutions upstream."""
    rounds_output: bool = False
    """As onnxruntime's kernels do, before the activation and before the Add."""

    @property
    def name(self) -> str:
        return self.conv.name

    @property
    def reads(self) -> list[tuple[gs.Node, int]]:
        """The node inputs that are quantized if this layer is."""
        sides = () if self.add is None else (0, 1) if self.rounds_output else (self.skip,)
        return [(self.conv, 0), *((self.add, side) for side in sides)]


def find_layers(graph: gs.Graph) -> list[Layer]:
    nodes = value_nodes(graph)
    carrying = {graph.inputs[0].name, *(tensor.name for node in nodes for tensor in node.outputs)}
    feeders: dict[str, frozenset[str]] = {}
    own_output: dict[str, str] = {}  # tensors that are one convolution's output, before or after its activation
    convs: dict[str, tuple[gs.Node, frozenset[str]]] = {}
    residuals: dict[str, tuple[gs.Node, int]] = {}
    for node in nodes:
        operands = [tensor.name for tensor in node.inputs if tensor.name in carrying]
        upstream = frozenset().union(*(feeders.get(name, ()) for name in operands))
        sources = [own_output.get(name) for name in operands]
        if has_fixed_weights(node):
            convs[node.name] = node, upstream
            upstream, own_output[node.outputs[0].name] = frozenset({node.name}), node.name
        elif node.op in ACTIVATIONS and len(set(sources)) == 1 and sources[0]:
            own_output[node.outputs[0].name] = sources[0]
        elif node.op == "Add" and len(operands) == 2:
            for side, source in enumerate(sources):
                if source and len(node.inputs[side].outputs) == 1:
                    residuals[source] = node, 1 - side
                    break
        feeders.update({tensor.name: upstream for tensor in node.outputs})
    weighed = convs.keys() & _with_gradient(graph)
    return [
        Layer(conv, *residuals.get(name, (None, 0)), upstream & weighed)
        for name, (conv, upstream) in convs.items()
        if name in weighed
    ]


def _with_gradient(graph: gs.Graph) -> set[str]:
    """The nodes that reach a head through floats. One that only feeds a comparison or an index cannot be weighed."""
    tensors, names = {tensor.name for tensor in graph.outputs}, set()
    for node in reversed(graph.nodes):
        floats = (tensor for tensor in node.outputs if tensor.dtype is None or np.dtype(tensor.dtype).kind == "f")
        if any(tensor.name in tensors for tensor in floats):
            names.add(node.name)
            tensors.update(tensor.name for tensor in operands_of(node))
    return names


def scale_groups(graph: gs.Graph, tensors: Collection[str]) -> list[list[str]]:
    """Partition `tensors` into those that only copying separates. Each group is fastest with one scale."""
    groups: dict[str, set[str]] = {}
    for node in value_nodes(graph):
        if node.op in MOVES_VALUES:
            joined = [*(node.inputs if node.op == "Concat" else node.inputs[:1]), *node.outputs]
            merged = set().union(*(groups.get(tensor.name, {tensor.name}) for tensor in joined))
            groups.update(dict.fromkeys(merged, merged))
    partition: dict[str, list[str]] = {}
    for name in tensors:
        partition.setdefault(min(groups.get(name, {name})), []).append(name)
    return list(partition.values())


def count_boundaries(layers: Collection[Layer], in_float: Collection[str]) -> int:
    """The convolutions whose output is read by one of the other precision. Each costs a conversion."""
    return len({name for layer in layers for name in layer.feeders if (name in in_float) != (layer.name in in_float)})
