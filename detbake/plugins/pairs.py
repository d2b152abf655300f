"""What all three forms share: ranking box-class pairs before suppression, and writing the outputs after it."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.spec import NmsSettings
from detbake.plugins.builder import Builder

REJECTED = -1.0
"""A score below every threshold."""


@dataclass(frozen=True)
class Pairs:
    boxes: gs.Tensor
    """float32 [B, count, 4]"""
    scores: gs.Tensor
    """float32 [B, count]"""
    classes: gs.Tensor
    """int32 [B, count]"""
    count: int | None
    """None where it depends on the picture."""


def best_class_pairs(b: Builder, boxes: gs.Tensor, scores: gs.Tensor, cells: int | None) -> Pairs:
    """From boxes [B, cells, 4] and scores [B, cells, C], in their own order."""
    classes = b.cast(b.op("ArgMax", scores, axis=2, keepdims=0), np.int32)
    return Pairs(boxes, b.op("ReduceMax", scores, [2], keepdims=0), classes, cells)


def all_class_pairs(
    b: Builder, boxes: gs.Tensor, scores: gs.Tensor, cells: int | None, classes: int, cap: int | gs.Tensor
) -> Pairs:
    """The `cap` best of every box with every class, best first."""
    count = _at_most(cap, cells and cells * classes)
    best, flat = b.top(b.op("Reshape", scores, [0, -1]), count or cap)
    cell = b.op("Div", flat, classes)
    class_ids = b.cast(b.op("Sub", flat, b.op("Mul", cell, classes)), np.int32)
    return Pairs(_gather_boxes(b, boxes, cell), best, class_ids, count)


def live_count(b: Builder, scores: gs.Tensor, settings: NmsSettings, cap: int) -> gs.Tensor:
    """int64 [1]: how many of one picture's `scores` reach the threshold, kept from 1 to `cap`."""
    live = b.op("ReduceSum", b.cast(b.op("GreaterOrEqual", scores, float(settings.conf)), np.int64), keepdims=0)
    return b.op("Min", b.op("Max", live, [1]), [cap])


def _at_most(cap: int | gs.Tensor, available: int | None) -> int | None:
    """A `cap` that is a tensor is known to fit."""
    return min(cap, available) if isinstance(cap, int) and available else None


def best_pairs(b: Builder, pairs: Pairs, cap: int | gs.Tensor) -> Pairs:
    """The `cap` best, best first."""
    count = _at_most(cap, pairs.count)
    best, rows = b.top(pairs.scores, count or cap)
    return Pairs(_gather_boxes(b, pairs.boxes, rows), best, b.op("GatherElements", pairs.classes, rows, axis=1), count)


def spread_scores(b: Builder, pairs: Pairs, classes: int) -> gs.Tensor:
    """[B, count, C] with one live score a row. The plugin ranks every class of a row, so the others must be masked."""
    is_own = b.op("Equal", b.op("Unsqueeze", pairs.classes, [2]), np.arange(classes, dtype=np.int32).reshape(1, 1, -1))
    return b.op("Where", is_own, b.op("Unsqueeze", pairs.scores, [2]), REJECTED)


def mask_other_classes(b: Builder, scores: gs.Tensor, classes: int) -> gs.Tensor:
    """What `spread_scores` makes of `best_class_pairs`, in fewer steps."""
    is_best = b.op("Equal", b.op("ArgMax", scores, axis=2), np.arange(classes).reshape(1, 1, -1))
    return b.op("Where", is_best, scores, REJECTED)


def write_outputs(b: Builder, survivors: Pairs, settings: NmsSettings) -> list[gs.Tensor]:
    """The four outputs, from pairs whose suppressed members score REJECTED."""
    if spare := max(0, settings.max_det - (survivors.count or 0)):
        survivors = Pairs(
            boxes=b.op("Pad", survivors.boxes, [0, 0, 0, 0, spare, 0]),
            scores=b.op("Pad", survivors.scores, [0, 0, 0, spare], REJECTED),
            classes=b.op("Pad", survivors.classes, [0, 0, 0, spare]),
            count=settings.max_det,
        )
    best = best_pairs(b, survivors, settings.max_det)
    return keep_rows(b, best, b.op("GreaterOrEqual", best.scores, float(settings.conf)))


def counted_rows(b: Builder, count: gs.Tensor, rows: int) -> gs.Tensor:
    """bool [B, rows] from int32 [B, 1]."""
    return b.op("Less", np.arange(rows, dtype=np.int32)[None], count)


def keep_rows(b: Builder, rows: Pairs, is_kept: gs.Tensor) -> list[gs.Tensor]:
    """Count the rows that bool [B, M] `is_kept` marks, and zero the rest."""
    return [
        b.op("ReduceSum", b.cast(is_kept, np.int32), [1]),
        b.op("Where", b.op("Unsqueeze", is_kept, [2]), rows.boxes, 0.0),
        b.op("Where", is_kept, rows.scores, 0.0),
        b.op("Where", is_kept, rows.classes, np.int32(0)),
    ]


def _gather_boxes(b: Builder, boxes: gs.Tensor, rows: gs.Tensor) -> gs.Tensor:
    return b.op("GatherElements", boxes, b.op("Expand", b.op("Unsqueeze", rows, [2]), [1, 1, 4]), axis=1)
