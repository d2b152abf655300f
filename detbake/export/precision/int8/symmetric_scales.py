"""Choosing the scales of TensorRT's symmetric INT8, and what is done to a tensor so that it uses the levels well."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.passes.units import geometry_of
from detbake.export.precision.int8.epilogues import floor_of, is_copy, own_channels
from detbake.export.precision.int8.layout import Layer, scale_groups
from detbake.export.precision.int8.scales import (
    CLIP_PENALTY,
    LEVELS,
    Scaling,
    to_half_scale,
    typical_error,
)
from detbake.export.precision.int8.statistics import BINS_AN_OCTAVE, MAGNITUDES, Statistics

# The share of the network's error that each step must remove.
_WORTH_A_KERNEL = 0.02
"""A second scale for a tensor that is also copied, which costs TensorRT a pass over it."""
_WORTH_A_VECTOR = 0.003
"""A number for each channel, in the kernel that makes the tensor."""
_WORTH_A_NUMBER = 0.002
"""One number for all channels there."""

_INSURANCE = 0.003
"""The share of the network's error that each tensor may spend on headroom."""
_MOST_HEADROOM = 8
"""In bins: twice as much."""
_STRENGTHS = (0.0, 0.5, 0.75)
"""Of equalisation. At 1 every channel would just fill the range, and some of them overflow in any new image."""
_WIDEST_RATIO = 64
"""A channel that was quiet in every image may wake up in the next, so none is amplified more than this."""
_LARGEST_CENTRED = 512
"""An offset enlarges the sums of the layers that read it, which must stay within FP16."""


@dataclass(frozen=True)
class _Activation:
    """A tensor to be quantized."""

    tensor: gs.Tensor
    readers: Sequence[tuple[Layer, gs.Node]]
    statistics: Statistics

    @property
    def histogram(self) -> Tensor:
        """[channels, bins]"""
        return self.statistics.histograms[self.tensor.name]

    @property
    def takes_gains(self) -> bool:
        """An Add has no weights to divide gains out of."""
        return all(node is layer.conv for layer, node in self.readers)

    @property
    def takes_offsets(self) -> bool:
        """A convolution pads with zeros, which an offset would give another meaning."""
        return all(not layer.is_linear and not any(geometry_of(layer.conv)["pads"]) for layer, _ in self.readers)

    def error(self, scaling: Scaling) -> float:
        """In the detections, from rounding it and its readers' weights."""
        gains = torch.ones(len(self.histogram)) if scaling.gains is None else scaling.gains
        top = LEVELS * scaling.step + (0 if scaling.offsets is None else scaling.offsets)
        own = (self.histogram * _errors((top / gains)[:, None], (scaling.step / gains)[:, None])).sum()
        weighted = (layer for layer, node in self.readers if node is layer.conv)
        return float(own) + sum(_weight_error(layer, self.statistics, gains) for layer in weighted)


def choose_scalings(graph: gs.Graph, layers: Sequence[Layer], statistics: Statistics) -> dict[str, Scaling]:
    """Tensors that are copied into one another share a scale, unless one gains much by leaving its group.

    Channels that are computed for one tensor alone are then fitted to its scale, by the kernel that computes them.
    """
    activations = _activations(layers, statistics)
    groups = scale_groups(graph, activations)
    curves = {name: each.histogram.sum(0) @ _curves() for name, each in activations.items()}

    def group_error(members: Sequence[str]) -> float:
        return float(sum((curves[name] for name in members), torch.zeros(1)).min())

    typical, scalings = typical_error(map(group_error, groups)), {}
    own = {name: own_channels(each.tensor, len(each.histogram)) for name, each in activations.items()}
    apart: dict[str, tuple[float, Scaling]] = {}
    for name, each in activations.items():
        channels, _ = own[name]
        if channels.all():
            scalings[name] = _best_alone(each, typical, may_change=True)[1]
        elif channels.any() and each.takes_gains:
            curves[name] = each.histogram[~channels].sum(0) @ _curves()
        else:
            apart[name] = _best_alone(each, typical, may_change=not is_copy(each.tensor))
    groups = [[name for name in group if name not in scalings] for group in groups]

    def saving(group: list[str], name: str) -> float:
        alone = float(curves[name].min()) - apart[name][0]
        return group_error(group) - group_error([other for other in group if other != name]) - alone

    while options := [(saving(group, name), name, group) for group in groups for name in group if name in apart]:
        best, name, group = max(options)
        if best <= _WORTH_A_KERNEL * typical:
            break
        group.remove(name)
        scalings[name] = apart[name][1]
    for group in filter(None, groups):
        step = _best_step(sum((curves[name] for name in group), torch.zeros(1)), typical)
        for name in group:
            fitted = () if name in apart else _conditionings(activations[name], *own[name], step, typical)
            scalings[name] = _best(activations[name], Scaling(step), fitted, typical)[1]
    return scalings


def _activations(layers: Sequence[Layer], statistics: Statistics) -> dict[str, _Activation]:
    readers: dict[str, tuple[gs.Tensor, list[tuple[Layer, gs.Node]]]] = {}
    for layer in layers:
        for node, index in layer.reads:
            readers.setdefault(node.inputs[index].name, (node.inputs[index], []))[1].append((layer, node))
    return {name: _Activation(*found, statistics) for name, found in readers.items()}


