"""A user's own network, described with the same codings and score rules as the built-in families."""

import copy
import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.settings import NmsSettings, Preprocess, Size, SizeLike, parse_size, require_choice
from detbake.models.families.custom.slips import refuse_slips
from detbake.models.heads import scores as rules
from detbake.models.heads.codings import AnchorBoxes, BoxCoding
from detbake.models.heads.decoder import Decoder
from detbake.models.heads.field_codings import FieldCoding
from detbake.models.heads.function import FunctionDecoder
from detbake.models.heads.grid import GridDecoder, as_anchors, by_value, unit_anchors
from detbake.models.heads.scores import ScoreRule
from detbake.models.layers.blocks import Wired, from_grey
from detbake.models.model import NMS_FREE, LoadedCheckpoint, Model

ScoreName = Literal["class", "objectness", "centerness", "softmax", "heatmap"]


@dataclass(frozen=True)
class CustomModel:
    """Any network that returns raw heads. `export_onnx` takes it in place of a checkpoint.

    Describe the heads with `boxes`, `scores` and perhaps `anchors`, or give your own `decode`.
    """

    network: nn.Module
    """Takes float32 [B, 3, H, W], or grey [B, 1, H, W].

    For each level it returns one map [B, A * (box + quality + classes), h, w], or a
    tuple of maps: boxes, classes and, if the score rule has one, quality. Channels are grouped by anchor."""
    size: SizeLike
    preprocess: Preprocess
    """As in training. There is no default, because a wrong one costs accuracy without any error."""
    boxes: BoxCoding | None = None
    scores: ScoreName | ScoreRule = "class"
    anchors: Sequence[Sequence[Sequence[float]]] | None = None
    """For each level, each anchor's width and height in pixels. Without them, lengths are measured in strides."""
    decode: Callable[..., Sequence[Tensor]] | None = None
    """Takes the network's tensors, and returns corners [B, N, 4] in input pixels and scores [B, N, classes]."""
    stride: int = 32
    """Both sides of the input must be multiples of this."""
    fields: Sequence[FieldCoding] = ()
    """Further results of each detection, such as `Values("depth")`. Their channels or maps follow the classes and the
    quality, in this order. With `decode`, that function returns them after the scores, as [B, N, ...]."""


def load_custom(custom: CustomModel) -> LoadedCheckpoint:
    """The model, with the name and digest that the metadata records as its origin."""
    model, digest = load(custom), hashlib.sha256()
    for tensor in model.network.requires_grad_(False).state_dict().values():
        digest.update(tensor.numpy().tobytes())
    model = replace(model, reference="own_code" if custom.decode else "own_network")
    return LoadedCheckpoint(model, "custom", "a module", (), type(custom.network).__name__, digest.hexdigest())


@torch.no_grad()
def load(custom: CustomModel) -> Model:
    if (custom.boxes is None) == (custom.decode is None):
        raise InputError("a CustomModel needs either boxes, a coding such as Distances(), or decode, a function")
    if len({coding.field.name for coding in custom.fields}) < len(custom.fields):
        raise InputError("two of the CustomModel's fields have the same name")
    size = parse_size(custom.size, custom.stride)
    network = _copy_for_inference(custom.network)
    if _takes_one_channel(network, size):
        rule = custom.preprocess
        if rule.color != "rgb" or len(set(rule.mean)) > 1 or len(set(rule.std)) > 1:
            raise InputError('the network takes one channel, so give it color="rgb" and equal means and stds')
        network = from_grey(network)
    outputs = _call("the network", network, torch.zeros(1, 3, *size))
    decoder: Decoder
    if custom.decode:
        network = Wired(lambda m, x: _tensors(_call("the network", m.model, x)), model=network)
        decoder = _own_decoder(custom, outputs)
        nms = NmsSettings()
    else:
        network, decoder = _described(custom, network, outputs, size)
        nms = NMS_FREE if decoder.score_rule.peaks else NmsSettings()
    classes = decoder.decode_all(network(torch.zeros(1, 3, *size)), size)["scores"].shape[2]
    model = Model(network, decoder, classes, custom.preprocess, nms, size, custom.stride)
    refuse_slips(model, has_anchors=custom.anchors is not None)
    return model


