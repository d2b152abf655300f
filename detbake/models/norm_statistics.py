"""What batch norms tell about training: each recorded the mean and the variance of its input.

The network is run with every norm using the statistics of the images at hand, as in training. That takes out nearly
all that is particular to those images. What then reaches each norm has the recorded mean only if the layers before it
are the ones that were trained, and the first norm's variance gives the scale of the input.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess, Size, round_to_stride
from detbake.images.letterbox import letterbox, normalise
from detbake.images.scenes import make_scene
from detbake.models.model import Model
from detbake.models.overrides import ACTIVATIONS, Overrides

log = logging.getLogger(__name__)

_SIZE = (256, 256)
_MOST_IMAGES = 4
_FEWEST_VALUES = 32
"""Of a channel, for its mean to say anything."""
_GENUINE = -3.5
"""A `Fit.shift` under this shows that the statistics are those of these weights. Trained files give -5.3 or less."""
_MARGIN = 1.0
"""By which another activation must beat SiLU. On trained files the true one beats every other by 1.5 or more."""
_STRAY_LAYER = -0.7
"""A layer's shift above this is an RMS error of 0.7 standard deviations."""
WRONG_SCALE = 3.2
"""A `Fit.log_scale` beyond this is a contrast 25 times that of training. Dividing by 255 makes 5.5."""
_CANDIDATES = ("silu", "relu", "lrelu", "hardswish", "mish")


@dataclass(frozen=True)
class Fit:
    """How well the inputs of a network's norms agree with what they recorded."""

    shifts: dict[str, float]
    """For each norm but the first, the log of the mean squared error of its means, in its recorded variances."""
    log_scale: float
    """The log of the input's contrast over that in training."""

    @property
    def shift(self) -> float:
        """The mean of `shifts`."""
        return float(np.mean(list(self.shifts.values()))) if self.shifts else math.inf

    @property
    def is_genuine(self) -> bool:
        """Not so for identity norms, made-up statistics, or weights that were trained with the norms frozen."""
        return self.shift < _GENUINE


@torch.no_grad()
def measure_fit(network: nn.Module, rule: Preprocess, images: Sequence[np.ndarray] = (), size: Size = _SIZE) -> Fit:
    """Run `network` on a few uint8 RGB [h, w, 3] `images`, or on generated ones."""
    norms = {
        layer: getattr(layer, "source", name)
        for name, layer in network.named_modules()
        if isinstance(layer, nn.BatchNorm2d) and layer.running_mean is not None and layer.running_mean.any()
    }
    seen: list[tuple[str, float, float]] = []

    def renormalise(name: str, norm: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor | None:
        assert isinstance(norm, nn.BatchNorm2d)
        x, recorded = inputs[0], norm.running_var + norm.eps  # type: ignore[operator]
        if x[:, 0].numel() < _FEWEST_VALUES:
            return None
        variance, mean = torch.var_mean(x, (0, 2, 3))
        shift = ((mean - norm.running_mean).square() / recorded).mean()  # type: ignore[operator]
        seen.append((name, float((shift + 1e-6).log()), float((variance / recorded).log().median()) / 2))
        return nn.functional.batch_norm(x, None, None, norm.weight, norm.bias, training=True, eps=norm.eps)

    if norms:
        images = images[:_MOST_IMAGES] or [make_scene(size, seed).pixels for seed in range(2)]
        pixels = normalise(np.stack([letterbox(image, size, rule)[0] for image in images]), rule)
        hooks = [norm.register_forward_hook(partial(renormalise, name)) for norm, name in norms.items()]
        try:
            network.eval()(torch.from_numpy(pixels))
        finally:
            for hook in hooks:
                hook.remove()
    return Fit({name: shift for name, shift, _ in seen[1:]}, seen[0][2] if seen else 0.0)


def settle_activation(network: nn.Module, rule: Preprocess, overrides: Overrides) -> Assumption:
    """Replace every SiLU in `network` with the activation that the user set, or else that its norms speak for."""
    slots = [(m, name) for m in network.modules() for name, layer in m.named_children() if isinstance(layer, nn.SiLU)]

    def use(activation: str) -> nn.Module:
        for owner, name in slots:
            setattr(owner, name, ACTIVATIONS[activation]())
        return network

    given = overrides.take("activation")
    usual = given or "silu"
    fits = {name: measure_fit(use(name), rule) for name in dict.fromkeys((usual, *_CANDIDATES))}
    best = min(fits, key=lambda name: fits[name].shift)
    is_clear = fits[best].is_genuine and fits[best].shift < fits[usual].shift - _MARGIN
    if given and is_clear:
        log.warning("The statistics in the batch norms fit the activation %s far better than %s", best, given)
    chosen = best if is_clear and not given else usual
    is_measured = chosen == best and fits[best].is_genuine
    evidence = "which fits the statistics in its batch norms best" if is_measured else "which the file does not record"
    use(chosen)
    return Assumption("activation", f"the activation {chosen}, {evidence}", "--set activation=NAME", chosen)


def doubts(model: Model, images: Sequence[np.ndarray] = ()) -> list[str]:
    """Signs that a model, as detbake runs it, does not behave as it did in training.

    Args:
        model: Any model. One without trained batch norms gives no sign.
        images: A few uint8 RGB [h, w, 3] images like those it will see. Without any, generated ones are used.

    Returns:
        A sentence for each sign, with what to do about it.
    """
    if model.graph is not None:
        return []
    side = round_to_stride(_SIZE, model.stride)[0]
    is_free = not model.fixed_size and model.reference == "rebuild"  # a user's own code may have its size built in
    try:
        fit = measure_fit(model.network, model.preprocess, images, (side, side) if is_free else model.size)
    except RuntimeError:  # it may also take only one image at a time, which is no sign of a fault
        return []
    if not fit.is_genuine:
        return []
    found = []
    if abs(fit.log_scale) > WRONG_SCALE:
        found.append(
            f"The input has {math.exp(fit.log_scale):.3g} times the contrast that the first batch norm saw in "
            "training. If training scaled its images otherwise, give --set divisor=N, mean=R,G,B or std=R,G,B"
        )
    stray = next((name for name, shift in fit.shifts.items() if shift > _STRAY_LAYER), None)
    if stray and model.reference == "rebuild":
        found.append(
            f"Batch norm {stray} receives other values than in training, though most others do not. If the code "
            "before it was changed, export the pickled model with --trust-checkpoint, or as a detbake.CustomModel"
        )
    return found
