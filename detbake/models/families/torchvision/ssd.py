"""torchvision's SSD and SSDlite: prior boxes, and a softmax whose class 0 is the background."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess, Size, format_size
from detbake.models.families.torchvision.settings import (
    MAX_GROWTH,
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
from detbake.models.heads.codings import CenterSize
from detbake.models.heads.grid import Anchors, GridDecoder, as_anchors
from detbake.models.heads.scores import SOFTMAX
from detbake.models.layers.blocks import Wired
from detbake.models.layers.torchvision_modules import with_plain_norms
from detbake.models.layers.weights import count_members, load_strictly, shape_of, take_channels
from detbake.models.model import Model
from detbake.models.own_code import CUSTOM_ADVICE

_CODER_WEIGHTS = (10, 10, 5, 5)


@dataclass(frozen=True)
class _Defaults:
    side: int
    aspect_ratios: list[list[int]]
    scales: list[float]
    steps: list[int] | None
    mean: tuple[float, ...]
    std: tuple[float, ...]
    score_thresh: float
    nms_thresh: float
    detections_per_img: int
    topk_candidates: int


_SSD = _Defaults(
    side=300,
    aspect_ratios=[[2], [2, 3], [2, 3], [2, 3], [2], [2]],
    scales=[0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
    steps=[8, 16, 32, 64, 100, 300],
    mean=(0.48235, 0.45882, 0.40784),
    std=(1 / 255,) * 3,
    score_thresh=0.01,
    nms_thresh=0.45,
    detections_per_img=200,
    topk_candidates=400,
)
_SSDLITE = _Defaults(
    side=320,
    aspect_ratios=[[2, 3]] * 6,
    scales=[0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0],
    steps=None,
    mean=(0.5,) * 3,
    std=(0.5,) * 3,
    score_thresh=0.001,
    nms_thresh=0.55,
    detections_per_img=300,
    topk_candidates=300,
)


def is_ssd(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has SSD's plain head."""
    return checkpoint.has("head.classification_head.module_list.0.weight")


