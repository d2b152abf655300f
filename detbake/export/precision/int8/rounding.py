"""Rounding a convolution's weights so that the errors cancel on the inputs that it really sees.

Columns are rounded one at a time, and each error is passed on to the columns still to come, through a factor of
the inputs' covariance (Frantar et al., "GPTQ", 2022, in the form of Chee et al.'s LDLQ, which needs no inverse).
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
_MOST_IN_A_PAIR = 128
"""Times an input of 255, it is the most that 16 bits hold."""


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
    peaks = _pair_sums(_pairs(weights)).amax(1) if layer.sums_pairs else weights.abs().amax((1, 2, 3))
    steps = to_half_scale(peaks / LEVELS)
    # [blocks, columns, outputs of the block's group], in units of one step.
    levels = (weights / steps.view(-1, 1, 1, 1)).view(groups, shape[0] // groups, -1, size).permute(0, 2, 3, 1)
    rounded = _round_in_turn(levels.reshape(blocks, size, -1), covariance)
    rounded = rounded.view(levels.shape).permute(0, 3, 1, 2).reshape(shape)
    rounded = _within_16_bits(rounded) if layer.sums_pairs else rounded
    return RoundedWeights(rounded.to(torch.int8).contiguous(), steps)


def _pairs(weights: Tensor) -> Tensor:
    """[outputs, pairs, 2] from [outputs, inputs, height, width], as onnxruntime's kernels go through them."""
    columns = weights.permute(0, 2, 3, 1).flatten(1)
    return torch.nn.functional.pad(columns, (0, columns.shape[1] % 2)).unflatten(1, (-1, 2))


def _pair_sums(pairs: Tensor) -> Tensor:
    """The largest magnitude that each pair's sum has for inputs from 0 to 1."""
    return torch.maximum(pairs.clamp(min=0).sum(2), -pairs.clamp(max=0).sum(2))


def _within_16_bits(levels: Tensor) -> Tensor:
    """Take back the step or two by which the errors that were passed on have carried a pair past the limit."""
    outputs, inputs, height, width = levels.shape
    pairs = _pairs(levels)
    pairs[..., 0] -= pairs[..., 0].sign() * (_pair_sums(pairs) - _MOST_IN_A_PAIR).clamp(min=0)
    return pairs.flatten(1)[:, : inputs * height * width].view(outputs, height, width, inputs).permute(0, 3, 1, 2)


def _round_in_turn(levels: Tensor, covariance: Tensor) -> Tensor:
    variances = covariance.diagonal(dim1=1, dim2=2).clamp(min=0)
    # The liveliest inputs go first, while the most columns remain to absorb their errors.
    order = variances.argsort(dim=1, descending=True, stable=True)
    damping = _DAMPING * variances + 1e-3 * variances.mean(1, keepdim=True) + 1e-20
    backwards = order.flip(1)  # a lower factor of the reversed matrix is an upper factor of the matrix
    damped = _reordered(covariance, backwards)
    damped.diagonal(dim1=1, dim2=2).add_(damping.take_along_dim(backwards, 1))
    factor, failed = torch.linalg.cholesky_ex(damped.double())
    factor[failed > 0] = torch.eye(factor.shape[1], dtype=factor.dtype)  # inputs that never vary: round to nearest
    # [blocks, column, earlier column]: how much of the earlier one's error the column takes on.
    shares = (factor.mT / factor.diagonal(dim1=1, dim2=2)[:, :, None]).float().flip(1, 2).contiguous()

    levels = levels.take_along_dim(order[:, :, None], 1)
    errors = torch.empty_like(levels)
    for start in range(0, levels.shape[1], _STRIP):  # strips turn most of the work into matrix products
        stop = min(start + _STRIP, levels.shape[1])
        wanted = torch.baddbmm(levels[:, start:stop], shares[:, start:stop, :start], errors[:, :start])
        for column in range(start, stop):
            passed_on = shares[:, column : column + 1, start:column] @ errors[:, start:column]
            nearest = (wanted[:, column - start] + passed_on[:, 0]).round_().clamp_(-LEVELS, LEVELS)
            errors[:, column], levels[:, column] = levels[:, column] - nearest, nearest
    return levels.take_along_dim(order.argsort(1)[:, :, None], 1)


def _reordered(matrices: Tensor, order: Tensor) -> Tensor:
    """[blocks, n, n] with the rows and columns of each in its `order`. `gather` is far faster here than indexing."""
    return matrices.gather(1, order[:, :, None].expand_as(matrices)).gather(2, order[:, None].expand_as(matrices))
