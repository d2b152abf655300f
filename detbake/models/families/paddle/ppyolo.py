"""PP-YOLO and PP-YOLOv2: anchors, scores that weigh a predicted IoU, and Matrix NMS. Levels come coarsest first."""

from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.paddle_config import IMAGENET, PaddleConfig
from detbake.models.heads.codings import AnchorBoxes
from detbake.models.heads.grid import GridDecoder, as_anchors, by_value
from detbake.models.heads.scores import ScoreRule
from detbake.models.layers.blocks import Wired, spatial_pyramid
from detbake.models.layers.path_aggregation import both_ways, top_down
from detbake.models.layers.resnet import residual, staged
from detbake.models.layers.state import State
from detbake.models.layers.weights import YOLO_PARTS, select_channels
from detbake.models.model import Model

_ANCHORS = {
    3: [[10, 13], [16, 30], [33, 23], [30, 61], [62, 45], [59, 119], [116, 90], [156, 198], [373, 326]],
    2: [[10, 14], [23, 27], [37, 58], [81, 82], [135, 169], [344, 319]],
}
"""The stock configs', by the number of levels."""
_MATRIX_NMS = NmsSettings(iou=0.45, multi_label=True, rule="matrix", inclusive=True)
_ANCHOR_GUESS = Assumption("anchors", "the stock config's anchors", "--cfg FILE, or --set anchors=W,H,W,H,...")
_NORMALISATION_GUESS = Assumption(
    "mean", "ImageNet's mean and std", "--cfg FILE, or --set mean=R,G,B and --set std=R,G,B"
)
_CONFIG_GUESS = Assumption("cfg", "the stock config's resizing, activations, scores and NMS", "--cfg FILE")


def is_ppyolo(checkpoint: Checkpoint) -> bool:
    """YOLOv3 on a ResNet has the same names, but a full neck with no pyramid pooling."""
    first = "neck.yolo_block.0.conv_module"
    is_ours = checkpoint.has(f"{first}.spp") or not checkpoint.has(f"{first}.conv0")
    return checkpoint.has("backbone.res2") and checkpoint.has(first) and is_ours


