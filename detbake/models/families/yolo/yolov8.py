"""Ultralytics' anchor-free head, in YOLOv3u, v5u, v8, 11 and 26: each side's distance, or a distribution over it."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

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
)
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.saved import SavedModule
from detbake.models.heads.codings import Distances
from detbake.models.heads.field_codings import FieldCoding, overlap_rule
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import CLASS
from detbake.models.layers.yolo_blocks import rebuild
from detbake.models.model import NMS_FREE, Model, guessed_size
from detbake.models.own_code import best_class_rows, checked_against_own_code

_HEAD_GUESS = Assumption(
    "head",
    "the NMS-free head, where Ultralytics' predictor takes the other one and NMS unless it is given nms=False",
    "--set head=one2many",
)


def has_layers(checkpoint: Checkpoint, kinds: set[str]) -> bool:
    return bool(kinds & layer_kinds(checkpoint))


def has_nms_free_head(checkpoint: Checkpoint) -> bool:
    return is_ultralytics(checkpoint) and any(".one2one_cv2." in name for name in checkpoint.tensors)


def load(checkpoint: Checkpoint, nms_free: bool = False) -> Model:
    saved, head = detection_head(checkpoint, ("Detect",))
    require_known_code(saved)
    head.require_only("cv2", "cv3", "dfl", "one2one_cv2", "one2one_cv3", "stride", "anchors", "strides")
    # YOLO26 has both heads, unless fusing has removed one.
    has_choice = nms_free and "cv2" in head.children()
    if has_choice:
        nms_free = checkpoint.overrides.take("head", "one2one") == "one2one"
    elif "head" in checkpoint.overrides and has_nms_free_head(checkpoint):
        only = "one2one" if nms_free else "one2many"
        if checkpoint.overrides.take("head") != only:
            raise InputError(f"only the {only} head is left by {'fusing' if nms_free else '--family'}")
    locator, classifier = (head.child(f"one2one_{name}" if nms_free else name) for name in ("cv2", "cv3"))
    strides, classes, bin_count = head_strides(head), head.setting("nc"), head.setting("reg_max")
    bins = tuple(head.child("dfl").child("conv").tensor("weight").flatten().tolist()) if bin_count > 1 else ()
    if bins and len(bins) != bin_count:
        raise InputError(f"tensor {head.name_of('dfl.conv.weight')} has {len(bins)} bins, expected {bin_count}")
    branches = [
        [_branch(locator.child(level), 4 * bin_count), _branch(classifier.child(level), classes)]
        for level in map(str, range(len(strides)))
    ]
    model = describe(YoloNetwork(saved, branches), strides, bins, classes, nms_free)
    guesses = (guessed_size(model.size), *([_HEAD_GUESS] if has_choice else []))
    model = replace(model, assumptions=guesses, channels=input_channels(saved))
    if not saved.is_live:
        return model

    def detect(pixels: Tensor) -> Tensor:
        vars(head.record).update(export=False, xyxy=False, shape=None)
        if "one2one_cv2" in head.children():
            head.record.end2end = nms_free
        table = saved.record.float().eval()(pixels)[0][0]
        return table if nms_free else best_class_rows(table[:4].T, table[4:].T)

    return checked_against_own_code(model, detect, is_stock(saved, head))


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


def _branch(saved: SavedModule, channels: int) -> nn.Module:
    *_, last = saved.children().values()
    output_conv(last, channels)
    return rebuild(saved)
