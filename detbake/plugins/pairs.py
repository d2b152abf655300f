"""What all three forms share: ranking box-class pairs before suppression, and writing the outputs after it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import REJECTED, NmsSettings
from detbake.graph.builder import Builder


@dataclass(frozen=True)
class Pairs:
    """Box-class pairs, as tensors of a graph. One that is suppressed, or that only fills a row, scores REJECTED."""

    boxes: gs.Tensor
    """float32 [B, count, 4]"""
    scores: gs.Tensor
    """float32 [B, count]"""
    classes: gs.Tensor
    """int32 [B, count]"""
    indices: gs.Tensor | None
    """int32 [B, count]: the candidate that each box is. None where nothing asks for it."""
    count: int | None
    """None where it depends on the image."""

    def columns(self) -> Iterator[gs.Tensor]:
        """Every tensor, in the order of the fields."""
        return (tensor for tensor in (self.boxes, self.scores, self.classes, self.indices) if tensor is not None)

    @classmethod
    def of(cls, columns: list[gs.Tensor], count: int | None) -> "Pairs":
        """The inverse of `columns`."""
        return cls(columns[0], columns[1], columns[2], columns[3] if len(columns) > 3 else None, count)


def best_class_pairs(
    b: Builder, boxes: gs.Tensor, scores: gs.Tensor, count: int | None, indexed: bool, fusing: bool = False
) -> Pairs:
    """Each of `boxes` [B, count, 4] with the best of its `scores` [B, count, C], in the same order.

    With `fusing` there is no ArgMax, which is the faster on onnxruntime but a kernel of its own on TensorRT.
    """
    best = b.op("ReduceMax", scores, [2], keepdims=0)
    if fusing:
        ids, is_lower = np.arange(scores.shape[2], dtype=np.float32), b.op("Less", scores, b.op("Unsqueeze", best, [2]))
        first = b.op("ReduceMin", b.op("Where", is_lower, ids[-1], ids[None, None]), [2], keepdims=0)
    else:
        first = b.op("ArgMax", scores, axis=2, keepdims=0)
    classes = b.cast(first, np.int32)
    return Pairs(boxes, best, classes, positions(b, classes, count) if indexed else None, count)


def all_class_pairs(
    b: Builder, boxes: gs.Tensor, scores: gs.Tensor, classes: int, cap: int | gs.Tensor, indexed: bool
) -> Pairs:
    """The `cap` best of every box with every class, best first. There must be at least that many."""
    best, flat = b.top(b.op("Reshape", scores, [0, -1]), cap)
    rows = b.op("Div", flat, classes)
    class_ids = b.cast(b.op("Sub", flat, b.op("Mul", rows, classes)), np.int32)
    indices = b.cast(rows, np.int32) if indexed else None
    return Pairs(gather_rows(b, boxes, rows, (4,)), best, class_ids, indices, cap if isinstance(cap, int) else None)


def live_count(b: Builder, scores: gs.Tensor, threshold: float, cap: int) -> gs.Tensor:
    """int64 [1]: the most `scores` [B, ...] of one image that reach the threshold, kept from 1 to `cap`."""
    is_live = b.cast(b.op("GreaterOrEqual", b.op("Flatten", scores), float(threshold)), np.int32)
    live = b.op("ReduceMax", b.op("ReduceSum", is_live, [1]), [0], keepdims=0)
    return b.cast(b.op("Clip", live, np.int32(1), np.int32(cap)), np.int64)


def best_pairs(b: Builder, pairs: Pairs, cap: int | gs.Tensor) -> Pairs:
    """The `cap` best, best first. There must be at least that many."""
    best, rows = b.top(pairs.scores, cap)
    return take_pairs(b, pairs, rows, cap if isinstance(cap, int) else None, best)


def take_pairs(b: Builder, pairs: Pairs, rows: gs.Tensor, count: int | None, scores: gs.Tensor | None = None) -> Pairs:
    """The pairs at `rows` [B, count], with their own scores unless others are given."""
    own, *labels = (b.op("GatherElements", column, rows, axis=1) for column in list(pairs.columns())[1:])
    return Pairs.of([gather_rows(b, pairs.boxes, rows, (4,)), own if scores is None else scores, *labels], count)


def best_survivors(b: Builder, pairs: Pairs, count: int) -> Pairs:
    """Exactly `count` pairs, best first, filled up where there are fewer."""
    if spare := max(0, count - (pairs.count or 0)):
        boxes, scores, *labels = pairs.columns()
        padded = [b.op("Pad", boxes, [0, 0, 0, 0, spare, 0]), b.op("Pad", scores, [0, 0, 0, spare], REJECTED)]
        pairs = Pairs.of(padded + [b.op("Pad", column, [0, 0, 0, spare]) for column in labels], None)
    return best_pairs(b, pairs, count)


def slice_pairs(b: Builder, pairs: Pairs, start: int, stop: int) -> Pairs:
    """The pairs from `start` to `stop`, as far as there are any."""
    columns = [b.op("Slice", column, [start], [stop], [1]) for column in pairs.columns()]
    return Pairs.of(columns, pairs.count and min(stop, pairs.count) - start)


def join_pairs(b: Builder, first: Pairs, second: Pairs) -> Pairs:
    """All of `first`, and then all of `second`."""
    columns = [b.op("Concat", *parts, axis=1) for parts in zip(first.columns(), second.columns(), strict=True)]
    return Pairs.of(columns, first.count and second.count and first.count + second.count)


def positions(b: Builder, classes: gs.Tensor, count: int | None) -> gs.Tensor:
    """int32 [B, count], counting from 0 along each row of `classes`."""
    # Adding a zero that depends on the data keeps builders from storing all comparisons of these as a constant.
    zeros = b.op("Min", classes, np.int32(0))
    if count is None:
        return b.op("CumSum", b.op("Add", zeros, np.int32(1)), 1, exclusive=1)
    return b.op("Add", zeros, np.arange(count, dtype=np.int32)[None])


def gather_rows(b: Builder, values: gs.Tensor, rows: gs.Tensor, shape: tuple[int, ...]) -> gs.Tensor:
    """[B, M, *shape] from `values` [B, K, *shape] and `rows` [B, M]."""
    spread = b.op("Expand", b.op("Unsqueeze", rows, list(range(2, 2 + len(shape)))), [1, 1, *shape]) if shape else rows
    return b.op("GatherElements", values, spread, axis=1)


def counted_rows(b: Builder, count: gs.Tensor, rows: int) -> gs.Tensor:
    """bool [B, rows] from int32 [B, 1]."""
    return b.op("Less", np.arange(rows, dtype=np.int32)[None], count)


def zero_unused_rows(b: Builder, values: gs.Tensor, is_used: gs.Tensor, depth: int) -> gs.Tensor:
    """float32 `values` [B, M, ...], with `depth` further axes, zeroed where bool [B, M] `is_used` is false."""
    return b.op("Where", b.op("Unsqueeze", is_used, list(range(2, 2 + depth))) if depth else is_used, values, 0.0)


def write_outputs(b: Builder, survivors: Pairs, settings: NmsSettings) -> list[gs.Tensor]:
    """The count of the `survivors` that reach the threshold, and then their columns with every other row zeroed."""
    is_kept = b.op("GreaterOrEqual", survivors.scores, float(settings.conf))
    boxes, scores, *labels = survivors.columns()
    return [
        b.op("ReduceSum", b.cast(is_kept, np.int32), [1]),
        zero_unused_rows(b, boxes, is_kept, 1),
        zero_unused_rows(b, scores, is_kept, 0),
        *(b.op("Where", is_kept, column, np.int32(0)) for column in labels),
    ]
