"""Models with masks, keypoints or rotated boxes and seeded weights, built, saved and run by their own libraries."""

from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
import yaml
from torch import nn

from tests.support.seeded import SIZE, UPSTREAM, _enliven, as_batch

ANCHORS = [[12, 16, 19, 36, 40, 28], [36, 75, 76, 55, 72, 146]]


@dataclass(frozen=True)
class Task:
    path: Path
    module: nn.Module
    field: str | None
    detect: object
    """From uint8 RGB of the network's size and a threshold, to scores, class ids, and the geometry by name."""


@cache
def maker(folder):
    """A function that makes each model once."""
    return cache(lambda name: make(name, folder / f"task-{name}.pt"))


def make(name, path):
    torch.manual_seed(0)
    module, field, detect = MODELS[name]()
    torch.save({"model": module}, path)
    return Task(path, module, field, torch.no_grad()(detect))


def _last_convs(branches):
    return [[*branch.modules()][-1] for branch in branches]


def ultralytics(config, task="detect", nms_free=False, fuse=False, texts=None, **changes):
    from ultralytics.nn import tasks
    from ultralytics.nn.modules import Conv
    from ultralytics.utils import ops
    from ultralytics.utils.nms import non_max_suppression

    settings = {"nc": 3} | (tasks.yaml_model_load(config) if isinstance(config, str) else config) | changes
    kinds = {"detect": "Detection", "masks": "Segmentation", "keypoints": "Pose", "rotated_boxes": "OBB"}
    model = getattr(tasks, f"{texts or kinds[task]}Model")(settings, nc=3, verbose=False)
    Conv.default_act = nn.SiLU()  # a config's own activation would stay for the next model
    head, prefix = model.model[-1], "one2one_" if nms_free else ""
    aims = {"cv2": (0.0, 2.0) if head.reg_max > 1 else (3.0, 0.7), "cv3": (-3.5, 1.0)}
    aims["cv4_kpts" if hasattr(head, "cv4_kpts") else "cv4"] = (0.0, 1.0)
    if texts:  # as set_classes leaves them
        setattr(model, "txt_feats" if texts == "World" else "pe", torch.randn(1, 3, 512))
        aims = {"cv2": aims["cv2"], "cv5": (0.0, 1.0)}
        for contrast in getattr(head, f"{prefix}cv4"):
            contrast.bias.data.fill_(-3.5)
            contrast.logit_scale.data.fill_(0.7)
    model.end2end = nms_free
    _enliven(model, model, {c: aim for n, aim in aims.items() for c in _last_convs(getattr(head, prefix + n, ()))})
    for name, parameter in model.named_parameters():
        if name.endswith("gamma"):  # which starts too small to show
            parameter.data.uniform_(0.2, 1.0)
    if fuse and texts:
        head.fuse(torch.nn.functional.normalize(model.pe, dim=2))
    elif fuse:
        model.fuse(verbose=False)

    def detect(pixels, conf, iou=0.7):
        table = model(as_batch(pixels))[0]
        table, prototypes = table if task == "masks" else (table, None)
        rows = non_max_suppression(table, conf, iou, nc=3, rotated=task == "rotated_boxes", end2end=nms_free)[0]
        geometry = {"boxes": rows[:, :4].clip(torch.zeros(4), torch.tensor(SIZE[::-1] * 2))}
        if task == "masks":
            geometry[task] = ops.process_mask_native(prototypes[0], rows[:, 6:], geometry["boxes"], SIZE) > 0
        elif task == "keypoints":
            geometry[task] = rows[:, 6:].reshape(len(rows), *head.kpt_shape)
        elif task == "rotated_boxes":
            geometry = {task: ops.xywhr2xyxyxyxy(rows[:, [0, 1, 2, 3, 6]])}
        return _result(rows, geometry)

    return model, None if task == "detect" else task, detect


def _result(rows, geometry):
    return rows[:, 4].numpy(), rows[:, 5].numpy().astype(int), {name: v.numpy() for name, v in geometry.items()}


