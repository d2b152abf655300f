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


@dataclass(frozen=True)
class RawField:
    """One image's values of a field, as the graph gave them. The arrays may be views of a whole batch."""

    rows: np.ndarray
    """float32 [N, *shape], in network-input pixels where they are positions."""
    boxes: np.ndarray
    """float32 [N, 4]: the same detections' corners, in network-input pixels."""
    maps: Sequence[np.ndarray]
    """float32 [channels, h, w] for each of the field's `maps`."""


class Canvas(Protocol):
    """The image that a kind draws on, in the colour of one detection."""


class Kind:
    """Plain values, which mean the same wherever the box is. Every other kind overrides what differs."""

    def restore(self, raw: RawField, at: Placement) -> Column:
        """Map the values back to the original image. The result shares no memory with `raw`."""
        return raw.rows.copy()

    def distances(self, expected: Column, found: Column) -> np.ndarray:
        """[N]: how far each of `found` is from its partner in `expected`, from 0 for equal to about 1 for unrelated."""
        axes = tuple(range(1, expected.ndim))
        return np.abs(found - expected).max(axis=axes) / np.abs(expected).max(axis=axes).clip(min=1)

    def draw(self, canvas: Canvas, column: Column, index: int) -> None:
        """Draw one detection's value. Plain values have no place in the image."""

    def to_json(self, column: Column) -> list[Any]:
        """What `predict --jsonl` writes."""
        return column.astype(float).round(6).tolist()

    def from_json(self, field: Field, values: list[Any], size: Size) -> Column:
        """The inverse of `to_json`, for an image of `size`."""
        return np.array(values, np.float32).reshape(-1, *field.shape)

    def served_layout(self, field: Field) -> Layout:
        """The shape and NumPy type of one detection's value in a server's response."""
        return field.shape, "float32"

    def to_served(self, column: Column) -> np.ndarray:
        """[N, ...] in the `served_layout`."""
        return column

    def from_served(self, rows: np.ndarray, size: Size) -> Column:
        """The inverse of `to_served`, for an image of `size`."""
        return rows.copy()
