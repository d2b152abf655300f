"""TensorRT's rules for Q/DQ, held against a finished graph. It builds many that break them, wrongly or slowly."""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.errors import CheckError

_Q, _DQ = "QuantizeLinear", "DequantizeLinear"


def check_quantization(graph: gs.Graph, head_names: Collection[str]) -> None:
    """Raise CheckError, naming the node, if the graph breaks one of TensorRT's rules for Q/DQ."""
    decoding = set(head_names)
    for node in graph.nodes:
        in_decode = any(tensor.name in decoding for tensor in node.inputs)
        if in_decode:
            decoding.update(tensor.name for tensor in node.outputs)
        for fault in _faults(node, in_decode):
            raise CheckError(f"INT8 check failed: {node.name} {fault}")


def _maker(tensor: gs.Tensor) -> str | None:
    return tensor.inputs[0].op if tensor.inputs else None


def _faults(node: gs.Node, in_decode: bool) -> Iterator[str]:
    if node.op in (_Q, _DQ):
        source, scale, zero = node.inputs
        if in_decode:
            yield "quantizes inside decode"
        if zero.dtype != np.int8 or zero.values.any():
            yield "is not symmetric int8"
        if not (np.isfinite(scale.values) & (scale.values > 0)).all():
            yield "has a scale that is not a positive number"
        if isinstance(source, gs.Constant):
            axis = int(source.values.ndim == 2)  # a MatMul's weights are [inputs, outputs]
            if node.attrs.get("axis") != axis or scale.values.shape != (source.values.shape[axis],):
                yield "does not give each output channel of the weights its own scale"
        elif scale.values.size != 1:
            yield "gives an activation more than one scale"
        elif node.op == _DQ and not (_maker(source) == _Q and source.inputs[0].inputs[1].values == scale.values):
            yield "does not undo a Q of the same scale"
    elif node.op in ("Conv", "MatMul"):
        if (_maker(node.inputs[0]) == _DQ) != (_maker(node.inputs[1]) == _DQ):
            yield "has only one of its input and its weights quantized"
        if any(_maker(bias) == _DQ for bias in node.inputs[2:]):
            yield "has a quantized bias"
    elif node.op == "Add" and all(_maker(tensor) == _DQ for tensor in node.inputs):
        yield "has both inputs quantized, which keeps it from fusing with its convolution"
