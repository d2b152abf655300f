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
    """Pairs under the threshold rank last, where they harm no other."""
    if settings.rule != "none":
        ranked = replace(ranked, scores=(_decayed if settings.rule == "matrix" else _surviving)(b, ranked, settings))
    return write_outputs(b, ranked, settings)


def _surviving(b: Builder, ranked: Pairs, settings: NmsSettings) -> gs.Tensor:
    """Greedy suppression is the fixed point of "keep a box unless a kept, better box overlaps it".

    Each round settles one more link of every chain. An even number of rounds can only keep too much, so a chain that
    is too deep leaves a duplicate and loses nothing.
    """
    overlaps = b.op("GreaterOrEqual", _overlap(b, ranked, settings), float(settings.iou))
    penalties = b.op("Where", b.op("And", overlaps, _outranks(b, ranked, settings)), -1.0, 0.0)
    keep = b.op("Relu", b.op("Add", b.op("ReduceSum", penalties, [1]), 1.0))  # [B, 1, count]; round 1 keeps all rivals
    for _ in range(DEPTH - 1):
        keep = b.op("Relu", b.op("Add", b.op("MatMul", keep, penalties), 1.0))
    return b.op("Where", b.op("Greater", b.op("Squeeze", keep, [1]), 0.5), ranked.scores, REJECTED)


def _decayed(b: Builder, ranked: Pairs, settings: NmsSettings) -> gs.Tensor:
    """Matrix NMS. The best box has no better one, so its row holds every factor to at most 1."""
    iou = b.op("Where", _outranks(b, ranked, settings), _overlap(b, ranked, settings), 0.0)
    excuse = b.op("Max", b.op("Sub", 1.0, b.op("ReduceMax", iou, [1], keepdims=0)), 1e-30)
    factors = b.op("ReduceMin", b.op("Div", b.op("Sub", 1.0, iou), b.op("Unsqueeze", excuse, [2])), [1], keepdims=0)
    return b.op("Min", b.op("Mul", ranked.scores, factors), ranked.scores)  # a rejected score must not rise to zero


def _pairwise(b: Builder, kind: str, values: gs.Tensor) -> gs.Tensor:
    return b.op(kind, b.op("Unsqueeze", values, [2]), b.op("Unsqueeze", values, [1]))


def _overlap(b: Builder, ranked: Pairs, settings: NmsSettings) -> gs.Tensor:
    """float32 [B, count, count]"""
    ends = [[b.op("Gather", ranked.boxes, axis + corner, axis=2) for corner in (0, 2)] for axis in (0, 1)]
    extents = [(b.op("Min", *pair), b.op("Max", *pair)) for pair in ends]
    shared_sides = (b.op("Sub", _pairwise(b, "Min", high), _pairwise(b, "Max", low)) for low, high in extents)
    if settings.rule == "matrix" and settings.inclusive:  # Paddle's boxes must touch without the pixel they gain
        shared_sides = (b.op("Where", b.op("Less", side, 1.0), 0.0, side) for side in shared_sides)
    shared = b.op("Mul", *(b.op("Relu", side) for side in shared_sides))
    # Two empty boxes must not divide zero by zero.
    areas = b.op("Max", b.op("Mul", *(b.op("Sub", high, low) for low, high in extents)), 1e-30)
    iou = b.op("Div", shared, b.op("Sub", _pairwise(b, "Add", areas), shared))
    if settings.rule != "diou":
        return iou
    apart = [_pairwise(b, "Sub", b.op("Mul", b.op("Add", low, high), 0.5)) for low, high in extents]
    spans = [b.op("Sub", _pairwise(b, "Max", high), _pairwise(b, "Min", low)) for low, high in extents]
    distance, diagonal = (b.op("Add", *(b.op("Mul", side, side) for side in sides)) for sides in (apart, spans))
    penalty = b.op("Pow", b.op("Div", distance, b.op("Max", diagonal, 1e-30)), float(settings.diou_power))
    return b.op("Sub", iou, penalty)


def _outranks(b: Builder, ranked: Pairs, settings: NmsSettings) -> gs.Tensor:
    """bool [B, count, count]: where the row's pair is better than the column's, and competes with it."""
    # Adding a zero that depends on the data keeps builders from storing the whole triangle as a constant.
    zeros = b.op("Min", ranked.classes, np.int32(0))
    if ranked.count is None:
        ranks = b.op("CumSum", b.op("Add", zeros, np.int32(1)), 1)
    else:
        ranks = b.op("Add", zeros, np.arange(ranked.count, dtype=np.int32)[None])
    is_better = _pairwise(b, "Less", ranks)
    return is_better if settings.agnostic else b.op("And", is_better, _pairwise(b, "Equal", ranked.classes))
