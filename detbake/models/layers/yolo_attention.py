"""The attention blocks of YOLOv5, v10, 11 and 12, and the others that Ultralytics ships."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detbake.models.layers.blocks import chain
from detbake.models.layers.recipe import Recipe, halves, in_sequence, residual


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Scaled dot-product attention on [..., channels, positions]."""
    weights = ((queries * scale).transpose(-2, -1) @ keys).softmax(-1)
    return values @ weights.transpose(-2, -1)


def _attention(block: Any, x: Tensor) -> Tensor:
    widths = [block.key_dim, block.key_dim, block.head_dim]
    queries, keys, values = block.qkv(x).reshape(x.shape[0], block.num_heads, sum(widths), -1).split(widths, 2)
    shape = (-1, block.num_heads * block.head_dim, x.shape[2], x.shape[3])
    return block.proj(_attend(queries, keys, values, block.scale).reshape(shape) + block.pe(values.reshape(shape)))


def _psa_block(block: Any, x: Tensor) -> Tensor:
    x = residual(block, x, block.attn(x))
    return residual(block, x, block.ffn(x))


def _psa(block: Any, x: Tensor) -> Tensor:
    passed, worked = halves(block.cv1(x))
    return block.cv2(torch.cat([passed, _psa_block(block, worked)], 1))


def _c2psa(block: Any, x: Tensor) -> Tensor:
    passed, worked = halves(block.cv1(x))
    return block.cv2(torch.cat([passed, block.m(worked)], 1))


def _area_attention(block: Any, x: Tensor) -> Tensor:
    """Attention within each of `area` equal runs of positions, in reading order."""
    batch, heads, width = x.shape[0], block.num_heads, block.head_dim
    packed = block.qkv(x).reshape(batch, heads, 3 * width, block.area, -1).transpose(2, 3)
    queries, keys, values = packed.reshape(batch, heads * block.area, 3 * width, -1).split([width] * 3, 2)

    def as_map(runs: Tensor) -> Tensor:
        by_channel = runs.reshape(batch, heads, block.area, width, -1).transpose(2, 3)
        return by_channel.reshape(-1, heads * width, x.shape[2], x.shape[3])

    return block.proj(as_map(_attend(queries, keys, values, width**-0.5)) + block.pe(as_map(values)))


def _area_block(block: Any, x: Tensor) -> Tensor:
    x = x + block.attn(x)
    return x + block.mlp(x)


def _a2c2f(block: Any, x: Tensor) -> Tensor:
    y = block.cv2(torch.cat(chain(block.cv1(x), block.m), 1))
    return y if block.gamma is None else x + y * block.gamma.view(1, -1, 1, 1)


def _channel_attention(block: Any, x: Tensor) -> Tensor:
    return x * block.act(block.fc(block.pool(x)))


def _spatial_attention(block: Any, x: Tensor) -> Tensor:
    summary = torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)
    return x * block.act(block.cv1(summary))


def _transformer_block(block: Any, x: Tensor) -> Tensor:
    """Its layers take tokens [B, positions, channels] here."""
    x = x if block.conv is None else block.conv(x)
    tokens = x.flatten(2).transpose(1, 2)
    return block.tr(tokens + block.linear(tokens)).transpose(1, 2).reshape(-1, int(x.shape[1]), *x.shape[2:])


def _transformer_layer(block: Any, tokens: Tensor) -> Tensor:
    tokens = tokens + block.ma([block.q(tokens), block.k(tokens), block.v(tokens)])
    return tokens + block.fc2(block.fc1(tokens))


def _multihead_attention(block: Any, inputs: list[Tensor]) -> Tensor:
    """torch's layer, for queries, keys and values [B, positions, channels]."""
    batch, width = inputs[0].shape[0], block.embed_dim // block.num_heads
    biases = [None] * 3 if block.in_proj_bias is None else block.in_proj_bias.chunk(3)
    queries, keys, values = (
        functional.linear(tokens, weight, bias).reshape(batch, -1, block.num_heads, width).permute(0, 2, 3, 1)
        for tokens, weight, bias in zip(inputs, block.in_proj_weight.chunk(3), biases, strict=True)
    )
    attended = _attend(queries, keys, values, width**-0.5)
    return block.out_proj(attended.reshape(batch, block.embed_dim, -1).transpose(1, 2))


MULTIHEAD_ATTENTION = Recipe(
    _multihead_attention, "out_proj", settings="embed_dim num_heads", optional_tensors="in_proj_weight in_proj_bias"
)
ATTENTION_RECIPES = {
    "A2C2f": Recipe(_a2c2f, "cv1 cv2 m", optional_tensors="gamma"),
    "AAttn": Recipe(_area_attention, "qkv proj pe", settings="area num_heads head_dim"),
    "ABlock": Recipe(_area_block, "attn mlp"),
    "Attention": Recipe(_attention, "qkv proj pe", settings="num_heads key_dim head_dim scale"),
    "C2PSA": Recipe(_c2psa, "cv1 cv2 m"),
    "CBAM": in_sequence("channel_attention spatial_attention"),
    "ChannelAttention": Recipe(_channel_attention, "pool fc act"),
    "PSA": Recipe(_psa, "cv1 cv2 attn ffn", defaults={"add": True}),
    "PSABlock": Recipe(_psa_block, "attn ffn", settings="add"),
    "SpatialAttention": Recipe(_spatial_attention, "cv1 act"),
    "TransformerBlock": Recipe(_transformer_block, "linear tr", optional_parts="conv"),
    "TransformerLayer": Recipe(_transformer_layer, "q k v ma fc1 fc2"),
}