def is_ppyolov2(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has PP-YOLOv2's path-aggregation neck."""
    return checkpoint.has("backbone.res2") and checkpoint.has("neck.pan_transition")


def load(checkpoint: Checkpoint, v2: bool) -> Model:
    """Rebuild a PP-YOLO or PP-YOLOv2. Raises InputError for a tensor or a config entry that does not fit."""
    state, config = State(checkpoint.tensors), PaddleConfig(checkpoint.cfg)
    outputs = (state / "yolo_head.yolo_output").members()
    levels = len(outputs)
    sizes = config.get("YOLOv3Head.anchors", _ANCHORS[levels])
    masks = config.get("YOLOv3Head.anchor_masks", [range(3 * n, 3 * n + 3) for n in reversed(range(levels))])
    given = checkpoint.overrides.take_anchors([len(mask) for mask in masks][::-1])
    anchors = given[::-1] if given else as_anchors([[sizes[index] for index in mask] for mask in masks])
    config.require("BBoxPostProcess.decode.downsample_ratio", 32)
    if config.get("BBoxPostProcess.decode.conf_thresh", 0) > NmsSettings.conf:
        raise InputError(f"{config.path} drops boxes by their objectness alone (conf_thresh), which is not reproduced")
    spread = config.get("BBoxPostProcess.decode.scale_x_y", 1.0 if config.get("BBoxPostProcess.decode", None) else 1.05)
    side = 640 if v2 else 608 if levels == 3 else 512
    # Of the stock models, only the small ones with two levels predict no IoU.
    is_iou_aware = config.get("YOLOv3Head.iou_aware", levels == 3 and not checkpoint.cfg)
    factor = config.get("YOLOv3Head.iou_aware_factor", 0.5 if v2 and not checkpoint.cfg else 0.4)
    classes = max(1, outputs[0].shape()[0] // len(masks[0]) - 5 - is_iou_aware)
    network = Wired(
        _forward,
        body=_resnet(state / "backbone"),
        neck=_pan(state / "neck", config.activation("PPYOLOPAN", "mish")()) if v2 else _fpn(state / "neck"),
        heads=[_head(output, len(mask), classes, is_iou_aware) for output, mask in zip(outputs, masks, strict=True)],
    )
    state.require_all_used()
    return Model(
        network=network,
        decoder=GridDecoder(
            tuple(32 >> level for level in range(levels)),
            anchors,
            AnchorBoxes("exp", spread),
            ScoreRule(quality=(1 - factor, factor) if is_iou_aware else (1.0,)),
            pairs_per_class=config.pairs_per_class("BBoxPostProcess.nms"),
            clip="last_pixel" if config.get("BBoxPostProcess.decode.clip_bbox", True) else None,
        ),
        classes=classes,
        preprocess=config.preprocess(IMAGENET),
        nms=config.suppression("BBoxPostProcess.nms", _MATRIX_NMS),
        size=config.size(side),
        stride=32,
        assumptions=(
            *config.guesses(side, _NORMALISATION_GUESS),
            *([] if config.get("YOLOv3Head.anchors", None) else [_ANCHOR_GUESS]),
            *([] if checkpoint.cfg else [_CONFIG_GUESS]),
        ),
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    return [conv(feature) for head, feature in zip(m.heads, m.neck(m.body(x)), strict=True) for conv in head]


def _head(state: State, anchors: int, classes: int, is_iou_aware: bool) -> nn.Module:
    """The first channels are the IoU logits, one for each anchor."""
    skipped, channels = anchors * is_iou_aware, anchors * (5 + classes)
    conv = state.conv(bias=True, outputs=skipped + channels)
    boxes, scores, objectness = (skipped + by_value(channels, anchors, *part) for part in YOLO_PARTS)
    orders = (boxes, scores, torch.cat([objectness, torch.arange(skipped)]))
    return nn.ModuleList(select_channels(conv, order) for order in orders)


def _normalised(state: State, stride: int = 1, square: bool = False) -> nn.Module:
    if state / "conv_offset":
        return nn.Sequential((state / "conv").deformable(state / "conv_offset", stride), (state / "norm").norm())
    return nn.Sequential((state / "conv").conv(stride, square=square), (state / "norm").norm())


def _resnet(state: State) -> nn.Module:
    """Variant D: a stem of three convolutions, and shortcuts that average before they project."""
    stem = [_normalised(state / f"conv1.conv1_{number}", 2 if number == 1 else 1) for number in (1, 2, 3)]
    stages: list[nn.Module] = []
    for number in range(2, 6):
        stage = state / f"res{number}"
        suffixes = ["a", *(f"b{n}" for n in range(1, 99))] if stage / f"res{number}b1" else list(ascii_lowercase)
        count = 1 + max((n for n, suffix in enumerate(suffixes) if stage / f"res{number}{suffix}"), default=0)
        strides = [1 if number == 2 else 2, *[1] * (count - 1)]
        stages.append(nn.Sequential(*map(_block, (stage / f"res{number}{suffix}" for suffix in suffixes), strides)))
    start = nn.Sequential(*(layer for step in stem for layer in (step, nn.ReLU())), nn.MaxPool2d(3, 2, 1))
    return staged(start, stages)


def _block(state: State, stride: int) -> nn.Module:
    strides = {"a": 1, "b": stride, "c": 1} if state / "branch2c" else {"a": stride, "b": 1}
    steps = [_normalised(state / f"branch2{name}", step, square=name == "b") for name, step in strides.items()]
    if stride > 1:
        return residual(steps, nn.Sequential(nn.AvgPool2d(2), _normalised(state / "short.conv")))
    return residual(steps, _normalised(state / "short") if state / "short" else None)


def _unit(state: State, activation: nn.Module, stride: int = 1) -> nn.Module:
    """A convolution and its norm. One that is wrapped in another layer pools first, or is told its position."""
    if state / "conv.conv":
        before = spatial_pyramid() if state.path.endswith(".spp") else Wired(lambda m, x: _with_coordinates(x))
        return nn.Sequential(before, _unit(state / "conv", activation))
    return nn.Sequential((state / "conv").conv(stride), (state / "batch_norm").norm(), activation)


def _with_coordinates(x: Tensor) -> Tensor:
    """They run from -1 to -0.5, as PaddleDetection computes them."""
    y_, x_ = (torch.arange(side).float() / ((side - 1.0) * 2) - 1 for side in x.shape[2:])
    zeros = x[:, :1] * 0
    return torch.cat([x, zeros + x_, zeros + y_[:, None]], 1)


def _fpn(state: State) -> nn.Module:
    leaky, blocks = nn.LeakyReLU(0.1), (state / "yolo_block").members()

    def stage(block: State) -> nn.Module:
        names = ("conv0", "conv1", "conv2", "spp", "conv3", "route") if block / "conv0" else ("spp", "route")
        return nn.Sequential(*(_unit(block / name, leaky) for name in names if name != "spp" or block / name))

    return Wired(
        lambda m, features: [tip(x) for tip, x in zip(m.tips, top_down(features, m.stages, m.routes), strict=True)],
        stages=[stage(block / "conv_module") for block in blocks],
        routes=[_unit(route, leaky) for route in (state / "yolo_transition").members()],
        tips=[_unit(block / "tip", leaky) for block in blocks],
    )


def _pan(state: State, activation: nn.Module) -> nn.Module:
    def stage(block: State) -> nn.Module:
        inner = block / "conv_module"
        steps = [pair / half for pair in inner.members() for half in (0, 1)]
        if inner / "spp":
            steps[3] = inner / "spp"
        return Wired(
            lambda m, x: m.join(torch.cat([m.worked(x), m.passed(x)], 1)),
            worked=nn.Sequential(*(_unit(step, activation) for step in (block / "conv1", *steps))),
            passed=_unit(block / "conv2", activation),
            join=_unit(block / "conv3", activation),
        )

    return Wired(
        both_ways,
        down=[stage(block) for block in (state / "fpn").members()],
        down_routes=[_unit(route, activation) for route in (state / "fpn_transition").members()],
        up=[stage(block) for block in (state / "pan").members()],
        up_routes=[_unit(route, activation, 2) for route in (state / "pan_transition").members()],
    )
