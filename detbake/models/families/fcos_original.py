"""FCOS as its authors released it: a half-cell offset, a learned scale for each level, and Caffe's BGR input."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess
from detbake.models.families.torchvision.retinanet import fcos_tower, padding_guess
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import require_research_code
from detbake.models.heads.codings import Distances
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import CENTERNESS
from detbake.models.layers.blocks import Wired
from detbake.models.layers.resnet import pyramid, resnet
from detbake.models.layers.state import State
from detbake.models.model import Model, guessed_size

_STRIDES = (8, 16, 32, 64, 128)
_PREPROCESS = Preprocess(
    rounding="integer",
    placement="top_left",
    pad=(123, 116, 103),  # the nearest that bytes come to zero after normalising
    color="bgr",
    divisor=1.0,
    mean=(102.9801, 115.9465, 122.7717),
    interpolation="antialiased",
)
_GUESSES = (
    Assumption("color", "BGR input", "--set color=rgb"),
    Assumption(
        "mean", "input from 0 to 255, less Caffe's means", "--set mean=B,G,R, --set std=B,G,R or --set divisor=N"
    ),
)
_IMPROVED = Assumption("family", "the improved box coding, which deformable layers suggest", "--family fcos-original")


def is_original_fcos(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has the head of FCOS as its authors released it."""
    return checkpoint.has("rpn.head.centerness")


def is_improved(checkpoint: Checkpoint) -> bool:
    """Whether this is one of the improved configs, which are the only ones with deformable layers.

    Raises:
        InputError: It has none, so it could as well be either kind.
    """
    if not any(".offset." in name for name in checkpoint.tensors):
        raise InputError(
            "it holds the original FCOS, whose files do not record how boxes are coded. Give --family fcos-improved "
            "if its config has NORM_REG_TARGETS and CENTERNESS_ON_REG, as the imprv models do, or else fcos-original"
        )
    return True


def load(checkpoint: Checkpoint, improved: bool) -> Model:
    """Rebuild the original FCOS, or its `improved` variant. Raises InputError for another backbone."""
    if not checkpoint.has("backbone.body.stem"):
        raise InputError(
            "it holds the original FCOS on neither ResNet nor ResNeXt; describe it with detbake.CustomModel"
        )
    require_research_code(checkpoint.module, r"(fcos_core|maskrcnn_benchmark)(\.\w+)+")
    state = State(checkpoint.tensors, eps=0)
    body, fpn, head = state / "backbone.body", state / "backbone.fpn", state / "rpn.head"
    inner, per_group = (body / "layer1.0.conv2").shape()[:2]
    laterals, outputs = ([fpn / f"fpn_{kind}{level}" for level in (2, 3, 4)] for kind in ("inner", "layer"))
    network = Wired(
        _forward,
        body=resnet(body, body / "stem", strides_first=inner == per_group),  # the ResNeXts are not Caffe's
        pyramid=pyramid(laterals, outputs, fpn / "top_blocks"),
        box_tower=fcos_tower(head / "bbox_tower"),
        class_tower=fcos_tower(head / "cls_tower"),
        boxes=(head / "bbox_pred").conv(bias=True, outputs=4),
        classes=(head / "cls_logits").conv(bias=True),
        centerness=(head / "centerness").conv(bias=True, outputs=1),
        scales=tuple((head / "scales" / level / "scale").values()[0] for level in range(len(_STRIDES))),
        improved=improved,
    )
    state.require_all_used()
    return Model(
        network=network,
        decoder=GridDecoder(
            _STRIDES,
            unit_anchors(_STRIDES if improved else [1] * len(_STRIDES)),
            Distances(size="linear" if improved else "exp"),
            replace(CENTERNESS, class_floor=0.05),
            pairs_per_level=1000,
            clip="last_pixel",
        ),
        classes=(head / "cls_logits").shape()[0],
        preprocess=_PREPROCESS,
        nms=NmsSettings(iou=0.6, multi_label=True, inclusive=True),
        size=(800, 1344),
        stride=32,
        assumptions=(guessed_size((800, 1344)), *_GUESSES, *([_IMPROVED] if improved else []), *padding_guess(network)),
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    maps = []
    for feature, scale in zip(m.pyramid(m.body(x)), m.scales, strict=True):
        located, classified = m.box_tower(feature), m.class_tower(feature)
        boxes = m.boxes(located) * scale
        centerness = m.centerness(located if m.improved else classified)
        maps += [boxes.relu() if m.improved else boxes, m.classes(classified), centerness]
    return maps
