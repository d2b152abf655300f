"""ONNX files with masks, keypoints and rotated boxes, against their own outputs."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import box_convert

from detbake import Detector, InputError, build_engine, export_onnx
from detbake.models.heads.grid import GridDecoder
from detbake.models.loading import load_checkpoint
from tests.support.compare import assert_same
from tests.support.foreign import SIZE, run_ours, run_theirs, save

ANCHORS = [[12, 20, 24, 16, 20, 20], [30, 40, 50, 34, 44, 44]]


class Headed(nn.Module):
    """Two convolutions before one of upstream's heads."""

    def __init__(self, make_head, after=lambda outputs: outputs):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.down, self.head = nn.Conv2d(3, 16, 8, 8), nn.Conv2d(16, 16, 2, 2), make_head()
        self.head.stride, self.head.export, self.head.format = torch.tensor([8.0, 16.0]), True, "onnx"
        self.after = after
        for conv in (layer for name, layer in self.named_modules() if type(layer) is nn.Conv2d and "dfl" not in name):
            nn.init.kaiming_normal_(conv.weight)

    def forward(self, x):
        fine = (3 * self.stem(x)).sin()
        return self.after(self.head([fine, self.down(fine)]))


def ultralytics_head(kind, ending="table", classes=3, bins=16, **options):
    from ultralytics.engine.exporter import NMSModel
    from ultralytics.nn.modules import head

    is_nms_free = ending == "top-k"
    model = Headed(lambda: getattr(head, kind)(classes, reg_max=bins, end2end=is_nms_free, ch=(16, 16), **options))
    model.head.end2end, model.head.max_det, model.head.xyxy = is_nms_free, 20, ending == "nms"
    for branch in (model.head.one2one_cv2 if is_nms_free else model.head.cv2) if bins == 1 else ():
        branch[-1].bias.data += 3
    model.task, model.names = {"Seg": "segment", "Pos": "pose", "OBB": "obb"}[kind[:3]], range(classes)
    settings = {"conf": 0.3, "iou": 0.6, "max_det": 20, "agnostic_nms": False, "dynamic": False, "batch": 1}
    return NMSModel(model, SimpleNamespace(format="onnx", opset=17, **settings)) if ending == "nms" else model


def assert_fields(found, boxes, rest, others=()):
    """`boxes` are the file's four columns, and `rest` those that are neither these nor scores."""
    if "rotated_boxes" in found:
        np.testing.assert_allclose(found["rotated_boxes"], np.hstack([boxes, rest]), atol=0.01)
        return
    np.testing.assert_allclose(found["boxes"], boxes, atol=0.01)
    if others:
        np.testing.assert_allclose(found["masks"], rest, atol=1e-3)
        np.testing.assert_allclose(found["prototypes"], others[0][0], atol=1e-3)
        return
    points = rest.reshape(*found["keypoints"].shape[:2], -1)
    np.testing.assert_allclose(found["keypoints"][..., : points.shape[2]], points, atol=0.01)
    assert points.shape[2] == 3 or (found["keypoints"][..., 2] == 1).all()


def corners(boxes):
    return box_convert(torch.tensor(boxes), "cxcywh", "xyxy").numpy()


HEADS = {
    "seg": ("Segment", {"nm": 8, "npr": 8}),
    "seg with as many classes": ("Segment", {"nm": 3, "npr": 8}),
    "seg26": ("Segment26", {"nm": 8, "npr": 8, "bins": 1}),
    "pose": ("Pose", {"kpt_shape": (4, 3)}),
    "pose without confidence": ("Pose", {"kpt_shape": (6, 2)}),
    "pose26 with one class": ("Pose26", {"kpt_shape": (4, 3), "bins": 1, "classes": 1}),
    "obb": ("OBB", {}),
    "obb26 with one class": ("OBB26", {"bins": 1, "classes": 1}),
}


