"""A user's own network, described with the same codings and score rules as the built-in families."""

import copy
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from detbake.core.errors import InputError
from detbake.core.fields import ImageMap
from detbake.core.files import PathLike, file_sha256
from detbake.core.settings import NmsSettings, Preprocess, Size, SizeLike, parse_size, require_choice
from detbake.models.families.custom.onnx_network import OnnxSource
from detbake.models.families.custom.slips import refuse_slips
from detbake.models.formats.onnx.heads import Pick
from detbake.models.heads import scores as rules
from detbake.models.heads.codings import AnchorBoxes, BoxCoding
from detbake.models.heads.decoder import Decoder
from detbake.models.heads.field_codings import FieldCoding, Keypoints, overlap_rule, upright_boxes
from detbake.models.heads.function import FunctionDecoder
from detbake.models.heads.grid import GridDecoder, as_anchors, by_value, unit_anchors
from detbake.models.heads.scores import ScoreRule
from detbake.models.layers.blocks import Wired, from_grey
from detbake.models.model import NMS_FREE, LoadedCheckpoint, Model

ScoreName = Literal["class", "objectness", "centerness", "softmax", "heatmap"]
_Place = tuple[int, int, Tensor | None]
"""Where a head is among the network's outputs: the level, its tensor, and that tensor's channels unless it is all."""


@dataclass(frozen=True)
class CustomModel:
    """Any network that returns raw heads. `export_onnx` takes it in place of a checkpoint.

    Describe the heads with `boxes`, `scores` and perhaps `anchors`, or give your own `decode`.
    """

    network: nn.Module | PathLike
    """A module, or the path of an ONNX file. It takes float32 [B, 3, H, W], or grey [B, 1, H, W].

    For each level it returns one map [B, A * (box + quality + classes), h, w], or a tuple of maps: boxes, classes and,
    if the score rule has one, quality. Channels are grouped by anchor. A file's maps of one size make one level."""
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
    """Further results of each detection: `Masks`, `Keypoints`, `RotatedBoxes` or `Values`.

    Their channels or maps follow the classes and the quality, in this order. With `decode`, that function returns them
    after the scores, as [B, N, ...]. Either way, the prototypes of masks are the network's last output."""


@torch.no_grad()
def load(custom: CustomModel) -> LoadedCheckpoint:
    """The model that `custom` describes.

    Raises:
        InputError: The network does not return what the description says.
    """
    if (custom.boxes is None) == (custom.decode is None):
        raise InputError("a CustomModel needs either boxes, a coding such as Distances(), or decode, a function")
    if not isinstance(custom.fields, Sequence) or not all(hasattr(coding, "field") for coding in custom.fields):
        raise InputError(f"a CustomModel's fields are a list such as [Keypoints(17)]; got {custom.fields!r}")
    if len({coding.field.name for coding in custom.fields}) < len(custom.fields):
        raise InputError("two of the CustomModel's fields have the same name")
    if isinstance(custom.network, str | os.PathLike):
        path = Path(custom.network)
        return LoadedCheckpoint(_from_onnx(custom, path), "custom", "an ONNX export", (), path.name, file_sha256(path))
    model, digest = _from_module(custom, _copy_for_inference(custom.network)), hashlib.sha256()
    for tensor in model.network.requires_grad_(False).state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return LoadedCheckpoint(model, "custom", "a module", (), type(custom.network).__name__, digest.hexdigest())


def _from_module(custom: CustomModel, module: nn.Module) -> Model:
    size = parse_size(custom.size, custom.stride)
    if _takes_one_channel(module, size):
        _require_grey(custom.preprocess)
        module = from_grey(module)

    def levels(network: nn.Module, x: Tensor) -> list[list[Tensor]]:
        return _levels(_call("the network", network, x), len(_image_maps(custom)))

    decoder, places = _decoder(custom, levels(module, torch.zeros(1, 3, *size)), size)

    def forward(m: Any, x: Tensor) -> list[Tensor]:
        given = levels(m.model, x)
        return [_take(given[level][index], channels) for level, index, channels in places]

    model = _model(custom, Wired(forward, model=module), decoder, size, custom.stride)
    refuse_slips(model, has_anchors=custom.anchors is not None)
    return replace(model, reference="own_code" if custom.decode else "own_network")


def _from_onnx(custom: CustomModel, path: Path) -> Model:
    size = parse_size(custom.size, 1)
    source = OnnxSource(path, size, as_maps=custom.boxes is not None)
    if source.foreign.channels == 1:
        _require_grey(custom.preprocess)
    is_fixed = source.foreign.size is not None
    stride = math.gcd(*size, custom.stride) if is_fixed else custom.stride
    names = [[name] for name in source.names]
    if custom.boxes is not None:
        anchors = len(custom.anchors[0]) if custom.anchors else 1
        names = source.by_level(len(_image_maps(custom)), anchors * custom.boxes.values)
    decoder, places = _decoder(custom, [[source.outputs[name] for name in level] for level in names], size)
    picks = [Pick(names[level][index], channels) for level, index, channels in places]
    model = _model(custom, source.network(picks), decoder, parse_size(size, stride), stride)
    refuse_slips(model, custom.anchors is not None, source.replacing(picks))
    fixed_size = "that size is built into the ONNX file" if is_fixed else None
    return replace(
        model, graph=source.graph(picks, decoder.head_names), fixed_size=fixed_size, reference="onnx_network"
    )


