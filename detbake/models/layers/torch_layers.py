"""Rebuilding torch's own layers from their pickled settings and tensors."""

import torch
from torch import nn

from detbake.models.formats.origins import unknown_layer
from detbake.models.formats.saved import SavedModule
from detbake.models.layers.weights import load_strictly

# The settings that each constructor takes, in order.
_SETTINGS: dict[str, tuple[str, ...]] = {
    "Conv2d": ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
    "ConvTranspose2d": ("in_channels", "out_channels", "kernel_size", "stride", "padding", "output_padding", "groups"),
    "Linear": ("in_features", "out_features"),
    "AdaptiveAvgPool2d": ("output_size",),
    "BatchNorm2d": ("num_features", "eps", "momentum", "affine"),
    "MaxPool2d": ("kernel_size", "stride", "padding", "dilation", "return_indices", "ceil_mode"),
    "Upsample": ("size", "scale_factor", "mode", "align_corners"),
    "ZeroPad2d": ("padding",),
    "LeakyReLU": ("negative_slope",),
    "PReLU": ("num_parameters",),
    "ELU": ("alpha",),
    "GELU": ("approximate",),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine"),
    "Embedding": ("num_embeddings", "embedding_dim"),
    **dict.fromkeys(("Identity", "SiLU", "ReLU", "ReLU6", "Hardswish", "Mish", "Sigmoid"), ()),
}
_ALIASES = {"SyncBatchNorm": "BatchNorm2d", "NonDynamicallyQuantizableLinear": "Linear", "_LinearWithBias": "Linear"}
_LAST_SETTINGS = {"Conv2d": ("padding_mode", "zeros"), "ConvTranspose2d": ("dilation", 1)}
"""What follows the bias among a constructor's arguments, with its default."""


def rebuild_torch_layer(saved: SavedModule) -> nn.Module:
    """One of torch's own layers, with the pickled one's settings and tensors."""
    kind = _ALIASES.get(saved.kind, saved.kind)
    if kind not in _SETTINGS:
        raise unknown_layer(saved)
    saved.require_only(*saved.tensors())
    arguments = [saved.get(name, "none") if name == "approximate" else saved.setting(name) for name in _SETTINGS[kind]]
    if kind in ("Linear", *_LAST_SETTINGS):
        # A layer without a bias records None; one that lost its bias records nothing.
        arguments.append(saved.get("_parameters").get("bias", True) is not None)
    if kind in _LAST_SETTINGS:
        arguments.append(saved.get(*_LAST_SETTINGS[kind]))
    with torch.device("meta"):
        layer: nn.Module = getattr(nn, kind)(*arguments)
    load_strictly(layer, saved.tensors(), f"{saved.path}.")
    return layer
