"""Box codings: how a cell's raw values become corners."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor


class BoxCoding(Protocol):
    """One formula from a cell's raw values to its box."""

    @property
    def values(self) -> int:
        """How many raw values a box takes."""

    def frame(self, level: int) -> tuple[float, float]:
        """In cells: how far inside its top-left corner a cell's `point` lies, and the length of its `unit`."""

    def __call__(self, raw: Tensor, point: Tensor, unit: Tensor, anchor: Tensor) -> Tensor:
        """Corners [B, K, 4] from raw values [B, K, values].

        `point`, `unit` and the `anchor` size are x, y pairs [B, K, 2]. They and the result are in network-input pixels.
        """


@dataclass(frozen=True)
class AnchorBoxes:
    """YOLOv2 to v7: a sigmoid keeps the centre near its cell, and the size scales an anchor."""

    size: Literal["exp", "squared_sigmoid"]
    spread: float | tuple[float, ...] = 1.0
    """How many cells the centre can range over, for all levels or for each. Darknet calls it scale_x_y."""
    values = 4

    def frame(self, level: int) -> tuple[float, float]:
        """See `BoxCoding`."""
        spread = self.spread if isinstance(self.spread, int | float) else self.spread[level]
        return (1 - spread) / 2, spread

    def __call__(self, raw: Tensor, point: Tensor, unit: Tensor, anchor: Tensor) -> Tensor:
        """See `BoxCoding`."""
        offset, size = raw.split([2, 2], 2)
        return _corners(point + offset.sigmoid() * unit, _SIZES[self.size](size) * anchor)


@dataclass(frozen=True)
class CenterSize:
    """The centre's offset as it is, and the size in anchors."""

    size: Literal["exp", "linear", "square"] = "exp"
    offset: float = 0.0
    """Of the point that the centre is measured from, in cells."""
    offset_unit: Literal["cell", "anchor"] = "cell"
    gains: tuple[float, float] = (1.0, 1.0)
    """Factors on the raw offset and the raw size, which SSD calls variances."""
    max_growth: float | None = None
    values = 4

    def frame(self, level: int) -> tuple[float, float]:
        """See `BoxCoding`."""
        return self.offset, 1.0

    def __call__(self, raw: Tensor, point: Tensor, unit: Tensor, anchor: Tensor) -> Tensor:
        """See `BoxCoding`."""
        if self.gains != (1, 1):
            raw = raw * torch.tensor([gain for gain in self.gains for _ in "xy"])
        offset, size = raw.split([2, 2], 2)
        if self.max_growth:
            size = size.clamp(max=math.log(self.max_growth))
        center = point + offset * (anchor if self.offset_unit == "anchor" else unit)
        return _corners(center, _SIZES[self.size](size) * anchor)


@dataclass(frozen=True)
class Distances:
    """Distances to the left, top, right and bottom sides, measured in anchors."""

    offset: float = 0.5
    """Of the point that they start from, in cells."""
    bins: tuple[float, ...] | range = ()
    """If given, each distance is the mean of these under a softmax."""
    size: Literal["linear", "exp"] = "linear"

    @property
    def values(self) -> int:
        """See `BoxCoding`."""
        return 4 * max(1, len(self.bins))

    def frame(self, level: int) -> tuple[float, float]:
        """See `BoxCoding`."""
        return self.offset, 1.0

    def __call__(self, raw: Tensor, point: Tensor, unit: Tensor, anchor: Tensor) -> Tensor:
        """See `BoxCoding`."""
        if self.bins:
            weights = raw.reshape(-1, raw.shape[1], 4, len(self.bins)).softmax(3)
            raw = (weights * torch.tensor(self.bins, dtype=torch.float32)).sum(3)  # a product would not fuse
        before, after = _SIZES[self.size](raw).split([2, 2], 2)
        return torch.cat([point - before * anchor, point + after * anchor], 2)


def _square(values: Tensor) -> Tensor:
    return values * values


_SIZES = {
    "linear": lambda raw: raw,
    "square": _square,
    "exp": torch.exp,
    "squared_sigmoid": lambda raw: _square(raw.sigmoid() * 2),
}


def _corners(center: Tensor, size: Tensor) -> Tensor:
    half = size * 0.5
    return torch.cat([center - half, center + half], 2)
