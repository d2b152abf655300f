"""Telling what the columns of a decoded table hold, for an ONNX file of no known family.

There is no decode of ours to compare with, so the columns are judged by how they behave: boxes lie where the image was
changed, keypoints follow their boxes, and scores stay between 0 and 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from detbake.core.fields import Field
from detbake.core.settings import Size
from detbake.images.scenes import make_scene
from detbake.models.formats.onnx.file import UnreadableError
from detbake.models.formats.onnx.selection import planted_scores
from detbake.models.formats.onnx.tables import BoxLayout, box_layouts
from detbake.models.formats.onnx.tail import EMPTY
from detbake.models.heads.field_codings import Keypoints
from detbake.models.overrides import ScoreColumns

_PATCHES = ((0.2, 0.72), (0.78, 0.25))
"""The x and y of their centres, in fractions of the image. They lie off the diagonal, so that swapped axes show."""
_FARTHEST = 0.2
"""From a patch to the boxes that it changes most, in fractions of the image. Undecoded boxes are 0.35 or more away."""


@dataclass(frozen=True)
class Columns:
    """The meaning of each column of a table [B, candidates, columns]."""

    box_start: int
    layout: BoxLayout
    scoring: tuple[int, ...]
    """The columns that scores are made from."""
    rule: ScoreColumns
    are_logits: bool
    """With a background they go through a softmax, and otherwise through a sigmoid."""
    keypoints: tuple[tuple[int, ...], ...] = ()
    """For each keypoint, the columns of its x, y and perhaps confidence."""

    @property
    def classes(self) -> int:
        """Without any background."""
        return len(self.scoring) - (self.rule != "class")

    @property
    def fields(self) -> tuple[Field, ...]:
        """What `read` gives after the scores."""
        return (Keypoints(len(self.keypoints)).field,) if self.keypoints else ()

    def read(self, table: Tensor) -> list[Tensor]:
        """Corners [B, N, 4] in input pixels, scores [B, N, classes], and the fields."""
        values = _take(table, self.scoring)
        if self.are_logits:
            values = values.softmax(2) if self.rule.startswith("background") else values.sigmoid()
        scores = values if self.rule == "class" else values[..., 1:]
        if self.rule == "objectness":
            scores = scores * values[..., :1]
        elif self.rule == "background_last":
            scores = values[..., :-1]
        results = [self.layout.read(table[..., self.box_start : self.box_start + 4]), scores]
        if self.keypoints:
            count, width = len(self.keypoints), len(self.keypoints[0])
            points = _take(table, sum(self.keypoints, ())).reshape(-1, int(table.shape[1]), count, width)
            points = points if width == 3 else functional.pad(points, (0, 1), value=1.0)
            results.append(points * torch.tensor([*self.layout.unit, 1.0]))
        return results

    def planted(
        self, shape: Sequence[int], size: Size, count: int, overlapping: bool, seed: int, gain: float
    ) -> Tensor:
        """A table [1, N, columns] with `count` objects: large boxes side by side, or else tiny ones all over."""
        random, (rows, _) = torch.Generator().manual_seed(1000 * seed + count), shape
        cells, extent = torch.randperm(rows, generator=random)[:count], torch.tensor(size[::-1])
        places, sides = torch.rand(2, rows, 2, generator=random)
        center = (0.4 + 0.2 * places if overlapping else 0.05 + 0.9 * places) * extent
        half = (0.1 + 0.1 * sides) * extent * (1 if overlapping else 0.01)
        table = torch.rand(*shape, generator=random)
        table[:, self.box_start : self.box_start + 4] = self.layout.write(torch.cat([center - half, center + half], 1))
        scores = torch.full((rows, self.classes), EMPTY).sigmoid()
        for labels, values in planted_scores(len(cells), self.classes, overlapping, gain, random):
            scores[cells, labels] = values
        if self.rule == "objectness":
            best = scores.amax(1, keepdim=True).sqrt()
            scores = torch.cat([best, scores / best], 1)
        elif self.rule != "class":
            rest = (1 - scores.sum(1, keepdim=True)).clamp(min=0.01)
            scores = torch.cat([rest, scores] if self.rule == "background_first" else [scores, rest], 1)
        if self.are_logits:
            scores = scores.log() if self.rule.startswith("background") else scores.logit()
        table[:, self.scoring] = scores
        return table[None]


def _take(table: Tensor, columns: Sequence[int]) -> Tensor:
    is_run = list(columns) == list(range(columns[0], columns[-1] + 1))
    return table[..., columns[0] : columns[-1] + 1] if is_run else table[..., list(columns)]


def probe_images(size: Size) -> np.ndarray:
    """uint8 RGB [3, H, W, 3]: a generated image, and two copies that each have a patch of noise."""
    images, random = np.stack([make_scene(size, 0).pixels] * 3), np.random.default_rng(0)
    for image, (x, y) in zip(images[1:], _PATCHES, strict=True):
        top, left = (int((place - 0.08) * side) for place, side in zip((y, x), size, strict=True))
        patch = image[top : top + size[0] // 6, left : left + size[1] // 6]
        patch[:] = random.integers(0, 256, patch.shape)
    return images


def find_boxes(
    tables: Tensor, starts: Sequence[int], size: Size, are_queries: bool, may_be_corners: bool
) -> tuple[int, BoxLayout]:
    """The first column and the layout of the boxes in `tables` [3, N, columns], which are for the `probe_images`.

    Raises:
        UnreadableError: No four columns at one of `starts` behave as decoded boxes.
    """
    extent = torch.tensor(size[::-1])
    fits: list[tuple[float, int, int, BoxLayout]] = []
    changes = (tables[1:] - tables[:1]).abs()
    changes = (changes / changes.mean(1, keepdim=True).clamp(min=1e-12)).mean(2)
    changed = changes.topk(min(tables.shape[1], max(3, tables.shape[1] // 100))).indices
    for start in starts:
        values = tables[0, :, start : start + 4]
        share = float((values[:, 2:] >= values[:, :2]).all(1).float().mean())
        is_ordered = may_be_corners and share > (0.98 if are_queries else 0.9)
        for layout in (layout for layout in box_layouts(size) if (layout.form == "corners") == is_ordered):
            low, high = layout.read(values).split(2, 1)
            centers = (low + high) / 2 / extent
            is_inside = ((centers > -0.1) & (centers < 1.1) & (high >= low)).all(1).float().mean() > 0.7
            if are_queries:  # attention lets a patch change any query, so only the usual layouts can be told
                is_placed = not layout.is_y_first and layout.form != "top_left" and centers.median() > 0.05
            else:
                is_placed = (centers[changed].median(1).values - torch.tensor(_PATCHES)).norm(dim=1).mean() < _FARTHEST
                is_placed = is_placed or _lie_in_rows(centers)
            if is_inside and is_placed:
                # A grid's boxes are centred on the image as a whole, which tells centres from top-left corners.
                offset = float((centers.mean(0) - 0.5).abs().mean())
                fits.append((offset + 0.01 * (layout.form == "top_left"), len(fits), start, layout))
    if not fits:
        raise UnreadableError("its outputs hold no decoded boxes, so they are decoded by code outside the file")
    return min(fits)[2:]


def _lie_in_rows(centers: Tensor) -> bool:
    """Whether `centers` [N, 2], in fractions of the image, cover it evenly and row by row, as a grid's cells do."""
    shares = torch.tensor([0.1, 0.5, 0.9])
    is_even = (centers.quantile(shares, 0) - shares[:, None]).abs().max() < 0.08
    across, down = centers.diff(dim=0).abs().mean(0)
    return bool(is_even and down < 0.05 and across > 2 * down)


