"""The layer list that YOLOv5, v7, v8 and 11 share: each layer names the earlier ones that feed it."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import YOLO_CLASSES, require_upstream
from detbake.models.formats.saved import TRUST_ADVICE, SavedModule
from detbake.models.layers.yolo_blocks import rebuild
from detbake.models.own_code import CUSTOM_ADVICE

_OTHER_TASKS = {"Segment": "segmentation", "Pose|Keypoint": "pose", "OBB": "rotated-box", "Classify": "classification"}
_BOXES_ONLY = "detbake exports box detectors only. To export its boxes alone, describe them with detbake.CustomModel"


class YoloNetwork(nn.Module):
    def __init__(self, saved: SavedModule, branches: Sequence[Sequence[nn.Module]]) -> None:
        """`branches` holds, for each level, the modules that turn its features into its maps."""
        super().__init__()
        layers = saved.child("model")
        *body, head = (layers.child(str(index)) for index in range(len(layers.children())))
        self.model = nn.ModuleList(rebuild(layer) for layer in body)
        self.sources = [layer.setting("f") for layer in body]
        self.taps = head.setting("f")[: len(branches)]  # any beyond feed heads that only serve training
        self.head = nn.ModuleList(nn.ModuleList(level) for level in branches)

    def forward(self, x: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        for layer, source in zip(self.model, self.sources, strict=True):
            earlier = outputs or [x]
            outputs.append(layer(earlier[source] if isinstance(source, int) else [earlier[i] for i in source]))
        levels = zip(self.taps, self.head, strict=True)
        return [branch(outputs[tap]) for tap, level in levels for branch in level.children()]


def layer_kinds(checkpoint: Checkpoint) -> set[str]:
    """The class names in a pickled YOLO layer list; none for any other checkpoint."""
    layers = checkpoint.module.children().get("model") if checkpoint.module else None
    if layers is None or not any(layer.get("f") is not None for layer in layers.children().values()):
        return set()
    return {layer.kind for layer in layers.walk()}


def is_ultralytics(checkpoint: Checkpoint) -> bool:
    """Whether it holds a layer list from the Ultralytics package, or from a fork that keeps its head."""
    if checkpoint.module is None or not layer_kinds(checkpoint):
        return False
    *_, head = checkpoint.module.child("model").children().values()
    return checkpoint.module.home.startswith("ultralytics") or head.get("reg_max") is not None


def detection_head(checkpoint: Checkpoint, kinds: Sequence[str]) -> tuple[SavedModule, SavedModule]:
    """The pickled model and its last layer, which must be one of `kinds` or, if it is trusted, derive from one."""
    assert checkpoint.module is not None
    *_, head = checkpoint.module.child("model").children().values()
    lineage = [kind.__name__ for kind in type(head.record).__mro__]
    for pattern, task in _OTHER_TASKS.items():
        if re.search(pattern, " ".join(lineage)):
            raise InputError(f"layer {head} is a {task} head; {_BOXES_ONLY}")
    if not set(lineage) & set(kinds):
        trust = "" if head.is_live else f". For a subclass of Detect: {TRUST_ADVICE}"
        raise InputError(f"unknown head {head}; {CUSTOM_ADVICE}{trust}")
    return checkpoint.module, head


def require_no_extra_values(head: SavedModule, expected: int) -> None:
    """Forks keep the name Detect for heads that predict more than a box and its scores."""
    if (extra := head.get("no", expected) - expected) > 0:
        raise InputError(
            f"layer {head} predicts {extra} more values for each box than a detector does, as a head for landmarks "
            f"(keypoints), masks or angles would; {_BOXES_ONLY}"
        )


def require_known_code(saved: SavedModule) -> None:
    """Unless the file is trusted, our forward passes take the place of its own, so it must hold upstream's classes."""
    if not saved.is_live:
        require_upstream([saved, *saved.child("model").walk()], YOLO_CLASSES)
        saved.require_only("model", "criterion", "stride", "class_weights")


def is_stock(saved: SavedModule, head: SavedModule) -> bool:
    """Whether the parts that detbake replaces even in a trusted model, its wiring and its decode, are upstream's."""
    try:
        require_upstream([saved, *head.walk()], YOLO_CLASSES)
    except InputError:
        return False
    return True


def input_channels(saved: SavedModule) -> int:
    config = saved.get("yaml") or {}
    channels = config.get("channels", config.get("ch", 3))
    first = saved.child("model").child("0")
    if first.kind == "Conv":  # which may have been replaced without a change to the config
        channels = first.child("conv").setting("in_channels")
    if channels not in (1, 3):
        raise InputError(f"it takes images of {channels} channels, and detbake's are RGB or grey")
    return int(channels)


def head_strides(head: SavedModule) -> tuple[int, ...]:
    stride = head.tensors().get("stride", head.get("stride"))
    if stride is None:
        raise InputError(f"tensor {head.name_of('stride')} is missing")
    return tuple(int(value) for value in torch.as_tensor(stride).tolist())


def input_multiple(strides: Sequence[int]) -> int:
    """Backbones go down to stride 32 even where the heads stop short of it."""
    return max(32, *strides)


def output_conv(saved: SavedModule, channels: int) -> nn.Conv2d:
    """A head's last convolution, which must give `channels` maps and have a bias."""
    conv = rebuild(saved)
    saved.tensor("bias")
    if not isinstance(conv, nn.Conv2d):
        raise InputError(f"layer {saved} should be a convolution")
    if conv.out_channels != channels:
        shape = list(conv.weight.shape)
        raise InputError(f"tensor {saved.name_of('weight')} has shape {shape}, expected {channels} output channels")
    return conv