def _yolov5(config, masks):
    from yolov5.models.yolo import DetectionModel, SegmentationModel
    from yolov5.utils.general import non_max_suppression
    from yolov5.utils.segment.general import process_mask_native

    config = yaml.safe_load((UPSTREAM / f"yolov5/models/{config}.yaml").read_text()) | {"width_multiple": 0.125}
    model = (SegmentationModel if masks else DetectionModel)(config, nc=3)
    _enliven(model, model, dict.fromkeys(model.model[-1].m, (-1.8, 1.0)))
    if masks:  # coefficients of one sign would give empty masks
        for conv in model.model[-1].m:
            conv.bias.data.view(3, -1)[:, 8:] += 1.8

    def detect(pixels, conf):
        outputs = model(as_batch(pixels))
        rows = non_max_suppression(outputs[0], conf, 0.45, nm=32 * masks)[0]
        geometry = {"boxes": rows[:, :4].clip(torch.zeros(4), torch.tensor(SIZE[::-1] * 2))}
        if masks:
            geometry["masks"] = process_mask_native(outputs[1][0], rows[:, 6:], geometry["boxes"], SIZE) > 0
        return _result(rows, geometry)

    return model, "masks" if masks else None, detect


def _yolov7_pose(deep):
    from yolov7.models import yolo
    from yolov7.models.common import DWConv
    from yolov7.utils.general import non_max_suppression_kpt

    layers = [[-1, 1, "Conv", [16, 3, 2]] for _ in range(4)]
    config = {"nc": 1, "depth_multiple": 1, "width_multiple": 1, "anchors": ANCHORS, "backbone": layers}
    model = yolo.Model(config | {"head": [[[2, 3], 1, "IKeypoint", ["nc", "anchors", 17]]]})
    head = model.model[-1]
    if deep:
        head.m_kpt = nn.ModuleList(nn.Sequential(DWConv(16, 16, 3), conv) for conv in head.m_kpt)
    _enliven(model, model, dict.fromkeys([*head.m, *_last_convs(head.m_kpt)], (-1.0, 1.0)))

    def detect(pixels, conf):
        rows = non_max_suppression_kpt(model(as_batch(pixels))[0], conf, 0.45, nc=1, nkpt=17, kpt_label=True)[0]
        boxes = rows[:, :4].clip(torch.zeros(4), torch.tensor(SIZE[::-1] * 2))
        return _result(rows, {"boxes": boxes, "keypoints": rows[:, 6:].reshape(-1, 17, 3)})

    return model, "keypoints", detect


def _stock_blocks():
    """Ultralytics' configs cannot name all of its blocks, so they take the place of layers that keep their width."""
    from ultralytics.nn import modules, tasks

    blocks = [
        *(modules.CBAM(32), modules.C3TR(32, 32), modules.PSA(32, 32), modules.C2fPSA(32, 32), modules.C1(32, 32)),
        *(modules.block.C3f(32, 32), modules.A2C2f(32, 32, area=4, residual=True, e=1.0)),
        *(modules.RepConv(32, 32, bn=True), modules.ConvTranspose(32, 32, 3, 1, 1)),
    ]
    layers = [[-1, 1, "Conv", [32, 3, 2]]] * 4 + [[-1, 1, "nn.Identity", []]] * len(blocks)
    parse = tasks.parse_model

    def parse_with_blocks(*arguments, **options):
        model, saved = parse(*arguments, **options)
        for index, block in enumerate(blocks, 4):
            block.i, block.f, model[index] = index, -1, block
        return model, saved

    tasks.parse_model = parse_with_blocks
    try:
        return ultralytics({"backbone": layers, "head": [[[2, len(layers) - 1], 1, "Detect", ["nc"]]]})
    finally:
        tasks.parse_model = parse


_SMALL = {"scales": {"n": [0.25, 0.125, 256]}, "scale": "n"}
_TINY = {"backbone": [[-1, 1, "Conv", [16, 3, 2]]] * 5}


