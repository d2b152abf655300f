"""YOLOv5 and YOLOv7: anchors, squared-sigmoid sizes and objectness."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess
from detbake.models.families.yolo.landmarks import find_landmarks, join_keypoint_branch
from detbake.models.families.yolo.network import (
    YoloNetwork,
    detection_head,
    head_strides,
    input_channels,
    input_multiple,
    is_stock,
    is_ultralytics,
    layer_kinds,
    mask_coding,
    output_conv,
    require_known_code,
)
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import replaced_forward
from detbake.models.formats.saved import SavedModule
from detbake.models.heads.codings import AnchorBoxes
from detbake.models.heads.field_codings import FieldCoding
from detbake.models.heads.grid import Anchors, GridDecoder, as_anchors
from detbake.models.heads.scores import CLASS, OBJECTNESS
from detbake.models.layers.weights import take_channels
from detbake.models.model import Model, guessed_size
from detbake.models.own_code import best_class_rows, checked_against_own_code, with_field

_V7_LAYERS = {"MP", "SP", "SPPCSPC", "RepConv", "ReOrg", "DownC", "Shortcut", "IDetect", "IAuxDetect", "IKeypoint"}
_FURTHER_PARTS = {"Detect": "", "Segment": "proto"} | dict.fromkeys(("IDetect", "IAuxDetect", "IKeypoint"), "ia im m2")
"""Each class of head, and its parts besides the convolutions `m` and the anchors."""
_NOT_V7 = Assumption("family", "YOLOv5's scores, not those of a one-class YOLOv7", "--family yolov7")


def is_v5_or_v7(checkpoint: Checkpoint) -> bool:
    """Whether it holds a layer list from either repository, or from a fork of one."""
    return bool(layer_kinds(checkpoint)) and not is_ultralytics(checkpoint)


def has_v7_layers(checkpoint: Checkpoint) -> bool:
    """Whether it has a layer that YOLOv5 lacks."""
    return bool(layer_kinds(checkpoint) & _V7_LAYERS)


def load(checkpoint: Checkpoint, v7: bool) -> Model:
    """The model of a pickled checkpoint, with the masks or keypoints that its head has.

    Raises:
        InputError: A layer is unknown, or the file does not tell what the head's values are.
    """
    saved, head, kind = detection_head(checkpoint, _FURTHER_PARTS)
    strides, classes, count = head_strides(head), head.setting("nc"), head.setting("na")
    extra = max(0, head.get("no", 0) - 5 - classes)
    landmarks = find_landmarks(saved, head, extra, checkpoint.overrides) if extra and kind != "Segment" else None
    coding = mask_coding(head) if kind == "Segment" else landmarks.coding if landmarks else None
    require_known_code(saved)
    parts = _FURTHER_PARTS[kind].split() + (["m_kpt"] if landmarks and landmarks.coding.confidence else [])
    head.require_only("m", "anchors", "anchor_grid", "stride", *parts)
    # The forks with keypoints multiply by the class score even where there is one class.
    scores_as_v7 = v7 and coding is None
    spans = _spans(classes, extra, before_classes=bool(landmarks and landmarks.before_classes))
    if _by_objectness_alone(classes, scores_as_v7):
        spans["classes"] = spans.pop("quality")
    trunks, convs = zip(*(_level(head, str(n), count, classes, extra) for n in range(len(strides))), strict=True)
    branches = [[take_channels(conv, count, span.start, span.stop) for span in spans.values()] for conv in convs]
    network = YoloNetwork(saved, branches, head.child("proto") if kind == "Segment" else None, trunks)
    in_pixels = v7 or (landmarks is not None and "anchor_grid" in head.tensors())
    anchors = _anchors(head, strides, count, in_pixels)
    model = describe(network, strides, anchors, classes, scores_as_v7, [coding] if coding else [])
    # The two repositories share their module names, and only older YOLOv5 files have this tensor as YOLOv7's do.
    may_be_v7 = not v7 and classes == 1 and coding is None and "anchor_grid" in head.tensors()
    guesses = (guessed_size(model.size), *([_NOT_V7] if may_be_v7 else []))
    model = replace(model, assumptions=guesses, channels=input_channels(saved))
    if not saved.is_live:
        return replace(model, assumptions=guesses + (landmarks.assumptions if landmarks else ()))

    def detect(pixels: torch.Tensor) -> list[torch.Tensor]:
        vars(head.record).update(export=False, end2end=False, include_nms=False, concat=False)
        outputs = saved.record.float().eval()(pixels)
        columns = {name: outputs[0][0][:, span] for name, span in spans.items()}
        rows = best_class_rows(columns["boxes"], columns["classes"] * columns.get("quality", 1))
        maps = [outputs[1]] if kind == "Segment" else []
        return [with_field(rows, columns["field"], coding) if coding else rows, *maps]

    return checked_against_own_code(model, detect, is_stock(saved, head) and landmarks is None)


def _spans(classes: int, extra: int, before_classes: bool) -> dict[str, slice]:
    """Where each of the decoder's maps lies among one anchor's values, with `extra` values for a field."""
    first_class, first_extra = (5 + extra, 5) if before_classes else (5, 5 + classes)
    spans = {"boxes": slice(0, 4), "classes": slice(first_class, first_class + classes), "quality": slice(4, 5)}
    return spans | ({"field": slice(first_extra, first_extra + extra)} if extra else {})


def _level(head: SavedModule, level: str, anchors: int, classes: int, extra: int) -> tuple[nn.Module, nn.Conv2d]:
    """One level's trunk, and the convolution after it that gives all of its values, grouped by anchor."""
    if extra and "m_kpt" in head.children():
        conv = _level_conv(head, level, anchors * (5 + classes))
        return join_keypoint_branch(conv, head.child("m_kpt").child(level), anchors * extra)
    return nn.Identity(), _level_conv(head, level, anchors * (5 + classes + extra))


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


def _anchors(head: SavedModule, strides: tuple[int, ...], count: int, in_pixels: bool) -> Anchors:
    """Each family's own source: after automatic anchor fitting, a YOLOv7 file's two tensors can disagree."""
    name = "anchor_grid" if in_pixels else "anchors"
    stored = head.tensor(name)
    if stored.numel() != len(strides) * count * 2:
        expected = f"{len(strides)} levels of {count} anchors"
        raise InputError(f"tensor {head.name_of(name)} has shape {list(stored.shape)}, expected {expected}")
    pixels = stored.reshape(-1, count, 2) * (1 if in_pixels else torch.tensor(strides).view(-1, 1, 1))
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
