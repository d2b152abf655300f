"""Score rules: how a cell's class and quality values become a score for each class."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

_NEVER = -100.0
"""A logit whose sigmoid is zero."""


@dataclass(frozen=True)
class ScoreRule:
    """score = (activation(class) x the product of sigmoid(quality) ** its power) ** `power`"""

    activation: Literal["sigmoid", "softmax", "none"] = "sigmoid"
    """With "none", the quality values are taken as they are too."""
    quality: tuple[float, ...] = ()
    """The power of each quality value: objectness, centre-ness or a predicted IoU."""
    power: float = 1.0
    background: bool = False
    """Class 0 takes part in the softmax and is never detected."""
    class_floor: float = 0.0
    """A class whose own probability is not above this scores zero."""
    peaks: bool = False
    """A class scores zero wherever it is not the highest of its 3x3 neighbourhood."""

    def on_map(self, classes: Tensor) -> Tensor:
        """The part that needs a level's class map [B, C, H, W] whole."""
        if not self.peaks:
            return classes
        return torch.where(functional.max_pool2d(classes, 3, 1, 1) == classes, classes, _NEVER)

    def __call__(self, classes: Tensor, quality: Tensor | None = None) -> Tensor:
        """Scores [B, N, C] from class values [B, N, C] and quality values [B, N, len(self.quality)]."""
        is_raw = self.activation == "none"
        scores = classes if is_raw else classes.softmax(2) if self.activation == "softmax" else classes.sigmoid()
        if self.background:
            scores = scores * (torch.arange(int(classes.shape[2])) > 0).float()
        if self.class_floor:
            scores = torch.where(scores > self.class_floor, scores, 0.0)
        if quality is not None:
            factors = quality if is_raw else quality.sigmoid()
            columns = factors.split([1] * len(self.quality), 2) if len(self.quality) > 1 else [factors]
            for factor, power in zip(columns, self.quality, strict=True):
                scores = scores * _raised(factor, power)
        return scores.relu() if is_raw else _raised(scores, self.power)

    def best(self, classes: Tensor, quality: Tensor | None = None) -> Tensor:
        """Each cell's highest score, [B, N]."""
        if self.activation == "sigmoid":  # the score rises with the class logit, so one sigmoid a cell is enough
            return self(classes.amax(2, keepdim=True), quality).squeeze(2)
        return self(classes, quality).amax(2)

    @property
    def is_gated_by_quality(self) -> bool:
        """Objectness alone rules out most cells. Centre-ness, under its root, does not."""
        return bool(self.quality) and self.power == 1 and self.activation != "none"

    def ceiling(self, *gates: Tensor) -> Tensor:
        """[B, N], which no score of a cell exceeds: from its quality if that gates, else from all that `best` takes."""
        if not self.is_gated_by_quality:
            return self.best(*gates)
        return replace(self, activation="sigmoid", background=False).best(torch.full((1, 1, 1), -_NEVER), *gates)


CLASS = ScoreRule()
OBJECTNESS = ScoreRule(quality=(1.0,))
CENTERNESS = ScoreRule(quality=(1.0,), power=0.5)
SOFTMAX = ScoreRule("softmax", background=True)
HEATMAP = ScoreRule(peaks=True)


def _raised(values: Tensor, power: float) -> Tensor:
    # A runtime's approximate sigmoid may dip just below zero, where a root is NaN.
    return values if power == 1 else values.clamp(min=1e-30) ** power
