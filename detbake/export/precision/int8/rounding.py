"""Rounding a convolution's weights so that the errors cancel on the inputs that it really sees.

Columns are rounded one at a time, and each error is passed on to the columns still to come, through the inverse of
the inputs' covariance (Frantar et al., "GPTQ", 2022).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from detbake.export.precision.int8.layout import Layer
from detbake.export.precision.int8.scales import LEVELS, to_half_scale
from detbake.export.precision.int8.statistics import PatchMoments

_DAMPING = 0.02
"""Of each input's own variance. It keeps the compensation from leaning on chance correlations in the sample."""
_STRIP = 32


@dataclass(frozen=True)
class RoundedWeights:
    """A layer's weights as whole steps."""

    values: Tensor
    """int8 [outputs, inputs / groups, height, width]"""
    steps: Tensor
    """[outputs], exact in FP16."""

    def dequantize(self) -> Tensor:
        """The float32 weights that they stand for."""
        return self.values * self.steps.view(-1, 1, 1, 1)


def round_weights(layer: Layer, moments: PatchMoments, gains: Tensor | None) -> RoundedWeights:
    """Round a layer's weights for inputs with these `moments`, which are multiplied by any `gains`."""
    weights, covariance = torch.tensor(layer.as_conv.inputs[1].values), moments.covariance().cpu()
    shape, groups, (blocks, size, _) = weights.shape, layer.conv.attrs.get("group", 1), covariance.shape
    if gains is not None:
        weights = (weights.unflatten(0, (groups, -1)) / gains.view(groups, 1, -1, 1, 1)).flatten(0, 1)
        by_column = gains.repeat_interleave(shape[2] * shape[3]).view(blocks, size)
        covariance *= by_column[:, :, None] * by_column[:, None]
    steps = to_half_scale(weights.abs().amax((1, 2, 3)) / LEVELS)
    # [blocks, columns, outputs of the block's group], in units of one step.
    levels = (weights / steps.view(-1, 1, 1, 1)).view(groups, shape[0] // groups, -1, size).permute(0, 2, 3, 1)
    rounded = _round_in_turn(levels.reshape(blocks, size, -1), covariance)
    return RoundedWeights(rounded.view(levels.shape).permute(0, 3, 1, 2).reshape(shape).to(torch.int8), steps)


def _round_in_turn(levels: Tensor, covariance: Tensor) -> Tensor:
    variances = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    # The liveliest inputs go first, while the most columns remain to absorb their errors.
    order = variances.argsort(dim=1, descending=True, stable=True)
    damping = _DAMPING * variances + 1e-3 * variances.mean(1, keepdim=True) + 1e-20
    damped = (covariance + torch.diag_embed(damping)).double()
    damped = damped.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    factor, failed = torch.linalg.cholesky_ex(torch.linalg.inv(damped), upper=True)
    factor[failed > 0] = torch.eye(factor.shape[1], dtype=factor.dtype)  # inputs that never vary: round to nearest
    shares = (factor / factor.diagonal(dim1=1, dim2=2)[:, :, None]).float()

    levels = levels.take_along_dim(order[:, :, None], 1)
    for start in range(0, levels.shape[1], _STRIP):  # strips turn most of the work into matrix products
        stop = min(start + _STRIP, levels.shape[1])
        errors = torch.empty_like(levels[:, start:stop])
        for column in range(start, stop):
            nearest = levels[:, column].round().clamp_(-LEVELS, LEVELS)
            errors[:, column - start] = error = levels[:, column] - nearest
            levels[:, column] = nearest
            levels[:, column + 1 : stop] -= shares[:, column, column + 1 : stop, None] * error[:, None]
        levels[:, stop:] -= shares[:, start:stop, stop:].transpose(1, 2) @ errors
    return levels.take_along_dim(order.argsort(1)[:, :, None], 1)
