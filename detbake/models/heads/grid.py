"""From raw heads to boxes and scores. Anchor-based or not, a detector is a grid, a box coding and a score rule.

Each level gives maps [B, values * A, H, W], grouped by value and then by anchor: boxes, class logits and, where the
score rule has any, quality logits. A *cell* is one anchor at one position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

from detbake.core.settings import REJECTED
from detbake.models.heads.codings import BoxCoding
from detbake.models.heads.scores import CLASS, ScoreRule

Anchors = tuple[tuple[tuple[float, float], ...], ...]
"""For each level, each anchor's width and height in pixels. An anchor-free level has one: its unit of length."""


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

    @property
    def gate_heads(self) -> list[str]:
        """The maps that tell which positions can reach a threshold."""
        kinds = "quality" if self.score_rule.is_gated_by_quality else ("classes", "quality")
        return [name for name in self.head_names if name.endswith(kinds)]

    def sure_cells(self, classes: int) -> int | None:
        return max(1, self.pairs_per_level // classes) if self.pairs_per_level else self.pairs_per_class

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[Tensor, Tensor]:
        maps, priors = self._flatten(heads, size)
        boxes, *scoring = (torch.cat(levels, 1) for levels in maps)
        return self._boxes(boxes, torch.cat(priors)[None], size), self.score_rule(*scoring)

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

    def gate(self, gates: Sequence[Tensor], threshold: Tensor) -> list[Tensor]:
        """From one image's `gate_heads`, each level's float mask [1, 1, H, W] of the positions that may be needed."""
        masks, count = [], len(gates) // len(self.strides)
        for level, anchors in enumerate(self.anchors):
            own = gates[level * count : (level + 1) * count]
            ceilings = self.score_rule.ceiling(*(_by_cell(_rows(gate), len(anchors)) for gate in own))
            # The slack is for a sigmoid that rounds differently when the score itself is computed.
            passes = (ceilings.reshape(len(anchors), -1).amax(0) >= threshold * 0.999).float()
            # The first position is always taken, since few operators are at ease with no rows.
            masks.append(torch.cat([torch.ones(1), passes[1:]]).reshape(1, 1, *own[0].shape[2:]))
        return masks

    def decode_at(
        self, heads: Sequence[Tensor], positions: Sequence[Tensor], size: Sequence[int]
    ) -> tuple[Tensor, Tensor]:
        """Boxes [1, K, 4] and scores [1, K, C] of the cells at each level's flat `positions` [n].

        The `gate_heads` are whole maps, and the others rows [n, channels] for those positions.
        """
        kinds, boxes, priors, scores = len(self.map_kinds), [], [], []
        for level, (places, anchors) in enumerate(zip(positions, self.anchors, strict=True)):
            own = self._with_peaks(heads[level * kinds : (level + 1) * kinds])
            chosen = [_rows(head)[:, places] if head.ndim == 4 else head[None] for head in own]
            raw, *scoring = (_by_cell(values, len(anchors)) for values in chosen)
            grid = own[-1].shape[2:]
            rows = places // grid[1]
            boxes.append(raw)
            priors.append(self._priors(level, rows, places - rows * grid[1], grid, size))
            scores.append(_keep_best(self.score_rule(*scoring), self.pairs_per_level, False, True))
        corners = self._boxes(torch.cat(boxes, 1), torch.cat(priors)[None], size)
        return corners, _keep_best(torch.cat(scores, 1), self.pairs_per_class, True, True)

    def _with_peaks(self, heads: Sequence[Tensor]) -> list[Tensor]:
        kinds = len(self.map_kinds)
        return [self.score_rule.on_map(head) if index % kinds == 1 else head for index, head in enumerate(heads)]

    def _flatten(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[list[list[Tensor]], list[Tensor]]:
        """For each kind of map, every level as [B, cells, values]; and for each level, its priors [cells, 6]."""
        kinds, heads = len(self.map_kinds), self._with_peaks(heads)
        maps = [
            [
                _by_cell(_rows(head), len(anchors))
                for head, anchors in zip(heads[kind::kinds], self.anchors, strict=True)
            ]
            for kind in range(kinds)
        ]
        grids = enumerate(head.shape[2:] for head in heads[::kinds])
        return maps, [self._priors(n, torch.arange(g[0])[:, None], torch.arange(g[1]), g, size) for n, g in grids]

    def _priors(self, level: int, rows: Tensor, columns: Tensor, grid: Sequence[int], size: Sequence[int]) -> Tensor:
        """[A * positions, 6]: each cell's point, unit and anchor size, as x, y pairs in pixels."""
        step_y, step_x = (
            {"stride": self.strides[level], "floor": side // cells, "even": side / cells}[self.spacing]
            for side, cells in zip(size, grid, strict=True)
        )
        offset, reach = self.coding.frame(level)
        # One sum of terms that broadcast takes far fewer nodes than stacking six columns.
        x, y, unit_x, unit_y = torch.eye(6)[:4]
        across, down = x * step_x, y * step_y
        anchors = torch.nn.functional.pad(torch.tensor(self.anchors[level], dtype=torch.float32), (4, 0))
        fixed = anchors + (across + down) * offset + (unit_x * step_x + unit_y * step_y) * reach
        places = columns.float()[..., None] * across + rows.float()[..., None] * down
        return (fixed[:, None] + places.reshape(-1, 6)).reshape(-1, 6)

    def _select(
        self, maps: list[list[Tensor]], priors: Tensor, size: Sequence[int], count: int, any_size: bool
    ) -> tuple[Tensor, Tensor]:
        boxes, *scoring = (torch.cat(levels, 1) for levels in maps)
        # Logits rank as their scores do, but have no lowest value to pad with.
        rank = scoring[0].amax(2) if self.score_rule == CLASS and not any_size else self.score_rule.best(*scoring)
        cells, is_cell = _best_cells(rank, count, any_size)
        scores = self.score_rule(*(_gather(values, cells) for values in scoring))
        return self._boxes(_gather(boxes, cells), priors[cells], size), _only(scores, is_cell)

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
        return _gather(boxes, cells), _only(_gather(scores, cells), is_cell)


def unit_anchors(strides: Sequence[float]) -> Anchors:
    """The anchors of an anchor-free head that measures in strides."""
    return tuple(((stride, stride),) for stride in strides)


def as_anchors(levels: Sequence[Sequence[Sequence[float]]]) -> Anchors:
    return tuple(tuple((float(width), float(height)) for width, height in level) for level in levels)


def by_value(channels: int, anchors: int, start: int = 0, stop: int | None = None) -> Tensor:
    """Of `channels` that are grouped by anchor, the indices of every anchor's values `start:stop`, grouped by value."""
    return torch.arange(channels).view(anchors, -1)[:, start:stop].T.flatten()


def _rows(head: Tensor) -> Tensor:
    """[B, positions, channels] from a map. onnxruntime's convolutions can write this layout at no cost."""
    return head.permute(0, 2, 3, 1).reshape(head.shape[0], -1, int(head.shape[1]))


def _by_cell(rows: Tensor, anchors: int) -> Tensor:
    """[B, cells, values] from [B, positions, values * anchors]."""
    if anchors == 1:
        return rows
    batch, values = rows.shape[0], int(rows.shape[2]) // anchors
    return rows.reshape(batch, -1, anchors).transpose(1, 2).reshape(batch, -1, values)


def _best_cells(rank: Tensor, count: int, any_size: bool) -> tuple[Tensor, Tensor | None]:
    """Indices [B, K] into `rank` [B, N] and, with `any_size`, which of them are cells and not filling."""
    if not any_size:
        return rank.topk(min(count, int(rank.shape[1]))).indices, None
    # TensorRT wants a constant K that never exceeds the axis, so the axis is padded instead.
    best, cells = torch.nn.functional.pad(rank, (0, count), value=REJECTED).topk(count)
    is_cell = best > REJECTED / 2
    return cells * is_cell, is_cell


def _only(scores: Tensor, is_cell: Tensor | None) -> Tensor:
    return scores if is_cell is None else torch.where(is_cell[..., None], scores, REJECTED)


def _gather(values: Tensor, cells: Tensor) -> Tensor:
    """[B, K, D] from values [B, N, D] and indices [B, K]. Whole rows are copied far faster than single values."""
    starts = torch.arange(values.shape[0])[:, None] * values.shape[1]
    return values.reshape(-1, int(values.shape[2]))[cells + starts]


def _keep_best(scores: Tensor, count: int | None, per_class: bool, any_length: bool = False) -> Tensor:
    """Reject all of `scores` [B, K, C] but the `count` best, of each class or of all together."""
    rivals = scores.transpose(1, 2) if per_class else scores.flatten(1)[:, None]
    if count is None or (not any_length and int(rivals.shape[2]) <= count):
        return scores
    rivals = torch.nn.functional.pad(rivals, (0, count), value=REJECTED) if any_length else rivals
    return torch.where(scores >= rivals.topk(count).values[:, None, :, -1], scores, REJECTED)
