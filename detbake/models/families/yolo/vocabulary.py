"""YOLO-World v2 and YOLOE, with the vocabulary that their checkpoint holds folded into ordinary convolutions."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detbake.core.errors import InputError
from detbake.models.formats.saved import SavedModule
from detbake.models.layers.blocks import Wired, chain
from detbake.models.layers.recipe import halves
from detbake.models.layers.yolo_blocks import rebuild

_BY_ONNX = "export it to ONNX with Ultralytics, and give detbake that file"


def read_embeddings(saved: SavedModule, head: SavedModule) -> Tensor | None:
    """[classes, width]: the text embeddings that `set_classes` left. None if they are already fused into the head.

    Raises:
        InputError: There are none, or what they mean depends on the image.
    """
    if "lrpc" in head.children():
        raise InputError(f"it is a prompt-free YOLOE, which detbake does not rebuild; {_BY_ONNX}")
    if {"ImagePoolingAttn", "ContrastiveHead"} & {layer.kind for layer in saved.walk()}:
        raise InputError(f"it is a YOLO-World v1, whose class weights depend on the image; take v2, or {_BY_ONNX}")
    if head.get("is_fused"):
        return None
    found = (saved.tensors().get(name, saved.get(name)) for name in ("txt_feats", "pe"))
    embeddings = next((value for value in found if isinstance(value, Tensor)), None)
    if embeddings is None or embeddings.shape[:-1] != (1, head.setting("nc")):
        raise InputError(
            "it holds no text embeddings for its classes; in Ultralytics, call model.set_classes([...]) and then "
            "model.save(...), and export that file"
        )
    return embeddings[0].detach().float()


@torch.no_grad()
def classifier(branch: SavedModule, contrast: SavedModule, embeddings: Tensor) -> nn.Module:
    """One level's class logits. Its last convolution, the norm and the product with the embeddings are all linear."""
    *steps, last = map(rebuild, branch.children().values())
    norm: Any = rebuild(contrast.child("norm")).eval()
    if not isinstance(last, nn.Conv2d) or last.kernel_size != (1, 1):
        raise InputError(f"layer {branch} should end in a 1x1 convolution")
    conv = nn.utils.fuse_conv_bn_eval(last.eval(), norm)
    texts = functional.normalize(embeddings) * contrast.tensor("logit_scale").exp()
    bias = texts @ conv.get_parameter("bias") + contrast.tensor("bias")
    return nn.Sequential(*steps, _pointwise(texts @ conv.weight.flatten(1), bias))


@torch.no_grad()
def guided_layer(embeddings: Tensor, saved: SavedModule) -> nn.Module:
    """Any layer of the list. A C2fAttn gets its text guide built in."""
    if saved.kind != "C2fAttn":
        return rebuild(saved)
    saved.require_only("cv1", "cv2", "m", "attn")
    attention = saved.child("attn")
    attention.require_only("ec", "gl", "bias", "proj_conv", "scale")
    heads, width = attention.setting("nh"), attention.setting("hc")
    guides = rebuild(attention.child("gl"))(embeddings).view(-1, heads, width).transpose(0, 1).flatten(0, 1)
    return Wired(
        _guided_c2f,
        **{name: rebuild(saved.child(name)) for name in ("cv1", "cv2", "m")},
        embed=rebuild(attention.child("ec")) if "ec" in attention.children() else nn.Identity(),
        match=_pointwise(guides / width**0.5, attention.tensor("bias").repeat_interleave(len(embeddings)), heads),
        project=rebuild(attention.child("proj_conv")),
        scale=attention.tensor("scale").view(1, heads, 1, 1) if "scale" in attention.tensors() else None,
    )


def _guided_c2f(block: Any, x: Tensor) -> Tensor:
    """A C2f with one more part: its last, in which each head's channels are gated by their best match with any text."""
    passed, worked = halves(block.cv1(x))
    *earlier, last = chain(worked, block.m)
    batch, heads = x.shape[0], block.match.groups
    matches = block.match(block.embed(last)).reshape(batch, heads, block.match.out_channels // heads, -1)
    gates = matches.amax(2, keepdim=True).sigmoid()
    projected = block.project(last)
    by_head = projected.reshape(batch, heads, int(projected.shape[1]) // heads, -1)
    gated = (by_head * (gates if block.scale is None else gates * block.scale)).reshape(projected.shape)
    return block.cv2(torch.cat([passed, *earlier, last, gated], 1))


def _pointwise(weight: Tensor, bias: Tensor, groups: int = 1) -> nn.Conv2d:
    conv = nn.Conv2d(weight.shape[1] * groups, len(weight), 1, groups=groups)
    conv.weight, conv.bias = nn.Parameter(weight[..., None, None].contiguous()), nn.Parameter(bias)
    return conv
