"""The masks, keypoints and corners of labels. They are read only for a model that gives the like."""

import reprlib
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.fields.runs import decode_rle, tidy_runs, unite_runs
from detbake.core.settings import Size
from detbake.labels.dataset import Label, numbers

_FINE = 5
"""COCO traces a polygon on a grid that is this much finer than the image's."""
_LONGEST_OUTLINE = 1_000_000
"""In pixels."""


def mask_of(label: Label, size: Size, place: str) -> np.ndarray:
    """The runs of a label's `segmentation` in an image of `size`. `place` names the label in errors."""
    if isinstance(rle := label.segmentation, dict):
        if tuple(numbers(rle.get("size"), 2, f"{place}, the size of its RLE")) != size:
            raise InputError(f"{place}: its RLE has the size {rle['size']}, and the image {list(size)}")
        try:
            return decode_rle(rle.get("counts", ""), size)
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{place}: {error}") from error
    return unite_runs([_fill(polygon, size, place) for polygon in _polygons(label, size, place) if len(polygon) > 2])


def corners_of(label: Label, size: Size, place: str) -> np.ndarray | None:
    """The [4, 2] corners of a label in pixels, or None if it is not one polygon with four."""
    polygons = _polygons(label, size, place) if isinstance(label.segmentation, list) else []
    if len(polygons) != 1:
        return None
    is_closed = len(polygons[0]) == 5 and (polygons[0][0] == polygons[0][4]).all()
    if len(polygons[0]) != 4 and not is_closed:
        return None
    # Corners that are listed row by row would cross, so they are put in their order around the centre.
    x, y = (polygons[0][:4] - polygons[0][:4].mean(axis=0)).T
    return polygons[0][np.argsort(np.arctan2(y, x))]


def keypoints_of(label: Label, size: Size, place: str) -> np.ndarray:
    """[K, 3]: x and y in pixels, and a visibility that is 0 for a point that was not labelled."""
    keypoints = _rows(label.keypoints or [], 3, f"{place}, keypoints as x, y and visibility")
    is_labelled = keypoints[:, 2] > 0
    keypoints[is_labelled, :2] = _in_pixels(keypoints[is_labelled, :2], label, size)
    return keypoints


def _polygons(label: Label, size: Size, place: str) -> list[np.ndarray]:
    parts = label.segmentation
    if not isinstance(parts, list):
        raise InputError(f"{place}: its segmentation must be polygons or an RLE; got {reprlib.repr(parts)}")
    if not all(isinstance(part, list) and len(part) != 2 for part in parts):  # one polygon, without the outer list
        parts = [parts]
    return [_in_pixels(_rows(part, 2, f"{place}, a polygon of x and y"), label, size) for part in parts]


def _rows(values: Any, width: int, place: str) -> np.ndarray:
    """[N, width] from a list that is flat, as COCO's are, or has a list for each point."""
    if isinstance(values, list) and all(isinstance(row, list) and len(row) == width for row in values):
        values = [value for row in values for value in row]
    count = -(-len(values) // width) * width if isinstance(values, list) else width
    return np.array(numbers(values, count, place)).reshape(-1, width)


def _in_pixels(points: np.ndarray, label: Label, size: Size) -> np.ndarray:
    """Points are fractions of the image if they are all small, unless their box in pixels is as near the corner."""
    is_box_in_corner = 1.5 < max(label.box) <= 3
    return points * size[::-1] if np.abs(points).max(initial=0) <= 1.5 and not is_box_in_corner else points


def _fill(polygon: np.ndarray, size: Size, place: str) -> np.ndarray:
    """The runs inside [M, 2] points. Each rounding is COCO's, so that the pixels are the same as in its tools."""
    if np.abs(np.diff(polygon, axis=0, prepend=0, append=polygon[:1])).max(axis=1).sum() > _LONGEST_OUTLINE:
        raise InputError(f"{place}: its polygon is over {_LONGEST_OUTLINE:,} pixels long, or as far from the image")
    starts = (polygon * _FINE + 0.5).astype(np.int64)
    spans = np.roll(starts, -1, axis=0) - starts
    longer = spans[np.arange(len(spans)), np.abs(spans).argmax(axis=1)]
    side = np.repeat(np.arange(len(spans)), np.abs(longer) + 1)
    steps = np.arange(len(side)) - np.searchsorted(side, side)
    # A side is measured from its lower end along its longer axis, whichever way the polygon runs through it.
    is_backwards = longer < 0
    origins, slopes = starts + spans * is_backwards[:, None], spans / np.where(longer, longer, 1)[:, None]
    steps = np.where(is_backwards[side], -longer[side] - steps, steps)
    x, y = (origins[side] + slopes[side] * steps[:, None] + 0.5).astype(np.int64).T
    moves = np.flatnonzero(np.diff(x))
    column, within = np.divmod(np.minimum(x[moves], x[moves + 1]), _FINE)
    row = np.ceil(((np.minimum(y[moves], y[moves + 1]) + 0.5) / _FINE - 0.5).clip(0, size[0])).astype(np.int64)
    crosses_centre = (within == _FINE // 2) & (column >= 0) & (column < size[1])
    return tidy_runs(np.sort((column * size[0] + row)[crosses_centre]))
