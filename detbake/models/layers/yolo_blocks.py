"""The forward passes of the blocks that the pickled YOLOs are made of.

A pickled model carries its own wiring, widths and weights, so each block here is only a function and the names of
the parts that it uses.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detbake.core.errors import InputError
from detbake.models.formats.origins import replaced_forward, unknown_layer
from detbake.models.formats.saved import SavedModule
from detbake.models.layers.blocks import Wired, chain, pooling_pyramid, space_to_depth
from detbake.models.layers.recipe import Recipe, halves, in_sequence, residual
from detbake.models.layers.rtdetr import RTDETR_RECIPES
from detbake.models.layers.torch_layers import rebuild_torch_layer
from detbake.models.layers.yolo_attention import ATTENTION_RECIPES, MULTIHEAD_ATTENTION
from detbake.models.layers.yolo_gelan import FUSED_REPCONV, GELAN_RECIPES, REPCONV
from detbake.models.layers.yolo_mobile import MOBILE_RECIPES


def _block(saved: SavedModule, recipe: Recipe) -> Wired:
    required, optional = recipe.parts.split(), recipe.optional_parts.split()
    saved.require_only(*required, *optional, *recipe.optional_tensors.split(), *recipe.unused_parts.split())
    parts = {name: rebuild(saved.child(name)) for name in required}
    extras = {name: rebuild(saved.child(name)) if name in saved.children() else None for name in optional}
    settings = {name: saved.setting(name) for name in recipe.settings.split()}
    defaults = {name: saved.get(name, default) for name, default in recipe.defaults.items()}
    tensors = {
        name: nn.Parameter(saved.tensor(name)) if name in saved.tensors() else None
        for name in recipe.optional_tensors.split()
    }
    return Wired(recipe.forward, **parts, **extras, **settings, **defaults, **tensors)


def rebuild(saved: SavedModule) -> nn.Module:
    """A module that computes what a pickled layer did. A trusted one is returned as it is.

    Raises:
        InputError: The layer or one of its parts is unknown, or a tensor is missing or unusable.
    """
    if saved.is_live:
        return saved.record.float()
    if saved.home.startswith("torch.") and saved.kind != "MultiheadAttention":
        if saved.kind not in ("Sequential", "ModuleList"):
            return rebuild_torch_layer(saved)
        return nn.Sequential(*(rebuild(saved.child(name)) for name in _member_names(saved)))
    recipe = _recipe_of(saved)
    block: Any = _block(saved, recipe)
    if recipe is _CONV and block.bn is None and block.conv.bias is None:  # fusing moves the norm into a bias
        raise InputError(f"layer {saved.name_of('bn')} is missing")
    if recipe is _CONV and replaced_forward(saved):  # the forward pass of a fused layer leaves out any norm
        block.bn = None
    return block


def _recipe_of(saved: SavedModule) -> Recipe:
    if saved.kind not in _RECIPES:
        raise unknown_layer(saved)
    if saved.kind == "RepConv" and saved.home.startswith("ultralytics"):
        return FUSED_REPCONV if "conv" in saved.children() else REPCONV
    return _FUSED_REPCONV if "rbr_reparam" in saved.children() else _RECIPES[saved.kind]


def _member_names(container: SavedModule) -> list[str]:
    """A gap in a container's numbering means a lost layer, which must not pass for a shallower model."""
    names = list(container.children())
    return [str(index) for index in range(len(names))] if all(map(str.isdigit, names)) else names


def _conv(block: Any, x: Tensor) -> Tensor:
    x = block.conv(x)
    return block.act(x if block.bn is None else block.bn(x))


def _repconv(block: Any, x: Tensor) -> Tensor:
    y = block.rbr_dense(x) + block.rbr_1x1(x)
    return block.act(y if block.rbr_identity is None else y + block.rbr_identity(x))


def _bottleneck_csp(block: Any, x: Tensor) -> Tensor:
    joined = torch.cat([block.cv3(block.m(block.cv1(x))), block.cv2(x)], 1)
    return block.cv4(block.act(block.bn(joined)))


def _c2(block: Any, x: Tensor) -> Tensor:
    worked, passed = halves(block.cv1(x))
    return block.cv2(torch.cat([block.m(worked), passed], 1))


def _c2f(block: Any, x: Tensor) -> Tensor:
    passed, worked = halves(block.cv1(x))
    return block.cv2(torch.cat([passed, *chain(worked, block.m)], 1))


def _sppf(block: Any, x: Tensor) -> Tensor:
    return residual(block, x, block.cv2(torch.cat(chain(block.cv1(x), [block.m] * block.n), 1)))


