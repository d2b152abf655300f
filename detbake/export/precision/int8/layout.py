"""Where Q/DQ goes so that TensorRT can fuse it. Found from the graph's structure, never from names."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx_graphsurgeon as gs
from torch import Tensor

from detbake.export.passes.units import ACTIVATIONS, has_fixed_weights
from detbake.export.precision.half import value_nodes
from detbake.export.precision.int8.linear import is_linear
from detbake.export.precision.simulator import operands_of

MOVES_VALUES = frozenset({"Concat", "Split", "Slice", "MaxPool", "Resize", "Identity"})
"""TensorRT runs these on INT8 as it is, provided that both sides have one scale."""


@dataclass(frozen=True, eq=False)
class Layer:
    """What TensorRT makes one kernel of: a convolution, its activation, and the residual Add that may follow."""

    conv: gs.Node
    """A Conv, or the MatMul of a linear layer."""
    add: gs.Node | None
    skip: int
    """Which of the Add's inputs comes from elsewhere. That one is quantized, and the convolution's own is not."""
    feeders: frozenset[str]
    """The nearest convolutions upstream."""
    rounds_output: bool = False
    """As onnxruntime's kernels do, before the activation and before the Add."""
    sums_pairs: bool = False
    """Whether its products are added two by two in 16 bits, as on x86 without VNNI."""
    tied: frozenset[str] = frozenset()
    """The linear layers that feed it through a GELU. TensorRT 10.16 and 11.3 are reported to give NaN if such a layer
    is INT8 and its reader FP16, so they stay in float with it."""

    @property
    def name(self) -> str:
        """That of its node."""
        return self.conv.name

    @property
    def is_linear(self) -> bool:
        """Whether its channels are the last axis."""
        return self.conv.op == "MatMul"

    @cached_property
    def as_conv(self) -> gs.Node:
        """A convolution that computes it on `planes`. For a linear layer, that is not in the graph."""
        if not self.is_linear:
            return self.conv
        kernel = np.ascontiguousarray(self.conv.inputs[1].values.T)[:, :, None, None]
        return gs.Node("Conv", self.name, {}, [gs.Variable("planes"), gs.Constant("kernel", kernel)])

    def planes(self, values: Tensor) -> Tensor:
        """Its input or output as [1, C, H, W]. A linear layer's rows become one column of pixels."""
        return values.reshape(1, -1, 1, values.shape[-1]).permute(0, 3, 1, 2) if self.is_linear else values

    @property
    def reads(self) -> list[tuple[gs.Node, int]]:
        """The node inputs that are quantized if this layer is."""
        sides = () if self.add is None else (0, 1) if self.rounds_output else (self.skip,)
        return [(self.conv, 0), *((self.add, side) for side in sides)]


def find_layers(graph: gs.Graph, is_barred: Callable[[gs.Node], bool] = lambda node: False) -> list[Layer]:
    """The convolutions and linear layers that can be quantized, but for those that the runtime has barred."""
    nodes = value_nodes(graph)
    # A tensor has one axis of channels, so a linear layer cannot share its input with a convolution.
    maps = {node.inputs[0].name for node in nodes if node.op == "Conv"}
    linears = {n.name for n in nodes if is_linear(n) and n.inputs[0].name not in maps and not is_barred(n)}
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
        elif node.name in linears:
            convs[node.name], upstream = (node, upstream), frozenset({node.name})
        elif node.op in ACTIVATIONS and len(set(sources)) == 1 and sources[0]:
            own_output[node.outputs[0].name] = sources[0]
        elif node.op == "Add" and len(operands) == 2:
            for side, source in enumerate(sources):
                if source and len(node.inputs[side].outputs) == 1:
                    residuals[source] = node, 1 - side
                    break
        feeders.update({tensor.name: upstream for tensor in node.outputs})
    weighed = convs.keys() & _with_gradient(graph)
    skips = {add.inputs[side].name for add, _ in residuals.values() for side in (0, 1)}
    weighed -= {name for name in linears if convs[name][0].inputs[0].name in skips}
    return [
        Layer(conv, *residuals.get(name, (None, 0)), upstream & weighed, tied=_tied(conv, upstream & weighed & linears))
        for name, (conv, upstream) in convs.items()
        if name in weighed
    ]


def _tied(node: gs.Node, linear_feeders: frozenset[str]) -> frozenset[str]:
    if len(linear_feeders) != 1:
        return frozenset()
    waiting = [node.inputs[0]]
    while waiting:
        for maker in waiting.pop().inputs:
            if maker.op in ("Erf", "Gelu", "Tanh"):
                return linear_feeders
            waiting += maker.inputs if maker.op in ("Mul", "Add", "Reshape") else []
    return frozenset()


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
