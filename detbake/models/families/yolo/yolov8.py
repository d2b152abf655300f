"""Ultralytics' anchor-free head, in YOLOv3u to 26: each side's distance, or a distribution over it.

The heads for masks, keypoints and rotated boxes add one branch to each level.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess
from detbake.models.families.yolo import vocabulary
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
from detbake.models.formats.saved import SavedModule
from detbake.models.heads.codings import Distances
from detbake.models.heads.field_codings import FieldCoding, Keypoints, Masks, RotatedBoxes, overlap_rule
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import CLASS
from detbake.models.layers.yolo_blocks import rebuild
from detbake.models.model import NMS_FREE, Model, guessed_size
from detbake.models.own_code import best_class_rows, checked_against_own_code, with_field

_FURTHER_PARTS = {
    **dict.fromkeys(("Detect", "v10Detect"), ""),
    **dict.fromkeys(("Segment", "Segment26"), "cv4 proto"),
    **dict.fromkeys(("Pose", "OBB", "OBB26"), "cv4"),
    "Pose26": "cv4 cv4_kpts cv4_sigma flow_model",
    "WorldDetect": "cv4",
    "YOLOEDetect": "cv4 reprta savpe",
    **dict.fromkeys(("YOLOESegment", "YOLOESegment26"), "cv4 cv5 proto reprta savpe"),
}
"""Each class of head, and its parts besides those for boxes and classes."""
_HEAD_GUESS = Assumption(
    "head",
    "the NMS-free head, where Ultralytics' predictor takes the other one and NMS unless it is given nms=False",
    "--set head=one2many",
)


def has_layers(checkpoint: Checkpoint, kinds: set[str]) -> bool:
    """Whether any of its layers has one of these class names."""
    return bool(kinds & layer_kinds(checkpoint))


def has_nms_free_head(checkpoint: Checkpoint) -> bool:
    """Whether it has the one-to-one head of YOLOv10 and 26."""
    return is_ultralytics(checkpoint) and any(".one2one_cv2." in name for name in checkpoint.tensors)


def load(checkpoint: Checkpoint, nms_free: bool = False) -> Model:
    """The model of a pickled checkpoint, with the one-to-one head if `nms_free` and `--set head` allow.

    Raises:
        InputError: A layer is unknown, or the head is not as upstream builds it.
    """
    saved, head, kind = detection_head(checkpoint, _FURTHER_PARTS)
    is_open = kind.startswith(("World", "YOLOE"))  # its cv4 compares with texts, so a further branch is cv5
    embeddings = vocabulary.read_embeddings(saved, head) if is_open else None
    require_known_code(saved)
    parts = f"cv2 cv3 {_FURTHER_PARTS[kind]}".split()
    head.require_only(*parts, *(f"one2one_{name}" for name in parts), "dfl", "stride", "anchors", "strides")
    # YOLOv10 and 26 have both heads, unless fusing has removed one.
    has_choice = nms_free and "cv2" in head.children()
    if has_choice:
        nms_free = checkpoint.overrides.take("head", "one2one") == "one2one"
    elif "head" in checkpoint.overrides and has_nms_free_head(checkpoint):
        only = "one2one" if nms_free else "one2many"
        if checkpoint.overrides.take("head") != only:
            raise InputError(f"only the {only} head is left by {'fusing' if nms_free else '--family'}")
    strides, classes, bin_count = head_strides(head), head.setting("nc"), head.setting("reg_max")
    bins = tuple(head.child("dfl").child("conv").tensor("weight").flatten().tolist()) if bin_count > 1 else ()
    if bins and len(bins) != bin_count:
        raise InputError(f"tensor {head.name_of('dfl.conv.weight')} has {len(bins)} bins, expected {bin_count}")
    coding = _field_coding(head, kind)
    further = {"cv5" if is_open else "cv4": coding.values} if coding else {}
    channels, prefix = {"cv2": 4 * bin_count, "cv3": classes} | further, "one2one_" if nms_free else ""
    branches = [
        [_branch(head, prefix + name, str(level), count, embeddings) for name, count in channels.items()]
        for level in range(len(strides))
    ]
    prototypes = head.child("proto") if isinstance(coding, Masks) else None
    rebuild_layer = rebuild if embeddings is None else partial(vocabulary.guided_layer, embeddings)
    network = YoloNetwork(saved, branches, prototypes, rebuild_layer=rebuild_layer)
    model = describe(network, strides, bins, classes, nms_free, [coding] if coding else [])
    guesses = (guessed_size(model.size), *([_HEAD_GUESS] if has_choice else []))
    model = replace(model, assumptions=guesses, channels=input_channels(saved))
    if not saved.is_live:
        return model
    return checked_against_own_code(model, partial(_detect, saved, head, nms_free, coding), is_stock(saved, head))


def _field_coding(head: SavedModule, kind: str) -> FieldCoding | None:
    """Only the head's class tells how to decode: YOLO26's have the same shapes as their elders, and other formulas."""
    if "Segment" in kind:
        return mask_coding(head)
    if kind in ("OBB", "OBB26"):
        return RotatedBoxes("sigmoid" if kind == "OBB" else "linear")
    if kind in ("Pose", "Pose26"):
        count, values = map(int, head.setting("kpt_shape"))
        return Keypoints(count, values == 3) if kind == "Pose" else Keypoints(count, values == 3, offset=0.5, gain=1.0)
    return None


def _detect(
    saved: SavedModule, head: SavedModule, nms_free: bool, coding: FieldCoding | None, pixels: Tensor
) -> list[Tensor]:
    """A trusted model's own inference, as `checked_against_own_code` takes it."""
    vars(head.record).update(export=False, xyxy=False, shape=None)
    if "one2one_cv2" in head.children():
        head.record.end2end = nms_free
    decoded, raw = saved.record.float().eval()(pixels)
    maps = []
    if isinstance(coding, Masks):  # older releases give the prototypes with the raw maps
        decoded, *maps = decoded if isinstance(decoded, tuple) else (decoded, raw[-1])
    if not nms_free:
        boxes, scores, values = decoded[0].T.tensor_split([4, 4 + head.setting("nc")], 1)
        return [with_field(best_class_rows(boxes, scores), values, coding), *maps]
    rows, values = decoded[0].tensor_split([6], 1)
    if isinstance(coding, RotatedBoxes):  # these stay centres and sizes
        rows = torch.cat([best_class_rows(rows[:, :4], rows[:, 4:5])[:, :5], rows[:, 5:]], 1)
    return [with_field(rows, values, coding), *maps]