def _sppcspc(block: Any, x: Tensor) -> Tensor:
    pooled = pooling_pyramid(block.cv4(block.cv3(block.cv1(x))), block.m)
    return block.cv7(torch.cat([block.cv6(block.cv5(pooled)), block.cv2(x)], 1))


def _c1(block: Any, x: Tensor) -> Tensor:
    x = block.cv1(x)
    return x + block.m(x)


def _c3f(block: Any, x: Tensor) -> Tensor:
    return block.cv3(torch.cat([block.cv2(x), *chain(block.cv1(x), block.m)], 1))


def _fused_prototypes(block: Any, levels: list[Tensor]) -> Tensor:
    """YOLO26 makes its prototypes from the sum of all levels."""
    x = levels[0]
    for index, (refine, level) in enumerate(zip(block.feat_refine, levels[1:], strict=True), 1):
        x = x + functional.interpolate(refine(level), scale_factor=2.0**index)
    return _PROTOTYPES.forward(block, block.feat_fuse(x))


_PROTOTYPES = in_sequence("cv1 upsample cv2 cv3")
_CONV = Recipe(_conv, "conv act", optional_parts="bn")
_FUSED_REPCONV = Recipe(lambda b, x: b.act(b.rbr_reparam(x)), "rbr_reparam act")
_C3 = Recipe(lambda b, x: b.cv3(torch.cat([b.m(b.cv1(x)), b.cv2(x)], 1)), "cv1 cv2 cv3 m")
_BOTTLENECK = Recipe(lambda b, x: residual(b, x, b.cv2(b.cv1(x))), "cv1 cv2", settings="add")

_RECIPES: dict[str, Recipe] = {
    **ATTENTION_RECIPES,
    **GELAN_RECIPES,
    **MOBILE_RECIPES,
    **RTDETR_RECIPES,
    **dict.fromkeys(("Conv", "DWConv"), _CONV),
    **dict.fromkeys(("C3", "C3k", "C3x", "C3SPP", "C3Ghost", "C3TR", "RepCSP"), _C3),
    **dict.fromkeys(("Bottleneck", "CrossConv", "RepBottleneck"), _BOTTLENECK),
    **dict.fromkeys(("C2f", "C3k2", "C2fCIB", "C2fPSA"), Recipe(_c2f, "cv1 cv2 m")),
    **dict.fromkeys(("MP", "SP"), Recipe(lambda b, x: b.m(x), "m")),
    "BottleneckCSP": Recipe(_bottleneck_csp, "cv1 cv2 cv3 cv4 bn act m"),
    "C1": Recipe(_c1, "cv1 m"),
    "C3f": Recipe(_c3f, "cv1 cv2 cv3 m"),
    "ConvTranspose": in_sequence("conv_transpose bn act"),
    "MultiheadAttention": MULTIHEAD_ATTENTION,
    "Proto": _PROTOTYPES,
    "Proto26": Recipe(_fused_prototypes, f"feat_refine feat_fuse {_PROTOTYPES.parts}", unused_parts="semseg"),
    "C2": Recipe(_c2, "cv1 cv2 m"),
    "Concat": Recipe(lambda b, inputs: torch.cat(inputs, b.d), settings="d"),
    "DownC": Recipe(lambda b, x: torch.cat([b.cv2(b.cv1(x)), b.cv3(b.mp(x))], 1), "cv1 cv2 cv3 mp"),
    "Focus": Recipe(lambda b, x: b.conv(space_to_depth(x)), "conv"),
    "GhostBottleneck": Recipe(lambda b, x: b.conv(x) + b.shortcut(x), "conv shortcut"),
    "GhostConv": Recipe(lambda b, x: torch.cat(chain(b.cv1(x), [b.cv2]), 1), "cv1 cv2"),
    "ReOrg": Recipe(lambda b, x: space_to_depth(x)),
    "RepConv": Recipe(_repconv, "rbr_dense rbr_1x1 act", optional_parts="rbr_identity"),
    "SPP": Recipe(lambda b, x: b.cv2(pooling_pyramid(b.cv1(x), b.m)), "cv1 cv2 m"),
    "SPPCSPC": Recipe(_sppcspc, "cv1 cv2 cv3 cv4 cv5 cv6 cv7 m"),
    "SPPF": Recipe(_sppf, "cv1 cv2 m", defaults={"n": 3, "add": False}),
    "Shortcut": Recipe(lambda b, inputs: inputs[0] + inputs[1]),
}
