"""From raw heads to boxes and scores. Anchor-based or not, a detector is a grid, a box coding and a score rule.

Each level gives maps [B, values * A, H, W], grouped by value and then by anchor: boxes, class logits and, where the
score rule has any, quality logits. A *cell* is one anchor at one position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from detbake.models.codings import BoxCoding
from detbake.models.scores import ScoreRule

Anchors = tuple[tuple[tuple[float, float], ...], ...]
"""For each level, each anchor's width and height in pixels. An anchor-free level has one: its unit of length."""
_REJECTED = -1.0


class Decoder(Protocol):
    @property
    def head_names(self) -> list[str]:
        """One for each map, in the order that the network returns them."""

    @property
    def map_kinds(self) -> tuple[str, ...]:
        """The maps of one level."""

    @property
    def score_heads(self) -> list[str]:
        """The maps of logits that raise a score when they rise."""

    def sure_cells(self, classes: int) -> int | None:
        """If quotas may pass over good cells, how many of the best are selected all the same."""

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Boxes [B, N, 4] and scores [B, N, C] of every cell, for an input of `size` (height, width)."""

    def decode_best(
        self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        """Boxes [B, K, 4] and scores [B, K, C] of the `count` best cells, or of each level's best.

        A score below zero marks a pair that must not reach NMS. With `any_size`, K stays fixed however few cells the
        input has.
        """


@dataclass(frozen=True)
class GridDecoder:
    """Selects cells first, and decodes only those."""

    strides: tuple[int, ...]
    anchors: Anchors
    coding: BoxCoding
    score_rule: ScoreRule
    spacing: Literal["stride", "floor", "even"] = "stride"
    """Cells lie a stride apart, or spread over the input: by whole pixels, or exactly."""
    pairs_per_level: int | None = None
    """Only this many of each level's best box-class pairs go on to NMS."""
    pairs_per_class: int | None = None
    clip: Literal["edge", "last_pixel"] | None = None
    """Where boxes are clipped to the input before NMS."""

    @property
    def is_anchor_based(self) -> bool:
        return any(len(level) > 1 for level in self.anchors)

    @property
    def map_kinds(self) -> tuple[str, ...]:
        return ("boxes", "classes", "quality") if self.score_rule.quality else ("boxes", "classes")

    @property
    def head_names(self) -> list[str]:
        return [f"head{level}_{kind}" for level in range(len(self.strides)) for kind in self.map_kinds]

    @property
    def score_heads(self) -> list[str]:
        kinds = {"sigmoid": ("classes", "quality"), "softmax": ("quality",), "none": ()}[self.score_rule.activation]
        return [name for name in self.head_names if name.endswith(kinds)]

    def sure_cells(self, classes: int) -> int | None:
        return max(1, self.pairs_per_level // classes) if self.pairs_per_level else self.pairs_per_class

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        maps, priors = self._flatten(heads, size)
        boxes, *scoring = (torch.cat(levels, 2) for levels in maps)
        scores = self.score_rule(*scoring).transpose(1, 2)
        return self._boxes(boxes.transpose(1, 2), torch.cat(priors)[None], size), scores

    def decode_best(
        self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        maps, priors = self._flatten(heads, size)
        if self.pairs_per_level is None:
            best_boxes, best_scores = self._select(maps, torch.cat(priors), size, count, any_size)
            return best_boxes, _keep_best(best_scores, self.pairs_per_class, per_class=True)
        boxes, scores = [], []
        for level, level_priors in enumerate(priors):
            level_maps = [[levels[level]] for levels in maps]
            level_boxes, level_scores = self._select(level_maps, level_priors, size, self.pairs_per_level, any_size)
            boxes.append(level_boxes)
            scores.append(_keep_best(level_scores, self.pairs_per_level, per_class=False))
        return torch.cat(boxes, 1), torch.cat(scores, 1)

    def _flatten(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[list[list[Tensor]], list[Tensor]]:
        """For each kind of map, every level as [B, values, cells]; and for each level, its priors [cells, 6]."""
        kinds = len(self.map_kinds)
        heads = [self.score_rule.on_map(head) if index % kinds == 1 else head for index, head in enumerate(heads)]
        maps = [
            [
                head.reshape(head.shape[0], int(head.shape[1]) // len(anchors), -1)
                for head, anchors in zip(heads[kind::kinds], self.anchors, strict=True)
            ]
            for kind in range(kinds)
        ]
        return maps, [self._priors(level, head.shape[2:], size) for level, head in enumerate(heads[::kinds])]

    def _priors(self, level: int, grid: Sequence[int], size: Sequence[int]) -> Tensor:
        """[A * H * W, 6]: each cell's point, unit and anchor size, as x, y pairs in pixels."""
        step_y, step_x = (
            {"stride": self.strides[level], "floor": side // cells, "even": side / cells}[self.spacing]
            for side, cells in zip(size, grid, strict=True)
        )
        (rows, columns), anchors, (offset, reach) = grid, self.anchors[level], self.coding.frame(level)
        x, y = (torch.arange(columns).float() + offset) * step_x, (torch.arange(rows).float() + offset) * step_y
        widths, heights = torch.tensor(anchors, dtype=torch.float32).T[..., None, None]
        values = (x, y[:, None], step_x * float(reach), step_y * float(reach), widths, heights)
        return torch.stack([torch.zeros(len(anchors), rows, columns) + value for value in values], 3).reshape(-1, 6)

    def _select(
        self, maps: list[list[Tensor]], priors: Tensor, size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        boxes, *scoring = (torch.cat(levels, 2) for levels in maps)
        cells, is_cell = _best_cells(self.score_rule.best(*scoring), count, any_size)
        scores = self.score_rule(*(_gather(values, cells) for values in scoring)).transpose(1, 2)
        return self._boxes(_gather(boxes, cells).transpose(1, 2), priors[cells], size), _only(scores, is_cell)

    def _boxes(self, raw: Tensor, priors: Tensor, size: Sequence[int]) -> Tensor:
        boxes = self.coding(raw, *priors.split([2, 2, 2], 2))
        if self.clip:
            height, width = (torch.ones(1) * side - float(self.clip == "last_pixel") for side in size)
            boxes = torch.minimum(boxes.relu(), torch.cat([width, height, width, height]))
        return boxes


@dataclass(frozen=True)
class FunctionDecoder:
    """A user's own function. It decodes every cell, and the best are selected afterwards."""

    function: Callable[..., tuple[Tensor, Tensor]]
    head_count: int

    @property
    def head_names(self) -> list[str]:
        return [f"head{index}" for index in range(self.head_count)]

    @property
    def map_kinds(self) -> tuple[str, ...]:
        return tuple(self.head_names)

    @property
    def score_heads(self) -> list[str]:
        return []

    def sure_cells(self, classes: int) -> None:
        return None

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self.function(*heads)

    def decode_best(
        self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        boxes, scores = self.function(*heads)
        cells, is_cell = _best_cells(scores.amax(2), count, any_size)
        boxes, scores = (_gather(values.transpose(1, 2), cells).transpose(1, 2) for values in (boxes, scores))
        return boxes, _only(scores, is_cell)


def unit_anchors(strides: Sequence[float]) -> Anchors:
    """The anchors of an anchor-free head that measures in strides."""
    return tuple(((stride, stride),) for stride in strides)


def as_anchors(levels: Sequence[Sequence[Sequence[float]]]) -> Anchors:
    return tuple(tuple((float(width), float(height)) for width, height in level) for level in levels)


def by_value(channels: int, anchors: int, start: int = 0, stop: int | None = None) -> Tensor:
    """Of `channels` that are grouped by anchor, the indices of every anchor's values `start:stop`, grouped by value."""
    return torch.arange(channels).view(anchors, -1)[:, start:stop].T.flatten()


def _best_cells(rank: Tensor, count: int, any_size: bool) -> tuple[Tensor, Tensor | None]:
    """Indices [B, K] into `rank` [B, N] and, with `any_size`, which of them are cells and not filling."""
    if not any_size:
        return rank.topk(min(count, int(rank.shape[1]))).indices, None
    # TensorRT wants a constant K that never exceeds the axis, so the axis is padded instead.
    best, cells = torch.nn.functional.pad(rank, (0, count), value=_REJECTED).topk(count)
    is_cell = best > _REJECTED / 2
    return cells * is_cell, is_cell


def _only(scores: Tensor, is_cell: Tensor | None) -> Tensor:
    return scores if is_cell is None else torch.where(is_cell[..., None], scores, _REJECTED)


def _gather(values: Tensor, cells: Tensor) -> Tensor:
    """[B, D, K] from values [B, D, N] and indices [B, K]."""
    return values.gather(2, cells[:, None].expand(-1, int(values.shape[1]), -1))


def _keep_best(scores: Tensor, count: int | None, per_class: bool) -> Tensor:
    """Reject all of `scores` [B, K, C] but the `count` best, of each class or of all together."""
    rivals = scores.transpose(1, 2) if per_class else scores.flatten(1)[:, None]
    if count is None or int(rivals.shape[2]) <= count:
        return scores
    return torch.where(scores >= rivals.topk(count).values[:, None, :, -1], scores, _REJECTED)
