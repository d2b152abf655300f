"""The table of families: how each is recognised and loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from detbake.core.errors import InputError
from detbake.models import yolov5, yolov8, yolox
from detbake.models.checkpoint import Checkpoint
from detbake.models.model import Model


@dataclass(frozen=True)
class Family:
    can_read: Callable[[Checkpoint], bool]
    load: Callable[[Checkpoint], Model]
    is_marked: Callable[[Checkpoint], bool] = lambda checkpoint: True
    """Tells this family from a later entry that reads the same files."""


def _is_torchvision(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("head.classification_head.cls_logits.") for name in checkpoint.tensors)


def _has_centerness(checkpoint: Checkpoint) -> bool:
    return any(".bbox_ctrness." in name for name in checkpoint.tensors)


def _load_torchvision(checkpoint: Checkpoint, fcos: bool) -> Model:
    from detbake.models import retinanet  # importing torchvision takes a second that other families need not spend

    return retinanet.load(checkpoint, fcos)


FAMILIES = {
    "yolov7": Family(yolov5.is_v5_or_v7, partial(yolov5.load, v7=True), yolov5.has_v7_layers),
    "yolov5": Family(yolov5.is_v5_or_v7, partial(yolov5.load, v7=False)),
    "yolo11": Family(yolov8.is_ultralytics, yolov8.load, yolov8.has_v11_layers),
    "yolov8": Family(yolov8.is_ultralytics, yolov8.load),
    "yolox": Family(yolox.is_yolox, partial(yolox.load, legacy=False)),
    "yolox-legacy": Family(yolox.is_yolox, partial(yolox.load, legacy=True)),
    "fcos": Family(_is_torchvision, partial(_load_torchvision, fcos=True), _has_centerness),
    "retinanet": Family(_is_torchvision, partial(_load_torchvision, fcos=False)),
}


def choose_family(checkpoint: Checkpoint, requested: str | None) -> str:
    if requested is not None and requested not in FAMILIES:
        raise InputError(f"unknown family {requested!r}; choose from {', '.join(sorted(FAMILIES))}")
    found = next((name for name, f in FAMILIES.items() if f.can_read(checkpoint) and f.is_marked(checkpoint)), None)
    if found is None:
        raise InputError(_why_unrecognised(checkpoint))
    if requested is not None and not FAMILIES[requested].can_read(checkpoint):
        raise InputError(f"it holds a {found} model, not {requested}; leave out --family")
    return requested or found


def _why_unrecognised(checkpoint: Checkpoint) -> str:
    first = next(iter(checkpoint.tensors), "none")
    if checkpoint.module is None and first.startswith("model.0."):
        return "it holds a YOLO state dict, which records no architecture; use the .pt file that training wrote"
    held = str(checkpoint.module) if checkpoint.module else f"a state dict that starts with {first}"
    return f"{held} is none of the detectors that detbake reads ({', '.join(sorted(FAMILIES))})"
