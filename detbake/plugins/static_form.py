"""NMS in fixed-shape standard operators: no plugin, no data-dependent size and no loop."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import REJECTED, NmsSettings
from detbake.graph.builder import Builder
from detbake.plugins.pairs import Pairs, best_survivors, positions, take_pairs

DEPTH = 20
"""The result is exact unless more than this many boxes form a chain, each overlapping the next and outscoring it."""
ROOM = 1280
"""The most boxes that may still be undecided after two rounds. 3,840 random boxes in one heap leave about 1,100."""


def static_nms(b: Builder, pairs: Pairs, settings: NmsSettings, classes: int) -> Pairs:
    """The best `max_det` survivors of `pairs`, best first. Pairs under the threshold rank last, and harm no other."""
    if settings.rule != "none":
        pairs = replace(pairs, scores=(_decayed if settings.rule == "matrix" else _surviving)(b, pairs, settings))
    return best_survivors(b, pairs, settings.max_det)


def _surviving(b: Builder, pairs: Pairs, settings: NmsSettings) -> gs.Tensor:
    """Greedy suppression is the fixed point of "keep a box unless a kept, better box overlaps it".

    Each round settles one more link of every chain. Two rounds over all pairs settle most boxes, and the other rounds
    see only the rest. An even number of rounds can only keep too much, so a limit leaves a duplicate and loses nothing.
    """
    pairs = replace(pairs, indices=positions(b, pairs.classes, pairs.count))
    boxes = _Boxes.of(b, pairs)
    is_unbeaten = b.op("Not", _any(b, _beats(b, boxes, boxes, settings)))
    # Comparing again, with the others blanked, is cheaper on a GPU than storing and reading the first comparison.
    is_suppressed = _any(b, _beats(b, boxes.only(b, is_unbeaten), boxes, settings))
    scores = b.op("Where", is_suppressed, REJECTED, pairs.scores)

    room = min(ROOM, pairs.count) if pairs.count else b.op("Min", b.op("Shape", scores, start=1), [ROOM])
    undecided_scores, rows = b.top(b.op("Where", is_unbeaten, REJECTED, scores), room)
    undecided = _Boxes.of(b, take_pairs(b, pairs, rows, None, undecided_scores))
    beats = _beats(b, undecided, undecided, settings)
    is_beaten = _any(b, beats)
    for _ in range(DEPTH - 3):
        is_beaten = _any(b, b.op("And", beats, b.op("Unsqueeze", b.op("Not", is_beaten), [1])))
    # Where few are undecided, settled boxes fill the other rows, with scores that make them beat nothing that is live.
    is_dropped = b.op("And", is_beaten, b.op("Greater", undecided_scores, REJECTED))
    settled = b.op("Where", is_dropped, REJECTED, b.op("GatherElements", scores, rows, axis=1))
    return b.op("ScatterElements", scores, rows, settled, axis=1)


def _decayed(b: Builder, pairs: Pairs, settings: NmsSettings) -> gs.Tensor:
    """Matrix NMS. The best box has no better one, so its column holds every factor to at most 1."""
    boxes = _Boxes.of(b, replace(pairs, indices=positions(b, pairs.classes, pairs.count)))
    iou = b.op("Where", _outranks(b, boxes, boxes, settings), _overlap(b, boxes, boxes, settings), 0.0)
    excuse = b.op("Max", b.op("Sub", 1.0, b.op("ReduceMax", iou, [2], keepdims=0)), 1e-30)
    factors = b.op("ReduceMin", b.op("Div", b.op("Sub", 1.0, iou), b.op("Unsqueeze", excuse, [1])), [2], keepdims=0)
    return b.op("Min", b.op("Mul", pairs.scores, factors), pairs.scores)  # a rejected score must not rise to zero


@dataclass(frozen=True)
class _Boxes:
    """Columns [B, count], with flipped corners put in order."""

    left: gs.Tensor
    top: gs.Tensor
    right: gs.Tensor
    bottom: gs.Tensor
    scores: gs.Tensor
    classes: gs.Tensor
    order: gs.Tensor
    """Of two equal scores, the one that comes first is the better."""

    @classmethod
    def of(cls, b: Builder, pairs: Pairs) -> "_Boxes":
        ends = [[b.op("Gather", pairs.boxes, axis + corner, axis=2) for corner in (0, 2)] for axis in (0, 1)]
        left, top, right, bottom = (b.op(kind, *pair) for kind in ("Min", "Max") for pair in ends)
        classes, order = (b.cast(column, np.float32) for column in (pairs.classes, pairs.indices))
        return cls(left, top, right, bottom, pairs.scores, classes, order)

    def only(self, b: Builder, is_wanted: gs.Tensor) -> "_Boxes":
        """The others become empty and rejected."""
        return _Boxes(*(b.op("Where", is_wanted, column, REJECTED) for column in vars(self).values()))

    def extents(self) -> list[tuple[gs.Tensor, gs.Tensor]]:
        return [(self.left, self.right), (self.top, self.bottom)]

    def areas(self, b: Builder) -> gs.Tensor:
        # Two empty boxes must not divide zero by zero.
        return b.op("Max", b.op("Mul", *(b.op("Sub", high, low) for low, high in self.extents())), 1e-30)


def _pairwise(b: Builder, kind: str, rivals: gs.Tensor, own: gs.Tensor) -> gs.Tensor:
    """[B, own, rivals]"""
    return b.op(kind, b.op("Unsqueeze", rivals, [1]), b.op("Unsqueeze", own, [2]))


def _any(b: Builder, matrix: gs.Tensor) -> gs.Tensor:
    """bool [B, rows] from bool [B, rows, columns]."""
    return b.op("Greater", b.op("ReduceMax", b.cast(matrix, np.float32), [2], keepdims=0), 0.5)


def _beats(b: Builder, rivals: _Boxes, own: _Boxes, settings: NmsSettings) -> gs.Tensor:
    """bool [B, own, rivals]: where the rival, if it is kept, suppresses the box."""
    overlaps = b.op("GreaterOrEqual", _overlap(b, rivals, own, settings), float(settings.iou))
    return b.op("And", overlaps, _outranks(b, rivals, own, settings))


def _outranks(b: Builder, rivals: _Boxes, own: _Boxes, settings: NmsSettings) -> gs.Tensor:
    """bool [B, own, rivals]: where the rival is better than the box, and competes with it."""
    higher, equal = (_pairwise(b, kind, rivals.scores, own.scores) for kind in ("Greater", "Equal"))
    is_better = b.op("Or", higher, b.op("And", equal, _pairwise(b, "Less", rivals.order, own.order)))
    return (
        is_better if settings.agnostic else b.op("And", is_better, _pairwise(b, "Equal", rivals.classes, own.classes))
    )


def _overlap(b: Builder, rivals: _Boxes, own: _Boxes, settings: NmsSettings) -> gs.Tensor:
    """float32 [B, own, rivals]"""
    axes = [tuple(zip(*extents, strict=True)) for extents in zip(rivals.extents(), own.extents(), strict=True)]
    shared_sides = (b.op("Sub", _pairwise(b, "Min", *highs), _pairwise(b, "Max", *lows)) for lows, highs in axes)
    if settings.rule == "matrix" and settings.inclusive:  # Paddle's boxes must touch without the pixel they gain
        shared_sides = (b.op("Where", b.op("Less", side, 1.0), 0.0, side) for side in shared_sides)
    shared = b.op("Mul", *(b.op("Relu", side) for side in shared_sides))
    iou = b.op("Div", shared, b.op("Sub", _pairwise(b, "Add", rivals.areas(b), own.areas(b)), shared))
    if settings.rule != "diou":
        return iou
    centres = [[b.op("Mul", b.op("Add", *ends), 0.5) for ends in zip(*axis, strict=True)] for axis in axes]
    apart = [_pairwise(b, "Sub", *pair) for pair in centres]
    spans = [b.op("Sub", _pairwise(b, "Max", *highs), _pairwise(b, "Min", *lows)) for lows, highs in axes]
    distance, diagonal = (b.op("Add", *(b.op("Mul", side, side) for side in sides)) for sides in (apart, spans))
    penalty = b.op("Pow", b.op("Div", distance, b.op("Max", diagonal, 1e-30)), float(settings.diou_power))
    return b.op("Sub", iou, penalty)
