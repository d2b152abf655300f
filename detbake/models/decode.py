"""From raw heads to boxes and scores. Anchor-based or not, a detector is a grid, a box coding and a score rule.

Each level gives maps [B, values * A, H, W], grouped by value and then by anchor: boxes, class logits and, where the
score rule has one, a quality logit (objectness or centre-ness). A *cell* is one anchor at one position.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

ScoreRule = Literal["class", "product", "geometric_mean"]
_REJECTED = -1.0


class BoxCoding(Protocol):
    def __call__(self, raw: Tensor, point: Tensor, stride: Tensor, anchor: Tensor) -> Tensor:
        """Corners [B, K, 4] from raw values [B, K, D].

        The cell's top-left `point`, its `stride` and its `anchor` size are x, y pairs [B, K, 2]. All but `raw` are in
        network-input pixels.
        """


def _corners(center: Tensor, size: Tensor) -> Tensor:
    half = size * 0.5
    return torch.cat([center - half, center + half], 2)


@dataclass(frozen=True)
class SquaredSigmoid:
    """The centre lies within half a cell of its own, and the size is up to four anchors."""

    def __call__(self, raw: Tensor, point: Tensor, stride: Tensor, anchor: Tensor) -> Tensor:
        offset, root = (raw.sigmoid() * 2).split([2, 2], 2)
        return _corners(point + (offset - 0.5) * stride, root * root * anchor)


@dataclass(frozen=True)
class CenterSize:
    """The centre's offset and the logarithm of the size, both measured in anchors."""

    max_growth: float | None = None

    def __call__(self, raw: Tensor, point: Tensor, stride: Tensor, anchor: Tensor) -> Tensor:
        offset, log_size = raw.split([2, 2], 2)
        if self.max_growth:
            log_size = log_size.clamp(max=math.log(self.max_growth))
        return _corners(point + offset * anchor, log_size.exp() * anchor)


@dataclass(frozen=True)
class Distances:
    """Distances to the left, top, right and bottom sides, measured in anchors."""

    offset: float
    """Of the point that they start from, in cells."""
    bins: tuple[float, ...] = ()
    """If given, each distance is the mean of these under a softmax."""

    def __call__(self, raw: Tensor, point: Tensor, stride: Tensor, anchor: Tensor) -> Tensor:
        if self.bins:
            weights = raw.reshape(-1, raw.shape[1], 4, len(self.bins)).softmax(3)
            raw = (weights * torch.tensor(self.bins)).sum(3)
        before, after = raw.split([2, 2], 2)
        center = point + self.offset * stride if self.offset else point
        return torch.cat([center - before * anchor, center + after * anchor], 2)


