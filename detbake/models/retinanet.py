"""torchvision's RetinaNet (anchors, centre and size) and FCOS (no anchors, distances and centre-ness)."""

import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.fcos import FCOSHead
from torchvision.models.detection.retinanet import RetinaNetHead

from detbake.core.errors import InputError
from detbake.core.spec import NmsSettings, Preprocess
from detbake.models.checkpoint import Checkpoint
from detbake.models.decode import CenterSize, Decoder, Distances, unit_anchors
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, Model
from detbake.models.resnet_fpn import build_backbone
from detbake.models.weights import count_members, load_strictly, shape_of, take_channels

_RETINANET_SIZES = [[int(base * 2 ** (step / 3)) for step in range(3)] for base in (32, 64, 128, 256, 512)]
_RETINANET_RATIOS = [(0.5, 1.0, 2.0)] * 5


class _Network(nn.Module):
    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone: Any = backbone
        self.head: Any = head
        self.mean: Sequence[float] = IMAGENET_MEAN
        self.std: Sequence[float] = IMAGENET_STD

    def forward(self, x: Tensor) -> list[Tensor]:
        # torchvision's models take RGB from 0 to 1 and normalise it themselves.
        x = (x - torch.tensor(self.mean).view(3, 1, 1)) / torch.tensor(self.std).view(3, 1, 1)
        locator, classifier = self.head.regression_head, self.head.classification_head
        maps = []
        for feature in self.backbone(x).values():
            located = locator.conv(feature)
            boxes, classes = locator.bbox_reg(located), classifier.cls_logits(classifier.conv(feature))
            is_fcos = isinstance(self.head, FCOSHead)
            maps += [boxes.relu(), classes, locator.bbox_ctrness(located)] if is_fcos else [boxes, classes]
        return maps


def load(checkpoint: Checkpoint, fcos: bool) -> Model:
    tensors = {_current_name(name, fcos): value for name, value in checkpoint.tensors.items()}
    recorded = _recorded_settings(checkpoint)
    count = max(1, shape_of(tensors, "head.regression_head.bbox_reg.weight")[0] // 4)
    classes = max(1, shape_of(tensors, "head.classification_head.cls_logits.weight")[0] // count)
    with torch.device("meta"):
        backbone = build_backbone(tensors)
        network = _Network(backbone, _build_head(tensors, backbone.out_channels, count, classes, fcos))
    load_strictly(network, tensors)
    _apply_recorded_layers(network, checkpoint)
    locator, classifier = network.head.regression_head, network.head.classification_head
    locator.bbox_reg = take_channels(locator.bbox_reg, count)
    classifier.cls_logits = take_channels(classifier.cls_logits, count)
    network.mean, network.std = recorded.get("image_mean", IMAGENET_MEAN), recorded.get("image_std", IMAGENET_STD)

    strides = (4, 8, 16, 32, 64, 128)[-len(backbone.fpn.inner_blocks) - 2 :]
    anchors = unit_anchors(strides) if fcos and "sizes" not in recorded else _anchors(recorded)
    if len(anchors) != len(strides) or len(anchors[0]) != count:
        raise InputError(
            f"head.regression_head.bbox_reg has {count} anchors on {len(strides)} levels, which is not torchvision's "
            "default, and a state dict does not record their sizes; save the whole model with torch.save(model, path)"
        )
    # torchvision pads with zeros after normalising; the mean colour is the nearest that bytes come to it.
    red, green, blue = (round(255 * value) for value in network.mean)
    short, long = recorded.get("min_size", (800,))[-1], recorded.get("max_size", 1333)
    assumption = "torchvision's default anchors and normalisation, which a state dict does not record"
    return Model(
        network=network,
        decoder=Decoder(
            strides,
            anchors,
            coding=Distances(0.0) if fcos else CenterSize(max_growth=1000 / 16),
            score_rule="geometric_mean" if fcos else "class",
            pairs_per_level=recorded.get("topk_candidates", 1000),
            clip=True,
        ),
        classes=classes,
        preprocess=Preprocess(rounding="down", placement="top_left", pad=(red, green, blue)),
        nms=NmsSettings(iou=recorded.get("nms_thresh", 0.6 if fcos else 0.5), multi_label=True),
        size=(min(short, long), long),
        stride=32,
        assumptions=() if recorded else (assumption,),
    )


def _current_name(name: str, fcos: bool) -> str:
    """Published weights use the names from before torchvision 0.13 wrapped each convolution in a Sequential."""
    name = re.sub(r"(fpn\.(?:inner|layer)_blocks\.\d+)\.(weight|bias)$", r"\1.0.\2", name)
    return name if fcos else re.sub(r"_head\.conv\.(\d)\.(?=[wb])", lambda m: f"_head.conv.{int(m[1]) // 2}.0.", name)


def _build_head(tensors: dict[str, Tensor], channels: int, anchors: int, classes: int, fcos: bool) -> nn.Module:
    if fcos:
        depth = (count_members(tensors, "head.classification_head.conv") + 2) // 3  # convolution, norm, ReLU
        return FCOSHead(channels, anchors, classes, depth)
    is_normalised = any(name.startswith("head.classification_head.conv.0.1.") for name in tensors)
    return RetinaNetHead(channels, anchors, classes, partial(nn.GroupNorm, 32) if is_normalised else None)


def _recorded_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a pickled model knows and a state dict does not."""
    if checkpoint.module is None:
        return {}
    owners = (checkpoint.module, checkpoint.module.child("transform"), checkpoint.module.child("anchor_generator"))
    return {name: value for owner in owners for name, value in vars(owner.record).items()}


def _apply_recorded_layers(network: nn.Module, checkpoint: Checkpoint) -> None:
    """Take a pickled model's norm settings, and refuse layers that tensor shapes could not have told us of."""
    layers = dict(network.named_modules())
    for saved in checkpoint.module.walk() if checkpoint.module else ():
        layer = layers.get(saved.path)
        if not saved.home.startswith(("torch.", "torchvision.")):
            raise InputError(f"unknown layer {saved}")
        for setting in ("eps", "num_groups"):
            if hasattr(layer, setting):
                setattr(layer, setting, saved.setting(setting))
        if isinstance(layer, nn.Conv2d) and (saved.get("stride"), saved.get("dilation")) != (layer.stride, (1, 1)):
            raise InputError(f"layer {saved} has a stride or dilation that is not ResNet's usual one")


def _anchors(recorded: dict[str, Any]) -> tuple[tuple[tuple[float, float], ...], ...]:
    generator = AnchorGenerator(
        recorded.get("sizes", _RETINANET_SIZES), recorded.get("aspect_ratios", _RETINANET_RATIOS)
    )
    return tuple(tuple((x2 - x1, y2 - y1) for x1, y1, x2, y2 in level.tolist()) for level in generator.cell_anchors)
