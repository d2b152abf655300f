"""Linear layers in INT8. Each is calibrated as the 1x1 convolution that it equals."""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import FP32_WEIGHTS, Condition, graph_pass
from detbake.export.passes.units import is_variable, take_over
from detbake.graph.builder import Builder

_NARROWEST = 8
"""A layer with fewer inputs or outputs reads or writes coordinates, and has too little work to gain from INT8."""
_RESHAPING = ("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")


def is_linear(node: gs.Node) -> bool:
    """Whether it multiplies rows by fixed weights [inputs, outputs], and is wide enough to quantize."""
    if node.op != "MatMul" or not isinstance(node.inputs[1], gs.Constant):
        return False
    return len(node.inputs[1].shape) == 2 and min(node.inputs[1].shape) >= _NARROWEST


def follows_attention(node: gs.Node) -> bool:
    """Whether it is a linear layer that reads a product of two activations, as attention's output projection does."""
    if node.op != "MatMul":
        return False
    makers = node.inputs[0].inputs
    while makers and makers[0].op in _RESHAPING:
        makers = makers[0].inputs[0].inputs
    return bool(makers) and makers[0].op == "MatMul" and all(map(is_variable, makers[0].inputs))


def _plain_gemms(graph: gs.Graph) -> list[gs.Node]:
    gemms = (node for node in graph.nodes if node.op == "Gemm" and not node.attrs.get("transA"))
    return [node for node in gemms if not any(map(is_variable, node.inputs[1:]))]


@graph_pass(needs=[FP32_WEIGHTS], leaves=[Condition("no Gemm with fixed weights", _plain_gemms)])
def gemm_as_matmul(graph: gs.Graph) -> None:
    """Write each Gemm with fixed weights as a MatMul and an Add, so that all linear layers have one form."""
    b = Builder(graph, "linear")
    for gemm in _plain_gemms(graph):
        weights, attributes = gemm.inputs[1].values, gemm.attrs
        weights = np.ascontiguousarray(weights.T if attributes.get("transB") else weights)
        last = b.node("MatMul", (gemm.inputs[0], weights * np.float32(attributes.get("alpha", 1))), 1, {})
        last.name, last.outputs[0].dtype = gemm.name, np.dtype(np.float32)
        for bias in (tensor for tensor in gemm.inputs[2:] if isinstance(tensor, gs.Constant)):
            last = b.node("Add", (last.outputs[0], bias.values * np.float32(attributes.get("beta", 1))), 1, {})
        take_over(last, gemm.outputs[0])


def quantize_linear(b: Builder, matmul: gs.Node, levels: np.ndarray, steps: np.ndarray, mean_error: np.ndarray) -> None:
    """Give `matmul` its int8 `levels` [outputs, inputs, 1, 1], and take its `mean_error` [outputs] out of its bias."""
    dtype, product = matmul.inputs[1].dtype, matmul.outputs[0]
    columns, zeros = np.ascontiguousarray(levels[:, :, 0, 0].T), np.zeros(len(steps), np.int8)
    matmul.inputs[1] = b.op("DequantizeLinear", columns, steps.astype(dtype), zeros, axis=1)
    readers = [] if product in b.graph.outputs else product.outputs
    if len(readers) == 1 and readers[0].op == "Add":
        for side, bias in enumerate(readers[0].inputs):
            if isinstance(bias, gs.Constant):
                corrected = (bias.values - mean_error).astype(dtype)
                readers[0].inputs[side] = gs.Constant(f"{matmul.name}.corrected_bias", corrected)
                return
    matmul.outputs = [gs.Variable(f"{product.name}.uncorrected", dtype)]
    b.node("Add", (matmul.outputs[0], -mean_error.astype(dtype)), 1, {}).outputs = [product]
