"""Detectors with seeded weights, built, saved and run by their own libraries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn

from detbake.images.scenes import make_scene

SIZE = (192, 256)
UPSTREAM = Path(__file__).parents[2] / ".upstream"


@dataclass(frozen=True)
class Seeded:
    path: Path
    family: str
    module: nn.Module
    detect: Callable
    """From uint8 RGB [H, W, 3] of the network's size and a threshold, to boxes, scores and class ids."""


def make(name, path):
    torch.manual_seed(0)
    family, build = MODELS[name]
    module, contents, detect = build()
    torch.save(contents, path)
    return Seeded(path, family, module, torch.no_grad()(detect))


def as_batch(pixels, divisor=255):
    return torch.from_numpy(np.ascontiguousarray(pixels)).permute(2, 0, 1)[None] / divisor


@torch.no_grad()
def _enliven(module, forward, heads, divisor=255):
    """Give the norms real statistics and uneven gains, and the `heads` ({conv: (mean, spread)}) a useful range."""
    norms = [layer for layer in module.modules() if isinstance(layer, nn.BatchNorm2d)]
    module.eval()
    for norm in norms:
        # Small gains keep activations near their linear range, so rounding is not amplified layer after layer.
        norm.weight.uniform_(0.3, 0.6)
        norm.bias.uniform_(0.2, 0.8)
        norm.momentum = 1.0
        norm.train()

    def spread_out(conv, inputs, output):
        mean, spread = heads[conv]
        factor = spread / output.std((0, 2, 3)).clamp(min=1e-6)
        conv.weight *= factor.view(-1, 1, 1, 1)
        conv.bias.copy_((conv.bias - output.mean((0, 2, 3))) * factor + mean)
        hooks.pop(conv).remove()

    hooks = {conv: conv.register_forward_hook(spread_out) for conv in heads}
    forward(torch.cat([as_batch(make_scene(SIZE, seed).pixels, divisor) for seed in range(4)]))
    module.eval()


def _rows(detections):
    rows = detections.numpy()
    return rows[:, :4].clip(0, SIZE[::-1] * 2), rows[:, 4], rows[:, 5].astype(int)


def _anchor_based(model, nms):
    _enliven(model, model, dict.fromkeys(model.model[-1].m, (-1.8, 1.0)))
    model.names = [f"thing{index}" for index in range(model.model[-1].nc)]
    return model, {"model": model}, lambda pixels, conf: _rows(nms(model(as_batch(pixels))[0], conf, 0.45)[0])


def _yolov5(config, classes=3, anchors=None, width=0.125):
    from yolov5.models.common import Conv
    from yolov5.models.yolo import DetectionModel
    from yolov5.utils.general import non_max_suppression

    if isinstance(config, str):
        config = yaml.safe_load((UPSTREAM / f"yolov5/models/{config}.yaml").read_text())
    config = config | {"width_multiple": width} | ({"anchors": anchors} if anchors else {})
    model = DetectionModel(config, nc=classes)
    Conv.default_act = nn.SiLU()  # a config's own activation would stay for the next model
    return _anchor_based(model, non_max_suppression)


_OWN_ANCHORS = [[12, 16, 19, 36, 40, 28, 30, 30], [36, 75, 76, 55, 72, 146, 60, 60]]
_OLD_V5 = {
    "nc": 3,
    "depth_multiple": 1,
    "anchors": _OWN_ANCHORS,
    "backbone": [
        [-1, 1, "Focus", [128, 3]],
        [-1, 1, "Conv", [128, 3, 2]],
        [-1, 2, "BottleneckCSP", [128]],
        [-1, 1, "Conv", [256, 3, 2]],
        [-1, 1, "C3x", [256]],
        [-1, 1, "Conv", [256, 3, 2]],
        [-1, 1, "SPP", [256, [5, 9, 13]]],
    ],
    "head": [[[4, 6], 1, "Detect", ["nc", "anchors"]]],
}


