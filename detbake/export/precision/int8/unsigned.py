"""INT8 for onnxruntime's CPU kernels: uint8 with a zero point, on every tensor from one integer kernel to the next."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.passes.units import Unit, find_units, is_depthwise, is_variable, maker_of, take_over, weights_of
from detbake.export.passes.upsampling import repeats_pixels
from detbake.export.precision.half import value_nodes
from detbake.export.precision.int8.calibration import Calibration
from detbake.export.precision.int8.layout import MOVES_VALUES, Layer, find_layers, scale_groups
from detbake.export.precision.int8.linear import quantize_linear
from detbake.export.precision.int8.scales import CLIP_PENALTY, Scaling, typical_error
from detbake.export.precision.int8.statistics import MAGNITUDES, Statistics, weighted_histogram
from detbake.graph.builder import Builder

_TOP = 255
_CLIPS = torch.cat([torch.zeros(1), MAGNITUDES]).double()
_PROBABILITY = Scaling(1 / _TOP, zero=0)
_FOLDED = ("Relu",)
"""Activations that a quantization from zero upward does by itself."""
_INSURANCE = 0.1
"""The share of the network's error that all tensors together may spend on headroom."""
_MOST_HEADROOM = 5
"""In bins: about half as much again."""
_ACTIVATION_COST, _CONVERSION_COST = 35, 60
"""For each value, in the multiply-adds that INT8 must speed up to pay for it. From profiles on AVX-512 with VNNI."""


