"""Rebuilding torch's own layers from their pickled settings and tensors."""

import torch
from torch import nn

from detbake.models.formats.origins import unknown_layer
from detbake.models.formats.saved import SavedModule
from detbake.models.layers.weights import load_strictly

# The settings that each constructor takes, in order.
_SETTINGS: dict[str, tuple[str, ...]] = {
    "Conv2d": ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    "BatchNorm2d": ("num_features", "eps", "momentum", "affine"),
    "MaxPool2d": ("kernel_size", "stride", "padding", "dilation", "return_indices", "ceil_mode"),
    "Upsample": ("size", "scale_factor", "mode", "align_corners"),
    "ZeroPad2d": ("padding",),
    "LeakyReLU": ("negative_slope",),
    "PReLU": ("num_parameters",),
    "ELU": ("alpha",),
    **dict.fromkeys(("Identity", "SiLU", "ReLU", "ReLU6", "Hardswish", "Mish"), ()),
}


def rebuild_torch_layer(saved: SavedModule) -> nn.Module:
    kind = "BatchNorm2d" if saved.kind == "SyncBatchNorm" else saved.kind
    if kind not in _SETTINGS:
        raise unknown_layer(saved)
    saved.require_only(*saved.tensors())
    arguments = [saved.setting(name) for name in _SETTINGS[kind]]
    if kind == "Conv2d":
        # A convolution without a bias records None; one that lost its bias records nothing.
        arguments += [saved.get("_parameters").get("bias", True) is not None, saved.get("padding_mode", "zeros")]
    with torch.device("meta"):
        layer: nn.Module = getattr(nn, kind)(*arguments)
    load_strictly(layer, saved.tensors(), f"{saved.path}.")
    return layer
