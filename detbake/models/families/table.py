"""The table of families that come as PyTorch or Paddle checkpoints: how each is recognised and loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from detbake.core.errors import InputError
from detbake.models.families import centernet, fcos_original
from detbake.models.families.paddle import ppyolo, ppyoloe
from detbake.models.families.torchvision import retinanet, ssd
from detbake.models.families.yolo import yolov5, yolov8
from detbake.models.families.yolo.network import is_ultralytics
from detbake.models.families.yolox import loader as yolox
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.model import Model


@dataclass(frozen=True)
class Family:
    can_read: Callable[[Checkpoint], bool]
    load: Callable[[Checkpoint], Model]
    is_marked: Callable[[Checkpoint], bool] = lambda checkpoint: True
    """Tells this family from a later entry that reads the same files."""


FAMILIES = {
    "yolov7": Family(yolov5.is_v5_or_v7, partial(yolov5.load, v7=True), yolov5.has_v7_layers),
    "yolov5": Family(yolov5.is_v5_or_v7, partial(yolov5.load, v7=False)),
    "yolo26": Family(yolov8.has_nms_free_head, partial(yolov8.load, nms_free=True)),
    "yolo11": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"C3k2"})),
    "yolov8": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"C2f", "C2", "C3Ghost"})),
    "yolov5u": Family(is_ultralytics, yolov8.load, partial(yolov8.has_layers, kinds={"C3"})),
    "yolov3u": Family(is_ultralytics, yolov8.load),
    "yolox-legacy": Family(yolox.is_yolox, partial(yolox.load, legacy=True), yolox.is_legacy),
    "yolox": Family(yolox.is_yolox, partial(yolox.load, legacy=False)),
    "fcos": Family(retinanet.is_retinanet_or_fcos, partial(retinanet.load, fcos=True), retinanet.has_centerness),
    "retinanet": Family(retinanet.is_retinanet_or_fcos, partial(retinanet.load, fcos=False)),
    "ssd": Family(ssd.is_ssd, partial(ssd.load, lite=False)),
    "ssdlite": Family(ssd.is_ssdlite, partial(ssd.load, lite=True)),
    "fcos-improved": Family(
        fcos_original.is_original_fcos, partial(fcos_original.load, improved=True), fcos_original.is_improved
    ),
    "fcos-original": Family(fcos_original.is_original_fcos, partial(fcos_original.load, improved=False)),
    "centernet": Family(centernet.is_centernet, partial(centernet.load, pascal=False)),
    "centernet-pascal": Family(centernet.is_centernet, partial(centernet.load, pascal=True)),
    "ppyoloe-plus": Family(ppyoloe.is_ppyoloe, partial(ppyoloe.load, plus=True), ppyoloe.is_plus),
    "ppyoloe": Family(ppyoloe.is_ppyoloe, partial(ppyoloe.load, plus=False)),
    "ppyolo": Family(ppyolo.is_ppyolo, partial(ppyolo.load, v2=False)),
    "ppyolov2": Family(ppyolo.is_ppyolov2, partial(ppyolo.load, v2=True)),
}


def choose_family(checkpoint: Checkpoint, requested: str | None) -> str:
    if requested in FAMILIES and FAMILIES[requested].can_read(checkpoint):
        return requested
    found = next((name for name, f in FAMILIES.items() if f.can_read(checkpoint) and f.is_marked(checkpoint)), None)
    if found is None:
        raise InputError(_why_unrecognised(checkpoint))
    if requested is not None:
        raise InputError(f"it holds a {found} model, not {requested}; leave out --family")
    return found


def _why_unrecognised(checkpoint: Checkpoint) -> str:
    first = next(iter(checkpoint.tensors), "none")
    if checkpoint.module is None and first.startswith("model.0."):
        return "it holds a YOLO state dict, which records no architecture; use the .pt file that training wrote"
    if checkpoint.has("roi_heads"):
        return "it holds a two-stage detector, such as Faster or Mask R-CNN; detbake exports one-stage detectors only"
    held = str(checkpoint.module) if checkpoint.module else f"a state dict that starts with {first}"
    return (
        f"{held} is none of the detectors that detbake reads ({', '.join(sorted(FAMILIES))}); "
        "describe a model of your own with detbake.CustomModel"
    )
