"""How an activation is rounded to 8 bits, and what both targets' choices of scales share."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

LEVELS = 127
CLIP_PENALTY = 2.0
"""Neighbouring values are clipped together and in one direction, so their errors add up as rounding errors do not."""


@dataclass(frozen=True)
class Scaling:
    """How one activation is rounded to 8 bits."""

    step: float
    """For TensorRT, exact in FP16."""
    gains: Tensor | None = None
    """[channels], exact in FP16: multiplied in before Q to even out the channels, and divided out of the weights."""
    offsets: Tensor | None = None
    """[channels], exact in FP16: subtracted after the gains, and made good by the biases."""
    zero: int | None = None
    """For uint8, the level that stands for 0. None is symmetric int8."""

    def quantize(self, values: Tensor) -> Tensor:
        """What Q and DQ leave of [1, C, H, W], with the gains and without the offsets."""
        factor = 1 / self.step if self.gains is None else self.gains.to(values.device).view(-1, 1, 1) / self.step
        lowest = -LEVELS - 1 if self.zero is None else -self.zero
        if self.offsets is not None:
            offsets = self.offsets.to(values.device).view(-1, 1, 1)
            levels = (values * factor).sub_(offsets / self.step).round_().clamp_(lowest, lowest + 255)
            return levels.mul_(self.step).add_(offsets)
        return (values * factor).round_().clamp_(lowest, lowest + 255).mul_(self.step)


def to_half_scale(scale: Tensor) -> Tensor:
    """Scales are stored in FP16, where a smaller one would lose its precision or round to zero."""
    limits = torch.finfo(torch.float16)
    return scale.clamp(limits.smallest_normal, limits.max).half().float()


def typical_error(by_group: Iterable[float]) -> float:
    """The network's. The worst few groups can dwarf all others, but they are the ones that end up in float."""
    errors = sorted(by_group)
    return sum(errors[: 1 + len(errors) * 9 // 10])