@pytest.mark.parametrize("name", HEADS)
def test_ultralytics_tables(name, upstream, tmp_path):
    file = save(ultralytics_head(HEADS[name][0], **HEADS[name][1]), tmp_path)
    (table, *others), (metadata, found) = run_theirs(file), run_ours(file, tmp_path, nms="none", batch=2)
    boxes, scores, rest = np.split(table[0].T, [4, 4 + len(metadata.class_names)], 1)
    assert len(metadata.class_names) == HEADS[name][1].get("classes", 3)
    np.testing.assert_allclose(found["scores"], scores, atol=1e-4)
    assert_fields(found, boxes if "obb" in name else corners(boxes), rest, others)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        *((name, "nms") for name in ("seg", "pose", "obb")),
        *((name, "top-k") for name in ("seg26", "pose26 with one class", "obb26 with one class")),
    ],
)
def test_ultralytics_detections(name, ending, upstream, tmp_path):
    file = save(ultralytics_head(HEADS[name][0], ending, **HEADS[name][1]), tmp_path)
    (rows, *others), (metadata, found) = run_theirs(file), run_ours(file, tmp_path)
    rows = rows[0][rows[0, :, 4] >= metadata.nms.conf]
    assert len(rows) >= 5
    assert (metadata.nms.iou, metadata.nms.max_det) == (0.6 if ending == "nms" else 1, 20)
    np.testing.assert_allclose(np.stack([found["scores"], found["classes"]], 1), rows[:, 4:6], atol=1e-4)
    assert_fields(found, rows[:, :4], rows[:, 6:], others)


def test_yolov5_seg(upstream, tmp_path):
    from yolov5.models.yolo import Segment

    model = Headed(lambda: Segment(3, ANCHORS, 8, 8, (16, 16), inplace=False))
    model.head.anchors /= model.head.stride.view(-1, 1, 1)
    file = save(model, tmp_path)
    ([table], *others), (metadata, found) = run_theirs(file), run_ours(file, tmp_path, nms="none")
    assert metadata.family == "yolov5"
    np.testing.assert_allclose(found["scores"], table[:, 4:5] * table[:, 5:8], atol=1e-4)
    assert_fields(found, corners(table[:, :4]), table[:, 8:], others)


