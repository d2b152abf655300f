"""Selecting the best candidates, in operators that every runtime has. Selection gives indices; one gather follows."""

import torch
from torch import Tensor
from torch.nn import functional

from detbake.core.settings import REJECTED


def best_cells(rank: Tensor, count: int, any_size: bool) -> tuple[Tensor, Tensor | None]:
    """Indices [B, K] into `rank` [B, N] and, with `any_size`, which of them are cells and not padding."""
    if not any_size:
        return rank.topk(min(count, int(rank.shape[1]))).indices, None
    # TensorRT wants a constant K that never exceeds the axis, so the axis is padded instead.
    best, cells = functional.pad(rank, (0, count), value=REJECTED).topk(count)
    is_cell = best > REJECTED / 2
    return cells * is_cell, is_cell


def reject_padding(scores: Tensor, is_cell: Tensor | None) -> Tensor:
    """`scores` [B, K, C], rejected in the rows that `best_cells` marked as padding."""
    return scores if is_cell is None else torch.where(is_cell[..., None], scores, REJECTED)


def gather_cells(values: Tensor, cells: Tensor) -> Tensor:
    """[B, K, ...] from `values` [B, N, ...] and indices [B, K]. Whole rows are copied far faster than single values."""
    starts = torch.arange(values.shape[0])[:, None] * values.shape[1]
    return values.reshape(-1, *map(int, values.shape[2:]))[cells + starts]


def keep_best(scores: Tensor, count: int | None, per_class: bool, any_length: bool = False) -> Tensor:
    """Reject all of `scores` [B, K, C] but the `count` best, of each class or of all together."""
    rivals = scores.transpose(1, 2) if per_class else scores.flatten(1)[:, None]
    if count is None or (not any_length and int(rivals.shape[2]) <= count):
        return scores
    rivals = functional.pad(rivals, (0, count), value=REJECTED) if any_length else rivals
    return torch.where(scores >= rivals.topk(count).values[:, None, :, -1], scores, REJECTED)
