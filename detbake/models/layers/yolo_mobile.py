"""The light backbones of two families of YOLOv5 forks: YOLOv5-Lite, and YOLOv5-face with its kin for number plates."""

from typing import Any

import torch
from torch import Tensor

from detbake.models.layers.recipe import Recipe, halves, in_sequence


def _shuffle_unit(block: Any, x: Tensor) -> Tensor:
    """ShuffleNetV2's unit. Its two halves are interleaved channel by channel."""
    passed, worked = halves(x) if block.stride == 1 else (block.branch1(x), x)
    worked = block.branch2(worked)
    return torch.stack([passed, worked], 2).reshape(-1, 2 * int(worked.shape[1]), *worked.shape[2:])


def _pelee_stem(block: Any, x: Tensor) -> Tensor:
    x = block.stem_1(x)
    return block.stem_3(torch.cat([block.stem_2b(block.stem_2a(x)), block.stem_2p(x)], 1))


def _blaze_block(block: Any, x: Tensor) -> Tensor:
    return block.relu(block.branch1(x) + (x if block.shortcut is None else block.shortcut(x)))


def _separable_conv(block: Any, x: Tensor) -> Tensor:
    for conv, norm in ((block.conv1, block.bn1), (block.conv2, block.bn2)):
        x = norm(conv(x)).relu()
    return x


def _weighted_sum(block: Any, inputs: list[Tensor]) -> Tensor:
    first, second = inputs
    return first + (second if block.a == 1 else second * block.a)


_SHUFFLE_UNIT = Recipe(_shuffle_unit, "branch2", optional_parts="branch1", settings="stride")
MOBILE_RECIPES = {
    **dict.fromkeys(("Shuffle_Block", "ShuffleV2Block"), _SHUFFLE_UNIT),
    **dict.fromkeys(("BlazeBlock", "DoubleBlazeBlock"), Recipe(_blaze_block, "branch1 relu", "shortcut")),
    "ADD": Recipe(_weighted_sum, settings="a"),
    "DWConvblock": Recipe(_separable_conv, "conv1 bn1 conv2 bn2"),
    "StemBlock": Recipe(_pelee_stem, "stem_1 stem_2a stem_2b stem_2p stem_3"),
    "conv_bn_relu_maxpool": in_sequence("conv maxpool"),
}