class PoseFork(nn.Module):
    """YOLOv7's keypoint head, with two classes and two keypoints. With `widths`, convolutions share its channels."""

    def __init__(self, widths, gain=2):
        super().__init__()
        self.levels = nn.ModuleList(nn.ModuleList(nn.Conv2d(16, width, 1) for width in widths) for _ in ANCHORS)
        self.gain = gain

    def forward(self, features):
        rows = []
        for x, convs, stride, anchors in zip(features, self.levels, (8, 16), ANCHORS, strict=True):
            height, width = SIZE[0] // stride, SIZE[1] // stride
            t = torch.cat([conv(x) for conv in convs], 1).view(-1, 3, 13, height * width).transpose(2, 3)
            cells = torch.tensor([[n % width, n // width] for n in range(height * width)])
            sizes = (t[..., 2:4].sigmoid() * 2) ** 2 * torch.tensor(anchors).view(3, 1, 2)
            parts = [(t[..., :2].sigmoid() * 2 - 0.5 + cells) * stride, sizes, t[..., 4:7].sigmoid()]
            for n in (7, 10):
                parts += [(t[..., n : n + 2] * self.gain - 0.5 + cells) * stride, t[..., n + 2 : n + 3].sigmoid()]
            rows.append(torch.cat(parts, 3).flatten(1, 2))
        return torch.cat(rows, 1)


@pytest.mark.parametrize(("widths", "gain", "is_ours"), [([39], 2, True), ([21, 18], 2, False), ([39], 0.7, False)])
def test_yolov7_keypoints(widths, gain, is_ours, tmp_path):
    model = Headed(lambda: PoseFork(widths, gain))
    for parameter in model.head.parameters():
        parameter.data *= 0.3
    file = save(model, tmp_path)
    [[table]], (_, found) = run_theirs(file), run_ours(file, tmp_path, nms="none")
    np.testing.assert_allclose(found["scores"], table[:, 4:5] * table[:, 5:7], atol=1e-4)
    assert_fields(found, corners(table[:, :4]), table[:, 7:])
    assert isinstance(load_checkpoint(file).model.decoder, GridDecoder) == is_ours


@pytest.mark.parametrize(("name", "ending"), [("seg", "table"), ("obb", "table"), ("pose26 with one class", "top-k")])
def test_a_field_that_the_file_changes_is_not_read_as_the_stock_one(name, ending, upstream, tmp_path):
    def shifted(outputs):
        table, *others = outputs if isinstance(outputs, tuple) else [outputs]
        axis = 2 if ending == "top-k" else 1
        most, last = table.split([table.shape[axis] - 1, 1], axis)
        return torch.cat([most, last + 2], axis), *others

    model = ultralytics_head(HEADS[name][0], ending, **HEADS[name][1])
    model.after = shifted
    with pytest.raises(InputError, match="Its outputs are"):
        load_checkpoint(save(model, tmp_path))


def test_a_fixed_vocabulary_is_a_yolo_head(upstream, tmp_path):
    from ultralytics.nn.modules.head import WorldDetect

    class World(WorldDetect):
        def forward(self, features):
            return super().forward(features, self.text)

    for with_bn in (True, False):
        model = Headed(lambda: World(5, 8, with_bn, ch=(16, 16)))  # noqa: B023
        model.head.text = torch.randn(1, 5, 8)
        for contrast in model.head.cv4:
            contrast.bias.data.fill_(-1)
        file = save(model, tmp_path)
        [[table]], (metadata, found) = run_theirs(file), run_ours(file, tmp_path, nms="none")
        assert metadata.nms.iou == 0.7
        np.testing.assert_allclose(found["scores"], table[4:].T, atol=1e-4)
        np.testing.assert_allclose(found["boxes"], corners(table[:4].T), atol=0.01)


def test_yolov9_with_its_auxiliary_head(upstream, tmp_path):
    from ultralytics.nn.modules.head import Detect

    class Dual(nn.ModuleList):
        def forward(self, features):
            for head in self:
                head.stride, head.export = self.stride, True
            return [head(features) for head in self]

    file = save(Headed(lambda: Dual(Detect(3, ch=(16, 16)) for _ in range(2))), tmp_path)
    found = run_ours(file, tmp_path, nms="none")[1]
    np.testing.assert_allclose(found["scores"], run_theirs(file)[1][0, 4:].T, atol=1e-4)


def test_yolov6_with_ones_for_objectness(upstream, tmp_path):
    from ultralytics.nn.modules.head import Detect

    def with_ones(table):
        return torch.cat([table[:, :4], torch.ones_like(table[:, :1]), table[:, 4:]], 1).transpose(1, 2)

    file = save(Headed(lambda: Detect(3, reg_max=1, ch=(16, 16)), with_ones), tmp_path)
    metadata, found = run_ours(file, tmp_path, nms="none")
    np.testing.assert_allclose(found["scores"], run_theirs(file)[0][0, :, 5:], atol=1e-4)
    assert (metadata.nms.rule, metadata.family != "onnx") == ("iou", True)


def test_ultralytics_rt_detr(upstream, tmp_path):
    from ultralytics.nn.modules.head import RTDETRDecoder

    model = Headed(lambda: RTDETRDecoder(3, (16, 16), hd=32, nq=20, ndp=2, nh=2, ndl=2, d_ffn=32))
    for layer in (layer for layer in model.modules() if isinstance(layer, nn.Linear)):
        layer.reset_parameters()
    file = save(model, tmp_path)
    [[rows]], (metadata, found) = run_theirs(file), run_ours(file, tmp_path, conf=0.01)
    expected = corners(rows[:, :4]) * (SIZE[::-1] * 2), rows[:, 4], rows[:, 5]
    assert_same(expected, (found["boxes"], found["scores"], found["classes"]), least=20)
    assert (metadata.preprocess.placement, metadata.preprocess.mean) == ("stretch", (0, 0, 0))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["seg", "pose", "obb"])
def test_they_build_on_tensorrt(name, upstream, rtx, tmp_path):
    file = save(ultralytics_head(HEADS[name][0], "nms", **HEADS[name][1]), tmp_path)
    export_onnx(file, tmp_path / "ours.onnx", precision="fp16", nms="static")
    assert build_engine(tmp_path / "ours.onnx", tmp_path / "ours.engine").precision == "fp16"


@pytest.mark.slow
def test_a_published_file_with_landmarks(data, val_images, tmp_path):
    file, image = data / "third-party/yolov5-landmarks.onnx", cv2.resize(cv2.imread(str(val_images[0])), (640, 640))
    [[table]] = run_theirs(file, torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    scores = table[:, 4:5] * table[:, 13:]
    best = scores.max(1).argmax()
    export_onnx(file, tmp_path / "ours.onnx", conf=float(scores.max()) / 2)
    found = Detector(tmp_path / "ours.onnx")(image, "rgb")
    assert found.scores[0] == pytest.approx(scores.max(), rel=0.01)
    np.testing.assert_allclose(
        found.keypoints[0, :, :2].clip(0, 640).ravel(), table[best, 5:13].clip(0, 640), atol=0.05
    )
