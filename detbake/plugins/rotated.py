"""Fast-NMS on ProbIoU, the rule of Ultralytics' rotated boxes, in standard operators.

ProbIoU takes each box as a Gaussian, and is 1 - sqrt(1 - exp(-d)) for their Bhattacharyya distance d. In Fast-NMS any
better box suppresses, even one that is suppressed itself. So one round of comparisons is exact in any crowd.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import REJECTED, NmsSettings
from detbake.graph.builder import Builder
from detbake.plugins.pairs import Pairs, best_survivors, gather_rows, positions

BLOCK = 1280
"""Boxes are judged this many at a time, against those before them. That skips the worse rivals and bounds memory."""
_ROUNDING = 1e-5
"""Far more than float32's relative error in a squared distance that is multiplied out."""


def rotated_nms(b: Builder, ranked: Pairs, rotated: gs.Tensor, settings: NmsSettings, most: int) -> Pairs:
    """The best `max_det` survivors, best first.

    Args:
        b: Takes the nodes.
        ranked: Best first, with indices. If their count depends on the image, only near boxes are compared.
        rotated: float32 [B, K, 5]: every candidate's centre, width, height and angle.
        settings: The thresholds.
        most: The most pairs that there can be.
    """
    if settings.iou == 1:  # which no ProbIoU exceeds
        return best_survivors(b, ranked, settings.max_det)
    gaussians, blocks = _Gaussians.of(b, ranked, rotated), []
    judge = _judge_all if ranked.count else _judge_near
    for start in range(0, most, BLOCK):
        stop = min(start + BLOCK, most)
        blocks.append(judge(b, gaussians.sliced(b, 0, stop), gaussians.sliced(b, start, stop), settings))
    is_suppressed = b.op("Greater", b.op("Concat", *blocks, axis=1), 0.5)
    scores = b.op("Where", is_suppressed, REJECTED, ranked.scores)
    return best_survivors(b, replace(ranked, scores=scores), settings.max_det)


@dataclass(frozen=True)
class _Gaussians:
    """float32 columns, [B, count] until they are spread out for comparing."""

    x: gs.Tensor
    y: gs.Tensor
    variance_x: gs.Tensor
    variance_y: gs.Tensor
    covariance: gs.Tensor
    spread: gs.Tensor
    """The root of the covariance matrix's determinant."""
    classes: gs.Tensor
    order: gs.Tensor

    @classmethod
    def of(cls, b: Builder, ranked: Pairs, rotated: gs.Tensor) -> "_Gaussians":
        boxes = gather_rows(b, rotated, ranked.indices, (5,))
        x, y, width, height, angle = (b.op("Gather", boxes, column, axis=2) for column in range(5))
        along, across = (b.op("Div", b.op("Mul", side, side), 12.0) for side in (width, height))  # a uniform's variance
        cos, sin, excess = b.op("Cos", angle), b.op("Sin", angle), b.op("Sub", along, across)
        excess_x, excess_y, covariance = (
            b.op("Mul", excess, b.op("Mul", *factors)) for factors in ((cos, cos), (sin, sin), (cos, sin))
        )
        variances = b.op("Add", across, excess_x), b.op("Add", across, excess_y)
        spread = b.op("Div", b.op("Abs", b.op("Mul", width, height)), 12.0)
        labels = (b.cast(column, np.float32) for column in (ranked.classes, positions(b, ranked.classes, ranked.count)))
        return cls(x, y, *variances, covariance, spread, *labels)

    def mapped(self, change: Callable[[gs.Tensor], gs.Tensor]) -> "_Gaussians":
        return _Gaussians(*map(change, vars(self).values()))

    def sliced(self, b: Builder, start: int, stop: int) -> "_Gaussians":
        return self.mapped(lambda column: b.op("Slice", column, [start], [stop], [1]))


def _distance_limit(settings: NmsSettings) -> float:
    """ProbIoU is above the threshold where the Bhattacharyya distance is below this."""
    return -math.log(settings.iou * (2 - settings.iou))


