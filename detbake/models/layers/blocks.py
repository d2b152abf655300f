"""Layers that several families share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detbake.models.layers.deformable import deformable_conv


class Wired(nn.Module):
    """Named parts, and a function `wiring(parts, x)` that connects them."""

    def __init__(self, wiring: Callable[..., Any], **parts: Any) -> None:
        super().__init__()
        self.wiring = wiring
        for name, part in parts.items():
            are_layers = isinstance(part, list) and not any(isinstance(item, int) for item in part)
            setattr(self, name, nn.ModuleList(part) if are_layers else part)

    def forward(self, *inputs: Any) -> Any:
        """See the class."""
        return self.wiring(self, *inputs)


def chain(x: Tensor, steps: Iterable[nn.Module]) -> list[Tensor]:
    """The input and every step's output."""
    results = [x]
    for step in steps:
        results.append(step(results[-1]))
    return results


def space_to_depth(x: Tensor) -> Tensor:
    """Halve both sides by stacking each 2x2 patch: top left, bottom left, top right, bottom right."""
    return torch.cat([x[..., row::2, column::2] for column in (0, 1) for row in (0, 1)], 1)


def from_grey(network: nn.Module) -> nn.Module:
    """Let a network of one channel take RGB, which is weighed as OpenCV, Pillow and torchvision do (ITU-R BT.601)."""
    grey = nn.Conv2d(3, 1, 1, bias=False)
    grey.weight = nn.Parameter(torch.tensor([0.299, 0.587, 0.114]).view(1, 3, 1, 1))
    return Wired(lambda m, x: m.model(m.grey(x)), grey=grey, model=network)


def pooling_pyramid(x: Tensor, pools: Iterable[nn.Module]) -> Tensor:
    """The input and each pool's output, joined by channel."""
    return torch.cat([x, *(pool(x) for pool in pools)], 1)


def spatial_pyramid() -> nn.Module:
    """The input beside its maxima over 5, 9 and 13 pixels."""
    pools = [nn.MaxPool2d(kernel, 1, kernel // 2) for kernel in (5, 9, 13)]
    return Wired(lambda m, x: pooling_pyramid(x, m.pools), pools=pools)


def doubled(x: Tensor) -> Tensor:
    """Twice the height and width, by repeating pixels."""
    return functional.interpolate(x, scale_factor=2.0)


class DeformableConv(nn.Module):
    """Modulated deformable convolution in standard operators: sample each tap where its offset says, then mix."""

    def __init__(self, offsets: nn.Conv2d, conv: nn.Conv2d) -> None:
        """`offsets` gives a y, x pair for each of `conv`'s taps, and then a logit for each."""
        super().__init__()
        self.offsets, self.conv = offsets, conv

    def forward(self, x: Tensor) -> Tensor:
        """See the class."""
        taps, field, conv = self.conv.kernel_size[0] ** 2, self.offsets(x), self.conv
        offsets, mask, padding = field[:, : 2 * taps], field[:, 2 * taps :].sigmoid(), [conv.kernel_size[0] // 2] * 2
        return deformable_conv(x, offsets, mask, conv.weight, conv.bias, conv.stride, padding)
