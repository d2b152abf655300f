"""The usual ways in which a user's pipeline differs from an export, each with the flags that would match it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata
from detbake.models.model import Model
from detbake.models.overrides import Overrides

_IMAGENET = {"divisor": "255", "mean": "0.485,0.456,0.406", "std": "0.229,0.224,0.225"}
_PREPROCESSING = (
    *({"color": color} for color in ("rgb", "bgr")),
    *({"placement": placement} for placement in ("center", "top_left", "stretch")),
    *({"divisor": divisor, "mean": "0", "std": "1"} for divisor in ("255", "1")),
    _IMAGENET,
    {"color": "rgb", **_IMAGENET},
    *({"pad": level} for level in ("0", "114")),
    *({"interpolation": kernel} for kernel in ("linear", "antialiased", "cubic")),
)
_NETWORKS = {"activation": ("silu", "lrelu", "relu", "hardswish"), "head": ("one2one", "one2many")}
_IOU_THRESHOLDS = (0.45, 0.5, 0.6, 0.65, 0.7, 0.3, 0.4)
_SIZES = (128, 192, 256, 320, 416, 512, 640, 800, 960, 1024, 1280)


def alternatives(
    model: Model, metadata: Metadata, reload: Callable[[Mapping[str, str]], Model]
) -> Iterator[tuple[str, Model, Metadata]]:
    """Yield the flags, model and metadata of exports that differ in one respect, the cheapest to try first.

    Args:
        model: The reference as it was exported.
        metadata: The artifact's.
        reload: Loads the checkpoint with further `--set` values.
    """
    nms = metadata.nms
    if nms.rule != "none":
        for iou in (iou for iou in _IOU_THRESHOLDS if iou != nms.iou):
            yield f"--iou {iou:g}", model, replace(metadata, nms=replace(nms, iou=iou))
        for name, flags in (
            ("multi_label", ("--multi-label", "--best-class")),
            ("agnostic", ("--agnostic", "--per-class")),
        ):
            is_on = getattr(nms, name)
            flipped: dict[str, Any] = {name: not is_on}
            yield flags[is_on], model, replace(metadata, nms=replace(nms, **flipped))
    for values in _PREPROCESSING:
        with suppress(InputError):
            # Only the loader knows what a value does: torchvision's mean and std are inside the network.
            if "mean" in values or Overrides(values).take_preprocess(model.preprocess) != model.preprocess:
                yield _flags(values), reload(values), metadata
    open_keys = {guess.key for guess in (*metadata.assumptions, *model.assumptions)} | metadata.overrides.keys()
    for values in ({key: value} for key in _NETWORKS if key in open_keys for value in _NETWORKS[key]):
        with suppress(InputError):
            yield _flags(values), reload(values), metadata
    for size in () if model.fixed_size else _SIZES:
        if (size, size) != metadata.size and size % model.stride == 0:
            yield f"--size {size}", model, replace(metadata, size=(size, size))


def _flags(values: Mapping[str, str]) -> str:
    return " ".join(f"--set {key}={value}" for key, value in values.items())
