"""The layer list that the pickled YOLOs share: each layer names the earlier ones that feed it."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import YOLO_CLASSES, require_upstream
from detbake.models.formats.saved import TRUST_ADVICE, SavedModule
from detbake.models.heads.field_codings import Masks
from detbake.models.layers.yolo_blocks import rebuild
from detbake.models.own_code import CUSTOM_ADVICE


class YoloNetwork(nn.Module):
    """A pickled layer list without its decode.

    Args:
        saved: The pickled model.
        branches: For each level, the modules that turn its features into its maps.
        prototypes: The head's layer that makes mask prototypes, which are returned last.
        trunks: For each level, a module that all its branches start with.
        rebuild_layer: Makes the module of each layer before the head.
    """

    def __init__(
        self,
        saved: SavedModule,
        branches: Sequence[Sequence[nn.Module]],
        prototypes: SavedModule | None = None,
        trunks: Sequence[nn.Module] = (),
        rebuild_layer: Callable[[SavedModule], nn.Module] = rebuild,
    ) -> None:
        super().__init__()
        layers = saved.child("model")
        *body, head = (layers.child(str(index)) for index in range(len(layers.children())))
        self.model = nn.ModuleList(rebuild_layer(layer) for layer in body)
        self.sources = [layer.setting("f") for layer in body]
        self.taps = head.setting("f")[: len(branches)]  # any beyond feed heads that only serve training
        self.head = nn.ModuleList(nn.ModuleList(level) for level in branches)
        self.trunks = nn.ModuleList(trunks or [nn.Identity() for _ in branches])
        self.proto = None if prototypes is None else rebuild(prototypes)
        self.proto_takes_all = prototypes is not None and "feat_refine" in prototypes.children()

    def forward(self, x: Tensor) -> list[Tensor]:
        """Every level's maps, and then any prototypes."""
        outputs: list[Tensor] = []
        for layer, source in zip(self.model, self.sources, strict=True):
            earlier = outputs or [x]
            outputs.append(layer(earlier[source] if isinstance(source, int) else [earlier[i] for i in source]))
        features = [trunk(outputs[tap]) for tap, trunk in zip(self.taps, self.trunks, strict=True)]
        maps = [branch(own) for own, level in zip(features, self.head, strict=True) for branch in level.children()]
        return maps if self.proto is None else [*maps, self.proto(features if self.proto_takes_all else features[0])]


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


def detection_head(checkpoint: Checkpoint, kinds: Collection[str]) -> tuple[SavedModule, SavedModule, str]:
    """The pickled model, its last layer, and which of `kinds` that is or, if it is trusted, derives from."""
    assert checkpoint.module is not None
    *_, head = checkpoint.module.child("model").children().values()
    lineage = [kind.__name__ for kind in type(head.record).__mro__]
    if "Classify" in lineage:
        raise InputError(f"layer {head} is a classification head, and detbake exports detectors only")
    if not set(lineage) & set(kinds):
        trust = "" if head.is_live else f". For a subclass of Detect: {TRUST_ADVICE}"
        raise InputError(f"unknown head {head}; {CUSTOM_ADVICE}{trust}")
    return checkpoint.module, head, next(kind for kind in lineage if kind in kinds)


def mask_coding(head: SavedModule) -> Masks:
    """The prototypes of a segmentation head are twice as fine as its first level."""
    return Masks(head.setting("nm"), head_strides(head)[0] // 2)


def require_known_code(saved: SavedModule) -> None:
    """Unless the file is trusted, our forward passes take the place of its own, so it must hold upstream's classes."""
    if not saved.is_live:
        require_upstream([saved, *saved.child("model").walk()], YOLO_CLASSES)
        saved.require_only("model", "criterion", "stride", "class_weights", "clip_model", "txt_feats", "pe")


def is_stock(saved: SavedModule, head: SavedModule) -> bool:
    """Whether the parts that detbake replaces even in a trusted model, its wiring and its decode, are upstream's."""
    try:
        require_upstream([saved, *head.walk()], YOLO_CLASSES)
    except InputError:
        return False
    return True


def input_channels(saved: SavedModule) -> int:
    """How many channels the first layer takes: 1 or 3."""
    config = saved.get("yaml") or {}
    channels = config.get("channels", config.get("ch", 3))
    first = saved.child("model").child("0")
    if first.kind == "Conv":  # which may have been replaced without a change to the config
        channels = first.child("conv").setting("in_channels")
    if channels not in (1, 3):
        raise InputError(f"it takes images of {channels} channels, and detbake's are RGB or grey")
    return int(channels)


def head_strides(head: SavedModule) -> tuple[int, ...]:
    """Each level's stride, as the head records it."""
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
