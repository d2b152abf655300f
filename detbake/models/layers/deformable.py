"""Deformable convolution in standard operators, which onnxruntime and TensorRT run without a plugin."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def deformable_conv(
    x: Tensor,
    offsets: Tensor,
    mask: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> Tensor:
    """Sample each tap where its offset says, then mix the samples with a 1x1 convolution.

    Args:
        x: [B, C, H, W].
        offsets: [B, offset groups * taps * 2, h, w]: a y, x pair for each tap, in pixels of `x`.
        mask: [B, offset groups * taps, h, w]: a factor for each tap, or None.
        weight: [outputs, C / groups, kernel height, kernel width].
        bias: [outputs], or None.
        stride: Down and across, like `padding` and `dilation`.

    Returns:
        [B, outputs, h, w].
    """
    outputs, per_group, *kernel = map(int, weight.shape)
    channels, taps, (rows, columns) = int(x.shape[1]), kernel[0] * kernel[1], offsets.shape[2:]
    offset_groups = int(offsets.shape[1]) // (2 * taps)
    if offset_groups > 1:  # each group is sampled as an image of its own
        x = x.reshape(-1, channels // offset_groups, x.shape[2], x.shape[3])
        offsets = offsets.reshape(-1, 2 * taps, rows, columns)
    reaches = (torch.arange(kernel[axis]).float() * dilation[axis] - padding[axis] for axis in (0, 1))
    tap_y, tap_x = (reach.reshape(taps, 1, 1) for reach in torch.meshgrid(*reaches, indexing="ij"))
    down = offsets[:, 0::2] + (tap_y + torch.arange(rows).float()[:, None] * stride[0] + 0.5)
    across = offsets[:, 1::2] + (tap_x + torch.arange(columns).float() * stride[1] + 0.5)
    grid = torch.stack([across * (2.0 / x.shape[3]) - 1, down * (2.0 / x.shape[2]) - 1], 4)
    sampled = functional.grid_sample(x, grid.reshape(-1, taps * rows, columns, 2), align_corners=False)
    if mask is not None:
        sampled = sampled * mask.reshape(-1, 1, taps * rows, columns)
    patches = sampled.reshape(-1, channels * taps, rows, columns)
    return functional.conv2d(patches, weight.reshape(outputs, -1, 1, 1), bias, groups=channels // per_group)


class StandardDeformableConvs(TorchFunctionMode):
    """Within it, torchvision's operator, which has no ONNX form, is computed by `deformable_conv`."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_torchvision_operator(func):
            return func(*args, **(kwargs or {}))
        x, weight, offsets, mask, bias, *geometry, _, _, has_mask = args
        mask = mask if has_mask else None
        return deformable_conv(x, offsets, mask, weight, bias, geometry[0:2], geometry[2:4], geometry[4:6])


def is_torchvision_operator(func: Callable[..., Any]) -> bool:
    """Whether `func` is torchvision's deformable convolution."""
    return getattr(func, "_qualified_op_name", None) == "torchvision::deform_conv2d"
