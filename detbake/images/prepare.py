"""From a picture to the network's input. Inference and calibration both come through here."""

import cv2
import numpy as np

from detbake.core.geometry import Placement, place
from detbake.core.metadata import Metadata
from detbake.core.spec import Preprocess, Size


def letterbox(pixels: np.ndarray, size: Size, rule: Preprocess) -> tuple[np.ndarray, Placement]:
    """Scale and pad uint8 RGB [h, w, 3] to uint8 RGB [H, W, 3]."""
    at = place((pixels.shape[0], pixels.shape[1]), size, rule)
    height, width = at.resized
    if at.resized != at.original:
        pixels = cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    bottom, right = size[0] - height - at.top, size[1] - width - at.left
    return cv2.copyMakeBorder(pixels, at.top, bottom, at.left, right, cv2.BORDER_CONSTANT, value=rule.pad), at


def normalise(canvases: np.ndarray, rule: Preprocess) -> np.ndarray:
    """From uint8 RGB [B, H, W, 3] to the float32 [B, 3, H, W] that upstream's network takes."""
    ordered = canvases[..., ::-1] if rule.color == "bgr" else canvases
    planes = np.ascontiguousarray(ordered.transpose(0, 3, 1, 2), dtype=np.float32)
    mean, std = (np.array(values, np.float32).reshape(3, 1, 1) for values in (rule.mean, rule.std))
    return (planes / np.float32(rule.divisor) - mean) / std


def as_input(canvases: np.ndarray, metadata: Metadata) -> np.ndarray:
    """From uint8 RGB [B, H, W, 3] to what the artifact's `images` tensor takes."""
    return canvases if metadata.input == "uint8" else normalise(canvases, metadata.preprocess)