def describe(
    network: nn.Module,
    strides: tuple[int, ...],
    bins: tuple[float, ...],
    classes: int,
    nms_free: bool,
    fields: Sequence[FieldCoding] = (),
) -> Model:
    """The model around a `network` that gives each level's boxes, classes and `fields`, and then any prototypes."""
    decoder = GridDecoder(strides, unit_anchors(strides), Distances(0.5, bins), CLASS, field_codings=tuple(fields))
    return Model(
        network=network,
        decoder=decoder,
        classes=classes,
        preprocess=Preprocess(),
        nms=NMS_FREE if nms_free else NmsSettings(iou=0.7, rule=overlap_rule(decoder.fields)),
        size=(640, 640),
        stride=input_multiple(strides),
    )


def _branch(head: SavedModule, name: str, level: str, channels: int, embeddings: Tensor | None) -> nn.Module:
    saved = head.child(name).child(level)
    if embeddings is not None and name.endswith("cv3"):
        return vocabulary.classifier(saved, head.child(name.replace("cv3", "cv4")).child(level), embeddings)
    if f"{name}_kpts" in head.children():  # Pose26 keeps the last convolution apart
        return nn.Sequential(rebuild(saved), output_conv(head.child(f"{name}_kpts").child(level), channels))
    *_, last = saved.children().values()
    output_conv(last, channels)
    return rebuild(saved)