def is_ssdlite(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has SSDlite's depthwise head."""
    return checkpoint.has("head.classification_head.module_list.0.1.weight")


def load(checkpoint: Checkpoint, lite: bool) -> Model:
    """Load a pickled model or a state dict of SSD, or of SSDlite. Raises InputError for what does not fit."""
    return (_from_pickle if checkpoint.module else _from_state_dict)(checkpoint, _SSDLITE if lite else _SSD)


def _from_state_dict(checkpoint: Checkpoint, defaults: _Defaults) -> Model:
    from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

    lite, overrides = defaults is _SSDLITE, checkpoint.overrides
    size = overrides.take("size", checkpoint.size or (defaults.side, defaults.side))
    last = f"head.{{}}_head.module_list.{{}}{'.1' if lite else ''}.weight"
    levels = range(count_members(checkpoint.tensors, "head.regression_head.module_list"))
    counts = [max(1, shape_of(checkpoint.tensors, last.format("regression", n))[0] // 4) for n in levels or [0]]
    anchors = overrides.take_anchors(counts)
    anchors = anchors or _priors(DefaultBoxGenerator(defaults.aspect_ratios, scales=defaults.scales), size)
    if [len(level) for level in anchors] != counts or len(counts) != len(defaults.aspect_ratios):
        raise InputError(
            f"its levels have {counts} prior boxes, which is not torchvision's default, and a state dict does not "
            "record their sizes; save the whole model with torch.save(model, path)"
        )
    classes = max(2, shape_of(checkpoint.tensors, last.format("classification", 0))[0] // counts[0])
    with torch.device("meta"):
        backbone, head = (_mobilenet if lite else _vgg)(checkpoint, counts, classes)
    load_strictly(Wired(_forward, backbone=backbone, head=head), checkpoint.tensors)
    network = normalising(
        _network(backbone, head, counts), *guessed_normalisation(checkpoint, defaults.mean, defaults.std)
    )
    guesses = state_dict_guesses(checkpoint, 1e-3 if lite else None)
    if not (checkpoint.size or checkpoint.published):
        guesses += (Assumption("priors", f"training at {format_size(size)}", "--set size=N, in place of --size"),)
    return replace(_describe(network, anchors, defaults.steps, classes, size, defaults), assumptions=guesses)


def _from_pickle(checkpoint: Checkpoint, defaults: _Defaults) -> Model:
    """Its own backbone and heads, whatever they are made of, and the settings of its transform, priors and coder."""
    from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
    from torchvision.models.detection.ssd import SSD

    own = pickled_detector(checkpoint, SSD, DefaultBoxGenerator)
    fixed_size, multiple = own.transform.fixed_size, own.transform.size_divisible
    if not fixed_size or any(plain(side) % multiple for side in fixed_size):
        raise InputError(f"its transform does not stretch images to one size without padding; {CUSTOM_ADVICE}")
    size = (int(plain(fixed_size[1])), int(plain(fixed_size[0])))
    anchors, (mean, std) = _priors(own.anchor_generator, size), recorded_normalisation(own)
    network: Any = _network(with_plain_norms(own.backbone), copy.deepcopy(own.head), list(map(len, anchors)))
    box_convs = [list(level.modules())[-1] for level in network.head.regression_head.module_list]
    growth = apply_box_coder(own.box_coder, box_convs, _CODER_WEIGHTS)
    classes = own.head.classification_head.num_columns
    model = _describe(normalising(network, mean, std), anchors, own.anchor_generator.steps, classes, size, defaults)
    coding = replace(model.grid.coding, max_growth=growth)  # type: ignore[type-var]
    first = next(layer for layer in own.backbone.modules() if isinstance(layer, nn.Conv2d))
    # An SSD that was not made by a builder has the class's defaults, whatever its head.
    usual = _SSD if own.score_thresh == _SSD.score_thresh else defaults
    model = replace(
        model,
        decoder=replace(model.grid, coding=coding, pairs_per_class=int(plain(own.topk_candidates))),
        nms=recorded_nms(own, usual.score_thresh, usual.detections_per_img),
        channels=1 if first.in_channels == len(mean) == 1 else 3,
    )
    return checked_if_trusted(model, own, checkpoint)


def _priors(generator: Any, size: Size) -> Anchors:
    sides = [pairs.clamp(0, 1) if generator.clip else pairs for pairs in generator._wh_pairs]
    return as_anchors([(pairs * torch.tensor(size[::-1])).tolist() for pairs in sides])


def _network(backbone: nn.Module, head: Any, counts: list[int]) -> nn.Module:
    for branch in (head.regression_head, head.classification_head):
        for level, count in enumerate(counts):
            is_nested = isinstance(branch.module_list[level], nn.Sequential)
            owner, place = (branch.module_list[level], -1) if is_nested else (branch.module_list, level)
            owner[place] = take_channels(owner[place], count)
    return Wired(_forward, backbone=backbone, head=head)


def _describe(
    network: nn.Module, anchors: Anchors, steps: list[int] | None, classes: int, size: Size, defaults: _Defaults
) -> Model:
    return Model(
        network=network,
        decoder=GridDecoder(
            tuple(steps or (16 << level for level in range(len(anchors)))),
            anchors,
            CenterSize(offset=0.5, offset_unit="anchor", gains=(0.1, 0.2), max_growth=MAX_GROWTH),
            SOFTMAX,
            spacing="stride" if steps else "even",
            pairs_per_class=defaults.topk_candidates,
            clip="edge",
        ),
        classes=classes,
        preprocess=Preprocess(placement="stretch"),
        nms=NmsSettings(iou=defaults.nms_thresh, multi_label=True),
        size=size,
        stride=1,
        fixed_size="its prior boxes are made for that size (for a state dict trained at another, give --set size=N)",
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    branches = (m.head.regression_head.module_list, m.head.classification_head.module_list)
    return [branch[level](feature) for level, feature in enumerate(m.backbone(x).values()) for branch in branches]


def _vgg(checkpoint: Checkpoint, counts: list[int], classes: int) -> tuple[nn.Module, Any]:
    from torchvision.models import vgg
    from torchvision.models.detection.ssd import SSDFeatureExtractorVGG, SSDHead

    if not checkpoint.has("backbone.scale_weight"):
        raise InputError("it holds an SSD on a backbone other than VGG-16; save it whole with torch.save(model, path)")
    backbone = SSDFeatureExtractorVGG(vgg.make_layers(vgg.cfgs["D"]), highres=len(counts) > 6)
    return backbone, SSDHead([512, 1024, 512, 256, 256, 256, 256][: len(counts)], counts, classes)


def _mobilenet(checkpoint: Checkpoint, counts: list[int], classes: int) -> tuple[nn.Module, Any]:
    from torchvision.models import mobilenet_v3_large
    from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead

    heads = [f"head.classification_head.module_list.{level}.1.weight" for level in range(len(counts))]
    channels = [shape_of(checkpoint.tensors, name)[1] for name in heads]
    norm = partial(nn.BatchNorm2d, eps=checkpoint.overrides.take("eps", 1e-3))
    # The tail is halved unless training started from ImageNet weights.
    features = mobilenet_v3_large(norm_layer=norm, reduced_tail=channels[1] < 960).features
    return SSDLiteFeatureExtractorMobileNet(features, 13, norm), SSDLiteHead(channels, counts, classes, norm)
