"""Rotated boxes: centre x and y, width, height, and radians clockwise on the screen."""

import numpy as np

from detbake.core.errors import InputError
from detbake.core.fields.declaration import Field
from detbake.core.fields.kind import Kind, RawField
from detbake.core.geometry import Placement
from detbake.core.settings import Size

_CORNER_SIGNS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def rotated_corners(boxes: np.ndarray) -> np.ndarray:
    """float64 [N, 4, 2] corners of [N, 5] rotated boxes, clockwise from the one that is top left at angle 0."""
    return boxes[:, None, :2] + (_CORNER_SIGNS * boxes[:, None, 2:4] / 2) @ _axes(boxes)


def polygon_areas(polygons: np.ndarray) -> np.ndarray:
    """[N] areas of [N, M, 2] polygons."""
    x, y = polygons[..., 0], polygons[..., 1]
    return np.abs((x * np.roll(y, -1, axis=1) - y * np.roll(x, -1, axis=1)).sum(axis=1)) / 2


def shared_areas(boxes: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """[N]: the area that each of [N, 5] rotated boxes shares with its partner among [N, M, 2] polygons.

    In the box's own frame, each side of the polygon is cut where it crosses the line of a side of the box. Clamping
    all those points to the box flattens what lies outside it, and leaves the outline of the shared part.
    """
    starts = (polygons - boxes[:, None, :2].astype(float)) @ _axes(boxes).transpose(0, 2, 1)
    sides, reach = np.roll(starts, -1, axis=1) - starts, np.abs(boxes[:, None, 2:4]) / 2
    cuts = [np.divide(end - starts, sides, out=np.zeros_like(sides), where=sides != 0) for end in (-reach, reach)]
    shares = np.sort(np.concatenate([np.zeros_like(starts[..., :1]), *cuts], axis=2).clip(0, 1), axis=2)
    points = starts[:, :, None] + shares[..., None] * sides[:, :, None]
    return polygon_areas(points.reshape(len(boxes), 5 * polygons.shape[1], 2).clip(-reach, reach))


def _axes(boxes: np.ndarray) -> np.ndarray:
    """float64 [N, 2, 2]: the unit vectors along each box's width and height."""
    cos, sin = np.cos(boxes[:, 4], dtype=float), np.sin(boxes[:, 4], dtype=float)
    return np.stack([cos, sin, -sin, cos], axis=1).reshape(-1, 2, 2)


class RotatedBoxKind(Kind):
    """float32 [N, 5]. A box is not clipped to the image, since what was left would not be a rectangle."""

    def check(self, field: Field) -> None:
        """Require five values."""
        if field.shape != (5,):
            raise InputError(f"field {field.name} needs the shape (5,), for centre, size and angle; got {field.shape}")

    def restore(self, raw: RawField, at: Placement) -> np.ndarray:
        """Undoing a stretch gives a parallelogram. The result has its centre, its area and its longer side."""
        axes, sizes = _axes(raw.rows), raw.rows[:, 2:4]
        stretched = axes / at.gain
        scales = np.linalg.norm(stretched, axis=2)
        rows, longer = np.arange(len(sizes)), (sizes * scales).argmax(axis=1)
        scales[rows, 1 - longer] = 1 / (at.gain[0] * at.gain[1] * scales[rows, longer])
        before, after = (side[rows, longer] @ (1, 1j) for side in (axes, stretched))
        angles = raw.rows[:, 4] + np.angle(after / before)
        return np.column_stack([at.to_original(raw.rows[:, :2]), sizes * scales, angles]).astype(np.float32)

    def corners(self, column: np.ndarray) -> np.ndarray:
        """The four of each box."""
        return rotated_corners(column)

    def shift(self, column: np.ndarray, left: int, top: int, size: Size) -> np.ndarray:
        """Move each centre."""
        return column + np.array([left, top, 0, 0, 0], np.float32)

    def overlaps(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """By exact areas."""
        smaller = np.minimum(*(np.abs(side[:, 2:4].prod(axis=1)) for side in (first, second)))
        return shared_areas(first, rotated_corners(second)) / smaller.clip(min=1)

    def merge(self, parts: np.ndarray) -> np.ndarray:
        """The box around all parts, at the angle of the largest."""
        largest = parts[[parts[:, 2:4].prod(axis=1).argmax()]]
        axes = _axes(largest)[0]
        along = rotated_corners(parts).reshape(-1, 2) @ axes.T
        low, high = along.min(axis=0), along.max(axis=0)
        return np.array([[*((low + high) / 2 @ axes), *(high - low), largest[0, 4]]], np.float32)

    def distances(self, expected: np.ndarray, found: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """1 - IoU."""
        shared = shared_areas(found, rotated_corners(expected))
        union = sum(np.abs(side[:, 2:4].prod(axis=1, dtype=float)) for side in (expected, found)) - shared
        return (union - shared).clip(min=0) / np.maximum(union, 1)

    def moves(self, expected: np.ndarray, found: np.ndarray) -> np.ndarray:
        """Those of the corners. A quarter turn with width and height swapped is the same box."""
        ours, theirs = rotated_corners(found), rotated_corners(expected)
        turns = np.stack([np.abs(np.roll(ours, turn, axis=1) - theirs) for turn in range(4)])
        return turns[turns.max(axis=(2, 3)).argmin(axis=0), np.arange(len(found))]
