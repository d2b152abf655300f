"""The blocks of RT-DETR (Zhao et al., 2023), under the names that Ultralytics pickles them with."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from detbake.models.heads.selection import gather_cells
from detbake.models.layers.blocks import chain
from detbake.models.layers.recipe import Recipe, in_sequence, residual

_FINEST_ANCHOR = 0.05
"""The side of the first level's anchors, as a fraction of the input. It doubles with each level."""
_MARGIN = 0.01
"""An anchor with a value this near to 0 or 1 is ruled out."""
_SATURATED = 1000.0
"""A logit whose sigmoid is 1, whatever is added to it."""


def _stem(block: Any, x: Tensor) -> Tensor:
    def extended(maps: Tensor) -> Tensor:
        return functional.pad(maps, (0, 1, 0, 1))

    x = extended(block.stem1(x))
    return block.stem4(block.stem3(torch.cat([block.pool(x), block.stem2b(extended(block.stem2a(x)))], 1)))


def _hg_block(block: Any, x: Tensor) -> Tensor:
    return residual(block, x, block.ec(block.sc(torch.cat(chain(x, block.m), 1))))


def _cells(maps: Tensor) -> tuple[Tensor, Tensor]:
    """The row and the column [H * W, 1] of each position of [B, C, H, W]."""
    rows, columns = torch.meshgrid(*(torch.arange(side).float() for side in maps.shape[2:]), indexing="ij")
    return rows.reshape(-1, 1), columns.reshape(-1, 1)


