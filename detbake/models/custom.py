"""A user's own network, described with the same codings and score rules as the built-in families."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.spec import NmsSettings, Preprocess, SizeLike, parse_size, require_choice
from detbake.models import scores as rules
from detbake.models.codings import AnchorBoxes, BoxCoding
from detbake.models.decode import Decoder, FunctionDecoder, GridDecoder, as_anchors, by_value, unit_anchors
from detbake.models.layers import Wired
from detbake.models.model import NMS_FREE, Model
from detbake.models.scores import ScoreRule

ScoreName = Literal["class", "objectness", "centerness", "softmax", "heatmap"]


@dataclass(frozen=True)
class CustomModel:
    """Any network that returns raw heads. `export_onnx` takes it in place of a checkpoint.

    Describe the heads with `boxes`, `scores` and perhaps `anchors`, or give your own `decode`.
    """

    network: nn.Module
    """Takes float32 [B, 3, H, W]. For each level it returns one map [B, A * (box + quality + classes), h, w], or a
    tuple of maps: boxes, classes and, if the score rule has one, quality. Channels are grouped by anchor."""
    size: SizeLike
    preprocess: Preprocess
    """As in training. There is no default, because a wrong one costs accuracy without any error."""
    boxes: BoxCoding | None = None
    scores: ScoreName | ScoreRule = "class"
    anchors: Sequence[Sequence[Sequence[float]]] | None = None
    """For each level, each anchor's width and height in pixels. Without them, lengths are measured in strides."""
    decode: Callable[..., tuple[Tensor, Tensor]] | None = None
    """Takes the network's tensors, and returns corners [B, N, 4] in input pixels and scores [B, N, classes]."""
    stride: int = 32
    """Both sides of the input must be multiples of this."""


@torch.no_grad()
def load(custom: CustomModel) -> Model:
    if (custom.boxes is None) == (custom.decode is None):
        raise InputError("a CustomModel needs either boxes, a coding such as Distances(), or decode, a function")
    size = parse_size(custom.size, custom.stride)
    network = copy.deepcopy(custom.network).cpu().float().eval()  # the caller's may still be training
    outputs = network(torch.zeros(1, 3, *size))
    decoder: Decoder
    if custom.decode:
        network, decoder = Wired(lambda m, x: _tensors(m.model(x)), model=network), _own_decoder(custom, outputs)
        nms = NmsSettings()
    else:
        network, decoder = _described(custom, network, outputs, size[1])
        nms = NMS_FREE if decoder.score_rule.peaks else NmsSettings()
    classes = decoder.decode_all(network(torch.zeros(1, 3, *size)), size)[1].shape[2]
    return Model(network, decoder, classes, custom.preprocess, nms, size, custom.stride)


def _tensors(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Tensor):
        return [outputs]
    if not isinstance(outputs, list | tuple | dict):
        raise InputError(f"the network must return tensors, or lists, tuples or dicts of them; got {type(outputs)}")
    return [tensor for item in _items(outputs) for tensor in _tensors(item)]


def _items(outputs: Any) -> list[Any]:
    return (
        [outputs] if isinstance(outputs, Tensor) else list(outputs.values() if isinstance(outputs, dict) else outputs)
    )


def _own_decoder(custom: CustomModel, outputs: Any) -> FunctionDecoder:
    assert custom.decode is not None
    heads = _tensors(outputs)
    boxes, scores = custom.decode(*heads)
    if scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4):
        shapes = f"{list(boxes.shape)} and {list(scores.shape)}"
        raise InputError(f"decode must return boxes [B, N, 4] and scores [B, N, classes]; got {shapes}")
    if scores.min() < 0 or scores.max() > 1:
        raise InputError("decode must return scores from 0 to 1; is a sigmoid missing?")
    return FunctionDecoder(custom.decode, len(heads))


def _described(custom: CustomModel, network: nn.Module, outputs: Any, width: int) -> tuple[nn.Module, GridDecoder]:
    assert custom.boxes is not None
    if not isinstance(custom.scores, ScoreRule):
        require_choice("scores", custom.scores, ScoreName)
    rule = custom.scores if isinstance(custom.scores, ScoreRule) else getattr(rules, custom.scores.upper())
    levels = [_tensors(level) for level in _items(outputs)]
    if any(head.ndim != 4 for level in levels for head in level):
        shapes = [list(head.shape) for head in _tensors(outputs)]
        raise InputError(f"each head must be a map [B, channels, h, w]; got {shapes}. For other layouts, give decode")
    # A level's side is rounded where its stride does not divide the input's.
    strides = tuple(1 << round(torch.tensor(width / level[0].shape[3]).log2().item()) for level in levels)
    if custom.anchors is None and isinstance(custom.boxes, AnchorBoxes):
        raise InputError("AnchorBoxes needs anchors: for each level, a list of (width, height) in pixels")
    anchors = unit_anchors(strides) if custom.anchors is None else as_anchors(custom.anchors)
    if len(anchors) != len(levels):
        raise InputError(f"the network has {len(levels)} levels, and there are anchors for {len(anchors)}")
    decoder = GridDecoder(strides, anchors, custom.boxes, rule)
    picks = [_picks(level, index, decoder) for index, level in enumerate(levels)]

    def forward(m: Any, x: Tensor) -> list[Tensor]:
        given = (_tensors(level) for level in _items(m.model(x)))
        return [_take(maps[n], order) for maps, level in zip(given, picks, strict=True) for n, order in level]

    return Wired(forward, model=network), decoder


def _picks(maps: list[Tensor], level: int, decoder: GridDecoder) -> list[tuple[int, Tensor]]:
    """For each of the decoder's maps, which of the level's `maps` holds it, and in which channels."""
    count, kinds = len(decoder.anchors[level]), len(decoder.map_kinds)
    box, quality, channels = decoder.coding.values, len(decoder.score_rule.quality), [head.shape[1] for head in maps]
    if len(maps) == 1 and channels[0] % count == 0 and channels[0] > count * (box + quality):
        parts = ((0, box), (box + quality, None), (box, box + quality))
        return [(0, by_value(channels[0], count, *part)) for part in parts[:kinds]]
    if len(maps) == kinds and channels[1] % count == 0 and channels[::2] == [count * box, count * quality][: kinds - 1]:
        return [(index, by_value(length, count)) for index, length in enumerate(channels)]
    raise InputError(
        f"level {level} has maps of {channels} channels. For {count} anchors with {box} box and {quality} quality "
        f"values each, return one map with all of them and the classes, or a tuple ({', '.join(decoder.map_kinds)})"
    )


def _take(head: Tensor, order: Tensor) -> Tensor:
    start, stop = int(order[0]), int(order[0]) + len(order)
    return head[:, start:stop] if order.tolist() == list(range(start, stop)) else head[:, order]
