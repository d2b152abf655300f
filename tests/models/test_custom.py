"""A user's own network, against the library that it was borrowed from."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from detbake import AnchorBoxes, CenterSize, CustomModel, Detector, Distances, InputError, Preprocess, export_onnx
from detbake.images.scenes import make_scene
from detbake.models.layers.blocks import Wired
from detbake.models.loading import load_checkpoint
from tests.support import recorded, seeded
from tests.support.compare import assert_same, columns
from tests.support.matrix import slow_except

IMAGE = make_scene(seeded.SIZE, 7).pixels


class Headless(nn.Module):
    """A YOLO model of either library, up to the raw maps that `levels(head, features)` makes."""

    def __init__(self, model, levels):
        super().__init__()
        self.layers, self.levels = model.model, levels

    def forward(self, x):
        outputs = []
        for layer in self.layers[:-1]:
            earlier = outputs or [x]
            outputs.append(layer(earlier[layer.f] if isinstance(layer.f, int) else [earlier[n] for n in layer.f]))
        return self.levels(self.layers[-1], [outputs[n] for n in self.layers[-1].f])


def v8_levels(head, features):
    return [(boxes(x), classes(x)) for boxes, classes, x in zip(head.cv2, head.cv3, features, strict=True)]


def v5_levels(head, features):
    return [conv(x) for conv, x in zip(head.m, features, strict=True)]


def test_the_documented_example(seeded_model, tmp_path, monkeypatch):
    code = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/custom.md").read_text(), re.S)[1]
    assert len(code.splitlines()) <= 20
    model = seeded_model("v8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(
        sys.modules, "my_project", SimpleNamespace(MyDetector=lambda: Headless(model.module, v8_levels))
    )
    torch.save(Headless(model.module, v8_levels).state_dict(), "weights.pt")
    exec(code.replace("384x640", "192x256").replace("iou=0.6", "iou=0.7"), {})
    found = Detector("mine.onnx")(IMAGE, "rgb")
    assert_same(model.detect(IMAGE, 0.25), columns(found), least=10)
    assert set(found.class_names) <= {"bolt", "nut", "washer"}


def anchored(model, **changes):
    head = model.module.model[-1]
    fields = {
        "boxes": AnchorBoxes("squared_sigmoid", spread=2),
        "scores": "objectness",
        "anchors": (head.anchors * head.stride.view(-1, 1, 1)).tolist(),
    }
    return CustomModel(Headless(model.module, v5_levels), seeded.SIZE, Preprocess(), **(fields | changes))


@pytest.mark.slow
def test_anchors_in_one_map_with_free_shapes(seeded_model, tmp_path):
    model = seeded_model("v5")
    export_onnx(anchored(model), tmp_path / "a.onnx", size=128, dynamic_size=True, batch="dynamic")
    found = Detector(tmp_path / "a.onnx", size=seeded.SIZE)(IMAGE, "rgb")
    assert_same(model.detect(IMAGE, 0.25), columns(found), least=10)


def test_a_heat_map(recorded_model, tmp_path):
    name = "centernet-res18"
    case, built_in = recorded.CASES[name], load_checkpoint(recorded_model(name)).model
    network = Wired(lambda m, x: [m.model(x)], model=built_in.network)
    model = CustomModel(network, case.size, built_in.preprocess, CenterSize("linear"), "heatmap")
    assert export_onnx(model, tmp_path / "a.onnx", conf=recorded.read_record(name)["conf"]).nms.rule == "none"
    assert_same(recorded.expected(name)[0], columns(Detector(tmp_path / "a.onnx")(case.images()[0], "rgb")), least=20)


@pytest.mark.parametrize("precision", slow_except(["fp32"], ["fp32", "int8"]))
def test_a_decode_function(precision, seeded_model, shapes, tmp_path):
    model = seeded_model("v8")
    head = model.module.model[-1]
    points = torch.cat(
        [
            torch.tensor(
                [[x + 0.5, y + 0.5, s] for y in range(seeded.SIZE[0] // s) for x in range(seeded.SIZE[1] // s)]
            )
            for s in (8, 16, 32)
        ]
    )

    def flat_levels(head, features):
        return [torch.cat([x.flatten(2) for x in maps], 2) for maps in zip(*v8_levels(head, features), strict=True)]

    def decode(boxes, classes):
        near, far = head.dfl(boxes).transpose(1, 2).split(2, 2)
        corners = torch.cat([points[:, :2] - near, points[:, :2] + far], 2) * points[:, 2:]
        return corners, classes.sigmoid().transpose(1, 2)

    head.requires_grad_(False)
    custom = CustomModel(Headless(model.module, flat_levels), seeded.SIZE, Preprocess(), decode=decode)
    options = {"calib": shapes, "min_agreement": 0} if precision == "int8" else {}
    metadata = export_onnx(custom, tmp_path / "a.onnx", iou=0.7, batch=2, precision=precision, **options)
    if precision == "int8":
        built_in = export_onnx(model.path, tmp_path / "b.onnx", size=seeded.SIZE, precision=precision, **options)
        theirs = built_in.quantization.fidelity
        assert metadata.quantization.fidelity.agreement >= theirs.agreement - 2 * theirs.agreement_error > 0
    else:
        assert_same(model.detect(IMAGE, 0.25), columns(Detector(tmp_path / "a.onnx")(IMAGE, "rgb")), least=10)


def test_the_callers_module_is_left_as_it_was(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 8, 32, 32), nn.BatchNorm2d(8))
    export_onnx(CustomModel(network, 64, Preprocess(), Distances()), tmp_path / "a.onnx")
    assert network.training
    assert all(parameter.requires_grad for parameter in network.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"anchors": None}, "AnchorBoxes needs anchors"),
        ({"anchors": [[(1, 2)] * 3] * 2}, "3 levels, and there are anchors for 2"),
        ({"anchors": [[(1, 2)] * 5] * 3}, r"level 0 has maps of \[24\] channels"),
        ({"scores": "sigmoid"}, "scores must be one of"),
        ({"boxes": None}, "either boxes"),
        ({"boxes": None, "decode": lambda *heads: heads[:2]}, r"decode must return boxes \[B, N, 4\]"),
        ({"boxes": None, "decode": lambda *heads: (torch.ones(1, 5, 4), -torch.ones(1, 5, 2))}, "sigmoid missing"),
    ],
)
def test_a_description_that_does_not_fit(changes, message, seeded_model):
    with pytest.raises(InputError, match=message):
        load_checkpoint(anchored(seeded_model("v5"), **changes))
