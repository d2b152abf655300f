"""Telling what the columns of an ONNX file's outputs hold, by comparing them with values that we know."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

import torch
from torch import Tensor

from detbake.core.settings import Size

_BOX_TOLERANCE = 0.02
"""In pixels, on top of 1e-4 of the value: both sides are FP32, and only exp and sigmoid differ."""
_SCORE_TOLERANCE = 3e-4
"""onnxruntime's sigmoid is off by up to 1e-7, which a square root raises to this."""


@dataclass(frozen=True)
class BoxLayout:
    """One way to write a box as four numbers."""

    form: Literal["corners", "center", "top_left"]
    is_y_first: bool
    unit: tuple[int, int]
    """The pixels in one unit of x and of y."""

    def write(self, corners: Tensor) -> Tensor:
        """[..., 4] in this layout, from corners in input pixels."""
        start, end = (corners / torch.tensor(self.unit * 2)).split(2, -1)
        pair = {"corners": (start, end), "center": ((start + end) / 2, end - start), "top_left": (start, end - start)}
        return self._ordered(torch.cat(pair[self.form], -1))

    def read(self, values: Tensor) -> Tensor:
        """Corners [..., 4] in input pixels."""
        first, second = (self._ordered(values) * torch.tensor(self.unit * 2, dtype=torch.float32)).split(2, -1)
        if self.form == "center":
            return torch.cat([first - second * 0.5, first + second * 0.5], -1)
        return torch.cat([first, second if self.form == "corners" else first + second], -1)

    def _ordered(self, values: Tensor) -> Tensor:
        return values[..., [1, 0, 3, 2]] if self.is_y_first else values


def box_layouts(size: Size) -> list[BoxLayout]:
    """Every layout for an input of `size`, the commonest first."""
    forms: tuple[Literal["corners", "center", "top_left"], ...] = ("center", "corners", "top_left")
    units = (1, 1), (size[1], size[0])
    return [BoxLayout(form, is_y_first, unit) for unit, is_y_first, form in product(units, (False, True), forms)]


def by_cell(tensor: Tensor, cells: int) -> Tensor | None:
    """[B, cells, values] from a tensor that has a row or a column for each cell; None from any other."""
    if tensor.ndim in (1, 2) and int(tensor.shape[0]) == cells:  # the file has dropped its batch of one
        tensor = tensor[None]
    shape = [int(extent) for extent in tensor.shape[1:]]
    if cells not in shape or sum(extent > 1 for extent in shape) > 2:
        return None
    values = int(torch.tensor(shape).prod()) // cells
    return tensor.transpose(1, 1 + shape.index(cells)).reshape(-1, cells, values)


def geometry_blocks(found: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The blocks of columns [rows, n] in which a file gives these `boxes` [rows, 4] and fields [rows, ...]."""
    blocks = {name: values.flatten(1) for name, values in found.items() if name != "scores"}
    if "keypoints" in found and bool((found["keypoints"][..., 2] == 1).all()):  # the model has no confidence
        blocks["keypoints"] = found["keypoints"][..., :2].flatten(1)
    if (rotated := blocks.pop("rotated_boxes", None)) is not None:
        blocks |= {"boxes": BoxLayout("center", False, (1, 1)).read(rotated[:, :4]), "angle": rotated[:, 4:]}
    return blocks


def name_columns(table: Tensor, known: Mapping[str, Tensor], size: Size) -> set[str] | None:
    """Which of the `known` blocks [rows, n] make up `table` [rows, columns]; None if any column is something else.

    A block whose name ends in "boxes" holds corners in input pixels, and may appear in any layout.
    """
    found: set[str] = set()
    while table.shape[1]:
        name = next((name for name, block in known.items() if _starts_with(table, name, block, size)), None)
        if name is None:
            return None
        found.add(name)
        table = table[:, known[name].shape[1] :]
    return found


def _starts_with(table: Tensor, name: str, block: Tensor, size: Size) -> bool:
    given = table[:, : block.shape[1]]
    if given.shape != block.shape:
        return False
    if not name.endswith("boxes"):
        return given.allclose(block, rtol=1e-4, atol=_SCORE_TOLERANCE)
    slack = _BOX_TOLERANCE + 1e-4 * block.abs().amax(1, keepdim=True)
    return any(bool(((layout.read(given) - block).abs() <= slack).all()) for layout in box_layouts(size))


def nearest_boxes(table: Tensor, corners: Tensor, size: Size) -> tuple[int, BoxLayout] | None:
    """The first column and the layout of the boxes in `table` [rows, columns] that are most like `corners` [rows, 4].

    A box that the file has shifted or grown still overlaps ours by about a half. Read in a wrong layout, it overlaps
    by a seventh at most.
    """
    starts = {start for start in (0, table.shape[1] - 4) if table.shape[1] >= 4}
    places = list(product(sorted(starts), box_layouts(size)))
    overlaps = [_mean_iou(layout.read(table[:, start : start + 4]), corners) for start, layout in places]
    return places[overlaps.index(max(overlaps))] if max(overlaps, default=0) > 0.22 else None


def _mean_iou(first: Tensor, second: Tensor) -> float:
    def area(boxes: Tensor) -> Tensor:
        return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1)

    shared = area(torch.cat([first[:, :2].maximum(second[:, :2]), first[:, 2:].minimum(second[:, 2:])], 1))
    return float((shared / (area(first) + area(second) - shared)).nan_to_num(0).mean())


def are_same_values(outputs: Sequence[Tensor], heads: Sequence[Tensor]) -> bool:
    """Whether `outputs` hold the values of `heads`, or all of their sigmoids, in any order."""
    given, raw = (torch.cat([tensor[:1].flatten() for tensor in tensors]) for tensors in (outputs, heads))
    if len(given) != len(raw):
        return False
    given, raw = given.sort().values, raw.sort().values
    return any(given.allclose(values, atol=1e-5) for values in (raw, raw.sigmoid()))
