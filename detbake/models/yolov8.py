"""YOLOv8 and YOLO11: no anchors, and a distribution over each side's distance."""

from torch import nn

from detbake.core.errors import InputError
from detbake.core.spec import NmsSettings, Preprocess
from detbake.models.checkpoint import Checkpoint
from detbake.models.decode import Decoder, Distances, unit_anchors
from detbake.models.model import Model
from detbake.models.saved import SavedModule
from detbake.models.yolo_blocks import rebuild
from detbake.models.yolo_network import (
    YoloNetwork,
    detection_head,
    head_strides,
    input_multiple,
    layer_kinds,
    output_conv,
)


def is_ultralytics(checkpoint: Checkpoint) -> bool:
    return bool(layer_kinds(checkpoint) and checkpoint.module and checkpoint.module.home.startswith("ultralytics"))


def has_v11_layers(checkpoint: Checkpoint) -> bool:
    return "C3k2" in layer_kinds(checkpoint)


def load(checkpoint: Checkpoint) -> Model:
    saved, head = detection_head(checkpoint, ("Detect",))
    if "one2one_cv2" in head.children():
        raise InputError(f"layer {head} is an NMS-free head, as in YOLO26, which detbake does not read")
    head.require_only("cv2", "cv3", "dfl")
    strides, classes, bin_count = head_strides(head), head.setting("nc"), head.setting("reg_max")
    bins = tuple(head.child("dfl").child("conv").tensor("weight").flatten().tolist()) if bin_count > 1 else ()
    if bins and len(bins) != bin_count:
        raise InputError(f"tensor {head.name_of('dfl.conv.weight')} has {len(bins)} bins, expected {bin_count}")
    branches = [
        [_branch(head.child("cv2").child(level), 4 * bin_count), _branch(head.child("cv3").child(level), classes)]
        for level in map(str, range(len(strides)))
    ]
    return Model(
        network=YoloNetwork(saved, branches),
        decoder=Decoder(strides, unit_anchors(strides), Distances(0.5, bins), "class"),
        classes=classes,
        preprocess=Preprocess(),
        nms=NmsSettings(iou=0.7),
        size=(640, 640),
        stride=input_multiple(strides),
    )


def _branch(saved: SavedModule, channels: int) -> nn.Module:
    *_, last = saved.children().values()
    output_conv(last, channels)
    return rebuild(saved)
