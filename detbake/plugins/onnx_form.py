"""NMS with ONNX's NonMaxSuppression operator."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.spec import NmsSettings
from detbake.plugins.builder import Builder
from detbake.plugins.pairs import REJECTED, best_class_pairs, write_outputs


def onnx_nms(
    b: Builder, boxes: gs.Tensor, scores: gs.Tensor, rows: int | None, settings: NmsSettings
) -> list[gs.Tensor]:
    """Takes the plugin's own inputs: boxes [B, rows, 4], and scores [B, rows, C] with one live score a row."""
    pairs = best_class_pairs(b, boxes, scores, rows)
    by_class = b.op("Unsqueeze", pairs.scores, [1]) if settings.agnostic else b.op("Transpose", scores, perm=[0, 2, 1])
    limits = ([settings.max_det], _just_below(settings.iou), _just_below(settings.conf))
    selected = b.op("NonMaxSuppression", boxes, by_class, *limits)
    image_and_row = b.op("Gather", selected, [0, 2], axis=1)
    nothing = b.op("Min", pairs.scores, REJECTED)
    surviving = b.op("ScatterND", nothing, image_and_row, b.op("GatherND", pairs.scores, image_and_row))
    return write_outputs(b, replace(pairs, scores=surviving), settings)


def _just_below(threshold: float) -> np.ndarray:
    """The operator compares with >, and the plugin with >=."""
    # Runtimes may flush the float below zero to zero.
    below = np.nextafter(np.float32(threshold), np.float32(-1)) if threshold else REJECTED / 2
    return np.array([below], np.float32)