def find_keypoints(table: Tensor, start: int, layout: BoxLayout) -> tuple[tuple[int, ...], ...]:
    """In `table` [N, columns], each x and y that follow the centre of the box at `start`, with any confidence."""
    corners = layout.read(table[:, start : start + 4])
    centers = (corners[:, :2] + corners[:, 2:]) / 2 / torch.tensor(layout.unit)

    def follows(column: int, axis: int) -> bool:
        values, center = table[:, column], centers[:, axis]
        return bool((values - center).abs().median() < (center - center.median()).abs().median() * 0.7)

    others = [column for column in range(table.shape[1] - 1) if not start - 1 <= column < start + 4]
    xs = [column for column in others if follows(column, 0) and follows(column + 1, 1)]
    if not xs:
        return ()
    step = xs[1] - xs[0] if len(xs) > 1 else 3 if table.shape[1] == xs[0] + 3 > 7 else 2
    if step not in (2, 3) or xs != list(range(xs[0], xs[-1] + 1, step)) or xs[-1] + step > table.shape[1]:
        raise UnreadableError("it gives keypoints in a layout that is neither x, y nor x, y, confidence")
    points = tuple(tuple(range(x, x + step)) for x in xs)
    if step == 3 and not are_probabilities(table[:, [point[2] for point in points]]):
        raise UnreadableError("the third value of its keypoints is not a confidence from 0 to 1")
    return points


def are_probabilities(values: Tensor) -> bool:
    """Whether all lie between 0 and 1, give or take a runtime's approximate sigmoid."""
    return bool(((values > -1e-3) & (values < 1.001)).all())


def guess_rule(values: Tensor, widths: Sequence[int], named: int, columns: int) -> ScoreColumns:
    """What the score columns `values` [rows, count] most likely hold.

    Args:
        values: Probabilities or logits, on images with few objects or none.
        widths: The output channels of the network's last layers.
        named: How many class names the file records, if any.
        columns: Of the whole table.
    """
    count, typical = values.shape[1], values.median(0).values
    if count in (1, named):
        return "class"
    is_logit = not are_probabilities(values)
    if is_logit or bool(((values.sum(1) - 1).abs() < 1e-3).all()):
        # With sigmoids, the logits of an empty place are all far below zero.
        ends = {0: "background_first", count - 1: "background_last"}
        is_background = not is_logit or (typical.max() > 0 and typical.softmax(0).max() > 0.7)
        return ends.get(int(typical.argmax()), "class") if is_background else "class"  # type: ignore[return-value]
    first, rest = values[:, 0], values[:, 1:].amax(1)
    if count in widths and count != 4:
        return "class"
    if bool((rest <= first).all()) and not bool((first == 1).all()):  # the file has multiplied by objectness already
        return "background_first"
    has_own_layer = {1, count - 1} <= set(widths) or bool({3 * (4 + count), 3 * columns} & set(widths))
    is_far_lower = rest.median() > 0.01 and 20 * first.median() < rest.median() and typical[0] <= typical.min()
    return "objectness" if named or has_own_layer or is_far_lower or bool((first == 1).all()) else "class"


def describe_rule(columns: Columns) -> str:
    """How its scores are read, in words that follow "Assuming"."""
    classes = f"{columns.classes} class{'es' * (columns.classes > 1)}"
    texts = (
        f"scores for {classes}, with no objectness or background",
        f"objectness, to be multiplied by the scores of {classes}",
        f"a first score that is no class's, and then those of {classes}",
        f"scores for {classes}, and then one for the background",
    )
    return dict(zip(get_args(ScoreColumns), texts, strict=True))[columns.rule]