@dataclass
class SignedStatistics(Statistics):
    """Its histograms are [2, bins]: of positive and of negative values, over all channels."""

    def on_read(self, layer: Layer, tensor: str, values: Tensor, gradient: Tensor) -> None:
        """See `Observer`."""
        counted = weighted_histogram(layer.planes(values), layer.planes(gradient), lambda by_pixel: by_pixel < 0, 2)
        self.histograms[tensor] = self.histograms.get(tensor, 0) + counted

    def on_output(self, layer: Layer, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> None:
        """See `Observer`."""
        super().on_output(layer, inputs, outputs, gradient)
        if layer.rounds_output:
            self.on_read(layer, layer.conv.outputs[0].name, outputs, gradient)


@dataclass(frozen=True)
class CpuScheme:
    """The `Scheme` of onnxruntime's CPU provider."""

    network: gs.Graph
    elsewhere: Collection[str] = field(default_factory=frozenset)
    """Convolutions that will run only at a few positions. They stay in FP32, and do not count."""

    def statistics(self) -> Statistics:
        """See `Scheme`."""
        return SignedStatistics()

    def layers(self) -> list[Layer]:
        """See `Scheme`."""
        return [
            replace(
                layer, rounds_output=not layer.is_linear, sums_pairs=not is_depthwise(layer.as_conv), tied=frozenset()
            )
            for layer in find_layers(self.network)
        ]

    def in_float(self, calibration: Calibration) -> set[str]:
        """The first layers, for as long as floats are faster, and the heads, whose logits would tie in 256 steps."""
        heads = {tensor.name for tensor in self.network.outputs}
        last = {layer.name for layer in calibration.layers if layer.conv.outputs[0].name in heads}
        return last | _fastest_float_start(calibration)

    def scalings(self, layers: Sequence[Layer], statistics: Statistics) -> dict[str, Scaling]:
        """Tensors that are only copied into one another share a scale, so that copying is all it takes."""
        histograms = statistics.histograms
        movers = [node for node in value_nodes(self.network) if node.op in MOVES_VALUES]
        moved = [tensor.name for node in movers for tensor in (*node.inputs, *node.outputs)]
        groups = scale_groups(self.network, dict.fromkeys([*histograms, *moved]))
        seen = {tuple(group): [histograms[name] for name in group if name in histograms] for group in groups}
        summed = {group: torch.stack(parts).sum(0) for group, parts in seen.items() if parts}
        slack = _INSURANCE / len(summed) * typical_error(float(_errors(h).min()) for h in summed.values())
        ranges = {group: _best_range(histogram, slack) for group, histogram in summed.items()}
        return {name: scaling for group, scaling in ranges.items() for name in group}

    def rewrite(self, calibration: Calibration, in_float: Collection[str]) -> gs.Graph:
        """See `Scheme`."""
        graph, scalings = self.network.copy(), dict(calibration.scalings)
        integer = _integer_nodes(graph, scalings, {layer.name for layer in calibration.layers} - set(in_float))
        integer |= {layer.name for layer in calibration.layers if layer.is_linear} - set(in_float)
        b, readable = Builder(graph, "int8"), {}
        for node in list(graph.nodes):
            for index, tensor in enumerate(node.inputs):
                is_rounded = bool(tensor.inputs) and tensor.inputs[0].name in integer
                is_inner = node.op in _FOLDED and is_rounded and node.name in integer
                if tensor.name in scalings and (is_rounded or node.name in integer) and not is_inner:
                    if tensor.name not in readable:
                        step, zero = np.float32(scalings[tensor.name].step), np.uint8(scalings[tensor.name].zero or 0)
                        readable[tensor.name] = b.op(
                            "DequantizeLinear", b.op("QuantizeLinear", tensor, step, zero), step, zero
                        )
                    node.inputs[index] = readable[tensor.name]
        for layer in calibration.layers:
            if layer.name in integer:
                conv = next(node for node in graph.nodes if node.name == layer.name)
                weights = calibration.weights[layer.name]
                steps = weights.steps.numpy()
                if layer.is_linear:  # onnxruntime has a kernel from integers to floats for these
                    quantize_linear(b, conv, weights.values.numpy(), steps, calibration.mean_errors[layer.name].numpy())
                    continue
                bias_steps = steps * np.float32(scalings[layer.conv.inputs[0].name].step)
                bias = (weights_of(layer.conv)[1] - calibration.mean_errors[layer.name].numpy()) / bias_steps
                whole_bias = bias.astype(float).round().clip(-(1 << 30), 1 << 30).astype(np.int32)
                conv.inputs = [conv.inputs[0]] + [
                    b.op("DequantizeLinear", values, scale, np.zeros(len(scale), values.dtype), axis=0)
                    for values, scale in ((weights.values.numpy(), steps), (whole_bias, bias_steps))
                ]
        for node in [node for node in graph.nodes if node.op == "Resize" and node.name in integer]:
            _repeat_pixels(b, node)
        for unit in find_units(graph.cleanup().toposort()):
            _keep_in_float(b, unit)
        return graph.cleanup().toposort()


def _fastest_float_start(calibration: Calibration) -> set[str]:
    """Early layers have few channels and large maps, so INT8 saves them less than its passes over the maps cost."""
    layers, sizes = calibration.layers, calibration.sizes
    last_reader = {feeder: index for index, layer in enumerate(layers) for feeder in layer.feeders}

    def cost(count: int) -> float:
        start = layers[:count]
        crossing = sum(sizes[layer.name] for layer in start if last_reader.get(layer.name, 0) >= count)
        lost = sum(calibration.shares[layer.name] - _ACTIVATION_COST * sizes[layer.name] for layer in start)
        return lost + _CONVERSION_COST * crossing

    # The integer kernel is several times slower than the float one on three channels, so the first never counts.
    return {layer.name for layer in layers[: min(range(1, len(layers) + 1), key=cost)]}


def _keep_in_float(b: Builder, unit: Unit) -> None:
    """onnxruntime quantizes any convolution that lies right between a DQ and a Q, so a no-op must come between."""
    readers = list(unit.output.outputs)
    is_bare = all(node.op in ("Relu", "Clip") for node in unit.activation)
    if is_bare and maker_of(unit.conv.inputs[0], "DequantizeLinear") and [r.op for r in readers] == ["QuantizeLinear"]:
        readers[0].inputs[0] = b.op("Max", unit.output, np.finfo(np.float32).min)


def _repeat_pixels(b: Builder, resize: gs.Node) -> None:
    """Enlarge a uint8 map by copying whole pixels, where onnxruntime's Resize goes byte by byte."""
    dequantize = maker_of(resize.inputs[0], "DequantizeLinear")
    if dequantize is None or not repeats_pixels(resize):
        return
    pixels = b.op("Transpose", dequantize.inputs[0], perm=[0, 2, 3, 1])
    repeated = b.op("Expand", b.op("Unsqueeze", pixels, [2, 4]), [1, 1, 2, 1, 2, 1])
    enlarged = b.op("Reshape", repeated, b.op("Mul", b.op("Shape", pixels), [1, 2, 2, 1]))
    planes = b.op("Transpose", enlarged, perm=[0, 3, 1, 2])
    take_over(b.node("DequantizeLinear", (planes, *dequantize.inputs[1:]), 1, {}), resize.outputs[0])


def _integer_nodes(graph: gs.Graph, scalings: dict[str, Scaling], convs: Collection[str]) -> set[str]:
    """The INT8 `convs`, and what can follow them without a return to floats. Adds the scales that they need."""
    integer = set()
    for unit in find_units(graph):
        if unit.conv.name in convs:
            integer.add(unit.conv.name)
            kinds = [node.op for node in unit.activation]
            if unit.output.name in scalings and kinds in (["Sigmoid", "Mul"], ["LeakyRelu"], ["Relu"]):
                integer.update(node.name for node in unit.activation)
                if kinds[0] == "Sigmoid":
                    scalings[unit.activation[0].outputs[0].name] = _PROBABILITY
    for node in graph.nodes:
        operands = _operands(node)
        follows = any(maker.name in integer for tensor in operands for maker in tensor.inputs)
        if follows and node.op in (*MOVES_VALUES, "Add") and all(tensor.name in scalings for tensor in operands):
            readers = node.outputs[0].outputs
            tail = [node, readers[0]] if node.op == "Add" and [r.op for r in readers] == ["Relu"] else [node]
            if all(tensor.name in scalings for tensor in tail[-1].outputs):
                integer.update(member.name for member in tail)
    return integer


def _operands(node: gs.Node) -> list[gs.Tensor]:
    return list(filter(is_variable, node.inputs if node.op in ("Concat", "Add") else node.inputs[:1]))


def _errors(histogram: Tensor) -> Tensor:
    """[upper clip, lower clip], for weights [2, bins] on the magnitudes of positive and of negative values."""
    above, below = histogram @ (CLIP_PENALTY * (MAGNITUDES.double()[:, None] - _CLIPS).clamp(min=0).square())
    return above[:, None] + below + histogram.sum() * ((_CLIPS[:, None] + _CLIPS) / _TOP).square() / 12


def _best_range(histogram: Tensor, slack: float) -> Scaling:
    """Of least error, and then on each side as much wider as `slack` buys, up to some way past the values seen."""
    errors = _errors(histogram)
    best = divmod(int(errors.argmin()), len(_CLIPS))
    clips = []
    for start, curve, weights in zip(best, (errors[:, best[1]], errors[best[0]]), histogram, strict=True):
        limit = int(weights.nonzero().max()) + 1 + _MOST_HEADROOM if weights.any() else 0
        clips.append(float(_CLIPS[start + int((curve[start + 1 : limit + 1] <= errors.min() + slack / 2).sum())]))
    step = max(sum(clips) / _TOP, 1e-9)
    return Scaling(float(np.float32(step)), zero=round(clips[1] / step))