def _beats(b: Builder, rivals: _Gaussians, own: _Gaussians, settings: NmsSettings) -> gs.Tensor:
    """1.0 where the rival suppresses the box, and else 0.0, for columns that broadcast.

    For the sum S of both covariance matrices and the offset v between the centres, the distance is
    v' S^-1 v / 4 + log(det S / (4 x both spreads)) / 2. Comparing its exponential needs no logarithm and no root.
    """
    dx, dy = b.op("Sub", rivals.x, own.x), b.op("Sub", rivals.y, own.y)
    xx, yy = b.op("Add", rivals.variance_x, own.variance_x), b.op("Add", rivals.variance_y, own.variance_y)
    xy = b.op("Add", rivals.covariance, own.covariance)
    determinant = b.op("Max", b.op("Sub", b.op("Mul", xx, yy), b.op("Mul", xy, xy)), 1e-30)
    squares = b.op("Add", b.op("Mul", yy, b.op("Mul", dx, dx)), b.op("Mul", xx, b.op("Mul", dy, dy)))
    halved = b.op("Sub", b.op("Mul", squares, 0.5), b.op("Mul", xy, b.op("Mul", dx, dy)))
    apart = b.op("Mul", determinant, b.op("Exp", b.op("Div", halved, determinant)))
    limit = b.op("Mul", rivals.spread, b.op("Mul", own.spread, 4 * math.exp(2 * _distance_limit(settings))))
    beats = b.op("And", b.op("Less", apart, limit), b.op("Less", rivals.order, own.order))
    if not settings.agnostic:
        beats = b.op("And", beats, b.op("Equal", rivals.classes, own.classes))
    return b.cast(beats, np.float32)


def _judge_all(b: Builder, rivals: _Gaussians, own: _Gaussians, settings: NmsSettings) -> gs.Tensor:
    """[B, own]: 1.0 for a suppressed box. TensorRT makes one kernel of this, which stores no matrix."""
    rivals, own = rivals.mapped(lambda c: b.op("Unsqueeze", c, [1])), own.mapped(lambda c: b.op("Unsqueeze", c, [2]))
    return b.op("ReduceMax", _beats(b, rivals, own, settings), [2], keepdims=0)


def _judge_near(b: Builder, rivals: _Gaussians, own: _Gaussians, settings: NmsSettings) -> gs.Tensor:
    """The same for onnxruntime, which would store a matrix for every step: only boxes that are near are compared."""
    places = b.op("Transpose", b.op("NonZero", _are_near(b, rivals, own, settings)))
    own_places, rival_places = (b.op("Gather", places, [0, axis], axis=1) for axis in (1, 2))
    beats = _beats(
        b,
        rivals.mapped(lambda column: b.op("GatherND", column, rival_places)),
        own.mapped(lambda column: b.op("GatherND", column, own_places)),
        settings,
    )
    losers = b.op("Compress", own_places, b.op("Greater", beats, 0.5), axis=0)
    ones = b.op("Expand", 1.0, b.op("Shape", losers, end=1))
    return b.op("ScatterND", b.op("Mul", own.order, 0.0), losers, ones, reduction="add")


def _are_near(b: Builder, rivals: _Gaussians, own: _Gaussians, settings: NmsSettings) -> gs.Tensor:
    """bool [B, own, rivals], true for every pair that can suppress and for few others.

    The distance is at least |v|^2 / (4 trace S). Multiplied out, that test is one matrix product.
    """

    def reach(boxes: _Gaussians) -> gs.Tensor:
        trace = b.op("Add", boxes.variance_x, boxes.variance_y)
        norm = b.op("Add", b.op("Mul", boxes.x, boxes.x), b.op("Mul", boxes.y, boxes.y))
        return b.op("Sub", b.op("Mul", trace, 4 * _distance_limit(settings)), b.op("Mul", norm, 1 - _ROUNDING))

    def stacked(axis: int, *columns: gs.Tensor) -> gs.Tensor:
        return b.op("Concat", *(b.op("Unsqueeze", column, [axis]) for column in columns), axis=axis)

    ones = b.op("Expand", 1.0, b.op("Shape", own.x))
    left = stacked(2, b.op("Mul", own.x, 2.0), b.op("Mul", own.y, 2.0), ones)
    products = b.op("MatMul", left, stacked(1, rivals.x, rivals.y, reach(rivals)))
    return b.op("Greater", products, b.op("Unsqueeze", b.op("Neg", reach(own)), [2]))
