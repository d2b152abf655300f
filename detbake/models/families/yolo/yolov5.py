"""YOLOv5 and YOLOv7: anchors, squared-sigmoid sizes and objectness."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess
from detbake.models.families.yolo.network import (
    YoloNetwork,
    detection_head,
    head_strides,
    input_channels,
    input_multiple,
    is_stock,
    is_ultralytics,
    layer_kinds,
    output_conv,
    require_known_code,
    require_no_extra_values,
)
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import replaced_forward
from detbake.models.formats.saved import SavedModule
from detbake.models.heads.codings import AnchorBoxes
from detbake.models.heads.field_codings import FieldCoding
from detbake.models.heads.grid import Anchors, GridDecoder, as_anchors
from detbake.models.heads.scores import CLASS, OBJECTNESS
from detbake.models.layers.weights import split_yolo_head
from detbake.models.model import Model, guessed_size
from detbake.models.own_code import best_class_rows, checked_against_own_code

_V7_LAYERS = {"MP", "SP", "SPPCSPC", "RepConv", "ReOrg", "DownC", "Shortcut", "IDetect", "IAuxDetect"}
_NOT_V7 = Assumption("family", "YOLOv5's scores, not those of a one-class YOLOv7", "--family yolov7")


def is_v5_or_v7(checkpoint: Checkpoint) -> bool:
    return bool(layer_kinds(checkpoint)) and not is_ultralytics(checkpoint)


def has_v7_layers(checkpoint: Checkpoint) -> bool:
    return bool(layer_kinds(checkpoint) & _V7_LAYERS)


def load(checkpoint: Checkpoint, v7: bool) -> Model:
    saved, head = detection_head(checkpoint, ("Detect", "IDetect", "IAuxDetect"))
    strides, classes, count = head_strides(head), head.setting("nc"), head.setting("na")
    require_no_extra_values(head, 5 + classes)
    require_known_code(saved)
    head.require_only("m", "anchors", "anchor_grid", "stride", *(() if head.kind == "Detect" else ("ia", "im", "m2")))
    convs = [_level_conv(head, str(level), count * (5 + classes)) for level in range(len(strides))]
    branches = [split_yolo_head(conv, count)[:: 2 if _by_objectness_alone(classes, v7) else 1] for conv in convs]
    model = describe(YoloNetwork(saved, branches), strides, _anchors(head, strides, count, v7), classes, v7)
    # The two repositories share their module names, and only older YOLOv5 files have this tensor as YOLOv7's do.
    may_be_v7 = not v7 and classes == 1 and "anchor_grid" in head.tensors()
    guesses = (guessed_size(model.size), *([_NOT_V7] if may_be_v7 else []))
    model = replace(model, assumptions=guesses, channels=input_channels(saved))
    if not saved.is_live:
        return model

    def detect(pixels: torch.Tensor) -> torch.Tensor:
        vars(head.record).update(export=False, end2end=False, include_nms=False, concat=False)
        table = saved.record.float().eval()(pixels)[0][0]
        scores = table[:, 4:5] if _by_objectness_alone(classes, v7) else table[:, 4:5] * table[:, 5:]
        return best_class_rows(table[:, :4], scores)

    return checked_against_own_code(model, detect, is_stock(saved, head))


def _by_objectness_alone(classes: int, v7: bool) -> bool:
    """YOLOv7 never trains the class output of a one-class model."""
    return v7 and classes == 1


def describe(
    network: nn.Module,
    strides: tuple[int, ...],
    anchors: Anchors,
    classes: int,
    v7: bool,
    fields: Sequence[FieldCoding] = (),
) -> Model:
    """The model around a `network` that gives each level's boxes, classes, objectness and `fields`, then prototypes."""
    rule = CLASS if _by_objectness_alone(classes, v7) else OBJECTNESS
    return Model(
        network=network,
        decoder=GridDecoder(
            strides, anchors, AnchorBoxes("squared_sigmoid", spread=2.0), rule, field_codings=tuple(fields)
        ),
        classes=classes,
        preprocess=Preprocess(restore="nominal"),
        nms=NmsSettings(iou=0.45),
        size=(640, 640),
        stride=input_multiple(strides),
    )


def _anchors(head: SavedModule, strides: tuple[int, ...], count: int, v7: bool) -> Anchors:
    """Each family's own source: after automatic anchor fitting, a YOLOv7 file's two tensors can disagree."""
    name = "anchor_grid" if v7 else "anchors"
    stored = head.tensor(name)
    if stored.numel() != len(strides) * count * 2:
        expected = f"{len(strides)} levels of {count} anchors"
        raise InputError(f"tensor {head.name_of(name)} has shape {list(stored.shape)}, expected {expected}")
    pixels = stored.reshape(-1, count, 2) * (1 if v7 else torch.tensor(strides).view(-1, 1, 1))
    return as_anchors(pixels.tolist())


@torch.no_grad()
def _level_conv(head: SavedModule, level: str, channels: int) -> nn.Conv2d:
    conv = output_conv(head.child("m").child(level), channels)
    if "ia" in head.children() and replaced_forward(head) != "fuseforward":  # fusing has done this already
        conv = copy.deepcopy(conv)
        # YOLOv7's training head adds one learned vector before the convolution and multiplies by another after it.
        added = _implicit(head.child("ia").child(level), conv.in_channels)
        factor = _implicit(head.child("im").child(level), channels)
        conv.bias = nn.Parameter(conv(added).flatten() * factor.flatten())
        conv.weight = nn.Parameter(conv.weight * factor.view(-1, 1, 1, 1))
    return conv


def _implicit(layer: SavedModule, channels: int) -> torch.Tensor:
    vector = layer.tensor("implicit")
    if vector.shape != (1, channels, 1, 1):
        shapes = f"{list(vector.shape)}, expected {[1, channels, 1, 1]}"
        raise InputError(f"tensor {layer.name_of('implicit')} has shape {shapes}")
    return vector