def _best_alone(activation: _Activation, typical: float, may_change: bool) -> tuple[float, Scaling]:
    """With a scale of its own. A copy `may_change` only if all its parts can be changed where they are made."""
    plain = Scaling(_best_step(activation.histogram.sum(0) @ _curves(), typical))
    others = _conditionings(
        activation, np.ones(len(activation.histogram), bool), floor_of(activation.tensor), None, typical
    )
    return _best(activation, plain, others if may_change and activation.takes_gains else (), typical)


def _best(
    activation: _Activation, plain: Scaling, others: Iterable[tuple[float, Scaling]], typical: float
) -> tuple[float, Scaling]:
    """The error that the best saves over `plain`, less its price, and that scaling."""
    error = activation.error(plain)
    savings = [(error - activation.error(scaling) - price * typical, scaling) for price, scaling in others]
    return max([(0.0, plain), *savings], key=lambda option: option[0])


def _conditionings(
    activation: _Activation, channels: np.ndarray, floor: float, step: float | None, typical: float
) -> Iterator[tuple[float, Scaling]]:
    """Ways to change `channels`, each with its price, for a given `step` or the best one.

    Equalising amplifies the quiet channels. Centring moves `floor` to the lowest level: an activation such as SiLU
    hardly uses the negative ones, so its steps become nearly twice as fine.
    """
    histogram, bins = activation.histogram[channels], torch.arange(len(MAGNITUDES))
    peaks = (bins * (histogram > 0)).amax(1)
    deficits = (peaks.max() - peaks).clamp(max=BINS_AN_OCTAVE * int(np.log2(_WIDEST_RATIO)))
    may_centre = activation.takes_offsets and math.isfinite(floor) and MAGNITUDES[peaks.max()] <= _LARGEST_CENTRED
    for strength, is_centred in itertools.product(_STRENGTHS, (False, True) if may_centre else (False,)):
        shifts = (deficits * strength).long()
        gains = 2 ** (shifts / BINS_AN_OCTAVE)
        weights = histogram / gains.square()[:, None]  # an amplified channel has a smaller gradient
        moved = torch.bincount((bins + shifts[:, None]).clamp(max=bins[-1]).flatten(), weights.flatten(), len(bins))
        best = _best_step(moved @ _curves(2 * LEVELS if is_centred else LEVELS), typical)
        if is_centred:
            gains *= 2 / (1 + (-floor * gains / (best * LEVELS)).clamp(max=1))
        chosen = step or float(to_half_scale(best / gains.min()))
        all_gains, offsets = torch.ones(len(channels)), torch.zeros(len(channels))
        if strength or step:
            all_gains[channels] = to_half_scale(gains * chosen / best)
        if is_centred:  # by whole steps, so that zero stays exact
            steps = (LEVELS + floor * all_gains[channels] / chosen).floor().clamp(min=0)
            offsets[channels] = (steps * chosen).half().float()
        scaling = Scaling(chosen, all_gains if (all_gains != 1).any() else None, offsets if offsets.any() else None)
        yield _WORTH_A_VECTOR if strength else _WORTH_A_NUMBER, scaling


def _errors(clip: Tensor, step: Tensor) -> Tensor:
    """[..., bins]: the squared error of a value of each of MAGNITUDES, for `clip` and `step` [..., 1]."""
    value = MAGNITUDES.double()
    return torch.minimum(value.square(), step.square() / 12) + CLIP_PENALTY * (value - clip).clamp(min=0).square()


@cache
def _curves(levels: int = LEVELS) -> Tensor:
    """[bins, clips]: `_errors` with each of MAGNITUDES as the clip."""
    clips = MAGNITUDES.double()[:, None]
    return _errors(clips, clips / levels).T


def _best_step(curve: Tensor, typical: float) -> float:
    """Of least error, and then as much wider as its insurance buys.

    Deep layers answer to kinds of object, and a new kind can drive them past any value in the images. Their rounding
    error is small, so that is also where headroom is cheap.
    """
    best = int(curve.argmin())
    wider = int((curve[best + 1 : best + 1 + _MOST_HEADROOM] <= curve[best] + _INSURANCE * typical).sum())
    return float(to_half_scale(MAGNITUDES[best + wider] / LEVELS))


def _weight_error(layer: Layer, statistics: Statistics, gains: Tensor) -> float:
    """The error of rounding the weights, if the layer's input is multiplied by `gains`."""
    groups = layer.conv.attrs.get("group", 1)
    weights = torch.tensor(layer.as_conv.inputs[1].values).abs().amax((2, 3)).unflatten(0, (groups, -1))
    steps = (weights / gains.view(groups, 1, -1)).amax(2) / LEVELS
    variances = statistics.moments[layer.name].variances().cpu().view(len(gains), -1).sum(1) * gains.square()
    noise = steps.square() / 12 * variances.view(groups, -1).sum(1, keepdim=True)
    return float(noise.flatten() @ statistics.output_weights[layer.name])