def _head(kind, task, *arguments, **options):
    """Only the head differs between tasks, so the backbone is five convolutions."""
    config = _TINY | {"head": [[[2, 3, 4], 1, kind, ["nc", *arguments]]]}
    config |= {"end2end": True, "reg_max": 1} if kind.endswith("26") else {}
    config |= {"kpt_shape": arguments[0]} if task == "keypoints" else {}
    return partial(ultralytics, config, task, **options)


WITH_FIELDS = {
    "Segment": _head("Segment", "masks", 8, 16),
    "Segment26": _head("Segment26", "masks", 8, 16, nms_free=True),
    "Pose": _head("Pose", "keypoints", [17, 3]),
    "Pose-plain": _head("Pose", "keypoints", [4, 2]),
    "Pose26": _head("Pose26", "keypoints", [1, 3], nms_free=True),
    "Pose26-fused": _head("Pose26", "keypoints", [5, 2], nms_free=True, fuse=True),
    "OBB": _head("OBB", "rotated_boxes", 1),
    "OBB26": _head("OBB26", "rotated_boxes", 1, nms_free=True),
    "YOLOESegment26": _head("YOLOESegment26", "masks", 8, 16, 512, True, nms_free=True, texts="YOLOESeg"),
    "YOLOESegment-fused": _head("YOLOESegment", "masks", 8, 16, 512, True, texts="YOLOESeg", fuse=True),
    "v5-seg": partial(_yolov5, "segment/yolov5n-seg", masks=True),
    "v7-pose": partial(_yolov7_pose, deep=False),
    "v7-pose-deep": partial(_yolov7_pose, deep=True),
}
NEWER = {
    "v6": partial(ultralytics, "yolov6n.yaml", **_SMALL),
    "v9": partial(ultralytics, "yolov9t.yaml"),
    "v9e": partial(ultralytics, "yolov9e.yaml"),
    "v10": partial(ultralytics, "yolov10n.yaml", nms_free=True),
    "v10-fused": partial(ultralytics, "yolov10n.yaml", nms_free=True, fuse=True),
    "12": partial(ultralytics, "yolo12n.yaml"),
    "world": partial(ultralytics, "yolov8n-worldv2.yaml", texts="World"),
    "stock-blocks": _stock_blocks,
    "v5-transformer": partial(_yolov5, "hub/yolov5s-transformer", masks=False),
}
MODELS = WITH_FIELDS | NEWER


def threshold(task, image):
    """One that leaves many detections, and none right at it."""
    return float(task.detect(image, 0.05)[0][:40][-2:].mean())


def assert_matches(expected, found, least=20):
    """Every detection of upstream's has a partner with its score and class, and that partner has its geometry."""
    scores, classes, geometry = expected
    assert least <= len(scores) == len(found)
    ours = found.corners if "rotated_boxes" in geometry else found.boxes
    theirs = geometry.get("rotated_boxes", geometry.get("boxes"))
    if "rotated_boxes" in geometry:  # the corners may start anywhere
        distances = np.abs(theirs[:, None, :, None] - ours[None, :, None]).max(4).min(3).max(2)
    else:
        distances = np.abs(theirs[:, None] - ours).max(2)
    partners = (distances + np.abs(scores[:, None] - found.scores) + (classes[:, None] != found.class_ids)).argmin(1)
    assert len(set(partners)) == len(partners)
    assert distances[np.arange(len(scores)), partners].max() < 0.05
    np.testing.assert_allclose(found.scores[partners], scores, atol=1e-3)
    np.testing.assert_array_equal(found.class_ids[partners], classes)
    if "keypoints" in geometry:
        points = geometry["keypoints"]
        points = points if points.shape[2] == 3 else np.dstack([points, np.ones(points.shape[:2])])
        np.testing.assert_allclose(found.keypoints[partners], points.clip(0, [*SIZE[::-1], 1]), atol=0.02)
    if "masks" in geometry:
        masks = np.stack([found.masks[index] for index in partners])
        assert (masks & geometry["masks"]).sum() > 0.98 * (masks | geometry["masks"]).sum() > 1000
