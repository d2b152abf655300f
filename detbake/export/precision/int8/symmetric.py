"""INT8 for TensorRT: symmetric Q/DQ before each convolution and linear layer, in a network that is otherwise FP16."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.precision.half import HalfPlan, to_half
from detbake.export.precision.int8.calibration import Calibration
from detbake.export.precision.int8.layout import Layer, find_layers
from detbake.export.precision.int8.linear import follows_attention, quantize_linear
from detbake.export.precision.int8.scales import Scaling, choose_scalings
from detbake.export.precision.int8.statistics import Statistics
from detbake.graph.builder import Builder


@dataclass(frozen=True)
class TensorRtScheme:
    """A `Scheme` for an FP32 network and its plan for FP16."""

    network: gs.Graph
    half: HalfPlan
    elsewhere = ()

    def statistics(self) -> Statistics:
        """Magnitudes by channel."""
        return Statistics()

    def layers(self) -> list[Layer]:
        """TensorRT 11 is reported to give wrong values for an INT8 projection of FP16 attention, so none is one."""
        return find_layers(self.network, is_barred=follows_attention)

    def in_float(self, calibration: Calibration) -> set[str]:
        """None: a GPU gains from INT8 in every layer."""
        return set()

    def scalings(self, layers: Sequence[Layer], statistics: Statistics) -> dict[str, Scaling]:
        """Symmetric, and shared where that is cheap."""
        return choose_scalings(self.network, layers, statistics)

    def rewrite(self, calibration: Calibration, in_float: Collection[str]) -> gs.Graph:
        """A copy in INT8 and FP16."""
        return _to_int8(self.network, calibration, in_float, self.half)


def _to_int8(network: gs.Graph, calibration: Calibration, in_float: Collection[str], half: HalfPlan) -> gs.Graph:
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
                scaling = calibration.scalings[reader.inputs[index].name]
                quantized[source.name] = _quantize(b, source, scaling, (-1,) if layer.is_linear else (1, -1, 1, 1))
            node.inputs[index] = quantized[source.name]

        conv, weights = nodes[layer.name], calibration.weights[layer.name]
        if layer.is_linear:
            error = calibration.mean_errors[layer.name].numpy()
            quantize_linear(b, conv, weights.values.numpy(), weights.steps.numpy(), error)
            continue
        dtype = conv.inputs[1].dtype  # FP32 where FP16 would overflow
        steps = weights.steps.numpy().astype(dtype)
        weight = b.op("DequantizeLinear", weights.values.numpy(), steps, np.zeros(len(steps), np.int8), axis=0)
        bias = layer.conv.inputs[2].values if len(layer.conv.inputs) > 2 else 0
        corrected = (bias - calibration.mean_errors[layer.name].numpy()).astype(dtype)
        conv.inputs = [conv.inputs[0], weight, gs.Constant(f"{layer.name}.corrected_bias", corrected)]
    return graph.cleanup().toposort()


def _quantize(b: Builder, tensor: gs.Tensor, scaling: Scaling, channels: tuple[int, ...]) -> gs.Tensor:
    step, zero = np.array(scaling.step, tensor.dtype), np.int8(0)
    if scaling.gains is not None:
        tensor = b.op("Mul", tensor, scaling.gains.numpy().astype(step.dtype).reshape(channels))
    return b.op("DequantizeLinear", b.op("QuantizeLinear", tensor, step, zero), step, zero)