def _copy_for_inference(network: nn.Module) -> nn.Module:
    """The caller's may still be training."""
    if not isinstance(network, nn.Module):
        raise InputError(f"a CustomModel's network must be a torch.nn.Module; got {type(network).__name__}")
    # Pruning, weight norm and cached grids leave results of a forward pass on a layer, which deepcopy refuses.
    held = (value for layer in network.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    detached = {id(value): value.detach().cpu().clone() for value in held if not value.is_leaf}
    try:
        twin = copy.deepcopy(network, detached)
        twin.cpu().float().eval()
    except Exception as error:  # any attribute may refuse
        raise InputError(f"the network cannot be copied to the CPU: {type(error).__name__}: {error}") from error
    return twin


def _takes_one_channel(network: nn.Module, size: Size) -> bool:
    def runs(channels: int) -> bool:
        try:
            _call("the network", network, torch.zeros(1, channels, *size))
        except InputError:
            return False
        return True

    return not runs(3) and runs(1)


def _call(name: str, function: Callable[..., Any], *inputs: Tensor) -> Any:
    try:
        return function(*inputs)
    except Exception as error:  # the user's code may raise anything
        shapes = [[int(extent) for extent in tensor.shape] for tensor in inputs]
        hint = " Is a batch of 1 built into it?" if shapes and shapes[0][:1] > [1] else ""
        raise InputError(
            f"{name} raised {type(error).__name__} for float32 input of batch and size "
            f"{', '.join(map(str, shapes))}: {str(error).rstrip('.')}.{hint}"
        ) from error


def _tensors(outputs: Any) -> list[Tensor]:
    if isinstance(outputs, Tensor):
        return [outputs]
    if not isinstance(outputs, list | tuple | dict):
        raise InputError(f"the network must return tensors, or lists, tuples or dicts of them; got {type(outputs)}")
    return [tensor for item in _items(outputs) for tensor in _tensors(item)]


def _items(outputs: Any) -> list[Any]:
    if not isinstance(outputs, list | tuple | dict):
        return [outputs]
    return list(outputs.values() if isinstance(outputs, dict) else outputs)


def _own_decoder(custom: CustomModel, outputs: Any) -> FunctionDecoder:
    assert custom.decode is not None
    heads = _tensors(outputs)
    decode = partial(_call, "decode", custom.decode)
    results, fields = decode(*heads), tuple(coding.field for coding in custom.fields)
    shapes: dict[str, list[Any]] = {"boxes": [4], "scores": ["classes"]}
    shapes |= {field.name: list(field.shape) for field in fields}
    due = " and ".join(f"{name} [{', '.join(map(str, ['B', 'N', *shape]))}]" for name, shape in shapes.items())
    if not isinstance(results, list | tuple) or [isinstance(result, Tensor) for result in results] != [True] * len(
        shapes
    ):
        raise InputError(f"decode must return {len(shapes) if fields else 'two'} tensors: {due}")
    scores = results[1]
    if scores.ndim != 3 or [list(result.shape) for result in results] != [
        [*scores.shape[:2], *(scores.shape[2:] if name == "scores" else shape)] for name, shape in shapes.items()
    ]:
        raise InputError(f"decode must return {due}; got {' and '.join(str(list(result.shape)) for result in results)}")
    return FunctionDecoder(decode, len(heads), fields)


def _described(custom: CustomModel, network: nn.Module, outputs: Any, size: Size) -> tuple[nn.Module, GridDecoder]:
    assert custom.boxes is not None
    if not isinstance(custom.scores, ScoreRule):
        require_choice("scores", custom.scores, ScoreName)
    rule = custom.scores if isinstance(custom.scores, ScoreRule) else getattr(rules, custom.scores.upper())
    levels = [_tensors(level) for level in _items(outputs)]
    _require_maps(levels, size)
    strides = tuple(_stride(size[1], level[0].shape[3]) for level in levels)
    if custom.anchors is None and isinstance(custom.boxes, AnchorBoxes):
        raise InputError("AnchorBoxes needs anchors: for each level, a list of (width, height) in pixels")
    anchors = unit_anchors(strides) if custom.anchors is None else as_anchors(custom.anchors)
    if len(anchors) != len(levels):
        raise InputError(f"the network has {len(levels)} levels, and there are anchors for {len(anchors)}")
    decoder = GridDecoder(strides, anchors, custom.boxes, rule, field_codings=tuple(custom.fields))
    picks = [_picks(level, index, decoder) for index, level in enumerate(levels)]
    classes = [len(level[1][1]) // len(own) for level, own in zip(picks, anchors, strict=True)]
    if len(set(classes)) > 1:
        raise InputError(f"the network's levels have {classes} classes; return only the detection heads")

    def forward(m: Any, x: Tensor) -> list[Tensor]:
        given = (_tensors(level) for level in _items(_call("the network", m.model, x)))
        return [_take(maps[n], order) for maps, level in zip(given, picks, strict=True) for n, order in level]

    return Wired(forward, model=network), decoder


def _require_maps(levels: list[list[Tensor]], size: Size) -> None:
    shapes = [[list(head.shape) for head in level] for level in levels]
    ranks = {head.ndim for level in levels for head in level}
    if not levels or not all(levels) or ranks != {4}:
        hint = "For other layouts, give decode"
        if 0 in ranks:
            hint = "A single number looks like a loss, as returned in training mode"
        elif ranks & {2, 3}:
            hint = "A table looks like boxes that are already decoded; return the raw maps alone, or give decode"
        raise InputError(f"each head must be a map [B, channels, h, w]; got {shapes}. {hint}")
    if any(len({head.shape[2:] for head in level}) > 1 for level in levels):
        raise InputError(
            f"the maps of one level must have one size; got {shapes}. Return [(boxes, classes), ...] with channels "
            "first, and not ([boxes, ...], [classes, ...])"
        )
    for height, width in (level[0].shape[2:] for level in levels):
        due = size[0] / _stride(size[1], width)
        if abs(height - due) > max(2, due / 4):
            raise InputError(f"each head must be a map [B, channels, h, w], with channels first; got {shapes}")


def _stride(side: int, cells: int) -> int:
    """A power of two, unless that is far off and the cells divide the side. They are rounded where they do not."""
    power = 1 << max(0, round(math.log2(side / cells)))
    return side // cells if side % cells == 0 and abs(side / power - cells) >= 1 else power


def _picks(maps: list[Tensor], level: int, decoder: GridDecoder) -> list[tuple[int, Tensor]]:
    """For each of the decoder's maps, which of the level's `maps` holds it, and in which channels."""
    count, channels = len(decoder.anchors[level]), [head.shape[1] for head in maps]
    known = {"boxes": decoder.coding.values, "quality": len(decoder.score_rule.quality)}
    known |= {coding.field.name: coding.values for coding in decoder.field_codings}
    classes = sum(channels) // count - sum(known.values())
    widths = known | {"classes": classes}
    if classes > 0 and channels == [count * sum(widths.values())]:
        order = ["boxes", "quality", "classes", *(field.name for field in decoder.fields)]
        ends = dict(zip(order, itertools.accumulate(widths[kind] for kind in order), strict=True))
        return [(0, by_value(channels[0], count, ends[kind] - widths[kind], ends[kind])) for kind in decoder.map_kinds]
    if classes > 0 and channels == [count * widths[kind] for kind in decoder.map_kinds]:
        return [(index, by_value(length, count)) for index, length in enumerate(channels)]
    further = "".join(f", {coding.values} for {coding.field.name}" for coding in decoder.field_codings)
    raise InputError(
        f"level {level} has maps of {channels} channels. For {count} anchors with {known['boxes']} box and "
        f"{known['quality']} quality values each{further}, return one map with all of them and the classes, or a tuple "
        f"({', '.join(decoder.map_kinds)})"
    )


def _take(head: Tensor, order: Tensor) -> Tensor:
    start, stop = int(order[0]), int(order[0]) + len(order)
    return head[:, start:stop] if order.tolist() == list(range(start, stop)) else head[:, order]
