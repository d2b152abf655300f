"""The forward passes of the blocks that YOLOv5, v7, v8 and 11 are made of.

A pickled model carries its own wiring, widths and weights, so each block here is only a function and the names of
the parts that it uses.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.models.formats.origins import replaced_forward, unknown_layer
from detbake.models.formats.saved import SavedModule
from detbake.models.layers.blocks import Wired, chain, pooling_pyramid, space_to_depth
from detbake.models.layers.torch_layers import rebuild_torch_layer


@dataclass(frozen=True)
class Recipe:
    forward: Callable[[Any, Any], Tensor]
    parts: str = ""
    optional_parts: str = ""
    settings: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Settings that older releases did not record."""


def _block(saved: SavedModule, recipe: Recipe) -> Wired:
    required, optional = recipe.parts.split(), recipe.optional_parts.split()
    saved.require_only(*required, *optional)
    parts = {name: rebuild(saved.child(name)) for name in required}
    extras = {name: rebuild(saved.child(name)) if name in saved.children() else None for name in optional}
    settings = {name: saved.setting(name) for name in recipe.settings.split()}
    defaults = {name: saved.get(name, default) for name, default in recipe.defaults.items()}
    return Wired(recipe.forward, **parts, **extras, **settings, **defaults)


def rebuild(saved: SavedModule) -> nn.Module:
    if saved.is_live:
        return saved.record.float()
    if saved.home.startswith("torch."):
        if saved.kind not in ("Sequential", "ModuleList"):
            return rebuild_torch_layer(saved)
        return nn.Sequential(*(rebuild(saved.child(name)) for name in _member_names(saved)))
    if saved.kind not in _RECIPES:
        raise unknown_layer(saved)
    recipe = _FUSED_REPCONV if "rbr_reparam" in saved.children() else _RECIPES[saved.kind]
    block: Any = _block(saved, recipe)
    if recipe is _CONV and block.bn is None and block.conv.bias is None:  # fusing moves the norm into a bias
        raise InputError(f"layer {saved.name_of('bn')} is missing")
    if recipe is _CONV and replaced_forward(saved):  # the forward pass of a fused layer leaves out any norm
        block.bn = None
    return block


def _member_names(container: SavedModule) -> list[str]:
    """A gap in a container's numbering means a lost layer, which must not pass for a shallower model."""
    names = list(container.children())
    return [str(index) for index in range(len(names))] if all(map(str.isdigit, names)) else names


def _halves(x: Tensor) -> list[Tensor]:
    return list(x.split([int(x.shape[1]) // 2] * 2, 1))


def _residual(block: Any, x: Tensor, y: Tensor) -> Tensor:
    return x + y if block.add else y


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
    worked, passed = _halves(block.cv1(x))
    return block.cv2(torch.cat([block.m(worked), passed], 1))


def _c2f(block: Any, x: Tensor) -> Tensor:
    passed, worked = _halves(block.cv1(x))
    return block.cv2(torch.cat([passed, *chain(worked, block.m)], 1))


def _c2psa(block: Any, x: Tensor) -> Tensor:
    passed, worked = _halves(block.cv1(x))
    return block.cv2(torch.cat([passed, block.m(worked)], 1))


def _sppf(block: Any, x: Tensor) -> Tensor:
    return _residual(block, x, block.cv2(torch.cat(chain(block.cv1(x), [block.m] * block.n), 1)))


def _sppcspc(block: Any, x: Tensor) -> Tensor:
    pooled = pooling_pyramid(block.cv4(block.cv3(block.cv1(x))), block.m)
    return block.cv7(torch.cat([block.cv6(block.cv5(pooled)), block.cv2(x)], 1))


def _attention(block: Any, x: Tensor) -> Tensor:
    widths = [block.key_dim, block.key_dim, block.head_dim]
    queries, keys, values = block.qkv(x).reshape(x.shape[0], block.num_heads, sum(widths), -1).split(widths, 2)
    weights = ((queries * block.scale).transpose(2, 3) @ keys).softmax(3)
    shape = (-1, block.num_heads * block.head_dim, x.shape[2], x.shape[3])
    attended = (values @ weights.transpose(2, 3)).reshape(shape)
    return block.proj(attended + block.pe(values.reshape(shape)))


def _psa_block(block: Any, x: Tensor) -> Tensor:
    x = _residual(block, x, block.attn(x))
    return _residual(block, x, block.ffn(x))


_CONV = Recipe(_conv, "conv act", optional_parts="bn")
_FUSED_REPCONV = Recipe(lambda b, x: b.act(b.rbr_reparam(x)), "rbr_reparam act")
_C3 = Recipe(lambda b, x: b.cv3(torch.cat([b.m(b.cv1(x)), b.cv2(x)], 1)), "cv1 cv2 cv3 m")
_BOTTLENECK = Recipe(lambda b, x: _residual(b, x, b.cv2(b.cv1(x))), "cv1 cv2", settings="add")

_RECIPES: dict[str, Recipe] = {
    **dict.fromkeys(("Conv", "DWConv"), _CONV),
    **dict.fromkeys(("C3", "C3k", "C3x", "C3SPP", "C3Ghost"), _C3),
    **dict.fromkeys(("Bottleneck", "CrossConv"), _BOTTLENECK),
    **dict.fromkeys(("C2f", "C3k2"), Recipe(_c2f, "cv1 cv2 m")),
    **dict.fromkeys(("MP", "SP"), Recipe(lambda b, x: b.m(x), "m")),
    "Attention": Recipe(_attention, "qkv proj pe", settings="num_heads key_dim head_dim scale"),
    "BottleneckCSP": Recipe(_bottleneck_csp, "cv1 cv2 cv3 cv4 bn act m"),
    "C2": Recipe(_c2, "cv1 cv2 m"),
    "C2PSA": Recipe(_c2psa, "cv1 cv2 m"),
    "Concat": Recipe(lambda b, inputs: torch.cat(inputs, b.d), settings="d"),
    "DownC": Recipe(lambda b, x: torch.cat([b.cv2(b.cv1(x)), b.cv3(b.mp(x))], 1), "cv1 cv2 cv3 mp"),
    "Focus": Recipe(lambda b, x: b.conv(space_to_depth(x)), "conv"),
    "GhostBottleneck": Recipe(lambda b, x: b.conv(x) + b.shortcut(x), "conv shortcut"),
    "GhostConv": Recipe(lambda b, x: torch.cat(chain(b.cv1(x), [b.cv2]), 1), "cv1 cv2"),
    "PSABlock": Recipe(_psa_block, "attn ffn", settings="add"),
    "ReOrg": Recipe(lambda b, x: space_to_depth(x)),
    "RepConv": Recipe(_repconv, "rbr_dense rbr_1x1 act", optional_parts="rbr_identity"),
    "SPP": Recipe(lambda b, x: b.cv2(pooling_pyramid(b.cv1(x), b.m)), "cv1 cv2 m"),
    "SPPCSPC": Recipe(_sppcspc, "cv1 cv2 cv3 cv4 cv5 cv6 cv7 m"),
    "SPPF": Recipe(_sppf, "cv1 cv2 m", defaults={"n": 3, "add": False}),
    "Shortcut": Recipe(lambda b, inputs: inputs[0] + inputs[1]),
}
