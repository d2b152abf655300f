"""From raw maps to candidates. Anchor-based or not, such a detector is a grid, a box coding and a score rule.

Each level gives maps [B, values * A, H, W], grouped by value and then by anchor: boxes, class logits, quality logits
where the score rule has any, and one for each field. A *cell* is one anchor at one position. After the last level come
the fields' maps of the whole image, which need no decoding.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import torch
from torch import Tensor

from detbake.core.fields import Field
from detbake.core.tensors import map_names
from detbake.models.heads.codings import BoxCoding
from detbake.models.heads.decoder import Candidates
from detbake.models.heads.field_codings import FieldCoding
from detbake.models.heads.scores import CLASS, ScoreRule
from detbake.models.heads.selection import best_cells, gather_cells, keep_best, reject_padding

Anchors = tuple[tuple[tuple[float, float], ...], ...]
"""For each level, each anchor's width and height in pixels. An anchor-free level has one: its unit of length."""
Head = TypeVar("Head")
_Cells = Mapping[str, Tensor]
"""Each kind of map as [B, cells, values]."""


@dataclass(frozen=True)
class GridDecoder:
    """A `Decoder` that selects cells first, and decodes only those."""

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
    field_codings: tuple[FieldCoding, ...] = ()

    @property
    def fields(self) -> tuple[Field, ...]:
        """See `Decoder`."""
        return tuple(coding.field for coding in self.field_codings)

    @property
    def is_anchor_based(self) -> bool:
        """Whether a position has more than one cell."""
        return any(len(level) > 1 for level in self.anchors)

    @property
    def map_kinds(self) -> tuple[str, ...]:
        """The maps of one level, in order."""
        return ("boxes", *self.scoring_kinds, *(field.name for field in self.fields))

    @property
    def scoring_kinds(self) -> tuple[str, ...]:
        """The maps of a level that make its scores."""
        return ("classes", "quality") if self.score_rule.quality else ("classes",)

    @property
    def head_names(self) -> list[str]:
        """See `Decoder`."""
        return self._names_of(self.map_kinds) + map_names(self.fields)

    @property
    def head_kinds(self) -> list[str]:
        """See `Decoder`."""
        return [*self.map_kinds * len(self.strides), *map_names(self.fields)]

    @property
    def score_heads(self) -> list[str]:
        """See `Decoder`."""
        kinds = {"sigmoid": ("classes", "quality"), "softmax": ("quality",), "none": ()}[self.score_rule.activation]
        return self._names_of([kind for kind in self.scoring_kinds if kind in kinds])

    @property
    def gate_heads(self) -> list[str]:
        """The maps that tell which positions can reach a threshold."""
        return self._names_of(("quality",) if self.score_rule.is_gated_by_quality else self.scoring_kinds)

    def _names_of(self, kinds: Sequence[str]) -> list[str]:
        return [f"head{level}_{kind}" for level in range(len(self.strides)) for kind in kinds]

    def by_level(self, heads: Iterable[Head]) -> list[dict[str, Head]]:
        """Anything that comes in the order of `head_names`, as each level's by kind. Image maps are left out."""
        remaining = iter(heads)
        return [{kind: next(remaining) for kind in self.map_kinds} for _ in self.strides]

    def describe(self) -> dict[str, str]:
        """See `Decoder`."""
        levels = (" ".join(f"{width:g}x{height:g}" for width, height in level) for level in self.anchors)
        anchors = f"{'; '.join(levels)} (width x height)" if self.is_anchor_based else "none"
        return {"strides": ", ".join(map(str, self.strides)), "anchors": anchors}

    def guaranteed_top_k(self, classes: int) -> int | None:
        """See `Decoder`."""
        return max(1, self.pairs_per_level // classes) if self.pairs_per_level else self.pairs_per_class

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        """See `Decoder`."""
        levels, priors = self._flatten(heads, size)
        cells = _joined(levels)
        return self._decode(cells, torch.cat(priors)[None], self._scores(cells), size)

    def decode_best(self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool) -> Candidates:
        """See `Decoder`."""
        levels, priors = self._flatten(heads, size)
        if self.pairs_per_level is None:
            best = self._select(_joined(levels), torch.cat(priors), size, count, any_size)
            return best | {"scores": keep_best(best["scores"], self.pairs_per_class, per_class=True)}
        chosen = (
            self._select(*level, size, self.pairs_per_level, any_size) for level in zip(levels, priors, strict=True)
        )
        return _joined([best | {"scores": keep_best(best["scores"], self.pairs_per_level, False)} for best in chosen])

    def gate(self, gates: Sequence[Tensor], threshold: Tensor) -> list[Tensor]:
        """From one image's `gate_heads`, each level's float mask [1, 1, H, W] of the positions that may be needed."""
        masks, count = [], len(gates) // len(self.strides)
        for level, anchors in enumerate(self.anchors):
            own = gates[level * count : (level + 1) * count]
            ceilings = self.score_rule.ceiling(*(_by_cell(_rows(gate), len(anchors)) for gate in own))
            # The slack is for a sigmoid that rounds differently when the score itself is computed.
            passes = (ceilings.reshape(len(anchors), -1).amax(0) >= threshold * 0.999).float()
            # The first position is always taken, since some operators fail on a tensor with no rows.
            masks.append(torch.cat([torch.ones(1), passes[1:]]).reshape(1, 1, *own[0].shape[2:]))
        return masks

    def decode_at(self, heads: Sequence[Tensor], positions: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        """One image's candidates at each level's flat `positions` [n].

        The `gate_heads` are whole maps, and the others rows [n, channels] for those positions.
        """
        levels, priors, scores = [], [], []
        for level, (maps, places) in enumerate(zip(self._with_peaks(heads), positions, strict=True)):
            rows = {kind: _rows(head)[:, places] if head.ndim == 4 else head[None] for kind, head in maps.items()}
            levels.append({kind: _by_cell(values, len(self.anchors[level])) for kind, values in rows.items()})
            grid = maps[self.scoring_kinds[-1]].shape[2:]
            down = places // grid[1]
            priors.append(self._priors(level, down, places - down * grid[1], grid, size))
            scores.append(keep_best(self._scores(levels[-1]), self.pairs_per_level, per_class=False, any_length=True))
        best = keep_best(torch.cat(scores, 1), self.pairs_per_class, per_class=True, any_length=True)
        return self._decode(_joined(levels), torch.cat(priors)[None], best, size)

    def _with_peaks(self, heads: Sequence[Tensor]) -> list[dict[str, Tensor]]:
        return [maps | {"classes": self.score_rule.on_map(maps["classes"])} for maps in self.by_level(heads)]

    def _flatten(self, heads: Sequence[Tensor], size: Sequence[int]) -> tuple[list[_Cells], list[Tensor]]:
        """For each level, its maps as cells, and its `_priors`."""
        levels: list[_Cells] = []
        priors = []
        for level, maps in enumerate(self._with_peaks(heads)):
            grid = maps["boxes"].shape[2:]
            levels.append({kind: _cells(head, len(self.anchors[level])) for kind, head in maps.items()})
            priors.append(self._priors(level, torch.arange(grid[0])[:, None], torch.arange(grid[1]), grid, size))
        return levels, priors

    def _priors(self, level: int, rows: Tensor, columns: Tensor, grid: Sequence[int], size: Sequence[int]) -> Tensor:
        """[A * positions, 6]: each cell's point, unit and anchor size, as x, y pairs in pixels.

        With field codings there are 10 columns, and the last are the cell's corner and size.
        """
        step_y, step_x = (
            {"stride": self.strides[level], "floor": side // cells, "even": side / cells}[self.spacing]
            for side, cells in zip(size, grid, strict=True)
        )
        offset, reach = self.coding.frame(level)
        # One sum of terms that broadcast takes far fewer nodes than stacking six columns.
        width = 10 if self.field_codings else 6
        point, unit, _, corner, step = torch.eye(10)[:, :width].reshape(5, 2, width)
        (across, down), (wide, high) = point + corner, point * offset + unit * reach + step
        anchors = torch.nn.functional.pad(torch.tensor(self.anchors[level], dtype=torch.float32), (4, width - 6))
        fixed = anchors + wide * step_x + high * step_y
        places = columns.float()[..., None] * (across * step_x) + rows.float()[..., None] * (down * step_y)
        return (fixed[:, None] + places.reshape(-1, width)).reshape(-1, width)

    def _scores(self, cells: _Cells) -> Tensor:
        return self.score_rule(cells["classes"], cells.get("quality"))

    def _select(self, cells: _Cells, priors: Tensor, size: Sequence[int], count: int, any_size: bool) -> Candidates:
        if self.score_rule == CLASS and not any_size:  # logits rank as scores do, but have no lowest value to pad with
            rank = cells["classes"].amax(2)
        else:
            rank = self.score_rule.best(cells["classes"], cells.get("quality"))
        indices, is_cell = best_cells(rank, count, any_size)
        best = {kind: gather_cells(values, indices) for kind, values in cells.items()}
        return self._decode(best, priors[indices], reject_padding(self._scores(best), is_cell), size)

    def _decode(self, cells: _Cells, priors: Tensor, scores: Tensor, size: Sequence[int]) -> Candidates:
        point, unit, anchor, *cell = priors.split([2] * (5 if self.field_codings else 3), 2)
        boxes = self.coding(cells["boxes"], point, unit, anchor)
        if self.clip:
            height, width = (torch.ones(1) * side - float(self.clip == "last_pixel") for side in size)
            boxes = torch.minimum(boxes.relu(), torch.cat([width, height, width, height]))
        candidates = {"boxes": boxes, "scores": scores}
        for coding in self.field_codings:
            candidates |= coding(cells[coding.field.name], boxes, cell[0], cell[1], anchor)
        return candidates


def unit_anchors(strides: Sequence[float]) -> Anchors:
    """The anchors of an anchor-free head that measures in strides."""
    return tuple(((stride, stride),) for stride in strides)


def as_anchors(levels: Sequence[Sequence[Sequence[float]]]) -> Anchors:
    """`Anchors` from nested lists of widths and heights."""
    return tuple(tuple((float(width), float(height)) for width, height in level) for level in levels)


def by_value(channels: int, anchors: int, start: int = 0, stop: int | None = None) -> Tensor:
    """Of `channels` that are grouped by anchor, the indices of every anchor's values `start:stop`, grouped by value."""
    return torch.arange(channels).view(anchors, -1)[:, start:stop].T.flatten()


def _joined(levels: Sequence[_Cells]) -> dict[str, Tensor]:
    return {kind: torch.cat([level[kind] for level in levels], 1) for kind in levels[0]}


def _rows(head: Tensor) -> Tensor:
    """[B, positions, channels] from a map. onnxruntime's convolutions can write this layout at no cost."""
    return head.permute(0, 2, 3, 1).reshape(head.shape[0], -1, int(head.shape[1]))


def _cells(head: Tensor, anchors: int) -> Tensor:
    """[B, cells, values] from a map, in one transposition."""
    if anchors == 1:
        return _rows(head)
    return head.reshape(head.shape[0], int(head.shape[1]) // anchors, -1).transpose(1, 2)


def _by_cell(rows: Tensor, anchors: int) -> Tensor:
    """[B, cells, values] from [B, positions, values * anchors]."""
    if anchors == 1:
        return rows
    batch, values = rows.shape[0], int(rows.shape[2]) // anchors
    return rows.reshape(batch, -1, anchors).transpose(1, 2).reshape(batch, -1, values)
