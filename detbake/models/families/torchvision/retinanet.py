"""torchvision's RetinaNet (anchors, centre and size) and FCOS (no anchors, distances and centre-ness)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess, round_to_stride
from detbake.models.families.torchvision.settings import (
    MAX_GROWTH,
    PaddedGrid,
    apply_box_coder,
    checked_if_trusted,
    guessed_normalisation,
    normalising,
    pickled_detector,
    recorded_nms,
    recorded_normalisation,
    state_dict_guesses,
)
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.saved import plain
from detbake.models.heads.codings import CenterSize, Distances
from detbake.models.heads.grid import Anchors, GridDecoder, as_anchors, unit_anchors
from detbake.models.heads.scores import CENTERNESS, CLASS
from detbake.models.layers.blocks import Wired
from detbake.models.layers.resnet import conv_or_deformable, pyramid, resnet
from detbake.models.layers.state import State
from detbake.models.layers.torchvision_modules import with_plain_norms
from detbake.models.layers.weights import take_channels
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, Model, guessed_size
from detbake.models.own_code import CUSTOM_ADVICE

_RETINANET_SIZES = [[int(base * 2 ** (step / 3)) for step in range(3)] for base in (32, 64, 128, 256, 512)]
_RETINANET_RATIOS = [(0.5, 1.0, 2.0)] * 5
_SAVE_WHOLE = "save the whole model with torch.save(model, path)"


def is_retinanet_or_fcos(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has the classification head that torchvision's RetinaNet and FCOS share."""
    return checkpoint.has("head.classification_head.cls_logits")


