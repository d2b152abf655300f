"""YOLOX: no anchors, centre and size, objectness. Its checkpoints hold tensors alone, whose shapes give the model."""

from collections import OrderedDict
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from detbake.core.metadata import Assumption
from detbake.core.spec import NmsSettings, Preprocess
from detbake.models.checkpoint import Checkpoint
from detbake.models.codings import CenterSize
from detbake.models.decode import GridDecoder, unit_anchors
from detbake.models.layers import space_to_depth, spatial_pyramid
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, Model
from detbake.models.scores import OBJECTNESS
from detbake.models.weights import count_members, load_strictly, shape_of

_STRIDES = (8, 16, 32)
_CURRENT = Preprocess(rounding="down", placement="top_left", restore="nominal", color="bgr", divisor=1.0)
_LEGACY = replace(_CURRENT, color="rgb", divisor=255.0, mean=IMAGENET_MEAN, std=IMAGENET_STD)


def is_yolox(checkpoint: Checkpoint) -> bool:
    return any(name.startswith("backbone.backbone.dark2.") for name in checkpoint.tensors)


def load(checkpoint: Checkpoint, legacy: bool) -> Model:
    tensors = checkpoint.tensors
    scale = _Scale(
        width=shape_of(tensors, "backbone.backbone.stem.conv.bn.weight", rank=1)[0],
        depth=max(1, count_members(tensors, "backbone.backbone.dark2.1.m")),
        separable=any(".dconv." in name for name in tensors),
    )
    classes = shape_of(tensors, "head.cls_preds.0.weight")[0]
    with torch.device("meta"):
        network = nn.Sequential(OrderedDict(backbone=_Neck(scale), head=_Head(scale, classes)))
    load_strictly(network, tensors)
    side = 416 if scale.width <= 24 else 640  # nano and tiny
    return replace(describe(network, _STRIDES, classes, legacy), size=(side, side))


def describe(network: nn.Module, strides: tuple[int, ...], classes: int, legacy: bool) -> Model:
    assumption = Assumption("family", "BGR input from 0 to 255, as since YOLOX 0.1.1", "--family yolox-legacy")
    return Model(
        network=network,
        decoder=GridDecoder(strides, unit_anchors(strides), CenterSize(), OBJECTNESS),
        classes=classes,
        preprocess=_LEGACY if legacy else _CURRENT,
        nms=NmsSettings(iou=0.45),
        size=(640, 640),
        stride=32,
        assumptions=() if legacy else (assumption,),
    )


@dataclass(frozen=True)
class _Scale:
    width: int
    """The stem's channels."""
    depth: int
    """The bottlenecks in a short stage."""
    separable: bool

    def conv3x3(self, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        if not self.separable:
            return _conv(inputs, outputs, 3, stride)
        return nn.Sequential(OrderedDict(dconv=_conv(inputs, inputs, 3, stride, inputs), pconv=_conv(inputs, outputs)))


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    # YOLOX sets this epsilon in code, so no checkpoint carries it.
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs, eps=1e-3), act=nn.SiLU()))


class _Stem(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.conv = _conv(12, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(space_to_depth(x))


class _Bottleneck(nn.Module):
    def __init__(self, scale: _Scale, channels: int, residual: bool) -> None:
        super().__init__()
        self.conv1, self.conv2, self.residual = _conv(channels, channels), scale.conv3x3(channels, channels), residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return x + y if self.residual else y


class _CrossStage(nn.Module):
    def __init__(self, scale: _Scale, inputs: int, outputs: int, repeats: int = 1, residual: bool = False) -> None:
        super().__init__()
        half = outputs // 2
        self.conv1, self.conv2, self.conv3 = _conv(inputs, half), _conv(inputs, half), _conv(outputs, outputs)
        self.m = nn.Sequential(*(_Bottleneck(scale, half, residual) for _ in range(repeats * scale.depth)))

    def forward(self, x: Tensor) -> Tensor:
        return self.conv3(torch.cat([self.m(self.conv1(x)), self.conv2(x)], 1))


class _Pooling(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = _conv(channels, channels // 2), _conv(2 * channels, channels)
        self.m = spatial_pyramid()

    def forward(self, x: Tensor) -> Tensor:
        return self.conv2(self.m(self.conv1(x)))


class _Darknet(nn.Module):
    def __init__(self, scale: _Scale) -> None:
        super().__init__()
        c1, c2, c3, c4, c5 = (scale.width << stage for stage in range(5))
        self.stem = _Stem(c1)
        self.dark2 = nn.Sequential(scale.conv3x3(c1, c2, 2), _CrossStage(scale, c2, c2, 1, residual=True))
        self.dark3 = nn.Sequential(scale.conv3x3(c2, c3, 2), _CrossStage(scale, c3, c3, 3, residual=True))
        self.dark4 = nn.Sequential(scale.conv3x3(c3, c4, 2), _CrossStage(scale, c4, c4, 3, residual=True))
        self.dark5 = nn.Sequential(scale.conv3x3(c4, c5, 2), _Pooling(c5), _CrossStage(scale, c5, c5))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.dark3(self.dark2(self.stem(x)))
        middle = self.dark4(fine)
        return fine, middle, self.dark5(middle)


class _Neck(nn.Module):
    def __init__(self, scale: _Scale) -> None:
        super().__init__()
        c3, c4, c5 = (scale.width << stage for stage in (2, 3, 4))
        self.backbone = _Darknet(scale)
        self.upsample = nn.Upsample(scale_factor=2)
        self.lateral_conv0, self.C3_p4 = _conv(c5, c4), _CrossStage(scale, c5, c4)
        self.reduce_conv1, self.C3_p3 = _conv(c4, c3), _CrossStage(scale, c4, c3)
        self.bu_conv2, self.C3_n3 = scale.conv3x3(c3, c3, 2), _CrossStage(scale, c4, c4)
        self.bu_conv1, self.C3_n4 = scale.conv3x3(c4, c4, 2), _CrossStage(scale, c5, c5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine, middle, coarse = self.backbone(x)
        coarse = self.lateral_conv0(coarse)
        middle = self.reduce_conv1(self.C3_p4(torch.cat([self.upsample(coarse), middle], 1)))
        fine = self.C3_p3(torch.cat([self.upsample(middle), fine], 1))
        middle = self.C3_n3(torch.cat([self.bu_conv2(fine), middle], 1))
        return fine, middle, self.C3_n4(torch.cat([self.bu_conv1(middle), coarse], 1))


class _Head(nn.Module):
    def __init__(self, scale: _Scale, classes: int) -> None:
        super().__init__()
        width, levels = 4 * scale.width, range(len(_STRIDES))
        self.stems = nn.ModuleList(_conv(width << level, width) for level in levels)
        self.reg_convs, self.cls_convs = (
            nn.ModuleList(nn.Sequential(scale.conv3x3(width, width), scale.conv3x3(width, width)) for _ in levels)
            for _ in range(2)
        )
        self.reg_preds, self.cls_preds, self.obj_preds = (
            nn.ModuleList(nn.Conv2d(width, outputs, 1) for _ in levels) for outputs in (4, classes, 1)
        )

    def forward(self, features: tuple[Tensor, ...]) -> list[Tensor]:
        maps = []
        for level, feature in enumerate(features):
            shared = self.stems[level](feature)
            located, classified = self.reg_convs[level](shared), self.cls_convs[level](shared)
            maps += [self.reg_preds[level](located), self.cls_preds[level](classified), self.obj_preds[level](located)]
        return maps
