"""Where an image lands in the network's input, and how boxes find their way back."""

from dataclasses import dataclass, replace

import numpy as np

from detbake.core.settings import Preprocess, Size, round_to_stride


@dataclass(frozen=True)
class Placement:
    """Where an image of size `original` lies in the network's input."""

    original: Size
    resized: Size
    top: int
    left: int
    gain: tuple[float, float]
    """x, y: network pixels for each original pixel."""
    shift: tuple[float, float]
    """x, y: the image's corner, in network pixels."""

    def to_original(self, points: np.ndarray) -> np.ndarray:
        """Map [..., 2] x and y from network-input pixels to float64 pixels of the original."""
        return (points - self.shift) / self.gain

    def restore(self, boxes: np.ndarray) -> np.ndarray:
        """Map [N, 4] corners from network-input pixels to float32 pixels of the original, clipped to it."""
        height, width = self.original
        corners = self.to_original(boxes.reshape(-1, 2, 2))
        return corners.clip(0, (width, height)).reshape(-1, 4).astype(np.float32)


@dataclass(frozen=True)
class Reduction:
    """How an image that was decoded at a fraction of its size lies in its `original`."""

    original: Size
    factor: int
    start: tuple[int, int]
    """x, y: its corner in the original's pixels. It is negative where a turn has brought a part pixel to the front."""

    def undo(self, at: Placement) -> Placement:
        """The original's placement, from the reduced image's."""
        gain = np.array(at.gain) / self.factor
        shift = at.shift - gain * self.start
        return replace(at, original=self.original, gain=tuple(gain.tolist()), shift=tuple(shift.tolist()))


def place(original: Size, canvas: Size, rule: Preprocess) -> Placement:
    """Where `rule` puts an image of size `original` in an input of size `canvas`."""
    scale = min(canvas[0] / original[0], canvas[1] / original[1])
    height, width = canvas if rule.placement == "stretch" else (_scaled(side, scale, rule) for side in original)
    share = 0.5 if rule.placement == "center" else 0.0
    top, left = (canvas[0] - height) * share, (canvas[1] - width) * share
    gain = (width / original[1], height / original[0])
    shift = (left, top) if rule.restore == "centered" else (float(int(left)), float(int(top)))
    if rule.restore == "nominal" and rule.placement != "stretch":
        gain = (scale, scale)
        shift = ((canvas[1] - original[1] * scale) * share, (canvas[0] - original[0] * scale) * share)
    return Placement(original, (height, width), int(top), int(left), gain, shift)


def tight_canvas(original: Size, size: Size, rule: Preprocess, stride: int) -> Size:
    """The least multiples of `stride` that hold the image once it is scaled to fit `size`."""
    return round_to_stride(place(original, size, rule).resized, stride)


def _scaled(side: int, scale: float, rule: Preprocess) -> int:
    if rule.rounding == "nearest":
        return max(1, round(side * scale))
    return max(1, int(side * scale + (1e-9 if rule.rounding == "integer" else 0)))


def sampling(at: Placement, rule: Preprocess) -> np.ndarray:
    """[[step, start] for x, the same for y]: the input's pixel n shows the original's at `step * n + start`."""
    corner, resized, original = (np.array(pair) for pair in ((at.left, at.top), at.resized[::-1], at.original[::-1]))
    if rule.interpolation == "warp":
        step = 1 / np.array(at.gain)
        start = -step * at.shift
    elif rule.interpolation == "corners":
        step = (original - 1) / np.maximum(resized - 1, 1)
        start = -step * corner
    else:
        step = original / resized
        start = step * (0.5 - corner) - 0.5
    return np.stack([step, start], axis=1)


def boxes_around(points: np.ndarray) -> np.ndarray:
    """[N, 4] corners of the upright box around each set of [N, M, 2] points."""
    return np.concatenate([points.min(axis=1), points.max(axis=1)], axis=1)


def box_iou(first: np.ndarray, second: np.ndarray, least_side: float = 0) -> np.ndarray:
    """IoU [N, M] of corner boxes [N, 4] and [M, 4], in their own precision.

    It is 0 for boxes that share no area, or one with a side under `least_side`.
    """
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = np.where(sides >= least_side, sides, 0).prod(axis=2)
    first_area, second_area = ((boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second))
    union = first_area[:, None] + second_area - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=shared > 0)