def _yolov7(head, classes=3, fuse=False):
    from yolov7.models.yolo import Model
    from yolov7.utils.general import non_max_suppression

    layers = [
        [-1, 1, "ReOrg", []],
        [-1, 1, "Conv", [16, 3, 1]],
        [-1, 1, "DownC", [32]],
        [-1, 1, "Conv", [32, 3, 1, "None", 1, "nn.LeakyReLU(0.1)"]],
        [[-1, -2], 1, "Shortcut", [1]],
        [-1, 1, "MP", []],
        [-1, 1, "SP", [5]],
        [[-1, -2], 1, "Concat", [1]],
        [-1, 1, "RepConv", [64, 3, 1]],
        [-1, 1, "RepConv", [32, 3, 2]],
        [-1, 1, "SPPCSPC", [32]],
    ]
    taps, anchors = [8, 10], _OWN_ANCHORS
    if head == "IAuxDetect":  # upstream builds it only with four levels
        layers += [[-1, 1, "Conv", [32, 3, 2]], [-1, 1, "Conv", [32, 3, 2]]]
        taps, anchors = [8, 10, 11, 12, 7, 9, 11, 12], _OWN_ANCHORS * 2
    config = {"nc": classes, "depth_multiple": 1, "width_multiple": 1, "anchors": anchors, "backbone": layers}
    model = Model(config | {"head": [[taps, 1, head, ["nc", "anchors"]]]})
    made = _anchor_based(model, non_max_suppression)
    if fuse:
        model.fuse()
    return made


def ultralytics(config, classes=3, nms_free=False):
    from ultralytics.nn.tasks import DetectionModel, yaml_model_load
    from ultralytics.utils import DEFAULT_CFG
    from ultralytics.utils.nms import non_max_suppression

    settings = yaml_model_load(config)
    if "scales" not in settings:
        settings["width_multiple"] = 0.125
    model = DetectionModel(settings, nc=classes, verbose=False)
    head = model.model[-1]
    locator, classifier = (head.one2one_cv2, head.one2one_cv3) if nms_free else (head.cv2, head.cv3)
    distances = (0.0, 2.0) if head.reg_max > 1 else (3.0, 0.7)
    heads = {branch[-1]: (-3.5, 1.0) for branch in classifier} | {branch[-1]: distances for branch in locator}
    model.end2end = nms_free
    _enliven(model, model, heads)
    model.args = DEFAULT_CFG
    contents = {"model": None, "ema": model, "train_args": {"imgsz": 250}, "best_fitness": np.float64(0.5)}

    def detect(pixels, conf):
        return _rows(non_max_suppression(model(as_batch(pixels))[0], conf, 0.7, end2end=nms_free)[0])

    return model, contents, detect


def _yolox(config, classes=3):
    import yolox.config
    from yolox.data.data_augment import preproc
    from yolox.utils.boxes import postprocess

    settings = getattr(yolox.config, config)()
    settings.num_classes = classes
    model = settings.get_model()
    head = model.head
    heads = dict.fromkeys([*head.cls_preds, *head.obj_preds], (-1.2, 1.0)) | dict.fromkeys(head.reg_preds, (0.5, 0.5))
    _enliven(model, model, heads, divisor=1)

    def detect(pixels, conf):
        batch = torch.from_numpy(preproc(pixels[..., ::-1], SIZE)[0])[None]
        rows = postprocess(model(batch), classes, conf, 0.45)[0]
        return _rows(torch.cat([rows[:, :4], rows[:, 4:5] * rows[:, 5:6], rows[:, 6:]], 1))

    return model, {"model": model.state_dict(), "start_epoch": 300}, detect


def torchvision_detect(model, pixels, conf):
    model.score_thresh, model.detections_per_img = conf, 300
    with torch.no_grad():
        found = model.eval()(list(as_batch(pixels)))[0]
    return found["boxes"].numpy(), found["scores"].numpy(), found["labels"].numpy()


def _torchvision_heads(model, batch):
    return model.head(list(model.backbone(model.transform(list(batch))[0].tensors).values()))


def _torchvision(builder, logit, classes=5, whole=False, **options):
    from torchvision.models import detection

    options |= {"weights_backbone": None, "num_classes": classes, "min_size": SIZE[0], "max_size": SIZE[1]}
    model = getattr(detection, builder)(**options)
    for name, parameter in model.head.named_parameters():
        if parameter.ndim == 4 and ".conv." in name:
            nn.init.kaiming_normal_(parameter)
    locator = (0.0, 0.3) if "retinanet" in builder else (1.5, 1.0)
    heads = {model.head.classification_head.cls_logits: (logit, 1.0), model.head.regression_head.bbox_reg: locator}
    _enliven(model, partial(_torchvision_heads, model), heads)
    return model, model if whole else model.state_dict(), partial(torchvision_detect, model)


