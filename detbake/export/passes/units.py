"""A convolution together with its activation, which is what rewrites and quantizers move as one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

ACTIVATIONS = frozenset(
    {
        "Relu",
        "LeakyRelu",
        "PRelu",
        "Elu",
        "Clip",
        "Sigmoid",
        "HardSigmoid",
        "HardSwish",
        "Mish",
        "Softplus",
        "Tanh",
        "Mul",
    }
)


def has_fixed_weights(node: gs.Node) -> bool:
    """Whether `node` is a 2-D convolution whose weights and bias are constants."""
    are_fixed = all(isinstance(tensor, gs.Constant) for tensor in node.inputs[1:])
    return node.op == "Conv" and are_fixed and len(node.inputs[1].shape) == 4 and "auto_pad" not in node.attrs


def is_variable(tensor: gs.Tensor) -> bool:
    """Whether a tensor is computed at run time, and is neither a constant nor an omitted input."""
    return isinstance(tensor, gs.Variable) and not tensor.is_empty()


def has_size(tensor: gs.Tensor) -> bool:
    """Whether a tensor is a map [B, C, H, W] with no free axis."""
    return len(tensor.shape or ()) == 4 and all(isinstance(extent, int) for extent in tensor.shape)


def maker_of(tensor: gs.Tensor, op: str) -> gs.Node | None:
    """The node that computes `tensor`, if its operator is `op`."""
    return next((node for node in tensor.inputs if node.op == op), None)


def weights_of(conv: gs.Node) -> tuple[np.ndarray, np.ndarray]:
    """A convolution's weights, and its bias or zeros."""
    weights = conv.inputs[1].values
    return weights, conv.inputs[2].values if len(conv.inputs) > 2 else np.zeros(len(weights), weights.dtype)


def geometry_of(conv: gs.Node) -> dict[str, Any]:
    """A convolution's strides, dilations, pads and group, with none left to a default."""
    usual = {"strides": [1, 1], "dilations": [1, 1], "pads": [0, 0, 0, 0], "group": 1}
    return {name: conv.attrs.get(name, default) for name, default in usual.items()}


def is_depthwise(conv: gs.Node) -> bool:
    """Whether a convolution has several groups, each from one channel to one."""
    return tuple(conv.inputs[1].shape[:2]) == (geometry_of(conv)["group"], 1) != (1, 1)


def keeps_centered(conv: gs.Node) -> bool:
    """Whether a convolution's kernel is square, odd and dense, and padded by half its size."""
    height, width = conv.inputs[1].shape[2:]
    geometry = geometry_of(conv)
    return (
        height == width
        and height % 2 == 1
        and geometry["pads"] == [height // 2] * 4
        and geometry["dilations"] == [1, 1]
    )


def add_conv(
    graph: gs.Graph, name: str, source: gs.Tensor, weights: np.ndarray, bias: np.ndarray, **geometry: Any
) -> gs.Node:
    """Add an FP32 convolution of `source`, with the attributes in `geometry`, and return its node."""
    constants = [
        gs.Constant(f"{name}.{n}", np.ascontiguousarray(v, np.float32)) for n, v in (("W", weights), ("B", bias))
    ]
    attributes = geometry | {"kernel_shape": list(weights.shape[2:])}
    graph.nodes.append(
        gs.Node("Conv", name, attributes, [source, *constants], [gs.Variable(f"{name}_output", np.float32)])
    )
    return graph.nodes[-1]


def take_over(node: gs.Node, tensor: gs.Tensor) -> None:
    """Make `node` the one that computes `tensor`, which keeps its name and its readers."""
    for maker in list(tensor.inputs):
        maker.outputs[maker.outputs.index(tensor)] = gs.Variable(f"{tensor.name}.replaced")
    node.outputs = [tensor]


@dataclass(frozen=True, eq=False)
class Unit:
    """A convolution and the activation that follows it."""

    conv: gs.Node
    activation: list[gs.Node]
    """Nodes that treat every value alike, and whose inner results nothing else reads."""

    @property
    def output(self) -> gs.Tensor:
        """The tensor after the activation."""
        return (self.activation or [self.conv])[-1].outputs[0]

    def activate(self, graph: gs.Graph, conv: gs.Node, suffix: str) -> gs.Node:
        """Put a copy of the activation after another `conv`, and return the last node."""
        copies = {self.conv.outputs[0].name: conv.outputs[0]}
        last = conv
        for node in self.activation:
            copies[node.outputs[0].name] = output = gs.Variable(node.outputs[0].name + suffix, np.float32)
            last = gs.Node(
                node.op, node.name + suffix, dict(node.attrs), [copies.get(t.name, t) for t in node.inputs], [output]
            )
            graph.nodes.append(last)
        return last


def find_units(graph: gs.Graph) -> list[Unit]:
    """Every convolution of a sorted graph that has fixed weights, each with its activation."""
    chains: dict[str, list[gs.Node]] = {}
    owner: dict[str, str] = {}
    for node in graph.nodes:
        owners = {owner.get(tensor.name) for tensor in node.inputs if is_variable(tensor)}
        is_uniform = all(tensor.values.size == 1 for tensor in node.inputs if isinstance(tensor, gs.Constant))
        if has_fixed_weights(node):
            chains[node.name], owner[node.outputs[0].name] = [node], node.name
        elif node.op in ACTIVATIONS and is_uniform and len(owners) == 1 and (name := owners.pop()):
            chains[name].append(node)
            owner[node.outputs[0].name] = name
    outputs = {tensor.name for tensor in graph.outputs}

    def is_closed(chain: list[gs.Node]) -> bool:
        inner, names = [node.outputs[0] for node in chain[:-1]], {node.name for node in chain}
        return all(t.name not in outputs and all(reader.name in names for reader in t.outputs) for t in inner)

    return [Unit(chain[0], chain[1:] if is_closed(chain) else []) for chain in chains.values()]
