"""The ways in which an ONNX file's last convolutions can be read as a YOLO head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, permutations, product

import torch
from torch import Tensor, nn

from detbake.core.fields import ImageMap
from detbake.models.families.yolo import yolov5, yolov8
from detbake.models.families.yolox import loader as yolox
from detbake.models.formats.onnx.heads import Pick
from detbake.models.formats.onnx.selection import planted_scores
from detbake.models.formats.onnx.tables import box_layouts, by_cell
from detbake.models.formats.onnx.tail import EMPTY, Maps, Tail
from detbake.models.heads.codings import Distances
from detbake.models.heads.decoder import Candidates
from detbake.models.heads.field_codings import FieldCoding, Keypoints, Masks, RotatedBoxes
from detbake.models.heads.grid import Anchors, as_anchors, by_value
from detbake.models.model import Model

Levels = Sequence[Sequence[str]]
"""For each level, the names of its heads."""
_KEYPOINTS = (
    Keypoints(1),  # YOLOv8 and 11
    Keypoints(1, offset=0.5, gain=1),  # YOLO26
    Keypoints(1, offset=-0.5),  # YOLOv7
    Keypoints(1, gain=1, unit="anchor"),  # YOLOv5-face
)


@dataclass(frozen=True)
class Reading:
    """A decoder, and where in the file's heads its maps are."""

    picks: Sequence[Pick]
    """Without the prototypes of masks."""
    model: Model
    """Its network is not yet the real one."""

    def heads(self, maps: Maps) -> list[Tensor]:
        """The decoder's maps."""
        return [pick.take(maps[pick.head]) for pick in self.picks]

    def decode(self, maps: Maps) -> Candidates:
        """Every cell of one image."""
        return self.model.decoder.decode_all(self.heads(maps), self.model.size)

    def raw(self, maps: Maps) -> dict[str, Tensor]:
        """[cells, values] for each of the grid's `map_kinds`."""
        grid = self.model.grid
        levels, anchors = grid.by_level(self.heads(maps)), len(grid.anchors[0])
        return {
            kind: torch.cat([level[kind].view(level[kind].shape[1] // anchors, -1).T for level in levels])
            for kind in grid.map_kinds
        }

    def by_objectness_alone(self) -> "Reading":
        """As a one-class YOLOv7, which never trains its class output."""
        grid = self.model.grid
        decoder = yolov5.describe(nn.Identity(), grid.strides, grid.anchors, 1, v7=True).decoder
        return Reading([p for n, p in enumerate(self.picks) if n % 3 != 1], replace(self.model, decoder=decoder))

    def planted(self, tail: Tail, count: int, overlapping: bool, seed: int, gain: float) -> Maps:
        """Heads with `count` objects: large boxes side by side, or else tiny ones all over. Some have two classes.

        Their class scores are spread up to `gain`.
        """
        random, grid = torch.Generator().manual_seed(1000 * seed + count), self.model.grid
        maps = {name: torch.full(shape, EMPTY) for name, shape in tail.shapes.items()}
        kinds, anchors = len(grid.map_kinds), len(grid.anchors[0])
        grids = [maps[pick.head].shape[2:] for pick in self.picks[::kinds]]
        lengths = [anchors * height * width for height, width in grids]
        values = self.raw(maps)
        raw, classes = values["boxes"], values["classes"]
        if overlapping:
            level = lengths.index(max(lengths))
            (height, width), places = grids[level], torch.arange(grids[level].numel())
            distances = (places // width - height // 2).square() + (places % width - width // 2).square()
            cells = distances.argsort(stable=True)[:count] + sum(lengths[:level])
        else:
            cells = torch.randperm(len(raw), generator=random)[:count]
        raw[:] = _box_values(grid.coding, raw.shape, overlapping, random)
        planted = planted_scores(len(cells), classes.shape[1], overlapping, gain, random)
        for labels, scores in planted:
            classes[cells, labels] = scores.logit()
        if "quality" in values:
            sure = 1 + 3 * torch.rand(len(cells), generator=random)
            values["quality"][cells, 0] = sure if overlapping else planted[0][1].logit()
        for field in grid.fields:
            values[field.name].normal_(generator=random)
        for kind, rows in enumerate(values.values()):
            for pick, part, shape in zip(self.picks[kind::kinds], rows.split(lengths), grids, strict=True):
                maps[pick.head][0, pick.channels] = part.T.reshape(-1, *shape)
        return maps


def _box_values(coding: object, shape: torch.Size, large: bool, random: torch.Generator) -> Tensor:
    noise = torch.randn(shape, generator=random)
    if not isinstance(coding, Distances):
        return torch.tensor([0, 0, 2.5, 2.5] if large else [0, 0, -2.0, -2.0]) + noise * torch.tensor([1, 1, 0.2, 0.2])
    if not coding.bins:
        return (6 + noise).abs() if large else 0.2 + 0.02 * noise
    return noise if large else 0.1 * noise - 2.0 * torch.arange(len(coding.bins)).repeat(4)


def strides_of(tail: Tail, levels: Levels) -> tuple[int, ...]:
    """Each level's stride, measured from the width of its maps."""
    return tuple(round(tail.size[1] / tail.shapes[level[0]][3]) for level in levels)


def _field_codings(values: int, prototypes: ImageMap | None) -> list[FieldCoding]:
    """The codings of known heads that take this many raw values."""
    if prototypes:
        return [Masks(values, prototypes.stride)] if values == prototypes.channels else []
    if values == 1:
        return [RotatedBoxes("sigmoid"), RotatedBoxes("linear")]
    return [
        replace(coding, count=values // width, confidence=width == 3)
        for width, coding in product((3, 2), _KEYPOINTS)
        if values % width == 0
    ]


def branch_readings(
    tail: Tail, levels: Levels, bins: tuple[float, ...], prototypes: ImageMap | None, is_nms_free: bool
) -> Iterator[Reading]:
    """Levels with a convolution for boxes, one for classes, and perhaps one for objectness or a field.

    Channel counts alone cannot tell boxes from 4 or 64 classes, or objectness from one class or an angle.
    """
    strides = strides_of(tail, levels)
    for order in permutations(range(len(levels[0]))):
        chosen = [level[place] for level in levels for place in order]
        channels = [tail.shapes[name][1] for name in chosen]
        boxes, classes, *third = channels[: len(order)]
        if channels != [boxes, classes, *third] * len(levels) or boxes != 4 * max(1, len(bins)):
            continue
        picks = [Pick(name, torch.arange(count)) for name, count in zip(chosen, channels, strict=True)]
        models = [yolox.describe(nn.Identity(), strides, classes, False)] if third == [1] and not bins else []
        choices = [[coding] for coding in _field_codings(third[0], prototypes)] if third else [[]]
        models += [yolov8.describe(nn.Identity(), strides, bins, classes, is_nms_free, fields) for fields in choices]
        for model in models:
            if bool(prototypes) == any(field.maps for field in model.decoder.fields):
                yield Reading(picks, replace(model, size=tail.size))


def anchor_reading(
    tail: Tail, levels: Levels, anchors: Anchors, field: FieldCoding | None = None, is_field_first: bool = False
) -> Reading:
    """Levels of one convolution. Each anchor has a box, objectness, and then classes and `field` in either order."""
    count, channels = len(anchors[0]), tail.shapes[levels[0][0]][1]
    extra = field.values if field else 0
    widths = {"boxes": 4, "quality": 1, "classes": channels // count - 5 - extra, "field": extra}
    order = ["boxes", "quality", *(("field", "classes") if is_field_first else ("classes", "field"))]
    ends = dict(zip(order, accumulate(widths[kind] for kind in order), strict=True))
    kinds = ["boxes", "classes", "quality", *(["field"] if field else [])]
    picks = [Pick(level[0], by_value(channels, count, ends[k] - widths[k], ends[k])) for level in levels for k in kinds]
    strides, fields = strides_of(tail, levels), [field] if field else []
    model = yolov5.describe(nn.Identity(), strides, anchors, widths["classes"], v7=False, fields=fields)
    return Reading(picks, replace(model, size=tail.size))


def _with_fields(
    tail: Tail, levels: Levels, anchors: Anchors, prototypes: ImageMap | None, tables: Sequence[Tensor]
) -> Iterator[Reading]:
    """In the file's `tables` [cells, columns], a field shows as columns that no sigmoid keeps between 0 and 1."""
    values = tail.shapes[levels[0][0]][1] // len(anchors[0])
    if not prototypes:
        yield anchor_reading(tail, levels, anchors)
    table = next((table for table in tables if table.shape[1] == values), torch.zeros(1, values))
    free = int(((table[:, 5:] < -1e-3) | (table[:, 5:] > 1.001)).any(0).sum())
    for extra in [prototypes.channels] if prototypes else [free, free // 2 * 3]:
        for coding in _field_codings(extra, prototypes) if 1 < extra < values - 5 else ():
            yield from (anchor_reading(tail, levels, anchors, coding, is_first) for is_first in (False, True))


def anchor_counts(tail: Tail, levels: Levels) -> list[int]:
    """The numbers of anchors that leave each a box, objectness and at least one class."""
    channels = {tail.shapes[level[0]][1] for level in levels}
    most = min(channels) // 6 if len(channels) == 1 else 0
    return [count for count in range(1, min(most, 9) + 1) if min(channels) % count == 0]


def measured_readings(tail: Tail, levels: Levels, prototypes: ImageMap | None) -> Iterator[Reading]:
    """Each anchor is the size that the file decodes, over the factor that the raw head asks for."""
    maps, seen = tail.noise(), set()
    inner = list(tail.inner(maps).values())
    for count in anchor_counts(tail, levels):
        unit = anchor_reading(tail, levels, as_anchors([[(1, 1)] * count] * len(levels)))
        corners = unit.decode(maps)["boxes"][0]
        lengths = [count * tail.shapes[level[0]][2] * tail.shapes[level[0]][3] for level in levels]
        tables = [table[0] for tensor in inner if (table := by_cell(tensor, len(corners))) is not None]
        for table, layout in product([table[:, :4] for table in tables if table.shape[1] >= 4], box_layouts(tail.size)):
            theirs = layout.read(table)
            off_center = ((theirs - corners)[:, :2] + (theirs - corners)[:, 2:]).abs().mean() / 2
            if not off_center < min(unit.model.grid.strides):
                continue
            sizes = [(boxes[:, 2:] - boxes[:, :2]).double().split(lengths) for boxes in (theirs, corners)]
            measured = [a.view(count, -1, 2).sum(1) / b.view(count, -1, 2).sum(1) for a, b in zip(*sizes, strict=True)]
            anchors = as_anchors(torch.stack(measured).round(decimals=3).tolist())
            if anchors not in seen and min(level.min() for level in measured) > 0:
                seen.add(anchors)
                yield from _with_fields(tail, levels, anchors, prototypes, tables)
