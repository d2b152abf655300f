"""Ultralytics' anchor-free head, in YOLOv3u, v5u, v8, 11 and 26: each side's distance, or a distribution over it."""

from torch import nn

from detbake.core.errors import InputError
from detbake.core.spec import NmsSettings, Preprocess
from detbake.models.checkpoint import Checkpoint
from detbake.models.codings import Distances
from detbake.models.decode import GridDecoder, unit_anchors
from detbake.models.model import NMS_FREE, Model
from detbake.models.saved import SavedModule
from detbake.models.scores import CLASS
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


def has_layers(checkpoint: Checkpoint, kinds: set[str]) -> bool:
    return bool(kinds & layer_kinds(checkpoint))


def has_nms_free_head(checkpoint: Checkpoint) -> bool:
    return is_ultralytics(checkpoint) and any(".one2one_cv2." in name for name in checkpoint.tensors)


def load(checkpoint: Checkpoint, nms_free: bool = False) -> Model:
    """YOLO26 has both heads, unless fusing has removed one."""
    saved, head = detection_head(checkpoint, ("Detect",))
    head.require_only("cv2", "cv3", "dfl", "one2one_cv2", "one2one_cv3")
    locator, classifier = (head.child(f"one2one_{name}" if nms_free else name) for name in ("cv2", "cv3"))
    strides, classes, bin_count = head_strides(head), head.setting("nc"), head.setting("reg_max")
    bins = tuple(head.child("dfl").child("conv").tensor("weight").flatten().tolist()) if bin_count > 1 else ()
    if bins and len(bins) != bin_count:
        raise InputError(f"tensor {head.name_of('dfl.conv.weight')} has {len(bins)} bins, expected {bin_count}")
    branches = [
        [_branch(locator.child(level), 4 * bin_count), _branch(classifier.child(level), classes)]
        for level in map(str, range(len(strides)))
    ]
    return describe(YoloNetwork(saved, branches), strides, bins, classes, nms_free)


def describe(
    network: nn.Module, strides: tuple[int, ...], bins: tuple[float, ...], classes: int, nms_free: bool
) -> Model:
    return Model(
        network=network,
        decoder=GridDecoder(strides, unit_anchors(strides), Distances(0.5, bins), CLASS),
        classes=classes,
        preprocess=Preprocess(),
        nms=NMS_FREE if nms_free else NmsSettings(iou=0.7),
        size=(640, 640),
        stride=input_multiple(strides),
    )


def _branch(saved: SavedModule, channels: int) -> nn.Module:
    *_, last = saved.children().values()
    output_conv(last, channels)
    return rebuild(saved)
