"""Mish without Softplus, which onnxruntime's CPU provider computes one value at a time."""

import onnx_graphsurgeon as gs

from detbake.export.passes.contract import Condition, graph_pass
from detbake.export.passes.units import maker_of, take_over
from detbake.graph.builder import Builder


def _mishes(graph: gs.Graph) -> list[gs.Node]:
    """Each Mish node, and the Tanh of each that is written out."""
    return [
        n for n in graph.nodes if n.op == "Mish" or (n.op == "Tanh" and maker_of(n.inputs[0], "Softplus") is not None)
    ]


@graph_pass(leaves=[Condition("no Mish", _mishes)])
def vectorise_mish(graph: gs.Graph) -> None:
    """Compute Mish from a sigmoid: with s = sigmoid(-x), tanh(softplus(x)) is 2 / (1 + s * s) - 1.

    It comes after quantization and selection, which know an activation by its operators.
    """
    b = Builder(graph, "network/mish")
    for node in _mishes(graph):
        x = (node if node.op == "Mish" else node.i()).inputs[0]
        s = b.op("Sigmoid", b.op("Neg", x))
        gate = b.node("Sub", (b.op("Div", 2.0, b.op("Add", b.op("Mul", s, s), 1.0)), 1.0), 1, {})
        take_over(b.node("Mul", (x, gate.outputs[0]), 1, {}) if node.op == "Mish" else gate, node.outputs[0])
