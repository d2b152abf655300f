"""INT8 for TensorRT: symmetric Q/DQ before each convolution and linear layer, in a network that is otherwise FP16."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch

from detbake.core.settings import Preprocess
from detbake.export.passes.units import geometry_of
from detbake.export.precision.half import HalfPlan, to_half
from detbake.export.precision.int8.calibration import Calibration
from detbake.export.precision.int8.epilogues import add_epilogue, fold_gains
from detbake.export.precision.int8.layout import Layer, find_layers
from detbake.export.precision.int8.linear import follows_attention, quantize_linear
from detbake.export.precision.int8.scales import LEVELS, Scaling, to_half_scale
from detbake.export.precision.int8.statistics import Statistics
from detbake.export.precision.int8.symmetric_scales import choose_scalings
from detbake.graph.builder import Builder


@dataclass(frozen=True)
class TensorRtScheme:
    """A `Scheme` for an FP32 network and its plan for FP16."""

    network: gs.Graph
    half: HalfPlan
    preprocess: Preprocess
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
        scalings = choose_scalings(self.network, layers, statistics)
        (pixels,), rule = self.network.inputs, self.preprocess
        is_first_read = all(reader.op == "Conv" for reader in pixels.outputs if reader.op != "Shape")
        if pixels.name in scalings and is_first_read and not any(rule.mean) and min(rule.std) == max(rule.std) > 0:
            # An image has 256 levels too, so with an offset it loses nothing.
            step = to_half_scale(torch.tensor(1 / (rule.divisor * rule.std[0])))
            scalings[pixels.name] = Scaling(float(step), offsets=(step * (LEVELS + 1)).repeat(3))
        return scalings

    def rewrite(self, calibration: Calibration, in_float: Collection[str]) -> gs.Graph:
        """A copy in INT8 and FP16."""
        return _to_int8(self.network, calibration, in_float, self.half)


def _to_int8(network: gs.Graph, calibration: Calibration, in_float: Collection[str], half: HalfPlan) -> gs.Graph:
    """A copy of the FP32 `network` in which every layer but those `in_float` is INT8, and the rest FP16."""
    graph = to_half(network, half)
    b, nodes = Builder(graph, "int8"), {node.name: node for node in graph.nodes}
    quantized: dict[str, gs.Tensor] = {}
    layers = [layer for layer in calibration.layers if layer.name not in in_float]
    integer = {layer.name for layer in layers}
    for layer in layers:
        for reader, index in layer.reads:
            node, tensor = nodes[reader.name], reader.inputs[index]
            source, scaling = node.inputs[index], calibration.scalings[tensor.name]
            if scaling.offsets is not None:
                source = _padded_input(b, node)
            if source.name not in quantized:  # one pair serves all readers, so the tensor is written once, in INT8
                layout = (-1,) if layer.is_linear else (1, -1, 1, 1)
                is_only_form = not layer.is_linear and all(other.name in integer for other in tensor.outputs)
                quantized[source.name] = _quantize(b, source, scaling, layout, is_only_form)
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
        if (offsets := calibration.scalings[layer.conv.inputs[0].name].offsets) is not None:
            sums = weights.dequantize().sum((2, 3)).unflatten(0, (conv.attrs.get("group", 1), -1))
            bias = bias + (sums @ offsets.view(len(sums), -1, 1)).flatten().numpy()
        corrected = (bias - calibration.mean_errors[layer.name].numpy()).astype(dtype)
        conv.inputs = [conv.inputs[0], weight, gs.Constant(f"{layer.name}.corrected_bias", corrected)]
    fold_gains(graph.cleanup(), b.scope)
    return graph.cleanup().toposort()


def _padded_input(b: Builder, conv: gs.Node) -> gs.Tensor:
    """Take any padding out of `conv`, so that its zeros get the offset too."""
    source, (top, left, bottom, right) = conv.inputs[0], geometry_of(conv)["pads"]
    if not any((top, left, bottom, right)):
        return source
    conv.attrs = conv.attrs | {"pads": [0] * 4}
    padded = b.op("Pad", source, [0, 0, top, left, 0, 0, bottom, right])
    padded.dtype = source.dtype
    return padded


def _quantize(b: Builder, tensor: gs.Tensor, scaling: Scaling, layout: tuple[int, ...], by_part: bool) -> gs.Tensor:
    step, zero = np.array(scaling.step, tensor.dtype), np.int8(0)
    gains, offsets = (None if values is None else values.numpy() for values in (scaling.gains, scaling.offsets))
    if gains is not None or offsets is not None:
        both = np.broadcast_arrays(1 if gains is None else gains, 0 if offsets is None else offsets)
        tensor = add_epilogue(b, tensor, both[0], both[1], layout, by_part)
    return b.op("DequantizeLinear", b.op("QuantizeLinear", tensor, step, zero), step, zero)
