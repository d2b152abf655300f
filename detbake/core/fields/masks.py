"""Instance masks: from coefficients and prototypes to pixels of the original image."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.fields.declaration import Field
from detbake.core.fields.kind import Canvas, Kind, RawField
from detbake.core.fields.runs import (
    area_of_runs,
    crop_of_runs,
    decode_rle,
    encode_rle,
    runs_of_crop,
    shared_area,
    tidy_runs,
    unite_runs,
)
from detbake.core.geometry import Placement
from detbake.core.settings import Layout, Size

_LEAST_UNION = 100
"""In a smaller mask, the one or two pixels that rounding tips would count as a large difference."""


@dataclass(frozen=True)
class _Logits:
    """The part of a mask's logits that its box covers, at the prototypes' resolution."""

    values: np.ndarray
    """float32 [h, w]"""
    box: tuple[int, int, int, int]
    """Left, top, right and bottom of the image's pixels that may be in the mask."""
    step: tuple[float, float]
    start: tuple[float, float]
    """x, y: the image's pixel n lies at `step * n + start` in `values`."""
    height: int
    """The image's."""

    @cached_property
    def runs(self) -> np.ndarray:
        """Where the bilinear enlargement is over 0.

        Down a column of the image, the enlargement is linear between two rows of logits. So the pixel at which it
        changes sign can be solved for, and the pixels in between are never computed.
        """
        left, top, right, bottom = self.box
        rows, columns = self.values.shape
        x = (np.arange(left, right) * self.step[0] + self.start[0]).clip(0, columns - 1)
        before = x.astype(int)
        first, second = self.values.T[before], self.values.T[np.minimum(before + 1, columns - 1)]
        logits = np.zeros((len(x), rows + 2), np.float32)  # a row outside the mask at each end closes every run
        logits[:, 1:-1] = first + (second - first) * (x - before).astype(np.float32)[:, None]
        flat = logits.ravel()
        is_inside = flat > 0
        changes = np.flatnonzero(is_inside[1:] != is_inside[:-1])
        column, row = np.divmod(changes, rows + 2)
        crossing = np.nan_to_num(row - 1 + flat[changes] / (flat[changes] - flat[changes + 1]))
        y = np.ceil((crossing - self.start[1]) / self.step[1]).clip(top, bottom).astype(np.int64)
        y[row == 0], y[row == rows] = top, bottom
        return tidy_runs((column + left) * self.height + y)


class Masks:
    """The masks of an image's objects. Each is computed when it is first used, and kept as runs of pixels.

    `masks[i]` is a new bool [height, width] array. A slice, a bool array or a list of numbers selects masks.

    Args:
        size: The image's height and width.
        masks: For each mask, its runs as `detbake.core.fields.runs` describes them, or the `counts` of its RLE.
    """

    def __init__(self, size: Size, masks: Iterable[np.ndarray | bytes | _Logits]) -> None:
        self.size, self._masks = size, list(masks)

    @classmethod
    def from_arrays(cls, size: Size, arrays: Iterable[np.ndarray]) -> "Masks":
        """From bool arrays of `size`."""
        return cls(size, (runs_of_crop(array, 0, 0, size[0]) for array in arrays))

    def __len__(self) -> int:
        return len(self._masks)

    def __getitem__(self, rows: Any) -> Any:
        if not isinstance(rows, Integral):
            return Masks(self.size, (self._masks[row] for row in np.arange(len(self))[rows].tolist()))
        crop, left, top = self.crop(int(rows))
        mask = np.zeros(self.size, bool)
        mask[top : top + crop.shape[0], left : left + crop.shape[1]] = crop
        return mask

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        stack = np.empty(self.shape, dtype or bool)
        for index, mask in enumerate(self):
            stack[index] = mask
        return stack

    def __repr__(self) -> str:
        return f"Masks({len(self)} in an image of height {self.size[0]} and width {self.size[1]})"

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of `np.asarray(masks)`, which takes a whole image's memory for each mask."""
        return len(self), *self.size

    @property
    def areas(self) -> np.ndarray:
        """int64 [N]: how many pixels each mask has."""
        return np.array([area_of_runs(self.runs(index)) for index in range(len(self))], np.int64)

    def crop(self, index: int) -> tuple[np.ndarray, int, int]:
        """The smallest bool [h, w] array that holds a mask, and its left and top in the image."""
        return crop_of_runs(self.runs(index), self.size[0])

    def rle(self, index: int) -> dict[str, Any]:
        """A mask as COCO's compressed RLE."""
        mask = self._masks[index]
        counts = mask.decode() if isinstance(mask, bytes) else encode_rle(self.runs(index), self.size)
        return {"size": list(self.size), "counts": counts}

    def runs(self, index: int) -> np.ndarray:
        """int64 [R, 2]: a mask's runs, with pixels numbered down each column in turn."""
        mask = self._masks[index]
        if isinstance(mask, bytes):
            return decode_rle(mask, self.size)
        return mask.runs if isinstance(mask, _Logits) else mask


