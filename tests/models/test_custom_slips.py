"""Mistakes in a user's own network, networks that only look mistaken, and operators that need help to export."""

import cv2
import numpy as np
import onnxruntime as ort
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torchvision.ops import DeformConv2d

from detbake import AnchorBoxes, CenterSize, CustomModel, DetbakeError, Distances, Preprocess, build_engine, export_onnx
from detbake.images.scenes import make_scene
from detbake.models.layers.blocks import Wired
from detbake.models.loading import load_checkpoint

POINTS = torch.stack(torch.meshgrid(torch.arange(8.0), torch.arange(8.0), indexing="xy"))[None] + 0.5


def same(x):
    return x


class Own(nn.Module):
    def __init__(self, middle=same, boxes=same, classes=same, result=lambda *maps: [maps], box_values=4):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.box, self.cls = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, box_values, 1), nn.Conv2d(8, 2, 1)
        self.middle, self.on_boxes, self.on_classes, self.result = middle, boxes, classes, result

    def forward(self, x):
        x = self.middle(self.stem(x))
        return self.result(self.on_boxes(self.box(x)), self.on_classes(self.cls(x)))


def described(network, boxes=None, **options):
    return CustomModel(network, 64, Preprocess(), None if "decode" in options else boxes or Distances(), **options)


def decoding(on_boxes=same, on_scores=torch.sigmoid, network=None):
    def decode(raw, classes):
        near, far = raw.exp().split(2, 1)
        corners = torch.cat([POINTS - near, POINTS + far], 1).flatten(2).transpose(1, 2) * 8
        return on_boxes(corners), on_scores(classes.flatten(2).transpose(1, 2))

    return described(network or Own(), decode=decode)


def changed(network, change):
    with torch.no_grad():
        change(network)
    return network


class Stubborn(nn.Sequential):
    def train(self, mode=True):
        return self


ANCHORED = {"boxes": AnchorBoxes("exp"), "anchors": [[(9, 9)]]}
SLIPS = {
    "sigmoid or softmax was left": [
        described(Own(classes=torch.sigmoid)),
        described(Own(classes=lambda x: x.sigmoid_().clamp(1e-4, 1 - 1e-4)), scores="heatmap"),
        described(Own(classes=nn.Softmax(1)), scores="softmax"),
        described(Own(result=lambda b, c: [(b, c, c[:, :1].sigmoid())]), scores="objectness"),
        described(Own(boxes=torch.sigmoid, result=lambda *maps: torch.cat(maps, 1)), **ANCHORED),
        described(Own(boxes=nn.Softmax(1), box_values=16), Distances(bins=range(4))),
    ],
    "activation such as ReLU": [described(Own(classes=nn.ReLU())), described(Own(classes=nn.SiLU()))],
    "divides its input by 255": [described(Wired(lambda m, x: m.own(x / 255), own=Own()))],
    "log-sigmoid": [described(Own(classes=nn.LogSigmoid()))],
    "already decoded": [
        described(Own(boxes=lambda x: (x + POINTS.repeat(1, 2, 1, 1)) * 8)),
        described(Own(result=lambda b, c: (b.flatten(2), [b, c]))),
    ],
    "through exp": [described(Own(boxes=torch.exp), CenterSize())],
    "by the stride": [described(Own(boxes=lambda x: x.relu() * 8))],
    "NaN.*cls.bias": [described(changed(Own(), lambda network: network.cls.bias.fill_(torch.nan)))],
    "NaN": [described(Own(torch.log)), decoding(lambda boxes: boxes.sqrt())],
    "training mode": [
        described(Own(functional.dropout)),
        described(Own(Stubborn(nn.BatchNorm2d(8)))),
        described(Own(result=lambda b, c: {"loss": b.mean()})),
    ],
    "channels first": [
        described(Own(result=lambda *maps: [[head.permute(0, 2, 3, 1) for head in maps]])),
        described(Own(result=lambda *maps: [[head, head[..., ::2, ::2]] for head in maps])),
    ],
    "returns logits": [decoding(on_scores=same, network=changed(Own(), lambda own: own.cls.bias.fill_(0.5)))],
    "applied twice": [
        decoding(network=Own(classes=torch.sigmoid)),
        decoding(on_scores=lambda x: x[..., :1].sigmoid() * x[..., 1:].sigmoid().sigmoid()),
    ],
    "centres and sizes": [decoding(lambda b: torch.cat([b[..., :2] + b[..., 2:], b[..., 2:] - b[..., :2]], 2) / 2)],
    "normalised, or in cells": [decoding(lambda boxes: boxes / 64), decoding(lambda boxes: boxes / 8)],
    "the network raised RuntimeError.*channels": [described(Own(nn.Conv2d(5, 8, 1)))],
    "decode raised TypeError": [described(Own(), decode=lambda only: only)],
    "must return tensors": [described(Own(result=lambda *maps: None))],
    "must be a torch.nn.Module": [described(Own().state_dict())],
}


@pytest.mark.parametrize(("message", "model"), [(text, model) for text, models in SLIPS.items() for model in models])
def test_a_slip_is_named(message, model):
    with pytest.raises(DetbakeError, match=message):
        load_checkpoint(model)


