"""EfficientNMS in NumPy: the meaning that every graph form is held to."""

import numpy as np

from detbake.core.geometry import box_iou
from detbake.core.spec import NmsSettings

NmsOutputs = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]
"""num_dets int32 [B, 1], det_boxes float32 [B, M, 4], det_scores float32 [B, M], det_classes int32 [B, M]."""


def efficient_nms(boxes: np.ndarray, scores: np.ndarray, settings: NmsSettings, cap: int) -> NmsOutputs:
    """Suppress float32 corner boxes [B, N, 4] with scores [B, N, C], among each image's `cap` best pairs.

    Equal scores go in order of box, then class. The plugin itself promises no order for them.
    """
    rows = (len(boxes), settings.max_det)
    counts, kept_boxes = np.zeros((len(boxes), 1), np.int32), np.zeros((*rows, 4), np.float32)
    kept_scores, kept_classes = np.zeros(rows, np.float32), np.zeros(rows, np.int32)
    for image, (image_boxes, image_scores) in enumerate(zip(boxes, scores, strict=True)):
        cells, classes = _ranked_pairs(image_scores, settings, cap)
        kept = _suppress(image_boxes[cells], classes, settings)
        counts[image] = count = len(kept)
        kept_boxes[image, :count] = image_boxes[cells[kept]]
        kept_scores[image, :count] = image_scores[cells[kept], classes[kept]]
        kept_classes[image, :count] = classes[kept]
    return counts, kept_boxes, kept_scores, kept_classes


def _ranked_pairs(scores: np.ndarray, settings: NmsSettings, cap: int) -> tuple[np.ndarray, np.ndarray]:
    threshold = np.float32(settings.conf)
    if settings.multi_label:
        cells, classes = np.nonzero(scores >= threshold)
    else:
        cells = np.flatnonzero(scores.max(axis=1) >= threshold)
        classes = scores[cells].argmax(axis=1)
    order = np.argsort(-scores[cells, classes], kind="stable")[:cap]
    return cells[order], classes[order]


def _suppress(boxes: np.ndarray, classes: np.ndarray, settings: NmsSettings) -> list[int]:
    """The indices that greedy suppression keeps, of boxes that come best first."""
    ordered = np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)  # flipped corners count by their extent
    waiting = np.arange(len(boxes))
    kept: list[int] = []
    while len(waiting) and len(kept) < settings.max_det:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        rivals = np.flatnonzero(settings.agnostic | (classes[waiting] == classes[best]))
        overlaps = box_iou(ordered[[best]], ordered[waiting[rivals]])[0]
        waiting = np.delete(waiting, rivals[overlaps >= np.float32(settings.iou)])
    return kept
