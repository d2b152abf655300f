"""Tiny seeded DETRs, as transformers builds and saves them, and that library's own detections."""

import numpy as np
import torch
import transformers as hf
from PIL import Image

SIZE = (96, 128)
NAMES = ("circle", "square", "triangle")


def _plain(**own):
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "d_model": 32}
    return {"backbone_config": backbone, "encoder_attention_heads": 2, "decoder_attention_heads": 2, **sizes, **own}


def _real_time(**own):
    widths = {"encoder_hidden_dim": 32, "encoder_in_channels": [16, 16, 32], "decoder_in_channels": [32] * 3}
    backbone = hf.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16, 16, 32], depths=[1] * 4, layer_type="basic", out_indices=[2, 3, 4]
    )
    return _plain(**{"backbone_config": backbone, **widths, **own})


def _d_fine():
    backbone = hf.HGNetV2Config(
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 8, 16, 16],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[8, 16, 16, 32],
        hidden_sizes=[8, 16, 16, 32],
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_indices=[2, 3, 4],
    )
    return _real_time(backbone_config=backbone, depth_mult=0.34, decoder_n_points=[3, 6, 3])


def _on_vit(kind, backbone, **own):
    vit = kind(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=2, patch_size=16, out_indices=[1, 2], **backbone
    )
    heads = {"decoder_self_attention_heads": 2, "decoder_cross_attention_heads": 2}
    sizes = {"d_model": 32, "decoder_ffn_dim": 32, "decoder_layers": 2, "c2f_num_blocks": 1, "group_detr": 2}
    return {"backbone_config": vit, **heads, **sizes, **own}


_LW_VIT = {"image_size": 128, "num_windows": 4, "window_block_indices": [0]}
MODELS = {
    "detr": ("Detr", "Detr", _plain),
    "conditional-detr": ("ConditionalDetr", "ConditionalDetr", _plain),
    "deformable-detr": ("DeformableDetr", "DeformableDetr", _plain),
    "deformable-detr-two-stage": (
        *("DeformableDetr", "DeformableDetr"),
        lambda: _plain(two_stage=True, with_box_refine=True, two_stage_num_proposals=20),
    ),
    "rt-detr": ("RTDetr", "RTDetr", _real_time),
    "rt-detr-v2": ("RTDetrV2", "RTDetr", _real_time),
    "d-fine": ("DFine", "RTDetr", _d_fine),
    "deimv2": ("Deimv2", "RTDetr", _d_fine),
    "lw-detr": (
        "LwDetr",
        "DeformableDetr",
        lambda: _on_vit(hf.LwDetrViTConfig, _LW_VIT, projector_scale_factors=[1.0]),
    ),
    "rf-detr": ("RfDetr", "RfDetr", lambda: _on_vit(hf.RfDetrDinov2Config, {"image_size": 128, "num_windows": 2})),
}
"""The prefixes of each one's model and processor classes, and its config."""


@torch.no_grad()
def seed_weights(model):
    """The libraries start many layers at zero, which would make all queries alike."""
    torch.manual_seed(0)
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1:
            is_table = any(word in name for word in ("query_feat", "position_embeddings"))
            tensor.normal_(std=1 if is_table else tensor[0].numel() ** -0.5)
        elif name.endswith("bias"):
            tensor.normal_(std=0.1)
        elif tensor.numel() > 1:
            tensor.uniform_(0.8, 1.5)
    return model.eval()


def save(name, folder, size=None, **config):
    """Write one of MODELS to `folder`, and return it with its processor."""
    prefix, processor, own = MODELS[name]
    config = getattr(hf, f"{prefix}Config")(**own(), num_queries=20, id2label=dict(enumerate(NAMES)), **config)
    model = seed_weights(getattr(hf, f"{prefix}ForObjectDetection")(config))
    model.save_pretrained(folder)
    processor = getattr(hf, f"{processor}ImageProcessor")(**size or {"size": {"height": SIZE[0], "width": SIZE[1]}})
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def detect(model, processor, pixels, threshold=0.0):
    """Boxes, scores and class ids from the library alone, clipped to the image."""
    outputs = model(**processor(images=Image.fromarray(pixels), return_tensors="pt"))
    (found,) = processor.post_process_object_detection(outputs, threshold, [pixels.shape[:2]])
    height, width = pixels.shape[:2]
    return found["boxes"].numpy().clip(0, [width, height] * 2), found["scores"].numpy(), found["labels"].numpy()


def share_matched(expected, found, pixels, score):
    """The share of the `expected` detections that have one of their class in `found`, within both tolerances."""
    boxes, scores, labels = expected
    is_near = np.abs(boxes[:, None] - found.boxes).max(2) <= pixels
    is_same = is_near & (np.abs(scores[:, None] - found.scores) <= score) & (labels[:, None] == found.class_ids)
    return is_same.any(1).mean()


def save_ultralytics(path, resnet=False):
    """Write a small RT-DETR as Ultralytics' trainer does, and return it. Between them, the two have all its blocks."""
    from ultralytics.nn.tasks import RTDETRDetectionModel

    hgnet = [
        [-1, 1, "HGStem", [8, 16]],
        [-1, 1, "DWConv", [16, 3, 2, 1, False]],
        [-1, 2, "HGBlock", [8, 32, 3]],
        [-1, 1, "DWConv", [32, 3, 2, 1, False]],
        [-1, 2, "HGBlock", [8, 32, 5, True, True]],
    ]
    residual = [
        [-1, 1, "ResNetLayer", [3, 8, 1, True, 1]],
        [-1, 1, "ResNetLayer", [8, 4, 1, False, 1]],
        [-1, 1, "ResNetLayer", [16, 8, 2, False, 2]],
        [-1, 1, "ResNetLayer", [32, 8, 2, False, 1]],
        [-1, 1, "Conv", [32, 1, 1]],
    ]
    head = [[-1, 1, "AIFI", [32, 2]], [-1, 2, "RepC3", [32]], [[2, 6], 1, "RTDETRDecoder", ["nc", 32, 20, 4, 2, 2, 32]]]
    config = {"nc": len(NAMES), "backbone": residual if resnet else hgnet, "head": head}
    model = seed_weights(RTDETRDetectionModel(config, verbose=False))
    model.names = dict(enumerate(NAMES))
    torch.save({"model": model, "train_args": {"imgsz": 128, "task": "detect"}}, path)
    return model
