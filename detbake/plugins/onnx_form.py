"""NMS with ONNX's NonMaxSuppression operator."""

import math
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import MAX_SIDE, REJECTED, NmsSettings
from detbake.graph.builder import Builder
from detbake.plugins.pairs import Pairs, best_survivors

_FARTHEST = 8.0 * MAX_SIDE
"""A box that an exponential has blown up is compared as if it ended here, so that it cannot blur all the others."""


def onnx_nms(b: Builder, pairs: Pairs, settings: NmsSettings, classes: int) -> Pairs:
    """The best `max_det` survivors of `pairs`, best first."""
    boxes = pairs.boxes if settings.agnostic or classes == 1 else _separate_classes(b, pairs, settings, classes)
    limits = ([settings.max_det], _just_below(settings.iou), _just_below(settings.conf))
    selected = b.op("NonMaxSuppression", boxes, b.op("Unsqueeze", pairs.scores, [1]), *limits)
    image_and_row = b.op("Gather", selected, [0, 2], axis=1)
    nothing = b.op("Min", pairs.scores, REJECTED)
    surviving = b.op("ScatterND", nothing, image_and_row, b.op("GatherND", pairs.scores, image_and_row))
    return best_survivors(b, replace(pairs, scores=surviving), settings.max_det)


def _separate_classes(b: Builder, pairs: Pairs, settings: NmsSettings, classes: int) -> gs.Tensor:
    """The boxes, each class moved to its own square of a grid, so that one run of the operator serves all classes.

    onnxruntime's CUDA provider sorts and waits for the GPU once for each class that it is given. The grid is centred
    on zero and no wider than it must be, since far coordinates lose precision: 80 classes at 640 px lose 0.0003 px.
    """
    is_live = b.op("Unsqueeze", b.op("GreaterOrEqual", pairs.scores, float(settings.conf)), [2])
    live = b.op("Clip", b.op("Where", is_live, pairs.boxes, 0.0), -_FARTHEST, _FARTHEST)
    extent = b.op("Ceil", b.op("Sub", b.op("ReduceMax", live, [1, 2]), b.op("ReduceMin", live, [1, 2])))
    side = math.isqrt(classes - 1) + 1
    squares = np.tile(np.stack(np.divmod(np.arange(classes), side), axis=1) - (side - 1) // 2, 2).astype(np.float32)
    return b.op("Add", live, b.op("Mul", b.op("Gather", squares, pairs.classes), extent))


def _just_below(threshold: float) -> np.ndarray:
    """The operator compares with >, and the plugin with >=."""
    # Runtimes may flush the float below zero to zero.
    below = np.nextafter(np.float32(threshold), np.float32(-1)) if threshold else REJECTED / 2
    return np.array([below], np.float32)
