"""Writing Q/DQ into a network that is already in FP16."""

from collections.abc import Collection

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.half import HalfPlan, to_half
from detbake.export.int8.calibration import Calibration
from detbake.export.int8.scales import Scaling
from detbake.plugins.builder import Builder


def to_int8(network: gs.Graph, calibration: Calibration, in_float: Collection[str], half: HalfPlan) -> gs.Graph:
    """A copy of the FP32 `network` in which every layer but those `in_float` is INT8, and the rest FP16."""
    graph = to_half(network, half)
    b, nodes = Builder(graph, "int8"), {node.name: node for node in graph.nodes}
    quantized: dict[str, gs.Tensor] = {}
    for layer in calibration.layers:
        if layer.name in in_float:
            continue
        for reader, index in layer.reads:
            node = nodes[reader.name]
            source = node.inputs[index]
            if source.name not in quantized:  # one pair serves all readers, so the tensor is written once, in INT8
                quantized[source.name] = _quantize(b, source, calibration.scalings[reader.inputs[index].name])
            node.inputs[index] = quantized[source.name]

        conv, weights = nodes[layer.name], calibration.weights[layer.name]
        dtype = conv.inputs[1].dtype  # FP32 where FP16 would overflow
        steps = weights.steps.numpy().astype(dtype)
        weight = b.op("DequantizeLinear", weights.values.numpy(), steps, np.zeros(len(steps), np.int8), axis=0)
        bias = layer.conv.inputs[2].values if len(layer.conv.inputs) > 2 else 0
        corrected = (bias - calibration.mean_errors[layer.name].numpy()).astype(dtype)
        conv.inputs = [conv.inputs[0], weight, gs.Constant(f"{layer.name}.corrected_bias", corrected)]
    return graph.cleanup().toposort()


def _quantize(b: Builder, tensor: gs.Tensor, scaling: Scaling) -> gs.Tensor:
    step, zero = np.array(scaling.step, tensor.dtype), np.int8(0)
    if scaling.gains is not None:
        tensor = b.op("Mul", tensor, scaling.gains.numpy().astype(step.dtype).reshape(1, -1, 1, 1))
    return b.op("DequantizeLinear", b.op("QuantizeLinear", tensor, step, zero), step, zero)


def shift_heads(graph: gs.Graph, names: Collection[str], shift: float) -> None:
    """Add `shift` to the named outputs, through the bias of the convolution that makes each where there is one."""
    b = Builder(graph, "level")
    for index, head in enumerate(graph.outputs):
        if head.name not in names:
            continue
        maker = head.inputs[0]
        maker = maker.inputs[0].inputs[0] if maker.op == "Cast" else maker
        if maker.op == "Conv" and len(maker.inputs) > 2:
            maker.inputs[2] = gs.Constant(f"{head.name}.levelled_bias", maker.inputs[2].values + shift)
        else:
            graph.outputs[index] = shifted = b.op("Add", head, shift)
            shifted.name, shifted.dtype, head.name = head.name, head.dtype, f"{head.name}.unlevelled"
