"""Generated images of simple shapes: the demo's training set, and the probe that checks an export."""

from dataclasses import dataclass

import cv2
import numpy as np

from detbake.core.geometry import box_iou
from detbake.core.settings import Size

SHAPES = ("circle", "square", "triangle")


@dataclass(frozen=True)
class Scene:
    """A generated image and its labels."""

    pixels: np.ndarray
    """uint8 [H, W, 3], RGB."""
    boxes: np.ndarray
    """float32 [N, 4] corners, in this image's pixels."""
    class_ids: np.ndarray
    """int64 [N], indices into SHAPES."""


def make_scene(size: Size, seed: int) -> Scene:
    """Up to five shapes, apart from one another, on a dim, blotchy and noisy ground."""
    rng = np.random.default_rng(seed)
    height, width = size
    pixels = cv2.resize(rng.integers(0, 150, (3, 3, 3), dtype=np.uint8), (width, height))
    boxes, class_ids = np.empty((0, 4), np.float32), []
    for _ in range(rng.integers(2, 6)):
        side = int(min(size) * rng.uniform(0.14, 0.42))
        left, top = int(rng.integers(width - side)), int(rng.integers(height - side))
        box = np.array([[left, top, left + side, top + side]], np.float32)
        if box_iou(box, boxes).any():
            continue
        class_ids.append(int(rng.integers(len(SHAPES))))
        boxes = np.concatenate([boxes, box])
        color = rng.integers(0, 256, 3)
        color[rng.integers(3)] = rng.integers(215, 256)
        _draw_shape(pixels, SHAPES[class_ids[-1]], left, top, side, color.tolist())
    noise = rng.standard_normal(pixels.shape, np.float32) * np.float32(rng.uniform(1, 8))
    return Scene((pixels + noise).clip(0, 255).astype(np.uint8), boxes, np.array(class_ids, np.int64))


def _draw_shape(pixels: np.ndarray, shape: str, left: int, top: int, side: int, color: list[int]) -> None:
    right, bottom, half = left + side - 1, top + side - 1, side // 2
    if shape == "circle":
        cv2.circle(pixels, (left + half, top + half), half, color, cv2.FILLED, cv2.LINE_AA)
    elif shape == "square":
        cv2.rectangle(pixels, (left, top), (right, bottom), color, cv2.FILLED)
    else:
        corners = np.array([(left + half, top), (right, bottom), (left, bottom)])
        cv2.fillConvexPoly(pixels, corners, color, cv2.LINE_AA)
