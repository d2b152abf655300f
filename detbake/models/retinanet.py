"""torchvision's RetinaNet (anchors, centre and size) and FCOS (no anchors, distances and centre-ness)."""

from typing import Any

from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.spec import NmsSettings, Preprocess
from detbake.models.checkpoint import Checkpoint
from detbake.models.codings import CenterSize, Distances
from detbake.models.decode import Anchors, GridDecoder, unit_anchors
from detbake.models.layers import Wired
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, Model
from detbake.models.resnet import conv_or_deformable, pyramid, resnet
from detbake.models.scores import CENTERNESS, CLASS
from detbake.models.state import State
from detbake.models.torchvision_settings import apply_recorded_layers, assumptions, normalising, recorded_settings
from detbake.models.weights import take_channels

_RETINANET_SIZES = [[int(base * 2 ** (step / 3)) for step in range(3)] for base in (32, 64, 128, 256, 512)]
_RETINANET_RATIOS = [(0.5, 1.0, 2.0)] * 5


def is_retinanet_or_fcos(checkpoint: Checkpoint) -> bool:
    return checkpoint.has("head.classification_head.cls_logits")


def has_centerness(checkpoint: Checkpoint) -> bool:
    return checkpoint.has("head.regression_head.bbox_ctrness")


def load(checkpoint: Checkpoint, fcos: bool) -> Model:
    # torchvision gives the first published RetinaNet an epsilon of its own.
    state = State(checkpoint.tensors, eps=0 if checkpoint.published == "retinanet_resnet50_fpn" else 1e-5)
    locator, classifier = state / "head.regression_head", state / "head.classification_head"
    count = max(1, (locator / "bbox_reg").shape()[0] // 4)
    classes = max(1, (classifier / "cls_logits").shape()[0] // count)
    laterals, outputs = (_unwrapped(state / f"backbone.fpn.{kind}_blocks") for kind in ("inner", "layer"))
    if len(laterals) not in (3, 4):
        raise InputError(f"backbone.fpn.inner_blocks has {len(laterals)} levels, expected 3 or 4")
    network = Wired(
        _forward,
        body=resnet(state / "backbone.body", state / "backbone.body"),
        pyramid=pyramid(laterals, outputs, state / "backbone.fpn.extra_blocks"),
        box_tower=(fcos_tower if fcos else _retinanet_tower)(locator / "conv"),
        class_tower=(fcos_tower if fcos else _retinanet_tower)(classifier / "conv"),
        boxes=take_channels((locator / "bbox_reg").conv(bias=True, outputs=4 * count), count),
        classes=take_channels((classifier / "cls_logits").conv(bias=True, outputs=classes * count), count),
        centerness=(locator / "bbox_ctrness").conv(bias=True, outputs=count) if fcos else None,
    )
    state.require_all_used()
    apply_recorded_layers(network, checkpoint)

    recorded = recorded_settings(checkpoint)
    strides = (4, 8, 16, 32, 64, 128)[-len(laterals) - 2 :]
    anchors = unit_anchors(strides) if fcos and "sizes" not in recorded else _anchors(recorded)
    if len(anchors) != len(strides) or len(anchors[0]) != count:
        raise InputError(
            f"head.regression_head.bbox_reg has {count} anchors on {len(strides)} levels, which is not torchvision's "
            "default, and a state dict does not record their sizes; save the whole model with torch.save(model, path)"
        )
    mean, std = recorded.get("image_mean", IMAGENET_MEAN), recorded.get("image_std", IMAGENET_STD)
    # torchvision pads with zeros after normalising; the mean colour is the nearest that bytes come to it.
    red, green, blue = (round(255 * value) for value in mean)
    short, long = recorded.get("min_size", (800,))[-1], recorded.get("max_size", 1333)
    return Model(
        network=normalising(network, mean, std),
        decoder=GridDecoder(
            strides,
            anchors,
            coding=Distances(0.0) if fcos else CenterSize(offset_unit="anchor", max_growth=1000 / 16),
            score_rule=CENTERNESS if fcos else CLASS,
            spacing="floor",
            pairs_per_level=recorded.get("topk_candidates", 1000),
            clip="edge",
        ),
        classes=classes,
        preprocess=Preprocess(rounding="down", placement="top_left", pad=(red, green, blue)),
        nms=NmsSettings(iou=recorded.get("nms_thresh", 0.6 if fcos else 0.5), multi_label=True),
        size=(min(short, long), long),
        stride=32,
        assumptions=assumptions(checkpoint),
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    maps = []
    for feature in m.pyramid(m.body(x)):
        located = m.box_tower(feature)
        boxes, classes = m.boxes(located), m.classes(m.class_tower(feature))
        maps += [boxes.relu(), classes, m.centerness(located)] if m.centerness else [boxes, classes]
    return maps


def _unwrapped(container: State) -> list[State]:
    """Published weights are from before torchvision 0.13 wrapped each convolution in a Sequential."""
    return [member if member / "weight" else member / 0 for member in container.members()]


def fcos_tower(state: State) -> nn.Module:
    layers: list[nn.Module] = []
    for index, member in enumerate(state.members(step=3)):
        layers += [conv_or_deformable(member, bias=True), (state / (3 * index + 1)).group_norm(), nn.ReLU()]
    return nn.Sequential(*layers)


def _retinanet_tower(state: State) -> nn.Module:
    if state / "0.weight":
        steps = [[(state / index).conv(bias=True)] for index in (0, 2, 4, 6)]
    elif state / "0.1":
        steps = [[(state / index / 0).conv(), (state / index / 1).group_norm()] for index in range(4)]  # type: ignore[list-item]
    else:
        steps = [[(state / index / 0).conv(bias=True)] for index in range(4)]
    return nn.Sequential(*(layer for step in steps for layer in (*step, nn.ReLU())))


def _anchors(recorded: dict[str, Any]) -> Anchors:
    from torchvision.models.detection.anchor_utils import AnchorGenerator  # takes a second that few families need

    generator = AnchorGenerator(
        recorded.get("sizes", _RETINANET_SIZES), recorded.get("aspect_ratios", _RETINANET_RATIOS)
    )
    return tuple(tuple((x2 - x1, y2 - y1) for x1, y1, x2, y2 in level.tolist()) for level in generator.cell_anchors)
