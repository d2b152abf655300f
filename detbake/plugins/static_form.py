"""NMS in fixed-shape standard operators: no plugin, no data-dependent size and no loop."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.spec import NmsSettings
from detbake.plugins.builder import Builder
from detbake.plugins.pairs import REJECTED, Pairs, write_outputs

DEPTH = 32
"""The result is exact unless more than this many boxes form a chain, each overlapping the next and outscoring it."""


def static_nms(b: Builder, ranked: Pairs, settings: NmsSettings) -> list[gs.Tensor]:
    """Greedy suppression is the fixed point of "keep a box unless a kept, better box overlaps it".

    Each round settles one more link of every chain. An even number of rounds can only keep too much, so a chain that
    is too deep leaves a duplicate and loses nothing. Pairs under the threshold rank last, where they harm no other.
    """
    penalties = _penalties(b, ranked, settings)
    keep = b.op("Relu", b.op("Add", b.op("ReduceSum", penalties, [1]), 1.0))  # [B, 1, count]; round 1 keeps all rivals
    for _ in range(DEPTH - 1):
        keep = b.op("Relu", b.op("Add", b.op("MatMul", keep, penalties), 1.0))
    is_kept = b.op("Greater", b.op("Squeeze", keep, [1]), 0.5)
    return write_outputs(b, replace(ranked, scores=b.op("Where", is_kept, ranked.scores, REJECTED)), settings)


def _penalties(b: Builder, ranked: Pairs, settings: NmsSettings) -> gs.Tensor:
    """float32 [B, count, count]: -1 where the row's box would suppress the column's, else 0."""

    def pairwise(kind: str, values: gs.Tensor) -> gs.Tensor:
        return b.op(kind, b.op("Unsqueeze", values, [2]), b.op("Unsqueeze", values, [1]))

    sides, shared_sides = [], []
    for axis in (0, 1):
        ends = [b.op("Gather", ranked.boxes, axis + corner, axis=2) for corner in (0, 2)]
        low, high = b.op("Min", *ends), b.op("Max", *ends)
        sides.append(b.op("Sub", high, low))
        shared_sides.append(b.op("Relu", b.op("Sub", pairwise("Min", high), pairwise("Max", low))))
    shared = b.op("Mul", *shared_sides)
    areas = b.op("Max", b.op("Mul", *sides), 1e-30)  # two empty boxes must not divide zero by zero
    iou = b.op("Div", shared, b.op("Sub", pairwise("Add", areas), shared))
    # Adding a zero that depends on the data keeps builders from storing the whole triangle as a constant.
    ranks = b.op("Add", b.op("Min", ranked.classes, np.int32(0)), np.arange(ranked.count, dtype=np.int32)[None])
    outranks = pairwise("Less", ranks)
    suppresses = b.op("And", b.op("GreaterOrEqual", iou, float(settings.iou)), outranks)
    if not settings.agnostic:
        suppresses = b.op("And", suppresses, pairwise("Equal", ranked.classes))
    return b.op("Where", suppresses, -1.0, 0.0)