@dataclass(frozen=True)
class Decoder:
    strides: tuple[int, ...]
    anchors: tuple[tuple[tuple[float, float], ...], ...]
    """For each level, each anchor's width and height in pixels. An anchor-free level has one: its unit of length."""
    coding: BoxCoding
    score_rule: ScoreRule
    pairs_per_level: int | None = None
    """Only this many of each level's best box-class pairs go on to NMS."""
    clip: bool = False
    """Boxes are clipped to the input before NMS."""

    @property
    def is_anchor_based(self) -> bool:
        return self.anchors != unit_anchors(self.strides)

    @property
    def map_kinds(self) -> tuple[str, ...]:
        return ("boxes", "classes") if self.score_rule == "class" else ("boxes", "classes", "quality")

    @property
    def head_names(self) -> list[str]:
        """One for each map, in the order that the network returns them."""
        return [f"head{level}_{kind}" for level in range(len(self.strides)) for kind in self.map_kinds]

    @property
    def score_heads(self) -> list[str]:
        return [name for name in self.head_names if not name.endswith("_boxes")]

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Boxes [B, N, 4] and scores [B, N, C] of every cell, for an input of `size` (height, width)."""
        maps, priors = self._flatten(heads, size)
        values = [torch.cat(levels, 2).transpose(1, 2) for levels in maps]
        return self._boxes(values[0], torch.cat(priors)[None], size), self._score(*values[1:])

    def decode_best(
        self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4] and scores [B, K, C] of the `count` best cells, or of each level's best.

        Only those cells are decoded. A score below zero marks a pair that must not reach NMS. With `any_size`, K stays
        fixed however few cells the input has.
        """
        maps, priors = self._flatten(heads, size)
        if self.pairs_per_level is None:
            return self._select(maps, torch.cat(priors), size, count, any_size)
        boxes, scores = [], []
        for level, level_priors in enumerate(priors):
            level_maps = [[levels[level]] for levels in maps]
            level_boxes, level_scores = self._select(level_maps, level_priors, size, self.pairs_per_level, any_size)
            boxes.append(level_boxes)
            scores.append(_keep_best_pairs(level_scores, self.pairs_per_level))
        return torch.cat(boxes, 1), torch.cat(scores, 1)

    def _flatten(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[list[list[Tensor]], list[Tensor]]:
        """For each kind of map, every level as [B, values, cells]; and for each level, its priors [cells, 6]."""
        kinds = len(self.map_kinds)
        maps = [
            [
                head.reshape(head.shape[0], int(head.shape[1]) // len(anchors), -1)
                for head, anchors in zip(heads[kind::kinds], self.anchors, strict=True)
            ]
            for kind in range(kinds)
        ]
        grids = [head.shape[2:] for head in heads[::kinds]]
        return maps, [_priors(grid, size, anchors) for grid, anchors in zip(grids, self.anchors, strict=True)]

    def _select(
        self, maps: list[list[Tensor]], priors: Tensor, size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        boxes, classes, *quality = (torch.cat(levels, 2) for levels in maps)
        # Every score rule rises with the class logit, so one sigmoid a cell is enough to rank them.
        rank = self._score(classes.amax(1, keepdim=True), *quality).squeeze(1)
        if any_size:
            # TensorRT wants a constant K that never exceeds the axis, so the axis is padded instead.
            best, cells = torch.nn.functional.pad(rank, (0, count), value=_REJECTED).topk(count)
            is_cell = best > _REJECTED / 2
            cells = cells * is_cell
        else:
            cells = rank.topk(min(count, int(rank.shape[1]))).indices
        scores = self._score(*(_gather(values, cells) for values in (classes, *quality)))
        if any_size:
            scores = torch.where(is_cell[..., None], scores, _REJECTED)
        return self._boxes(_gather(boxes, cells), priors[cells], size), scores

    def _boxes(self, raw: Tensor, priors: Tensor, size: Sequence[int]) -> Tensor:
        boxes = self.coding(raw, *priors.split([2, 2, 2], 2))
        if self.clip:
            height, width = (torch.ones(1) * side for side in size)
            boxes = torch.minimum(boxes.relu(), torch.cat([width, height, width, height]))
        return boxes

    def _score(self, classes: Tensor, quality: Tensor | None = None) -> Tensor:
        if quality is None:
            return classes.sigmoid()
        product = classes.sigmoid() * quality.sigmoid()
        # A runtime's approximate sigmoid may dip just below zero, where a root is NaN.
        return product.relu().sqrt() if self.score_rule == "geometric_mean" else product


def unit_anchors(strides: Sequence[int]) -> tuple[tuple[tuple[float, float], ...], ...]:
    """The anchors of an anchor-free head that measures in strides."""
    return tuple(((stride, stride),) for stride in strides)


def _priors(grid: Sequence[int], size: Sequence[int], anchors: Sequence[tuple[float, float]]) -> Tensor:
    """[A * H * W, 6]: each cell's point, stride and anchor size, as x, y pairs in pixels."""
    rows, columns = grid
    # Not the nominal stride: where that does not divide the side, torchvision spreads the cells over it.
    stride_y, stride_x = size[0] // rows, size[1] // columns
    zeros = torch.zeros(len(anchors), rows, columns)
    x, y = torch.arange(columns) * stride_x, (torch.arange(rows) * stride_y)[:, None]
    widths, heights = (torch.tensor(sides, dtype=torch.float32).view(-1, 1, 1) for sides in zip(*anchors, strict=True))
    return torch.stack([zeros + value for value in (x, y, stride_x, stride_y, widths, heights)], 3).reshape(-1, 6)


def _gather(values: Tensor, cells: Tensor) -> Tensor:
    """[B, K, D] from values [B, D, N] and indices [B, K]."""
    return values.gather(2, cells[:, None].expand(-1, int(values.shape[1]), -1)).transpose(1, 2)


def _keep_best_pairs(scores: Tensor, count: int) -> Tensor:
    if int(scores.shape[1]) * int(scores.shape[2]) <= count:
        return scores
    lowest = scores.flatten(1).topk(count).values[:, -1:, None]
    return torch.where(scores >= lowest, scores, _REJECTED)
