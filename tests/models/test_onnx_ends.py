"""ONNX files with arithmetic of their own before the network or after the decode, against their source in torch."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert

from detbake import Detector, InputError, build_engine, export_onnx
from detbake.images.scenes import make_scene
from detbake.models.heads.grid import GridDecoder
from detbake.models.loading import load_checkpoint
from tests.support.compare import assert_same, columns

SIZE = (64, 96)
IMAGE = make_scene(SIZE, 3).pixels
LEVELS = torch.from_numpy(IMAGE).permute(2, 0, 1)[None].float()
ANCHORS = [[(12, 20), (24, 16)], [(30, 40), (50, 34)]]
MEAN, STD = (torch.tensor(values).view(1, 3, 1, 1) for values in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))


def same(x):
    return x


class Tiny(nn.Module):
    """Two levels of YOLOv5 with three classes, between two functions."""

    def __init__(self, before=same, after=same, decodes=True):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.down = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 2, 2)
        self.heads = nn.ModuleList(nn.Conv2d(8, 16, 1) for _ in range(2))
        self.stem.weight.data *= 10
        self.before, self.after, self.decodes = before, after, decodes
        self.requires_grad_(False).eval()

    def forward(self, x):
        fine, rows = self.stem(self.before(x)).tanh(), []
        for head, feature, stride, anchors in zip(self.heads, (fine, self.down(fine)), (8, 16), ANCHORS, strict=True):
            height, width = SIZE[0] // stride, SIZE[1] // stride
            t = head(feature).view(-1, 2, 8, height * width).transpose(2, 3).sigmoid()
            cells = torch.tensor([[n % width, n // width] for n in range(height * width)])
            sizes = (t[..., 2:4] * 2) ** 2 * torch.tensor(anchors)[:, None]
            t = torch.cat([(t[..., :2] * 2 - 0.5 + cells) * stride, sizes, t[..., 4:]], 3) if self.decodes else t
            rows.append(t.flatten(1, 2))
        return self.after(torch.cat(rows, 1))

    def save(self, folder, example=LEVELS):
        torch.onnx.export(self, example, folder / "in.onnx", opset_version=13, dynamo=False, input_names=["images"])
        return folder / "in.onnx"


def corners(table):
    return box_convert(table[..., :4], "cxcywh", "xyxy")


def scores(table):
    return table[..., 4:5] * table[..., 5:]


def assert_gives(file, boxes, class_scores, **options):
    """Every cell's box and scores, for IMAGE."""
    metadata = export_onnx(file, file.with_name("out.onnx"), nms="none", **options)
    batch = np.stack([IMAGE[::-1]] * (metadata.batch - 1) + [IMAGE])
    found = ort.InferenceSession(file.with_name("out.onnx")).run(["boxes", "scores"], {"images": batch})
    np.testing.assert_allclose(found[0][-1], boxes[0], atol=0.02)
    np.testing.assert_allclose(found[1][-1], class_scores[0], atol=1e-4)
    return metadata


@pytest.mark.parametrize(
    ("before", "given", "example"),
    [
        (same, LEVELS / 255, LEVELS),
        (lambda x: x / 255, LEVELS, LEVELS),
        (lambda x: (x - MEAN) / STD, LEVELS / 255, LEVELS),
        (lambda x: (x - MEAN * 255) / (STD * 255), LEVELS, LEVELS),
        (lambda x: x / 127.5 - 1, LEVELS, LEVELS),
        (lambda x: x[:, [2, 1, 0]], LEVELS.flip(1) / 255, LEVELS),
        (lambda x: x.permute(0, 3, 1, 2).flip(1).float() / 255, *[LEVELS.flip(1).permute(0, 2, 3, 1).byte()] * 2),
    ],
    ids=["plain", "divides", "normalises", "normalises levels", "to plus and minus 1", "swaps", "uint8 BGR pixels"],
)
@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_arithmetic_on_the_input_is_done_once(before, given, example, target, tmp_path):
    table = Tiny(before)(given)
    metadata = assert_gives(Tiny(before).save(tmp_path, example), corners(table), scores(table), target=target)
    assert {"--set divisor", "--set color"} <= {guess.flag.split("=")[0] for guess in metadata.assumptions}


def test_a_division_folded_into_the_weights_is_seen_and_can_be_overruled(tmp_path):
    network = Tiny()
    network.stem.weight /= 255
    table, faint = network(LEVELS), network(LEVELS / 255)
    assert_gives(network.save(tmp_path), corners(table), scores(table))
    assert_gives(network.save(tmp_path), corners(faint), scores(faint), set={"divisor": 255})


