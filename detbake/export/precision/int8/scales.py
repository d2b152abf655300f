"""Choosing each activation's scale, by the error that it causes in the detections."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.precision.int8.layout import Layer, scale_groups
from detbake.export.precision.int8.statistics import BINS_AN_OCTAVE, MAGNITUDES, Statistics

LEVELS = 127
CLIP_PENALTY = 2.0
"""Neighbouring values are clipped together and in one direction, so their errors add up as rounding errors do not."""
_WORTH_A_KERNEL = 0.01
"""Rescaling may cost TensorRT a pass over the tensor, so it must remove this share of the network's error."""
_INSURANCE = 0.003
"""The share of the network's error that each tensor may spend on headroom."""
MOST_HEADROOM = 5
"""In bins: about half as much again."""
_STRENGTHS = (0.5, 0.75, 1.0)
_WIDEST_RATIO = 64
"""A channel that was quiet in every image may wake up in the next, so none is amplified more than this."""


@dataclass(frozen=True)
class Scaling:
    """How one activation is rounded to 8 bits."""

    step: float
    """For TensorRT, exact in FP16."""
    gains: Tensor | None = None
    """[channels], exact in FP16: multiplied in before Q to even out the channels, and divided out of the weights."""
    zero: int | None = None
    """For uint8, the level that stands for 0. None is symmetric int8."""

    def quantize(self, values: Tensor) -> Tensor:
        """What Q and DQ leave of [1, C, H, W], gains included."""
        factor = 1 / self.step if self.gains is None else self.gains.to(values.device).view(-1, 1, 1) / self.step
        lowest = -LEVELS - 1 if self.zero is None else -self.zero
        return (values * factor).round_().clamp_(lowest, lowest + 255).mul_(self.step)


def to_half_scale(scale: Tensor) -> Tensor:
    """Scales are stored in FP16, where a smaller one would lose its precision or round to zero."""
    limits = torch.finfo(torch.float16)
    return scale.clamp(limits.smallest_normal, limits.max).half().float()


def choose_scalings(graph: gs.Graph, layers: Sequence[Layer], statistics: Statistics) -> dict[str, Scaling]:
    """Tensors in a group share one scale. Those that gain most leave it, with or without evening out their channels."""
    readers: dict[str, list[tuple[Layer, gs.Node]]] = {}
    for layer in layers:
        for node, index in layer.reads:
            readers.setdefault(node.inputs[index].name, []).append((layer, node))
    groups = scale_groups(graph, readers)
    curves = {name: statistics.histograms[name].sum(0) @ _errors() for name in readers}

    def group_error(members: Sequence[str]) -> float:
        return float(sum((curves[name] for name in members), torch.zeros(1)).min())

    typical = typical_error(map(group_error, groups))
    slack = _INSURANCE * typical
    alone = {name: _best_alone(name, readers[name], statistics, slack) for name in readers}

    def gain(group: list[str], name: str) -> float:
        return group_error(group) - group_error([other for other in group if other != name]) - alone[name][0]

    scalings: dict[str, Scaling] = {}
    while any(groups):
        best, name, group = max((gain(group, name), name, group) for group in groups for name in group)
        if best <= _WORTH_A_KERNEL * typical:
            break
        group.remove(name)
        scalings[name] = alone[name][1]
    for group in filter(None, groups):
        scalings |= dict.fromkeys(
            group, Scaling(_best_step(sum((curves[name] for name in group), torch.zeros(1)), slack))
        )
    return scalings


def typical_error(by_group: Iterable[float]) -> float:
    """The network's. The worst few groups can dwarf all others, but they are the ones that end up in float."""
    errors = sorted(by_group)
    return sum(errors[: 1 + len(errors) * 9 // 10])


@cache
def _errors() -> Tensor:
    """[bins, clips]: the squared error of a value of each magnitude, with each of MAGNITUDES as the clip."""
    value, clip = MAGNITUDES.double()[:, None], MAGNITUDES.double()
    rounding = torch.minimum(value.square(), (clip / LEVELS).square() / 12)
    return rounding + CLIP_PENALTY * (value - clip).clamp(min=0).square()


def _best_step(curve: Tensor, slack: float) -> float:
    """Of least error, and then as much wider as `slack` more error buys.

    Deep layers answer to kinds of object, and a new kind can drive them past any value in the images. Their rounding
    error is small, so that is also where headroom is cheap.
    """
    best = int(curve.argmin())
    wider = int((curve[best + 1 : best + 1 + MOST_HEADROOM] <= curve[best] + slack).sum())
    return float(to_half_scale(MAGNITUDES[best + wider] / LEVELS))


def _best_alone(
    name: str, readers: Sequence[tuple[Layer, gs.Node]], statistics: Statistics, slack: float
) -> tuple[float, Scaling]:
    """The least error that a tensor can have with a scale of its own, counting what gains cost the weights."""
    histogram = statistics.histograms[name]
    curve = histogram.sum(0) @ _errors()
    options = [(float(curve.min()), Scaling(_best_step(curve, slack)))]
    if any(node is not layer.conv for layer, node in readers):  # an Add has no weights to divide the gains out of
        return options[0]
    bins = torch.arange(len(MAGNITUDES))
    peaks = (bins * (histogram > 0)).amax(1)
    deficits = (peaks.max() - peaks).clamp(max=BINS_AN_OCTAVE * int(np.log2(_WIDEST_RATIO)))
    plain = sum(_weight_error(layer, statistics, torch.ones(len(peaks))) for layer, _ in readers)
    for strength in _STRENGTHS:
        shifts = (deficits * strength).long()
        gains = (2 ** (shifts / BINS_AN_OCTAVE)).half().float()
        weights = histogram / gains.square()[:, None]  # an amplified channel has a smaller gradient
        moved = torch.bincount((bins + shifts[:, None]).clamp(max=bins[-1]).flatten(), weights.flatten(), len(bins))
        curve = moved @ _errors()
        extra = sum(_weight_error(layer, statistics, gains) for layer, _ in readers) - plain
        options.append((float(curve.min()) + extra, Scaling(_best_step(curve, slack), gains)))
    return min(options, key=lambda option: option[0])


def _weight_error(layer: Layer, statistics: Statistics, gains: Tensor) -> float:
    """The error of rounding the weights, if the layer's input is multiplied by `gains`."""
    groups = layer.conv.attrs.get("group", 1)
    weights = torch.tensor(layer.as_conv.inputs[1].values).abs().amax((2, 3)).unflatten(0, (groups, -1))
    steps = (weights / gains.view(groups, 1, -1)).amax(2) / LEVELS
    variances = statistics.moments[layer.name].variances().cpu().view(len(gains), -1).sum(1) * gains.square()
    noise = steps.square() / 12 * variances.view(groups, -1).sum(1, keepdim=True)
    return float(noise.flatten() @ statistics.output_weights[layer.name])
