"""ONNX detectors of no known family, against their own outputs."""

import textwrap

import cv2
import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert

from detbake import CustomModel, Detector, InputError, Preprocess, build_engine, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.models.heads.query import QueryDecoder
from detbake.models.loading import load_checkpoint
from tests.support.compare import assert_same, columns
from tests.support.foreign import PIXELS, SIZE, run_ours, run_theirs, save

EXTENT = torch.tensor(SIZE[::-1] * 2)


def corners(boxes):
    return box_convert(boxes, "cxcywh", "xyxy")


def detections(found):
    return found["boxes"], found["scores"], found["classes"]


class Priors(nn.Module):
    """An SSD with two priors a cell. `after` takes centres and sizes in fractions of the image, and three logits."""

    def __init__(self, after):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.locator, self.classifier = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 6, 1)
        self.after = after

    def forward(self, x):
        x = (9 * self.stem(x)).sin()
        offsets = self.locator(x).permute(0, 2, 3, 1).reshape(-1, 192, 4)
        logits = 4 * self.classifier(x).permute(0, 2, 3, 1).reshape(-1, 192, 3)
        centers = torch.tensor([[(n // 2 % 12 + 0.5) / 12, (n // 24 + 0.5) / 8] for n in range(192)])
        sizes = torch.tensor([[0.15], [0.3]]).repeat(96, 2)
        boxes = torch.cat([centers + 0.1 * offsets[..., :2] * sizes, (0.2 * offsets[..., 2:]).exp() * sizes], 2)
        return self.after(boxes, logits)


def softmax(logits, background):
    return (logits + 4 * torch.eye(3)[background]).softmax(2)


DENSE = {
    "background first": (lambda b, s: (softmax(s, 0), corners(b)), lambda s: softmax(s, 0)[..., 1:], {}),
    "background last": (lambda b, s: (b * EXTENT, softmax(s, 2)), lambda s: softmax(s, 2)[..., :2], {}),
    "y first": (lambda b, s: (corners(b)[..., [1, 0, 3, 2]], s.sigmoid()), torch.sigmoid, {}),
    "top left": (lambda b, s: (box_convert(b, "cxcywh", "xywh") * EXTENT, s.sigmoid()), torch.sigmoid, {}),
    "by column": (lambda b, s: torch.cat([b * EXTENT, s.sigmoid()], 2).transpose(1, 2), torch.sigmoid, {}),
    "boxes last, no batch": (lambda b, s: torch.cat([s.sigmoid(), corners(b)], 2)[0], torch.sigmoid, {}),
    "objectness": (
        lambda b, s: torch.cat([b * EXTENT, (s - torch.tensor([7, 0, 0])).sigmoid()], 2),
        lambda s: (s[..., :1] - 7).sigmoid() * s[..., 1:].sigmoid(),
        {},
    ),
    "told": (
        lambda b, s: torch.cat([b, s.sigmoid()], 2),
        lambda s: s[..., :1].sigmoid() * s[..., 1:].sigmoid(),
        {"scores": "objectness"},
    ),
}


@pytest.mark.parametrize("name", DENSE)
def test_decoded_tables(name, tmp_path):
    after, scores, values = DENSE[name]
    boxes, logits = Priors(lambda *both: both).requires_grad_(False)(PIXELS)
    metadata, found = run_ours(save(Priors(after), tmp_path), tmp_path, nms="none", set=values)
    np.testing.assert_allclose(found["boxes"], corners(boxes)[0] * EXTENT, atol=0.01)
    np.testing.assert_allclose(found["scores"], scores(logits)[0], rtol=1e-3, atol=1e-6)
    assert (metadata.family, metadata.reference) == ("onnx", "onnx_outputs")
    assert {guess.key for guess in metadata.assumptions} == {"divisor", "color", "placement", "scores"} - set(values)


def test_its_decode_stays_out_of_the_network_and_takes_any_batch(tmp_path):
    file = save(Priors(DENSE["background first"][0]), tmp_path)
    assert {"Exp", "Softmax"}.isdisjoint(node.op for node in load_checkpoint(file).model.graph.nodes)
    found = run_ours(file, tmp_path, nms="none", batch="dynamic", precision="fp16")[1]
    np.testing.assert_allclose(found["boxes"], run_theirs(file)[1][0] * EXTENT.numpy(), atol=0.1)


def test_its_own_nms_is_kept(tmp_path):
    def detect(boxes, logits):
        scores, classes = logits[0].sigmoid().max(1)
        boxes, scores, classes = (column[scores > 0.4] for column in (corners(boxes[0]) * EXTENT, scores, classes))
        kept = batched_nms(boxes, scores, classes, 0.3)[:25]
        return boxes[kept], scores[kept], classes[kept]

    file = save(Priors(detect), tmp_path)
    metadata, found = run_ours(file, tmp_path)
    assert (metadata.nms.conf, metadata.nms.iou, metadata.nms.max_det) == (0.4, 0.3, 25)
    assert_same(run_theirs(file), detections(found), least=10)


class Queries(nn.Module):
    """A DETR that chooses 20 queries by a top-k. `after` takes its boxes and logits, and any second input."""

    def __init__(self, after):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.rank = nn.Conv2d(3, 8, 8, 8), nn.Linear(8, 1)
        self.locator, self.classifier, self.after = nn.Linear(8, 4), nn.Linear(8, 5), after

    def forward(self, x, *second):
        maps = (9 * self.stem(x)).sin()
        grid = torch.linspace(-1, 1, 2 * 96).view(1, 8, 12, 2).expand(x.shape[0], -1, -1, -1)
        tokens = (maps + nn.functional.grid_sample(maps, grid, align_corners=False)).flatten(2).transpose(1, 2)
        tokens = tokens + torch.linspace(0, 1, 96)[:, None]
        queries = tokens.gather(1, self.rank(tokens).topk(20, 1).indices.expand(-1, -1, 8))
        return self.after(self.locator(queries).sigmoid(), self.classifier(queries) - 1, *second)


def top_pairs(boxes, logits, sizes):
    """As RT-DETR, D-FINE and DEIM end."""
    scores, pairs = logits.sigmoid().flatten(1).topk(12)
    boxes = corners(boxes) * sizes.repeat(1, 2)[:, None]
    return pairs % 5, boxes.gather(1, (pairs // 5)[..., None].repeat(1, 1, 4)), scores


def test_queries_with_a_second_input_for_sizes(tmp_path):
    inputs = {"images": PIXELS, "orig_target_sizes": torch.tensor([SIZE[::-1]])}
    file = save(Queries(top_pairs), tmp_path, inputs, dynamic_axes={name: {0: "N"} for name in inputs})
    labels, boxes, scores = (column[0] for column in run_theirs(file, *inputs.values()))
    metadata, found = run_ours(file, tmp_path, batch=2, conf=0.01)
    assert_same((boxes, scores, labels), detections(found), least=12)
    assert (metadata.preprocess, metadata.nms.rule) == (
        Preprocess(placement="stretch", interpolation="antialiased"),
        "none",
    )


@pytest.mark.parametrize(
    ("after", "scores", "decoder", "multi_label"),
    [
        (lambda b, s: (b, s), torch.sigmoid, QueryDecoder(), True),
        (lambda b, s: torch.cat([b, s.sigmoid()], 2), torch.sigmoid, QueryDecoder(), False),
        (
            lambda b, s: (s + 6 * torch.eye(5)[4], b),
            lambda s: (s + 6 * torch.eye(5)[4]).softmax(2)[..., :4],
            QueryDecoder("softmax"),
            False,
        ),
    ],
    ids=["RF-DETR", "Ultralytics", "DETR"],
)
def test_queries_without_selection(after, scores, decoder, multi_label, tmp_path):
    file = save(Queries(after), tmp_path)
    boxes, logits = Queries(lambda *both: both).requires_grad_(False)(PIXELS)
    metadata, found = run_ours(file, tmp_path, nms="none")
    np.testing.assert_allclose(found["boxes"], corners(boxes)[0] * EXTENT, atol=0.01)
    np.testing.assert_allclose(found["scores"], scores(logits)[0], atol=1e-4)
    assert (load_checkpoint(file).model.decoder, metadata.nms.multi_label) == (decoder, multi_label)


def test_what_cannot_be_told_is_refused(tmp_path):
    def halved(boxes, logits, sizes):
        labels, boxes, scores = top_pairs(boxes, logits, sizes)
        return labels, boxes, scores / 2

    for after, second, message in [
        (halved, {"orig_target_sizes": torch.tensor([SIZE[::-1]])}, "final detections are not"),
        (lambda b, s, gain: (b, s * gain), {"gain": torch.ones(1)}, r"takes gain \[1\] beside the image"),
        (lambda b, s: (b.logit(), s), {}, "no decoded boxes"),
    ]:
        with pytest.raises(InputError, match=message):
            load_checkpoint(save(Queries(after), tmp_path, {"images": PIXELS} | second))
    with pytest.raises(InputError, match="no decoded boxes"):
        load_checkpoint(save(Priors(lambda b, s: ((b * 50).sin().sigmoid(), s.sigmoid())), tmp_path))


class Gfl(nn.Module):
    """As NanoDet and PicoDet end: each level's scores, and then each level's undecoded bins."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.levels = nn.ModuleList(nn.Conv2d(3, 3 + 32, stride, stride) for stride in (8, 16))

    def forward(self, x):
        tables = [4 * conv(x).flatten(2).transpose(1, 2) for conv in self.levels]
        return *(table[..., :3].sigmoid() for table in tables), *(table[..., 3:] for table in tables)


def test_the_lines_of_a_refusal_export_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = save(Gfl(), tmp_path)
    with pytest.raises(InputError, match=r"Its outputs are .*\[1, 96, 3\].*\[1, 24, 32\]") as refusal:
        load_checkpoint(file)
    scope = {}
    exec(textwrap.dedent(str(refusal.value).split("\n", 1)[1]), scope)
    found = run_ours(scope["model"], tmp_path, nms="none", batch=2)[1]
    fine, coarse, bins, _ = run_theirs(file)
    np.testing.assert_allclose(found["scores"], np.vstack([fine[0], coarse[0]]), atol=1e-4)
    distances = torch.tensor(bins[0, 13]).view(4, 8).softmax(1) @ torch.arange(8.0)
    np.testing.assert_allclose(found["boxes"][13], 12 + 8 * distances * torch.tensor([-1, -1, 1, 1]), atol=0.01)


def test_an_onnx_path_is_checked_as_a_module_is(tmp_path):
    file = save(Priors(lambda b, s: (corners(b)[0] * EXTENT, s[0].sigmoid())), tmp_path)
    found = run_ours(CustomModel(file, SIZE, Preprocess(), decode=lambda b, s: (b, s)), tmp_path, nms="none")[1]
    np.testing.assert_allclose(found["scores"], run_theirs(file)[1], atol=1e-4)
    with pytest.raises(InputError, match="a sigmoid is applied twice"):
        load_checkpoint(CustomModel(file, SIZE, Preprocess(), decode=lambda b, s: (b, s.sigmoid())))
    with pytest.raises(InputError, match="takes only 64x96"):
        load_checkpoint(CustomModel(file, 64, Preprocess(), decode=lambda b, s: (b, s)))
    before = file.read_bytes()
    with pytest.raises(InputError):
        export_onnx(CustomModel(file, SIZE, Preprocess(), decode=lambda b, s: (b, s)), file, overwrite=True)
    assert file.read_bytes() == before


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_images_tell_the_preprocessing(shapes, tmp_path):
    model = load_checkpoint(CHECKPOINTS["retinanet"]).model
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    class Decoded(nn.Module):
        def __init__(self):
            super().__init__()
            self.network = model.network

        def forward(self, x):
            x = x * torch.tensor(std).view(3, 1, 1) + torch.tensor(mean).view(3, 1, 1)  # it takes normalised input
            return tuple(model.decoder.decode_all(self.network(x), (128, 128)).values())

    file, images = save(Decoded(), tmp_path, {"images": torch.zeros(1, 3, 128, 128)}), sorted(shapes.iterdir())
    assert load_checkpoint(file).model.preprocess.mean == (0, 0, 0)
    found = load_checkpoint(file, images=images).model
    assert (found.preprocess.mean, found.preprocess.std) == (mean, std)
    assert found.preprocess.color == "rgb"  # these shapes have every colour, so nothing wins
    repeated = {guess.key: guess.value for guess in found.assumptions if guess.value}
    assert load_checkpoint(file, overrides=repeated).model.preprocess == found.preprocess
    assert load_checkpoint(file, overrides={"mean": 0}, images=images).model.preprocess.mean == (0, 0, 0)


@pytest.mark.slow
def test_deimv2(data, val_images, exported, rtx, tmp_path):
    file = data / "weights/deimv2-atto.onnx"
    detector, count = Detector(exported(file)), 0
    for path in val_images[:4]:
        image = cv2.resize(cv2.imread(str(path))[..., ::-1], (320, 320))
        outputs = run_theirs(file, torch.from_numpy(image).permute(2, 0, 1)[None] / 255, [[320, 320]])
        labels, boxes, scores = (column[outputs[2] >= 0.25] for column in outputs)
        assert_same((boxes.clip(0, 320), scores, labels), columns(detector(image, "rgb")), least=0)
        count += len(scores)
    assert count > 20
    assert build_engine(exported(file), tmp_path / "a.engine").precision == "fp32"


@pytest.mark.slow
def test_yolov5_lite_with_its_anchors(data, val_images, tmp_path):
    file, anchors = (
        data / "third-party/yolov5-lite-e.onnx",
        "10,13,16,30,33,23,30,61,62,45,59,119,116,90,156,198,373,326",
    )
    with pytest.raises(InputError, match=r"holds no anchors.*--set anchors=.*\[1, 6300, 85\]"):
        load_checkpoint(file)
    image = cv2.resize(cv2.imread(str(val_images[0]))[..., ::-1], (320, 320))
    [[table]] = run_theirs(file, torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
    found = run_ours(file, tmp_path, image, nms="none", set={"anchors": anchors})[1]
    np.testing.assert_allclose(found["scores"], table[:, 4:5] * table[:, 5:], atol=1e-4)
    cells = [(side * side, n) for n, side in enumerate(np.repeat([40, 20, 10], 3))]
    sizes = np.array(anchors.split(","), float).reshape(9, 2)[[n for count, n in cells for _ in range(count)]]
    np.testing.assert_allclose(
        found["boxes"][:, 2:] - found["boxes"][:, :2], (table[:, 2:4] * 2) ** 2 * sizes, atol=0.05
    )