@pytest.mark.parametrize(
    ("on_boxes", "on_scores", "is_ours"),
    [
        (corners, lambda t: scores(t).sqrt(), True),
        (corners, lambda t: t[..., 4:5] ** 0.4 * t[..., 5:] ** 0.6, True),
        (corners, lambda t: (scores(t) * 1.5).clamp(max=1), False),
        (corners, lambda t: scores(t) * torch.tensor([1, 0.5, 0.9]), False),
        (corners, lambda t: scores(t)[..., [2, 0, 1]], False),
        (lambda t: corners(t) + torch.tensor([-1, -1, 2, 2]), scores, False),
        (lambda t: corners(t).clamp(0, 80), scores, False),
    ],
    ids=["root", "powers", "gain", "weights", "reordered classes", "margin", "clipped"],
)
def test_arithmetic_after_the_decode_is_kept(on_boxes, on_scores, is_ours, tmp_path):
    file, table = Tiny(after=lambda t: (on_boxes(t), on_scores(t))).save(tmp_path), Tiny()(LEVELS / 255)
    assert assert_gives(file, on_boxes(table), on_scores(table), batch=2).reference == "onnx_outputs"
    assert isinstance(load_checkpoint(file).model.decoder, GridDecoder) == is_ours


@pytest.mark.parametrize(
    "after",
    [
        lambda t: (corners(t)[..., [1, 0, 3, 2]] / torch.tensor(SIZE * 2), scores(t).transpose(1, 2)),
        lambda t: torch.cat([corners(t), *(v.float() for v in scores(t).max(2, keepdim=True))], 2),
        lambda t: torch.cat([t[..., :5], scores(t)], 2),
        lambda t: torch.cat([t[..., :4], t[..., 4:].logit()], 2),
        lambda t: t[0],
        scores,
    ],
    ids=["normalised yxyx", "best class", "multiplied", "logits", "no batch", "scores alone"],
)
def test_other_layouts_of_the_same_table(after, tmp_path):
    table = Tiny()(LEVELS / 255)
    assert_gives(Tiny(after=after).save(tmp_path), corners(table), scores(table))


@pytest.mark.parametrize(("precision", "target"), [("fp16", "tensorrt"), ("int8", "tensorrt"), ("int8", "cpu")])
def test_a_kept_decode_works_in_every_precision(precision, target, shapes, rtx, tmp_path):
    file = Tiny(lambda x: x / 255, lambda t: (corners(t) + 1, scores(t) * 0.9)).save(tmp_path)
    options = {"calib": shapes, "min_agreement": 0} if precision == "int8" else {}
    export_onnx(file, tmp_path / "out.onnx", precision=precision, target=target, batch="dynamic", **options)
    best = scores(Tiny()(LEVELS / 255)).max().item() * 0.9
    assert Detector(tmp_path / "out.onnx")(IMAGE, "rgb").scores[0] == pytest.approx(best, abs=0.02)
    if precision == "fp16":
        export_onnx(file, tmp_path / "out.onnx", precision=precision, nms="static", max_det=10)
        assert build_engine(tmp_path / "out.onnx", tmp_path / "out.engine").precision == precision


def test_anchors_can_be_given(tmp_path):
    file, table = Tiny(decodes=False).save(tmp_path), Tiny()(LEVELS / 255)
    assert assert_gives(file, corners(table), scores(table), set={"anchors": ANCHORS}).reference == "onnx_network"
    with pytest.raises(InputError, match="each would have 16 values"):
        load_checkpoint(file, overrides={"anchors": "1,2,3,4"})
    with pytest.raises(InputError, match="anchors has no effect"):
        load_checkpoint(Tiny().save(tmp_path), overrides={"anchors": ANCHORS})


class Suppress(torch.autograd.Function):
    """Stands for a node of the file. What it returns in torch only gives the tracer shapes."""

    @staticmethod
    def forward(context, boxes, class_scores, plugin):
        four = torch.ones(1, 1).int(), torch.ones(1, 9, 4), torch.ones(1, 9), torch.ones(1, 9).int()
        return four if plugin else torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g, boxes, class_scores, plugin):
        if plugin:
            settings = {"iou_threshold_f": 0.3, "score_threshold_f": 0.28, "max_output_boxes_i": 9, "box_coding_i": 0}
            return g.op("TRT::EfficientNMS_TRT", boxes, class_scores, **settings, outputs=4)
        limits = (g.op("Constant", value_t=torch.tensor([value])) for value in (500, 0.3, 0.28))
        return g.op("NonMaxSuppression", boxes, class_scores, *limits)


