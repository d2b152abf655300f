"""From an image to the network's input. Inference and calibration both come through here."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from PIL import Image

from detbake.core.geometry import Placement, place, sampling, tight_canvas
from detbake.core.metadata import Metadata
from detbake.core.settings import Preprocess, Size


def fit(pixels: np.ndarray, metadata: Metadata) -> tuple[np.ndarray, Placement]:
    """`letterbox` as an artifact's metadata asks."""
    size, rule = metadata.size, metadata.preprocess
    if metadata.minimal_padding:
        size = tight_canvas((pixels.shape[0], pixels.shape[1]), size, rule, metadata.stride)
    return letterbox(pixels, size, rule)


def letterbox(pixels: np.ndarray, size: Size, rule: Preprocess) -> tuple[np.ndarray, Placement]:
    """Scale and pad uint8 RGB [h, w, 3] to uint8 RGB [H, W, 3]."""
    at = place((pixels.shape[0], pixels.shape[1]), size, rule)
    if rule.interpolation == "warp":
        return _warp(pixels, size, sampling(at, rule), borderValue=rule.pad), at
    height, width = at.resized
    if at.resized != at.original:
        pixels = _resize(pixels, at, rule)
    bottom, right = size[0] - height - at.top, size[1] - width - at.left
    return cv2.copyMakeBorder(pixels, at.top, bottom, at.left, right, cv2.BORDER_CONSTANT, value=rule.pad), at


def _resize(pixels: np.ndarray, at: Placement, rule: Preprocess) -> np.ndarray:
    if rule.interpolation == "corners":
        return _warp(pixels, at.resized, sampling(replace(at, top=0, left=0), rule), borderMode=cv2.BORDER_REPLICATE)
    if rule.interpolation == "antialiased":
        return np.asarray(Image.fromarray(pixels).resize(at.resized[::-1], Image.Resampling.BILINEAR))
    kernel = cv2.INTER_CUBIC if rule.interpolation == "cubic" else cv2.INTER_LINEAR
    return cv2.resize(pixels, at.resized[::-1], interpolation=kernel)


def _warp(pixels: np.ndarray, size: Size, steps: np.ndarray, **border: Any) -> np.ndarray:
    matrix = np.column_stack([np.diag(steps[:, 0]), steps[:, 1]])
    return cv2.warpAffine(pixels, matrix, size[::-1], flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, **border)


def normalise(canvases: np.ndarray, rule: Preprocess) -> np.ndarray:
    """From uint8 RGB [B, H, W, 3] to the float32 [B, 3, H, W] that upstream's network takes."""
    ordered = canvases[..., ::-1] if rule.color == "bgr" else canvases
    planes = np.ascontiguousarray(ordered.transpose(0, 3, 1, 2), dtype=np.float32)
    mean, std = (np.array(values, np.float32).reshape(3, 1, 1) for values in (rule.mean, rule.std))
    return (planes / np.float32(rule.divisor) - mean) / std


def as_input(canvases: np.ndarray, metadata: Metadata) -> np.ndarray:
    """From uint8 RGB [B, H, W, 3] to what the artifact's `images` tensor takes."""
    return normalise(canvases, metadata.preprocess) if metadata.input == "float" else canvases


def as_batch(canvases: Sequence[np.ndarray], metadata: Metadata) -> np.ndarray:
    """`as_input`, with the last of `canvases` repeated to fill a fixed batch."""
    return as_input(np.stack([*canvases, *[canvases[-1]] * ((metadata.batch or 0) - len(canvases))]), metadata)
