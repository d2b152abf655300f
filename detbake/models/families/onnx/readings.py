"""The ways in which an ONNX file's last convolutions can be read as a YOLO head."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations, product

import torch
from torch import Tensor, nn

from detbake.models.families.yolo import yolov5, yolov8
from detbake.models.families.yolox import loader as yolox
from detbake.models.formats.onnx.heads import Pick
from detbake.models.formats.onnx.tables import box_layouts, by_cell
from detbake.models.formats.onnx.tail import EMPTY, Maps, Tail
from detbake.models.heads.codings import Distances
from detbake.models.heads.grid import Anchors, as_anchors, by_value
from detbake.models.layers.weights import YOLO_PARTS
from detbake.models.model import Model

Levels = Sequence[Sequence[str]]
"""For each level, the names of its heads."""


@dataclass(frozen=True)
class Reading:
    picks: Sequence[Pick]
    model: Model
    """Its network is not yet the real one."""

    def heads(self, maps: Maps) -> list[Tensor]:
        return [maps[pick.head][:, pick.channels] for pick in self.picks]

    def decode(self, maps: Maps) -> tuple[Tensor, Tensor]:
        """Corners [1, cells, 4] in input pixels and scores [1, cells, classes]."""
        candidates = self.model.decoder.decode_all(self.heads(maps), self.model.size)
        return candidates["boxes"], candidates["scores"]

    def raw(self, maps: Maps) -> list[Tensor]:
        """[cells, values] for each kind of map: boxes, classes and perhaps objectness."""
        grid, heads = self.model.grid, self.heads(maps)
        kinds, anchors = len(grid.map_kinds), len(grid.anchors[0])
        return [torch.cat([h.view(h.shape[1] // anchors, -1).T for h in heads[kind::kinds]]) for kind in range(kinds)]

    def by_objectness_alone(self) -> "Reading":
        """As a one-class YOLOv7, which never trains its class output."""
        grid = self.model.grid
        decoder = yolov5.describe(nn.Identity(), grid.strides, grid.anchors, 1, v7=True).decoder
        return Reading([p for n, p in enumerate(self.picks) if n % 3 != 1], replace(self.model, decoder=decoder))

    def planted(self, tail: Tail, count: int, overlapping: bool, seed: int, gain: float = 1.0) -> Maps:
        """Heads with `count` objects: large boxes side by side, or else tiny ones all over. Some have two classes.

        Their class scores are spread up to `gain`.
        """
        random, grid = torch.Generator().manual_seed(1000 * seed + count), self.model.grid
        maps = {name: torch.full(shape, EMPTY) for name, shape in tail.shapes.items()}
        kinds, anchors = len(grid.map_kinds), len(grid.anchors[0])
        grids = [maps[pick.head].shape[2:] for pick in self.picks[::kinds]]
        lengths = [anchors * height * width for height, width in grids]
        raw, classes, *objectness = self.raw(maps)
        if overlapping:
            level = lengths.index(max(lengths))
            (height, width), places = grids[level], torch.arange(grids[level].numel())
            distances = (places // width - height // 2).square() + (places % width - width // 2).square()
            cells = distances.argsort(stable=True)[:count] + sum(lengths[:level])
        else:
            cells = torch.randperm(len(raw), generator=random)[:count]
        raw[:] = _box_values(grid.coding, raw.shape, overlapping, random)
        # Scores lie apart, so that no rounding can change their order.
        choices = min(classes.shape[1], 3) if overlapping else classes.shape[1]
        scores = gain * torch.linspace(0.05 if overlapping else 0.95, 0.999, 2 * len(cells) + 2)[1:-1]
        scores = scores[torch.randperm(len(scores), generator=random)].view(2, -1)
        for values in scores[: 1 + overlapping]:
            classes[cells, classes.shape[1] - 1 - torch.randint(choices, cells.shape, generator=random)] = (
                values.logit()
            )
        for values in objectness:
            values[cells, 0] = 1 + 3 * torch.rand(len(cells), generator=random) if overlapping else scores[0].logit()
        for kind, values in enumerate([raw, classes, *objectness]):
            for pick, part, shape in zip(self.picks[kind::kinds], values.split(lengths), grids, strict=True):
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
    return tuple(round(tail.size[1] / tail.shapes[level[0]][3]) for level in levels)


def branch_readings(
    tail: Tail, levels: Levels, bins: tuple[float, ...], family: str, is_nms_free: bool
) -> Iterator[Reading]:
    """Channel counts alone cannot tell boxes from 4 or 64 classes, or objectness from one."""
    is_yolox, strides = len(levels[0]) == 3, strides_of(tail, levels)
    for order in permutations(range(len(levels[0]))):
        chosen = [level[place] for level in levels for place in order]
        channels = [tail.shapes[name][1] for name in chosen]
        expected = [4, channels[1], 1] if is_yolox else [4 * max(1, len(bins)), channels[1]]
        if channels == expected * len(levels):
            picks = [Pick(name, torch.arange(count)) for name, count in zip(chosen, channels, strict=True)]
            if is_yolox:
                model = yolox.describe(nn.Identity(), strides, channels[1], family == "yolox-legacy")
            else:
                model = yolov8.describe(nn.Identity(), strides, bins, channels[1], is_nms_free)
            yield Reading(picks, replace(model, size=tail.size))


def anchor_reading(tail: Tail, levels: Levels, anchors: Anchors) -> Reading:
    count, channels = len(anchors[0]), tail.shapes[levels[0][0]][1]
    picks = [Pick(level[0], by_value(channels, count, *part)) for level in levels for part in YOLO_PARTS]
    model = yolov5.describe(nn.Identity(), strides_of(tail, levels), anchors, channels // count - 5, v7=False)
    return Reading(picks, replace(model, size=tail.size))


def anchor_counts(tail: Tail, levels: Levels) -> list[int]:
    """The numbers of anchors that leave each a box, objectness and at least one class."""
    channels = {tail.shapes[level[0]][1] for level in levels}
    most = min(channels) // 6 if len(channels) == 1 else 0
    return [count for count in range(1, min(most, 9) + 1) if min(channels) % count == 0]


def measured_readings(tail: Tail, levels: Levels) -> Iterator[Reading]:
    """Each anchor is the size that the file decodes, over the factor that the raw head asks for."""
    maps, seen = tail.noise(), set()
    inner = list(tail.inner(maps).values())
    for count in anchor_counts(tail, levels):
        unit = anchor_reading(tail, levels, as_anchors([[(1, 1)] * count] * len(levels)))
        corners = unit.decode(maps)[0][0]
        lengths = [count * tail.shapes[level[0]][2] * tail.shapes[level[0]][3] for level in levels]
        tables = [table[0, :, :4] for tensor in inner if (table := by_cell(tensor, len(corners))) is not None]
        for table, layout in product([table for table in tables if table.shape[1] == 4], box_layouts(tail.size)):
            theirs = layout.read(table)
            off_center = ((theirs - corners)[:, :2] + (theirs - corners)[:, 2:]).abs().mean() / 2
            if not off_center < min(unit.model.grid.strides):
                continue
            sizes = [(boxes[:, 2:] - boxes[:, :2]).double().split(lengths) for boxes in (theirs, corners)]
            measured = [a.view(count, -1, 2).sum(1) / b.view(count, -1, 2).sum(1) for a, b in zip(*sizes, strict=True)]
            anchors = as_anchors(torch.stack(measured).round(decimals=3).tolist())
            if anchors not in seen and min(level.min() for level in measured) > 0:
                seen.add(anchors)
                yield anchor_reading(tail, levels, anchors)