@pytest.mark.parametrize(
    "model",
    [
        described(changed(Own(), lambda own: (own.cls.weight.mul_(0.01), own.cls.bias.fill_(0.5)))),
        described(Own(classes=changed(nn.BatchNorm2d(2), lambda norm: (norm.weight.zero_(), norm.bias.fill_(0.3))))),
        described(Own(classes=lambda x: functional.normalize(x) * 3 - 10)),
        described(Own(lambda x: x.sigmoid(), boxes=nn.ReLU())),
        described(Own(boxes=torch.exp)),
        described(Own(boxes=lambda x: x.relu() * 8), anchors=[[(1, 1)]]),
        described(Own(boxes=torch.sigmoid), CenterSize("linear")),
        described(Own(classes=nn.LogSoftmax(1)), scores="softmax"),
        described(Own(nn.Sequential(nn.Dropout(), nn.BatchNorm2d(8))), **ANCHORED),
        described(Own(prune.l1_unstructured(nn.Conv2d(8, 8, 1), "weight", 0.5))),
        CustomModel(Wired(lambda m, x: m.own(x / 255), own=Own()), 64, Preprocess(divisor=1), Distances()),
        decoding(),
        decoding(on_scores=same, network=Own(classes=torch.sigmoid)),
        decoding(on_scores=lambda scores: scores.softmax(2)),
    ],
)
def test_an_honest_model_is_accepted(model):
    assert load_checkpoint(model).model.classes == 2


def test_a_stride_need_not_be_a_power_of_two():
    model = CustomModel(nn.Conv2d(3, 6, 12, 12), 96, Preprocess(), Distances())
    assert load_checkpoint(model).model.grid.strides == (12,)


def test_a_network_of_one_channel_gets_grey():
    network, image = nn.Conv2d(1, 6, 8, 8), make_scene((64, 64), 0).pixels / np.float32(255)
    expected = network(torch.from_numpy(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY))[None, None])[:, 4:]
    heads = load_checkpoint(described(network)).model.network(torch.from_numpy(image).permute(2, 0, 1)[None])
    torch.testing.assert_close(heads[1], expected)


def frozen(x):
    return x.flatten().reshape(tuple(map(int, x.shape)))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (described(Own(frozen)), {"batch": "dynamic"}, "batch is frozen"),
        (described(Own(lambda x: torch.stack(list(x)))), {"batch": 2, "precision": "fp16"}, "batch is frozen"),
        (described(Own(lambda x: x.view(1, 8, 8, 8))), {"batch": 2}, "batch is frozen"),
        (described(Own(frozen)), {"dynamic_size": True}, "size is frozen at 64x64"),
        (described(Own(lambda x: x + POINTS[:, :1])), {"size": 96}, r"raised RuntimeError.*\[1, 3, 96, 96\]"),
        (decoding(), {"dynamic_size": True}, "frozen the batch or the size"),
        (decoding(frozen), {"batch": "dynamic"}, "decode's batch is frozen"),
        (described(Own(lambda x: x if x.std((2, 3)).max() > 0.01 else -x)), {}, "branch on a tensor's values"),
        (described(Own(lambda x: torch.fft.fft2(x).real)), {}, "cannot be exported to ONNX.*fft"),
    ],
)
def test_what_tracing_cannot_do_is_named(model, options, message, tmp_path):
    with pytest.raises(DetbakeError, match=message):
        export_onnx(model, tmp_path / "a.onnx", **options)


class Deformable(nn.Module):
    def __init__(self, has_mask, offset_groups=1, kernel=(3, 3), groups=1, bias=True, **geometry):
        super().__init__()
        torch.manual_seed(1)
        self.has_mask, self.count = has_mask, offset_groups * kernel[0] * kernel[1]
        self.field = nn.Conv2d(8, 3 * self.count, kernel, **geometry)
        self.conv = DeformConv2d(8, 8, kernel, groups=groups, bias=bias, **geometry)

    def forward(self, x):
        offsets, mask = self.field(x).split([2 * self.count, self.count], 1)
        return self.conv(x, 8 * offsets, mask.sigmoid() if self.has_mask else None) * 10


@pytest.mark.parametrize(
    ("layer", "precision"),
    [
        (Deformable(False, padding=1, bias=False), "fp32"),
        (Deformable(True, 2, groups=4, stride=2, padding=2, dilation=2), "fp32"),
        (Deformable(True, 4, (1, 3), padding=(0, 2), dilation=(1, 2)), "fp16"),
    ],
)
def test_torchvisions_deformable_convolution(layer, precision, rtx, tmp_path):
    network, file = Own(layer), tmp_path / "a.onnx"
    export_onnx(described(network), file, nms="none", batch="dynamic", dynamic_size=True, precision=precision)
    images = np.stack([make_scene((96, 64), seed).pixels for seed in (0, 1)])
    expected = network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)[0][1].sigmoid().flatten(2).transpose(1, 2)
    [scores] = ort.InferenceSession(file).run(["scores"], {"images": images})
    np.testing.assert_allclose(scores, expected.detach(), atol=1e-5 if precision == "fp32" else 3e-3)
    assert expected.std(1).min() > 0.02
    export_onnx(described(network), file, precision=precision, nms="static", max_det=10)
    assert build_engine(file, tmp_path / "a.engine").precision == precision