def _shared_pixels(first: Masks, second: Masks) -> np.ndarray:
    return np.array([shared_area(first.runs(index), second.runs(index)) for index in range(len(first))])


class MaskKind(Kind):
    """Rows are coefficients. A mask is where coefficients x prototypes, enlarged to the image, is over 0 in its box."""

    def check(self, field: Field) -> None:
        """Require a coefficient for each channel of one map."""
        if len(field.maps) != 1 or field.shape != (field.maps[0].channels,):
            raise InputError(f"field {field.name} needs one map of prototypes, and a coefficient for each of them")

    def restore(self, raw: RawField, at: Placement) -> Masks:
        """Combine the prototypes under each box."""
        prototypes, stride = raw.maps[0].transpose(1, 0, 2), raw.field.maps[0].stride
        step = np.array(at.gain) / stride
        start = np.array(at.shift) / stride + step / 2 - 0.5
        # As in Ultralytics, a box holds the pixels whose top left corner is in it.
        boxes = np.ceil(np.nan_to_num(at.restore(raw.boxes))).astype(int)
        last = np.array([prototypes.shape[2], prototypes.shape[0]]) - 1
        lows = np.floor(boxes[:, :2] * step + start).clip(0, last).astype(int)
        highs = np.ceil((boxes[:, 2:] - 1) * step + start).clip(0, last).astype(int) + 1
        masks: list[np.ndarray | _Logits] = []
        for row, box, (x1, y1), (x2, y2) in zip(raw.rows, boxes.tolist(), lows.tolist(), highs.tolist(), strict=True):
            if box[0] < box[2] and box[1] < box[3]:
                values, origin = row @ prototypes[y1:y2, :, x1:x2], (start[0] - x1, start[1] - y1)
                masks.append(_Logits(values, tuple(box), (step[0], step[1]), origin, at.original[0]))
            else:
                masks.append(np.empty((0, 2), np.int64))
        return Masks(at.original, masks)

    def shift(self, column: Masks, left: int, top: int, size: Size) -> Masks:
        """Number each mask's pixels as those of the larger image."""
        crops = map(column.crop, range(len(column)))
        return Masks(size, (runs_of_crop(crop, x + left, y + top, size[0]) for crop, x, y in crops))

    def concatenate(self, columns: Sequence[Masks]) -> Masks:
        """Masks that have not been computed yet stay so."""
        return Masks(columns[0].size, (mask for column in columns for mask in column._masks))

    def overlaps(self, first: Masks, second: Masks) -> np.ndarray:
        """By their pixels."""
        return _shared_pixels(first, second) / np.minimum(first.areas, second.areas).clip(min=1)

    def merge(self, parts: Masks) -> Masks:
        """The pixels that are in any part."""
        return Masks(parts.size, [unite_runs([parts.runs(index) for index in range(len(parts))])])

    def distances(self, expected: Masks, found: Masks, boxes: np.ndarray) -> np.ndarray:
        """1 - IoU."""
        shared = _shared_pixels(expected, found)
        union = expected.areas + found.areas - shared
        return (union - shared) / np.maximum(union, _LEAST_UNION)

    def draw(self, canvas: Canvas, column: Masks, index: int) -> None:
        """Tint the mask's pixels."""
        canvas.tint(*column.crop(index))

    def to_json(self, column: Masks) -> list[Any]:
        """COCO's compressed RLE."""
        return [column.rle(index) for index in range(len(column))]

    def json_layout(self, field: Field) -> Layout | dict[str, Layout]:
        """The two keys of an RLE."""
        return {"size": ((2,), "int32"), "counts": ((), "string")}

    def from_json(self, field: Field, values: Sequence[Any], size: Size) -> Masks:
        """Read COCO's RLE, compressed or not."""
        for value in values:
            if not isinstance(value, dict) or not value.keys() >= {"size", "counts"}:
                raise ValueError('a mask must be COCO\'s RLE, {"size": [height, width], "counts": ...}')
            if tuple(value["size"]) != size:
                raise ValueError(f"a mask has the size {value['size']}, and its image {list(size)}")
        return Masks(size, (decode_rle(value["counts"], size) for value in values))

    def served_layout(self, field: Field) -> Layout:
        """The `counts` of the RLE, whose size is the image's."""
        return (), "object"

    def to_served(self, column: Masks) -> np.ndarray:
        """[N] bytes."""
        return np.array([rle["counts"].encode() for rle in self.to_json(column)], object)

    def from_served(self, rows: np.ndarray, size: Size) -> Masks:
        """Each row's RLE is read when its mask is used."""
        return Masks(size, map(bytes, rows))