def _encoder_layer(block: Any, maps: Tensor) -> Tensor:
    """One transformer layer over all positions of a map, with a sine embedding of their rows and columns."""
    channels = int(maps.shape[1])
    frequencies = 10000.0 ** -(torch.arange(channels // 4) / (channels // 4))
    position = torch.cat([wave(line * frequencies) for line in _cells(maps) for wave in (torch.sin, torch.cos)], 1)

    def attend(x: Tensor) -> Tensor:
        placed = x + position
        return block.ma([placed, placed, x])

    tokens = maps.flatten(2).transpose(1, 2)
    for norm, step in ((block.norm1, attend), (block.norm2, lambda x: block.fc2(block.act(block.fc1(x))))):
        tokens = tokens + step(norm(tokens)) if block.normalize_before else norm(tokens + step(tokens))
    return tokens.transpose(1, 2).reshape(-1, channels, *maps.shape[2:])


def _perceptron(block: Any, x: Tensor) -> Tensor:
    *hidden, last = block.layers
    y = x
    for layer in hidden:
        y = (block.act or torch.relu)(layer(y))
    y = last(y) + x if block.residual else last(y)
    y = y if block.out_norm is None else block.out_norm(y)
    return y.sigmoid() if block.sigmoid else y


def _deformable_attention(block: Any, inputs: tuple[Tensor, Tensor, Sequence[Tensor]]) -> Tensor:
    """Queries [B, Q, C] sample each level's maps [B, C, H, W] around their boxes [B, Q, 4] of centre and size."""
    queries, boxes, levels = inputs
    count, channels, heads, points = int(queries.shape[1]), int(queries.shape[2]), block.n_heads, block.n_points
    offsets = block.sampling_offsets(queries).reshape(-1, count, heads, len(levels) * points, 2).transpose(1, 2)
    center, extent = boxes[:, None, :, None].split([2, 2], 4)
    grids = (2 * center - 1 + offsets * (extent / points)).reshape(-1, count, len(levels) * points, 2)
    samples = []
    for maps, grid in zip(levels, grids.split([points] * len(levels), 2), strict=True):
        values = block.value_proj(maps.flatten(2).transpose(1, 2)).transpose(1, 2)
        values = values.reshape(-1, channels // heads, *maps.shape[2:])
        samples.append(functional.grid_sample(values, grid, align_corners=False))
    weights = block.attention_weights(queries).reshape(-1, count, heads, len(levels) * points).softmax(3)
    mixed = (torch.cat(samples, 3) * weights.transpose(1, 2).reshape(-1, 1, count, len(levels) * points)).sum(3)
    return block.output_proj(mixed.reshape(-1, channels, count).transpose(1, 2))


def _decoder_layer(block: Any, inputs: tuple[Tensor, Tensor, Tensor, Sequence[Tensor]]) -> Tensor:
    queries, position, boxes, levels = inputs
    placed = queries + position
    queries = block.norm1(queries + block.self_attn([placed, placed, queries]))
    queries = block.norm2(queries + block.cross_attn((queries + position, boxes, levels)))
    return block.norm3(queries + block.linear2(block.act(block.linear1(queries))))


def _anchors(maps: Tensor, level: int) -> Tensor:
    """[H * W, 4]: centre and size, in fractions of the input."""
    rows, columns = _cells(maps)
    side = torch.full_like(rows, _FINEST_ANCHOR * 2**level)
    return torch.cat([(columns + 0.5) / maps.shape[3], (rows + 0.5) / maps.shape[2], side, side], 1)


def _head(block: Any, features: Sequence[Tensor]) -> list[Tensor]:
    """The cells that score best become queries, whose boxes each layer refines. Gives a `QueryDecoder`'s heads."""
    levels = [project(maps) for project, maps in zip(block.input_proj, features, strict=True)]
    anchors = torch.cat([_anchors(maps, level) for level, maps in enumerate(levels)])
    is_usable = ((anchors > _MARGIN) & (anchors < 1 - _MARGIN)).float().amin(1, keepdim=True)
    anchor_logits = torch.where(is_usable > 0, _logit(anchors), _SATURATED)
    tokens = block.enc_output(torch.cat([maps.flatten(2) for maps in levels], 2).transpose(1, 2) * is_usable)
    count = min(block.num_queries, int(tokens.shape[1]))
    cells = block.enc_score_head(tokens).amax(2).topk(count).indices
    queries = gather_cells(tokens, cells)
    boxes = (block.enc_bbox_head(queries) + anchor_logits[cells]).sigmoid()
    if block.tgt_embed is not None:
        queries = block.tgt_embed.weight[None, :count].expand(queries.shape[0], -1, -1)
    last = block.decoder.eval_idx
    for layer, refine in list(zip(block.decoder.layers, block.dec_bbox_head, strict=True))[: last + 1]:
        queries = layer((queries, block.query_pos_head(boxes), boxes, levels))
        boxes = (refine(queries) + _logit(boxes)).sigmoid()
    return [boxes, block.dec_score_head[last](queries)]


def _logit(fractions: Tensor) -> Tensor:
    return (fractions.clamp(min=1e-5) / (1 - fractions).clamp(min=1e-5)).log()


_DROPOUTS = "dropout dropout1 dropout2 dropout3 dropout4"
RTDETR_RECIPES = {
    "AIFI": Recipe(_encoder_layer, "ma fc1 fc2 norm1 norm2 act", settings="normalize_before", unused_parts=_DROPOUTS),
    "DeformableTransformerDecoder": Recipe(lambda block, x: x, "layers", settings="eval_idx"),  # the head runs them
    "DeformableTransformerDecoderLayer": Recipe(
        _decoder_layer, "self_attn cross_attn linear1 linear2 act norm1 norm2 norm3", unused_parts=_DROPOUTS
    ),
    "HGBlock": Recipe(_hg_block, "m sc ec", settings="add"),
    "HGStem": Recipe(_stem, "stem1 stem2a stem2b stem3 stem4 pool"),
    "LightConv": in_sequence("conv1 conv2"),
    "MLP": Recipe(_perceptron, "layers", "act out_norm", defaults={"sigmoid": False, "residual": False}),
    "MSDeformAttn": Recipe(
        _deformable_attention, "sampling_offsets attention_weights value_proj output_proj", settings="n_heads n_points"
    ),
    "RTDETRDecoder": Recipe(
        _head,
        "input_proj enc_output enc_score_head enc_bbox_head query_pos_head decoder dec_score_head dec_bbox_head",
        optional_parts="tgt_embed",
        settings="num_queries",
        unused_parts="denoising_class_embed",
    ),
    "RepC3": Recipe(lambda b, x: b.cv3(b.m(b.cv1(x)) + b.cv2(x)), "cv1 cv2 cv3 m"),
    "ResNetBlock": Recipe(lambda b, x: (b.cv3(b.cv2(b.cv1(x))) + b.shortcut(x)).relu(), "cv1 cv2 cv3 shortcut"),
    "ResNetLayer": in_sequence("layer"),
}