def _model(custom: CustomModel, network: nn.Module, decoder: Decoder, size: Size, stride: int) -> Model:
    classes = decoder.decode_all(network(torch.zeros(1, 3, *size)), size)["scores"].shape[2]
    has_peaks = isinstance(decoder, GridDecoder) and decoder.score_rule.peaks
    nms = NMS_FREE if has_peaks else NmsSettings(rule=overlap_rule(decoder.fields))
    return Model(network, decoder, classes, custom.preprocess, nms, size, stride, may_freeze_size=True)


def _require_grey(rule: Preprocess) -> None:
    if rule.color != "rgb" or len(set(rule.mean)) > 1 or len(set(rule.std)) > 1:
        raise InputError('the network takes one channel, so give it color="rgb" and equal means and stds')


def _image_maps(custom: CustomModel) -> list[ImageMap]:
    return [image_map for coding in custom.fields for image_map in coding.field.maps]


def _levels(outputs: Any, image_maps: int) -> list[list[Tensor]]:
    """Each level's tensors, and then each image map by itself. `(levels, prototypes)` is read as that too."""
    items = _items(outputs)
    if image_maps and len(items) == image_maps + 1:
        items = [*_items(items[0]), *items[1:]] if _holds_levels(items[0]) else items
    return [_tensors(item) for item in items]


def _holds_levels(item: Any) -> bool:
    return len({tuple(map(int, tensor.shape[2:])) for tensor in _tensors(item)}) > 1


def _decoder(custom: CustomModel, levels: list[list[Tensor]], size: Size) -> tuple[Decoder, list[_Place]]:
    """The decoder, and the place of each of its heads among `levels`."""
    image_maps = _image_maps(custom)
    count = len(levels) - len(image_maps)
    for image_map, given in zip(image_maps[::-1], levels[::-1], strict=False):
        due = [1, image_map.channels, *(side // image_map.stride for side in size)]
        if [list(tensor.shape) for tensor in given] != [due] or count < 1:
            raise InputError(
                f"after its heads, the network must return the {image_map.name}, {due} for a count of "
                f"{image_map.channels} and a stride of {image_map.stride}; got {[list(t.shape) for t in given]}"
            )
    last: list[_Place] = [(level, 0, None) for level in range(count, len(levels))]
    if custom.decode:
        whole: list[_Place] = [(level, index, None) for level in range(count) for index in range(len(levels[level]))]
        return _own_decoder(custom, _tensors(levels[:count])), whole + last
    decoder, places = _described(custom, levels[:count], size)
    return decoder, places + last


def _copy_for_inference(network: nn.Module) -> nn.Module:
    """The caller's may still be training."""
    if not isinstance(network, nn.Module):
        raise InputError(
            f"a CustomModel's network must be a torch.nn.Module or an ONNX file's path; got {type(network).__name__}"
        )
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


def _own_decoder(custom: CustomModel, heads: list[Tensor]) -> FunctionDecoder:
    assert custom.decode is not None
    decode = partial(_call, "decode", custom.decode)
    results, fields = decode(*heads), tuple(coding.field for coding in custom.fields)
    shapes: dict[str, list[Any]] = {"boxes": [4], "scores": ["classes"]}
    shapes |= {field.name: list(field.shape) for field in fields}
    lacks_confidence = any(isinstance(coding, Keypoints) and not coding.confidence for coding in custom.fields)
    if lacks_confidence:
        shapes["keypoints"][1] = 2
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

    def completed(*heads: Tensor) -> list[Tensor]:
        found = dict(zip(shapes, decode(*heads), strict=True))
        if lacks_confidence:
            found["keypoints"] = functional.pad(found["keypoints"], (0, 1), value=1.0)
        if overlap_rule(fields) != "iou":
            found["boxes"] = upright_boxes(found["rotated_boxes"])
        return list(found.values())

    return FunctionDecoder(completed, len(heads), fields)


def _described(custom: CustomModel, levels: list[list[Tensor]], size: Size) -> tuple[GridDecoder, list[_Place]]:
    assert custom.boxes is not None
    if not isinstance(custom.scores, ScoreRule):
        require_choice("scores", custom.scores, ScoreName)
    rule = custom.scores if isinstance(custom.scores, ScoreRule) else getattr(rules, custom.scores.upper())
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
    return decoder, [(level, index, order) for level, own in enumerate(picks) for index, order in own]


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


def _take(head: Tensor, order: Tensor | None) -> Tensor:
    if order is None:
        return head
    start, stop = int(order[0]), int(order[0]) + len(order)
    return head[:, start:stop] if order.tolist() == list(range(start, stop)) else head[:, order]
