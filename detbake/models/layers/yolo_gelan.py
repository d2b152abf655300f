"""The convolutional blocks that YOLOv9 (GELAN) and YOLOv10 added, as Ultralytics builds them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detbake.models.layers.blocks import chain
from detbake.models.layers.recipe import Recipe, halves, in_sequence, residual


def _elan(block: Any, x: Tensor) -> Tensor:
    passed, worked = halves(block.cv1(x))
    return block.cv4(torch.cat([passed, *chain(worked, [block.cv2, block.cv3])], 1))


def _spp_elan(block: Any, x: Tensor) -> Tensor:
    return block.cv5(torch.cat(chain(block.cv1(x), [block.cv2, block.cv3, block.cv4]), 1))


def _blurred(x: Tensor) -> Tensor:
    return functional.avg_pool2d(x, 2, stride=1)


def _average_conv(block: Any, x: Tensor) -> Tensor:
    return block.cv1(_blurred(x))


def _average_down(block: Any, x: Tensor) -> Tensor:
    convolved, pooled = halves(_blurred(x))
    return torch.cat([block.cv1(convolved), block.cv2(functional.max_pool2d(pooled, 3, stride=2, padding=1))], 1)


def _route_out(block: Any, x: Tensor) -> list[Tensor]:
    """One map for each level of the second backbone."""
    return list(block.conv(x).split(list(block.c2s), 1))


def _route_in(block: Any, inputs: list[Any]) -> Tensor:
    """The last input, plus this level's map from each of the others, enlarged to its size."""
    *routes, total = inputs
    for maps, index in zip(routes, block.idx, strict=False):
        factor = int(total.shape[2]) // int(maps[index].shape[2])
        total = total + (functional.interpolate(maps[index], scale_factor=float(factor)) if factor > 1 else maps[index])
    return total


def _parallel_convs(block: Any, x: Tensor) -> Tensor:
    """The activated sum of whichever branches fusing has left."""
    first, *others = (branch(x) for name, branch in block.named_children() if name != "act")
    return block.act(sum(others, first))


def _inverted_bottleneck(block: Any, x: Tensor) -> Tensor:
    return residual(block, x, block.cv1(x))


REPCONV = Recipe(_parallel_convs, "conv1 conv2 act", optional_parts="bn")
"""Ultralytics' RepConv, whose parts have other names than YOLOv7's."""
FUSED_REPCONV = in_sequence("conv act")
GELAN_RECIPES = {
    **dict.fromkeys(("RepNCSPELAN4", "ELAN1"), Recipe(_elan, "cv1 cv2 cv3 cv4")),
    "AConv": Recipe(_average_conv, "cv1"),
    "ADown": Recipe(_average_down, "cv1 cv2"),
    "CBFuse": Recipe(_route_in, settings="idx"),
    "CBLinear": Recipe(_route_out, "conv", settings="c2s"),
    "CIB": Recipe(_inverted_bottleneck, "cv1", settings="add"),
    "RepVGGDW": Recipe(_parallel_convs, "conv act", optional_parts="conv1"),
    "SCDown": in_sequence("cv1 cv2"),
    "SPPELAN": Recipe(_spp_elan, "cv1 cv2 cv3 cv4 cv5"),
    "Silence": in_sequence(""),
}
