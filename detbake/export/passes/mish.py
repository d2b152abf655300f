"""Mish without Softplus, which onnxruntime's CPU provider computes one value at a time."""

import onnx_graphsurgeon as gs

from detbake.export.passes.units import maker_of, take_over
from detbake.graph.builder import Builder


def vectorise_mish(graph: gs.Graph) -> None:
    """With s = sigmoid(-x), tanh(softplus(x)) is 2 / (1 + s * s) - 1.

    It comes after quantization and selection, which know an activation by its operators.
    """
    b = Builder(graph, "network/mish")
    for node in list(graph.nodes):
        softplus = maker_of(node.inputs[0], "Softplus") if node.op == "Tanh" else None
        if softplus is not None or node.op == "Mish":
            x = (node if softplus is None else softplus).inputs[0]
            s = b.op("Sigmoid", b.op("Neg", x))
            gate = b.node("Sub", (b.op("Div", 2.0, b.op("Add", b.op("Mul", s, s), 1.0)), 1.0), 1, {})
            take_over(b.node("Mul", (x, gate.outputs[0]), 1, {}) if softplus is None else gate, node.outputs[0])
