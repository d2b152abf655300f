"""YOLOX's layers, under upstream's names."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detbake.models.layers.blocks import space_to_depth, spatial_pyramid

STRIDES = (8, 16, 32)
EPS = 1e-3
"""YOLOX sets this epsilon in code, so no state dict carries it."""


@dataclass(frozen=True)
class Scale:
    """The widths and depths that tell YOLOX's sizes apart."""

    width: int
    """The stem's channels."""
    depth: int
    """The bottlenecks in a short stage."""
    separable: bool
    channels: int
    """Of the image."""

    def conv3x3(self, inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        """A 3x3 convolution block, which is depthwise separable in the nano size."""
        if not self.separable:
            return _conv(inputs, outputs, 3, stride)
        return nn.Sequential(OrderedDict(dconv=_conv(inputs, inputs, 3, stride, inputs), pconv=_conv(inputs, outputs)))


def _conv(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(outputs, eps=EPS), act=nn.SiLU()))


class _Stem(nn.Module):
    def __init__(self, channels: int, outputs: int) -> None:
        super().__init__()
        self.conv = _conv(4 * channels, outputs, 3)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(space_to_depth(x))


class _Bottleneck(nn.Module):
    def __init__(self, scale: Scale, channels: int, residual: bool) -> None:
        super().__init__()
        self.conv1, self.conv2, self.residual = _conv(channels, channels), scale.conv3x3(channels, channels), residual

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return x + y if self.residual else y


class _CrossStage(nn.Module):
    def __init__(self, scale: Scale, inputs: int, outputs: int, repeats: int = 1, residual: bool = False) -> None:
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
    def __init__(self, scale: Scale) -> None:
        super().__init__()
        c1, c2, c3, c4, c5 = (scale.width << stage for stage in range(5))
        self.stem = _Stem(scale.channels, c1)
        self.dark2 = nn.Sequential(scale.conv3x3(c1, c2, 2), _CrossStage(scale, c2, c2, 1, residual=True))
        self.dark3 = nn.Sequential(scale.conv3x3(c2, c3, 2), _CrossStage(scale, c3, c3, 3, residual=True))
        self.dark4 = nn.Sequential(scale.conv3x3(c3, c4, 2), _CrossStage(scale, c4, c4, 3, residual=True))
        self.dark5 = nn.Sequential(scale.conv3x3(c4, c5, 2), _Pooling(c5), _CrossStage(scale, c5, c5))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        fine = self.dark3(self.dark2(self.stem(x)))
        middle = self.dark4(fine)
        return fine, middle, self.dark5(middle)


class Neck(nn.Module):
    """The backbone, and the path-aggregation network after it."""

    def __init__(self, scale: Scale) -> None:
        super().__init__()
        c3, c4, c5 = (scale.width << stage for stage in (2, 3, 4))
        self.backbone = _Darknet(scale)
        self.upsample = nn.Upsample(scale_factor=2)
        self.lateral_conv0, self.C3_p4 = _conv(c5, c4), _CrossStage(scale, c5, c4)
        self.reduce_conv1, self.C3_p3 = _conv(c4, c3), _CrossStage(scale, c4, c3)
        self.bu_conv2, self.C3_n3 = scale.conv3x3(c3, c3, 2), _CrossStage(scale, c4, c4)
        self.bu_conv1, self.C3_n4 = scale.conv3x3(c4, c4, 2), _CrossStage(scale, c5, c5)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The features of the three levels, finest first."""
        fine, middle, coarse = self.backbone(x)
        coarse = self.lateral_conv0(coarse)
        middle = self.reduce_conv1(self.C3_p4(torch.cat([self.upsample(coarse), middle], 1)))
        fine = self.C3_p3(torch.cat([self.upsample(middle), fine], 1))
        middle = self.C3_n3(torch.cat([self.bu_conv2(fine), middle], 1))
        return fine, middle, self.C3_n4(torch.cat([self.bu_conv1(middle), coarse], 1))


class Head(nn.Module):
    """The decoupled head, with separate branches for boxes and classes."""

    def __init__(self, scale: Scale, classes: int) -> None:
        super().__init__()
        width, levels = 4 * scale.width, range(len(STRIDES))
        self.stems = nn.ModuleList(_conv(width << level, width) for level in levels)
        self.reg_convs, self.cls_convs = (
            nn.ModuleList(nn.Sequential(scale.conv3x3(width, width), scale.conv3x3(width, width)) for _ in levels)
            for _ in range(2)
        )
        self.reg_preds, self.cls_preds, self.obj_preds = (
            nn.ModuleList(nn.Conv2d(width, outputs, 1) for _ in levels) for outputs in (4, classes, 1)
        )

    def forward(self, features: tuple[Tensor, ...]) -> list[Tensor]:
        """Each level's box, class and objectness maps."""
        maps = []
        for level, feature in enumerate(features):
            shared = self.stems[level](feature)
            located, classified = self.reg_convs[level](shared), self.cls_convs[level](shared)
            maps += [self.reg_preds[level](located), self.cls_preds[level](classified), self.obj_preds[level](located)]
        return maps