def has_centerness(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has FCOS's centre-ness branch."""
    return checkpoint.has("head.regression_head.bbox_ctrness")


def load(checkpoint: Checkpoint, fcos: bool) -> Model:
    """Load a pickled model or a state dict of RetinaNet, or of FCOS. Raises InputError for what does not fit."""
    return (_from_pickle if checkpoint.module else _from_state_dict)(checkpoint, fcos)


def _from_state_dict(checkpoint: Checkpoint, fcos: bool) -> Model:
    # torchvision gives the first published RetinaNet an epsilon of its own.
    eps = checkpoint.overrides.take("eps", 0 if checkpoint.published == "retinanet_resnet50_fpn" else 1e-5)
    state = State(checkpoint.tensors, eps)
    locator, classifier, body = (
        state / "head.regression_head",
        state / "head.classification_head",
        state / "backbone.body",
    )
    if not (body / "layer1" or body / "conv1"):
        raise InputError(f"its backbone is no ResNet, and a state dict does not record its layers; {_SAVE_WHOLE}")
    count = max(1, (locator / "bbox_reg").shape()[0] // 4)
    classes = max(1, (classifier / "cls_logits").shape()[0] // count)
    laterals, outputs = (_unwrapped(state / f"backbone.fpn.{kind}_blocks") for kind in ("inner", "layer"))
    if len(laterals) not in (3, 4):
        raise InputError(f"backbone.fpn.inner_blocks has {len(laterals)} levels, expected 3 or 4; {_SAVE_WHOLE}")
    network = Wired(
        _forward,
        body=resnet(body, body),
        pyramid=pyramid(laterals, outputs, state / "backbone.fpn.extra_blocks"),
        box_tower=(fcos_tower if fcos else _retinanet_tower)(locator / "conv"),
        class_tower=(fcos_tower if fcos else _retinanet_tower)(classifier / "conv"),
        boxes=take_channels((locator / "bbox_reg").conv(bias=True, outputs=4 * count), count),
        classes=take_channels((classifier / "cls_logits").conv(bias=True, outputs=classes * count), count),
        centerness=(locator / "bbox_ctrness").conv(bias=True, outputs=count) if fcos else None,
    )
    state.require_all_used()

    strides = (4, 8, 16, 32, 64, 128)[-len(laterals) - 2 :]
    anchors = checkpoint.overrides.take_anchors([count] * len(strides))
    anchors = anchors or (unit_anchors(strides) if fcos else _default_anchors())
    if len(anchors) != len(strides) or len(anchors[0]) != count:
        raise InputError(
            f"head.regression_head.bbox_reg has {count} anchors on {len(strides)} levels, which is not torchvision's "
            f"default, and a state dict does not record their sizes; give them with --set anchors, or {_SAVE_WHOLE}"
        )
    channels = 1 if (body / "conv1").shape()[1] == 1 else 3
    mean, std = guessed_normalisation(checkpoint, IMAGENET_MEAN, IMAGENET_STD, channels)
    model = _describe(normalising(network, mean, std), strides, anchors, classes, mean, fcos)
    size = _canvas_guess(800, 1333) if checkpoint.published else guessed_size(model.size)
    guesses = (size, *state_dict_guesses(checkpoint, eps), *padding_guess(network))
    return replace(model, assumptions=guesses, channels=channels)


@torch.no_grad()
def _from_pickle(checkpoint: Checkpoint, fcos: bool) -> Model:
    """Its own backbone and towers, whatever they are made of, and the settings of its transform, anchors and coder."""
    from torchvision.models.detection import FCOS, RetinaNet  # takes a second that few families need
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    own = pickled_detector(checkpoint, FCOS if fcos else RetinaNet, AnchorGenerator)
    locator, classifier, transform = own.head.regression_head, own.head.classification_head, own.transform
    anchors = _sides(own.anchor_generator.cell_anchors)
    count = len(anchors[0])
    network: Any = Wired(
        _forward,
        body=with_plain_norms(own.backbone),
        pyramid=Wired(lambda m, maps: [maps] if isinstance(maps, Tensor) else list(maps.values())),
        box_tower=with_plain_norms(locator.conv),
        class_tower=with_plain_norms(classifier.conv),
        boxes=take_channels(locator.bbox_reg, count),
        classes=take_channels(classifier.cls_logits, count),
        centerness=locator.bbox_ctrness if fcos else None,
    )
    mean, std = recorded_normalisation(own)
    channels = 1 if len(mean) == 1 and _first_conv(own.backbone).in_channels == 1 else 3
    strides = tuple(
        256 // level.shape[2] for level in network.pyramid(network.body(torch.zeros(1, channels, 256, 256)))
    )
    if [len(level) for level in anchors] != [locator.bbox_reg.out_channels // 4] * len(strides):
        raise InputError(f"its anchor generator does not fit its head, which has {len(strides)} levels")
    if fcos and not own.box_coder.normalize_by_size:
        anchors = unit_anchors([1] * len(strides))
    model = _describe(network, strides, anchors, classifier.cls_logits.out_channels // count, mean, fcos)
    decoder = replace(model.grid, pairs_per_level=int(plain(own.topk_candidates)))
    if not fcos:
        growth = apply_box_coder(own.box_coder, [network.boxes], (1, 1, 1, 1))
        decoder = replace(decoder, coding=CenterSize(offset_unit="anchor", max_growth=growth))
    nms = recorded_nms(own, *((0.2, 100) if fcos else (0.05, 300)))
    model = _with_resizing(replace(model, decoder=decoder, nms=nms, channels=channels), transform, mean, std)
    return checked_if_trusted(model, own, checkpoint)


def _with_resizing(model: Model, transform: Any, mean: Sequence[float], std: Sequence[float]) -> Model:
    """Wrap the network in what `transform` does, and take its size."""
    multiple = int(plain(getattr(transform, "size_divisible", 32)))
    if not getattr(transform, "fixed_size", None):
        short, long, stride = int(plain(transform.min_size[-1])), int(plain(transform.max_size)), max(32, multiple)
        height, width = round_to_stride((min(short, long), long), stride)
        is_exact = (height, width) == (short, short)
        guesses = (*([] if is_exact else [_canvas_guess(short, long)]), *padding_guess(model.network))
        network = normalising(model.network, mean, std)
        return replace(model, network=network, size=(height, width), stride=stride, assumptions=guesses)
    width, height = (int(plain(side)) for side in transform.fixed_size)
    padding = (-height % multiple, -width % multiple)
    model = replace(
        model,
        network=normalising(model.network, mean, std, padding),
        preprocess=Preprocess(placement="stretch"),
        size=(height, width),
    )
    if not any(padding) and not (height % 32 or width % 32):
        return replace(model, stride=max(32, multiple))
    decoder = PaddedGrid(**vars(model.decoder), padded=(height + padding[0], width + padding[1]))
    return replace(model, decoder=decoder, stride=1, fixed_size="its transform records that size")


def _describe(
    network: nn.Module, strides: tuple[int, ...], anchors: Anchors, classes: int, mean: Sequence[float], fcos: bool
) -> Model:
    """With torchvision's default settings."""
    # torchvision pads with zeros after normalising; the mean colour is the nearest that bytes come to it.
    red, green, blue = (min(255, max(0, round(255 * value))) for value in [*mean] * (3 // len(mean)))
    return Model(
        network=network,
        decoder=GridDecoder(
            strides,
            anchors,
            coding=Distances(0.0) if fcos else CenterSize(offset_unit="anchor", max_growth=MAX_GROWTH),
            score_rule=CENTERNESS if fcos else CLASS,
            spacing="floor",
            pairs_per_level=1000,
            clip="edge",
        ),
        classes=classes,
        preprocess=Preprocess(rounding="down", placement="top_left", pad=(red, green, blue)),
        nms=NmsSettings(iou=0.6 if fcos else 0.5, multi_label=True),
        size=(800, 1344),
        stride=32,
    )


def _canvas_guess(short: int, long: int) -> Assumption:
    text = f"landscape images that fill the input, where torchvision scales each to {short} by at most {long}"
    return Assumption("size", text, "--size")


def padding_guess(network: nn.Module) -> tuple[Assumption, ...]:
    """Group norms take padding into their statistics, and upstream pads only to a multiple of 32."""
    if not any(isinstance(layer, nn.GroupNorm) for layer in network.modules()):
        return ()
    text = "images of the input's proportions, since more padding than upstream's shifts what its group norms compute"
    return (Assumption("padding", text, "a --size of your images' proportions, or --target cpu"),)


def _first_conv(module: nn.Module) -> nn.Conv2d:
    return next(layer for layer in module.modules() if isinstance(layer, nn.Conv2d))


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
    """The convolutions, group norms and ReLUs before one of FCOS's outputs."""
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


def _default_anchors() -> Anchors:
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    return _sides(AnchorGenerator(_RETINANET_SIZES, _RETINANET_RATIOS).cell_anchors)


def _sides(cell_anchors: Sequence[Tensor]) -> Anchors:
    """From each level's corners [A, 4] around a cell's point."""
    if any((level[:, :2] != -level[:, 2:]).any() for level in cell_anchors):
        raise InputError(f"its anchors are not centred on their cells; {CUSTOM_ADVICE}")
    return as_anchors([(level[:, 2:] - level[:, :2]).tolist() for level in cell_anchors])
