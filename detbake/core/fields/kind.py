"""What each kind of field knows about itself. Runners and servers pass outputs by name, and know no kind."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from detbake.core.fields.declaration import Field
from detbake.core.geometry import Placement
from detbake.core.settings import Layout, Size

Column = Any
"""One field of N detections, in pixels of the original image. It has a length, and is indexed as an array is."""
_LEAST_SIZE = 0.1


@dataclass(frozen=True)
class RawField:
    """One image's values of a field, as the graph gave them. The arrays may be views of a whole batch."""

    field: Field
    rows: np.ndarray
    """float32 [N, *shape], in network-input pixels where they are positions."""
    boxes: np.ndarray
    """float32 [N, 4]: the same detections' corners, in network-input pixels."""
    maps: Sequence[np.ndarray]
    """float32 [channels, h, w] for each of the field's `maps`."""


class Canvas(Protocol):
    """The image that a kind draws on, in the colour of one detection. Positions are in its pixels."""

    def tint(self, crop: np.ndarray, left: int, top: int) -> None:
        """Colour the pixels of a bool [h, w] array whose corner lies at `left`, `top`."""

    def line(self, points: np.ndarray, number: int) -> None:
        """Join [M, 2] points, in the colour of the dot of that `number`."""

    def dot(self, point: np.ndarray, number: int) -> None:
        """Mark a point, in a colour that tells its `number` from its neighbours'."""


class Kind:
    """Plain values, which mean the same wherever the box is. Every other kind overrides what differs."""

    decimals = 6
    """How many JSON keeps."""

    def check(self, field: Field) -> None:
        """Raise InputError if the declaration does not fit this kind."""

    def restore(self, raw: RawField, at: Placement) -> Column:
        """Map the values back to the original image. The result shares no memory with `raw`."""
        return raw.rows.copy()

    def corners(self, column: Column) -> np.ndarray | None:
        """[N, M, 2] corners, for a kind that takes the place of the upright box. `boxes` then encloses them."""
        return None

    def shift(self, column: Column, left: int, top: int, size: Size) -> Column:
        """Move a tile's values into the image of `size`, where the tile's corner lies at `left`, `top`."""
        return column

    def concatenate(self, columns: Sequence[Column]) -> Column:
        """The rows of one or more columns of the same image, in order."""
        return np.concatenate(columns)

    def overlaps(self, first: Column, second: Column) -> np.ndarray | None:
        """[N]: for each pair, the share of the smaller shape that lies in the other. None for a kind without area."""
        return None

    def merge(self, parts: Column) -> Column:
        """One row for an object that tiles saw in `parts`, best first. Plain values are those of the best part."""
        return parts[:1]

    def distances(self, expected: Column, found: Column, boxes: np.ndarray) -> np.ndarray:
        """Measure how far each detection's value is from its partner's.

        Args:
            expected: The reference's values.
            found: Their partners, in the same order.
            boxes: [N, 4] corners of the reference's detections.

        Returns:
            [N], from 0 for equal to about 1 for unrelated. For plain values it is the error relative to their size.
        """
        axes = tuple(range(1, expected.ndim))
        errors, sizes = (np.sqrt(np.square(values).sum(axis=axes)) for values in (found - expected, expected))
        # A value may pass through 0, where any error would be large beside it.
        return errors / np.maximum(sizes, max(sizes.sum() / max(len(sizes), 1), _LEAST_SIZE))

    def moves(self, expected: Column, found: Column) -> np.ndarray:
        """[N, M, 2]: how far each of the kind's M points lies from its partner in x and y. Plain values have none."""
        return np.zeros((len(expected), 0, 2))

    def draw(self, canvas: Canvas, column: Column, index: int) -> None:
        """Draw one detection's value. Plain values have no place in the image."""

    def to_json(self, column: Column) -> list[Any]:
        """What `predict --jsonl` writes."""
        return column.astype(float).round(self.decimals).tolist()

    def to_coco(self, column: Column) -> list[Any]:
        """What `eval --results` writes. `from_json` reads this too."""
        return self.to_json(column)

    def json_layout(self, field: Field) -> Layout | dict[str, Layout]:
        """The shape and NumPy type of one detection's value in `to_json`, or of each key where it is an object."""
        return field.shape, "float32"

    def from_json(self, field: Field, values: Sequence[Any], size: Size) -> Column:
        """The inverse of `to_json`, for an image of `size`. Raises ValueError for values of another form."""
        column = np.array(values, np.float32)
        if column.size != len(values) * field.size or not np.isfinite(column).all():
            raise ValueError(f"each detection's {field.name} must be numbers in the shape {list(field.shape)}")
        return column.reshape(-1, *field.shape)

    def served_layout(self, field: Field) -> Layout:
        """The shape and NumPy type of one detection's value in a server's response."""
        return field.shape, "float32"

    def to_served(self, column: Column) -> np.ndarray:
        """[N, ...] in the `served_layout`."""
        return column

    def from_served(self, rows: np.ndarray, size: Size) -> Column:
        """The inverse of `to_served`, for an image of `size`."""
        return rows.copy()