def _retinanet_with_own_settings():
    from torchvision.models.detection.anchor_utils import AnchorGenerator

    anchors = AnchorGenerator([(size, size * 1.5) for size in (16, 32, 64, 128, 256)], [(0.7, 1.4)] * 5)
    options = {"anchor_generator": anchors, "nms_thresh": 0.4, "image_mean": [0.5] * 3, "image_std": [0.3] * 3}
    return _torchvision("retinanet_resnet50_fpn", -4.0, whole=True, topk_candidates=20, **options)


def _ssd(builder, whole=False, **options):
    from torchvision.models import detection

    model = getattr(detection, builder)(weights_backbone=None, num_classes=5, **options)
    if whole:
        model.transform.fixed_size = SIZE[::-1]
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    branches = {model.head.classification_head: (0.0, 1.0), model.head.regression_head: (0.0, 1.5)}
    heads = {[*level.modules()][-1]: aim for branch, aim in branches.items() for level in branch.module_list}
    _enliven(model, partial(_torchvision_heads, model), heads)
    return model, model if whole else model.state_dict(), partial(torchvision_detect, model)


MODELS = {
    "v5": ("yolov5", partial(_yolov5, "yolov5n")),
    "v5-deep": ("yolov5", partial(_yolov5, "yolov5x")),
    "v5-one-class": ("yolov5", partial(_yolov5, "yolov5n", classes=1)),
    "v5-p2": ("yolov5", partial(_yolov5, "hub/yolov5-p2", anchors=[[8, 10, 20, 16]] * 4)),
    "v5-p6": ("yolov5", partial(_yolov5, "hub/yolov5n6")),
    "v5-ghost": ("yolov5", partial(_yolov5, "hub/yolov5s-ghost", width=0.25)),
    "v5-leaky": ("yolov5", partial(_yolov5, "hub/yolov5s-LeakyReLU")),
    "v5-v3-tiny": ("yolov5", partial(_yolov5, "hub/yolov3-tiny")),
    "v5-old-blocks": ("yolov5", partial(_yolov5, _OLD_V5)),
    "v7": ("yolov7", partial(_yolov7, "IDetect")),
    "v7-aux": ("yolov7", partial(_yolov7, "IAuxDetect")),
    "v7-fused": ("yolov7", partial(_yolov7, "Detect", fuse=True)),
    "v7-one-class": ("yolov7", partial(_yolov7, "IDetect", classes=1)),
    "v8": ("yolov8", partial(ultralytics, "yolov8n.yaml")),
    "v8-p2": ("yolov8", partial(ultralytics, "yolov8n-p2.yaml")),
    "v8-p6": ("yolov8", partial(ultralytics, "yolov8n-p6.yaml")),
    "v8-ghost": ("yolov8", partial(ultralytics, "yolov8n-ghost.yaml")),
    "11": ("yolo11", partial(ultralytics, "yolo11n.yaml")),
    "11-one-class": ("yolo11", partial(ultralytics, "yolo11n.yaml", classes=1)),
    "11-large": ("yolo11", partial(ultralytics, "yolo11l.yaml")),
    "26": ("yolo26", partial(ultralytics, "yolo26n.yaml", nms_free=True)),
    "v3u": ("yolov3u", partial(ultralytics, "yolov3-spp.yaml")),
    "v3u-tiny": ("yolov3u", partial(ultralytics, "yolov3-tiny.yaml")),
    "v5u": ("yolov5u", partial(ultralytics, "yolov5n.yaml")),
    "x": ("yolox", partial(_yolox, "YoloxNano")),
    "x-one-class": ("yolox", partial(_yolox, "YoloxTiny", classes=1)),
    "x-medium": ("yolox", partial(_yolox, "YoloxM")),
    "retinanet": ("retinanet", partial(_torchvision, "retinanet_resnet50_fpn", -4.5)),
    "retinanet-v2": ("retinanet", partial(_torchvision, "retinanet_resnet50_fpn_v2", -4.5)),
    "retinanet-pickled": ("retinanet", _retinanet_with_own_settings),
    "fcos": ("fcos", partial(_torchvision, "fcos_resnet50_fpn", -4.5)),
    "ssd": ("ssd", partial(_ssd, "ssd300_vgg16")),
    "ssdlite": ("ssdlite", partial(_ssd, "ssdlite320_mobilenet_v3_large")),
    "ssdlite-pickled": ("ssdlite", partial(_ssd, "ssdlite320_mobilenet_v3_large", whole=True, topk_candidates=15)),
}
OWN_SIZES = {"ssd": (300, 300), "ssdlite": (320, 320)}