def with_operator(table, on_scores=scores, last=same):
    boxes, values = corners(table), on_scores(table)
    _, classes, cells = Suppress.apply(boxes, values.transpose(1, 2), False).unbind(1)
    return boxes[0, cells], last(values[0, cells, classes]), classes


def suppressed(boxes, class_scores, most=300):
    cells, classes = (class_scores[0] > 0.28).nonzero().T
    kept = batched_nms(boxes[0, cells], class_scores[0, cells, classes], classes, 0.3)[:most]
    return boxes[0, cells[kept]].numpy().clip(0, SIZE[::-1] * 2), class_scores[0, cells, classes][kept], classes[kept]


@pytest.mark.parametrize(
    ("on_scores", "last"),
    [(scores, same), (lambda t: scores(t) * 0.9 + 0.01, same), (scores, torch.sqrt)],
    ids=["plain", "own scores", "root after NMS"],
)
def test_onnx_nms_is_kept(on_scores, last, tmp_path):
    export_onnx(Tiny(after=lambda t: with_operator(t, on_scores, last)).save(tmp_path), tmp_path / "out.onnx")
    table = Tiny()(LEVELS / 255)
    boxes, values, classes = suppressed(corners(table), on_scores(table))
    found = Detector(tmp_path / "out.onnx")(IMAGE, "rgb")
    assert_same((boxes, last(values).numpy(), classes.numpy()), columns(found), least=10)


def test_torchvisions_nms_is_kept(tmp_path):
    def detect(table):
        values, classes = scores(table)[0].max(1)
        boxes, values, classes = (column[values > 0.3] for column in (corners(table)[0], values, classes))
        kept = batched_nms(boxes, values, classes, 0.6)[:12]
        return boxes[kept], values[kept], classes[kept]

    export_onnx(Tiny(after=detect).save(tmp_path), tmp_path / "out.onnx")
    boxes, values, classes = (column.numpy() for column in Tiny(after=detect)(LEVELS / 255))
    found = Detector(tmp_path / "out.onnx")(IMAGE, "rgb")
    assert_same((boxes.clip(0, SIZE[::-1] * 2), values, classes), columns(found), least=12)


def test_the_plugins_settings_are_kept_unless_options_replace_them(tmp_path):
    file = Tiny(after=lambda t: Suppress.apply(corners(t), scores(t).sqrt(), True)).save(tmp_path)
    export_onnx(file, tmp_path / "out.onnx")
    table = Tiny()(LEVELS / 255)
    expected = [np.asarray(column) for column in suppressed(corners(table), scores(table).sqrt(), 9)]
    assert_same(expected, columns(Detector(tmp_path / "out.onnx")(IMAGE, "rgb")), least=9)
    nms = export_onnx(file, tmp_path / "out.onnx", max_det=50).nms
    assert (nms.conf, nms.iou, nms.max_det, nms.multi_label) == (0.28, 0.3, 50, True)


def test_an_fp16_file(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(file := Tiny().save(tmp_path))), file)
    table = Tiny().half().float()(LEVELS / 255)
    assert_gives(file, corners(table), scores(table))


@pytest.mark.parametrize(
    ("after", "message"),
    [
        (lambda t: (corners(t) * 3, scores(t)), "no boxes in input pixels"),
        (lambda t: (corners(t), scores(t) * 100), "3 values that are not scores"),
        (lambda t: with_operator(t, last=lambda s: s * 0.5), "final detections are not.*without NMS"),
    ],
)
def test_an_ending_that_cannot_be_kept_is_refused(after, message, tmp_path):
    with pytest.raises(InputError, match=f"{message}.*Its outputs are"):
        load_checkpoint(Tiny(after=after).save(tmp_path))


def test_a_picodet_like_file_is_not_called_a_yolov5(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 80 + 32, 8, 8))
    network.register_forward_hook(lambda *call: (call[2][:, :80].sigmoid().flatten(2), call[2][:, 80:].flatten(2)))
    torch.onnx.export(network, LEVELS, tmp_path / "a.onnx", dynamo=False)
    with pytest.raises(InputError, match=r"code outside the file.*\[1, 80, 96\], .*\[1, 32, 96\]"):
        load_checkpoint(tmp_path / "a.onnx")
