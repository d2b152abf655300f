"""Existing ONNX exports of YOLOv5, v7, v8, 11, 26 and YOLOX.

The file's decode is replaced by ours, so that it can be selected, checked and kept in FP32 like any other. A reading
of the heads is accepted only if it gives the numbers that the file itself computes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import permutations
from pathlib import Path

import torch
import yaml
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.spec import Size, parse_size
from detbake.labels.names import ordered_names
from detbake.models import yolov5, yolov8, yolox
from detbake.models.decode import as_anchors, by_value
from detbake.models.model import LoadedCheckpoint, Model
from detbake.models.onnx_heads import ForeignGraph, OnnxNetwork, Pick, with_heads
from detbake.models.weights import YOLO_PARTS

_FAMILIES = {
    1: ("yolov5", "yolov7"),
    2: ("yolov8", "yolo11", "yolo26", "yolov3u", "yolov5u"),
    3: ("yolox", "yolox-legacy"),
}
"""By the number of convolutions in which a level ends."""


@dataclass(frozen=True)
class _Reading:
    picks: list[Pick]
    model: Model
    """Its network is not yet the real one."""


def load(path: Path, family: str | None) -> LoadedCheckpoint:
    foreign = ForeignGraph(path)
    recorded = {key: _parsed(foreign.properties.get(key)) for key in ("imgsz", "names", "end2end")}
    size = foreign.size or parse_size("x".join(recorded["imgsz"] or ["640"]), 1)
    maps, tables = foreign.probe(size)
    widths = sorted({head.shape[3] for head in maps}, reverse=True)
    levels = [[index for index, head in enumerate(maps) if head.shape[3] == width] for width in widths]
    count = len(levels[0]) if levels else 0
    if count not in _FAMILIES or any(len(level) != count for level in levels):
        raise _unknown("it does not end in the convolutions of a YOLO head")
    if family is not None and family not in _FAMILIES[count]:
        raise InputError(f"it has the head of {' or '.join(_FAMILIES[count])}, not of {family}; leave out --family")
    is_nms_free = recorded["end2end"] == "True"
    family = family or _usual_family(foreign, count, is_nms_free)
    strides = tuple(size[1] // width for width in widths)

    if count == 1:
        readings = _anchor_readings(foreign, [level[0] for level in levels], maps, tables, strides, family)
    else:
        readings = _branch_readings(foreign, levels, maps, strides, family, is_nms_free)
    by_name = {head.outputs[0].name: values for head, values in zip(foreign.heads, maps, strict=True)}
    for reading in readings:
        heads = [by_name[pick.conv.outputs[0].name][:, pick.channels] for pick in reading.picks]
        if _is_computed(reading.model, heads, size, tables):
            break
    else:
        raise _unknown("it holds no anchors" if count == 1 and not tables else f"its decode is not that of {family}")

    body = foreign.body()
    network = OnnxNetwork(body, reading.picks)
    is_free = network.accepts((size[0] + reading.model.stride, size[1] + 2 * reading.model.stride))
    model = replace(
        reading.model,
        network=network,
        graph=with_heads(body, reading.picks, reading.model.decoder.head_names),
        size=size,
        fixed_size=None if is_free else "that size is built into the ONNX file",
    )
    if family == "yolov5" and model.classes == 1:
        model = replace(model, assumptions=("YOLOv5's scores; a one-class YOLOv7 needs --family yolov7",))
    if family == "yolov7" and model.classes == 1:
        kept = [pick for index, pick in enumerate(reading.picks) if index % 3 != 1]
        decoder = yolov5.describe(network, strides, model.grid.anchors, 1, v7=True).decoder
        graph = with_heads(body, kept, decoder.head_names)
        model = replace(model, network=OnnxNetwork(body, kept), graph=graph, decoder=decoder)
    names = ordered_names(recorded["names"], "its metadata") if recorded["names"] else ()
    return LoadedCheckpoint(model, family, "an ONNX export", names)


def _unknown(reason: str) -> InputError:
    return InputError(f"{reason}. Export from the checkpoint instead, or describe the model with detbake.CustomModel")


def _parsed(text: str | None) -> list | dict | str | None:
    """These are written as Python literals, which YAML reads too."""
    try:
        return yaml.load(text or "", yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"its metadata cannot be parsed: {' '.join(str(error).split())}") from error


def _usual_family(foreign: ForeignGraph, count: int, is_nms_free: bool) -> str:
    if count == 2 and (is_nms_free or not foreign.bins):
        return "yolo26"
    has_attention = any(node.op == "MatMul" for node in foreign.body().nodes)
    return "yolo11" if count == 2 and has_attention else _FAMILIES[count][0]


def _branch_readings(
    foreign: ForeignGraph,
    levels: list[list[int]],
    maps: list[Tensor],
    strides: tuple[int, ...],
    family: str,
    is_nms_free: bool,
) -> Iterator[_Reading]:
    """Channel counts alone cannot tell boxes from 4 or 64 classes, or objectness from one."""
    is_yolox = len(levels[0]) == 3
    for order in permutations(range(len(levels[0]))):
        chosen = [level[place] for level in levels for place in order]
        channels = [maps[index].shape[1] for index in chosen]
        expected = [4, channels[1], 1] if is_yolox else [4 * max(1, len(foreign.bins)), channels[1]]
        if channels == expected * len(levels):
            picks = [Pick(foreign.heads[index], torch.arange(maps[index].shape[1])) for index in chosen]
            if is_yolox:
                yield _Reading(picks, yolox.describe(nn.Identity(), strides, channels[1], family == "yolox-legacy"))
            else:
                yield _Reading(picks, yolov8.describe(nn.Identity(), strides, foreign.bins, channels[1], is_nms_free))


def _anchor_readings(
    foreign: ForeignGraph,
    levels: list[int],
    maps: list[Tensor],
    tables: list[Tensor],
    strides: tuple[int, ...],
    family: str,
) -> Iterator[_Reading]:
    """Each anchor is the size that the file decodes, over the factor that the raw head asks for."""
    channels, positions = maps[levels[0]].shape[1], [maps[index][0, 0].numel() for index in levels]
    for table in tables:
        count, values = table.shape[1] // sum(positions), table.shape[2]
        if values < 6 or count * values != channels or count * sum(positions) != table.shape[1]:
            continue
        anchors = []
        for index, rows in zip(levels, table[0].split([count * n for n in positions]), strict=True):
            factors = (2 * maps[index].view(count, values, -1)[:, 2:4].sigmoid()).square()
            anchors.append((rows.view(count, -1, values)[..., 2:4].sum(1) / factors.sum(2)).tolist())
        picks = [Pick(foreign.heads[n], by_value(channels, count, *part)) for n in levels for part in YOLO_PARTS]
        yield _Reading(picks, yolov5.describe(nn.Identity(), strides, as_anchors(anchors), values - 5, v7=False))


def _is_computed(model: Model, heads: Sequence[Tensor], size: Size, tables: Sequence[Tensor]) -> bool:
    """Whether one of the file's own `tables`, [1, cells, values] or its transpose, is what `model` makes of `heads`."""
    kinds = len(model.decoder.map_kinds)
    corners = model.decoder.decode_all(heads, size)[0][0]
    raw, classes, *objectness = (
        torch.cat([head.view(head.shape[1] // len(model.grid.anchors[0]), -1).T for head in heads[kind::kinds]])
        for kind in range(kinds)
    )
    scores = torch.cat([*objectness, classes], 1).sigmoid()
    centered = torch.cat([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)
    codings = [(corners, 0.02), (centered, 0.02), *([(raw, 1e-5)] if objectness else [])]
    return any(
        # Noise gives scores near zero, so they are compared by their ratio, down to the error of a runtime's sigmoid.
        rows[:, 4:].allclose(scores, rtol=1e-3, atol=1e-6) and rows[:, :4].allclose(boxes, rtol=1e-3, atol=slack)
        for table in tables
        for rows in (table[0], table[0].T)
        if rows.shape == (len(scores), 4 + scores.shape[1])
        for boxes, slack in codings
    )
