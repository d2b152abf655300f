"""torchvision's SSD and SSDlite: prior boxes, and a softmax whose class 0 is the background."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.spec import NmsSettings, Preprocess
from detbake.models.checkpoint import Checkpoint
from detbake.models.codings import CenterSize
from detbake.models.decode import GridDecoder, as_anchors
from detbake.models.layers import Wired
from detbake.models.model import Model
from detbake.models.scores import SOFTMAX
from detbake.models.torchvision_settings import apply_recorded_layers, assumptions, normalising, recorded_settings
from detbake.models.weights import load_strictly, shape_of, take_channels

_SSD = {
    "fixed_size": (300, 300),
    "aspect_ratios": [[2], [2, 3], [2, 3], [2, 3], [2], [2]],
    "scales": [0.07, 0.15, 0.33, 0.51, 0.69, 0.87, 1.05],
    "steps": [8, 16, 32, 64, 100, 300],
    "image_mean": (0.48235, 0.45882, 0.40784),
    "image_std": (1 / 255,) * 3,
    "nms_thresh": 0.45,
    "topk_candidates": 400,
}
_SSDLITE = {
    "fixed_size": (320, 320),
    "aspect_ratios": [[2, 3]] * 6,
    "scales": [0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1.0],
    "steps": None,
    "image_mean": (0.5,) * 3,
    "image_std": (0.5,) * 3,
    "nms_thresh": 0.55,
    "topk_candidates": 300,
}


def is_ssd(checkpoint: Checkpoint) -> bool:
    return checkpoint.has("head.classification_head.module_list.0.weight")


def is_ssdlite(checkpoint: Checkpoint) -> bool:
    return checkpoint.has("head.classification_head.module_list.0.1.weight")


def load(checkpoint: Checkpoint, lite: bool) -> Model:
    from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

    settings: dict[str, Any] = (_SSDLITE if lite else _SSD) | recorded_settings(checkpoint)
    width, height = settings["fixed_size"]
    priors = DefaultBoxGenerator(settings["aspect_ratios"], scales=settings["scales"])
    sides = [pairs.clamp(max=1) if settings.get("clip", True) else pairs for pairs in priors._wh_pairs]
    counts = priors.num_anchors_per_location()
    first = f"head.classification_head.module_list.0{'.1' if lite else ''}.weight"
    classes = max(2, shape_of(checkpoint.tensors, first)[0] // counts[0])
    with torch.device("meta"):
        backbone, head = (_mobilenet if lite else _vgg)(checkpoint, counts, classes)
    network = Wired(_forward, backbone=backbone, head=head)
    load_strictly(network, checkpoint.tensors)
    apply_recorded_layers(network, checkpoint)
    for branch in (head.regression_head, head.classification_head):
        for level, count in enumerate(counts):
            owner, place = (branch.module_list[level], 1) if lite else (branch.module_list, level)
            owner[place] = take_channels(owner[place], count)
    return Model(
        network=normalising(network, settings["image_mean"], settings["image_std"]),
        decoder=GridDecoder(
            tuple(settings["steps"] or (16 << level for level in range(len(counts)))),
            as_anchors([(pairs * torch.tensor([width, height])).tolist() for pairs in sides]),
            CenterSize(offset=0.5, offset_unit="anchor", gains=(0.1, 0.2), max_growth=1000 / 16),
            SOFTMAX,
            spacing="stride" if settings["steps"] else "even",
            pairs_per_class=settings["topk_candidates"],
            clip="edge",
        ),
        classes=classes,
        preprocess=Preprocess(placement="stretch"),
        nms=NmsSettings(iou=settings["nms_thresh"], multi_label=True),
        size=(height, width),
        stride=1,
        fixed_size="its prior boxes are made for that size",
        assumptions=assumptions(checkpoint),
    )


def _forward(m: Any, x: Tensor) -> list[Tensor]:
    branches = (m.head.regression_head.module_list, m.head.classification_head.module_list)
    return [branch[level](feature) for level, feature in enumerate(m.backbone(x).values()) for branch in branches]


def _vgg(checkpoint: Checkpoint, counts: list[int], classes: int) -> tuple[nn.Module, Any]:
    from torchvision.models import vgg
    from torchvision.models.detection.ssd import SSDFeatureExtractorVGG, SSDHead

    if not checkpoint.has("backbone.scale_weight"):
        raise InputError("it holds an SSD on a backbone other than VGG-16; describe it with detbake.CustomModel")
    backbone = SSDFeatureExtractorVGG(vgg.make_layers(vgg.cfgs["D"]), highres=len(counts) > 6)
    return backbone, SSDHead([512, 1024, 512, 256, 256, 256, 256][: len(counts)], counts, classes)


def _mobilenet(checkpoint: Checkpoint, counts: list[int], classes: int) -> tuple[nn.Module, Any]:
    from torchvision.models import mobilenet_v3_large
    from torchvision.models.detection.ssdlite import SSDLiteFeatureExtractorMobileNet, SSDLiteHead

    heads = [f"head.classification_head.module_list.{level}.1.weight" for level in range(len(counts))]
    channels = [shape_of(checkpoint.tensors, name)[1] for name in heads]
    norm = partial(nn.BatchNorm2d, eps=1e-3)
    # The tail is halved unless training started from ImageNet weights.
    features = mobilenet_v3_large(norm_layer=norm, reduced_tail=channels[1] < 960).features
    return SSDLiteFeatureExtractorMobileNet(features, 13, norm), SSDLiteHead(channels, counts, classes, norm)
