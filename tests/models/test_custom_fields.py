"""A CustomModel with masks, keypoints and rotated boxes, and the examples of its page in the manual."""

import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from torch import nn

from detbake import CustomModel, Detector, Distances, InputError, Keypoints, Masks, Preprocess, RotatedBoxes
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support.foreign import PIXELS, SIZE, run_ours, run_theirs, save

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/custom.md").read_text(), re.DOTALL)
CELLS = torch.tensor([[n % 12, n // 12] for n in range(96)])


class Fielded(nn.Module):
    """One level with distances, two classes and maps of these `widths`, and then perhaps prototypes."""

    def __init__(self, widths=(8, 15), has_prototypes=True, last=lambda head: head):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.down = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 8, 2, 2)
        self.heads = nn.ModuleList(nn.Conv2d(8, width, 1) for width in (4, 2, *widths))
        self.heads[0].bias.data += 2
        self.has_prototypes, self.last = has_prototypes, last
        self.requires_grad_(False)

    def forward(self, x):
        prototypes = (9 * self.stem(x)).sin()
        *maps, last = (head(self.down(prototypes)) for head in self.heads)
        return [(*maps, self.last(last)), *([prototypes] if self.has_prototypes else [])]


def decode(distances, classes, coefficients, keypoints):
    distances, classes, coefficients, keypoints = (
        head.flatten(2).transpose(1, 2) for head in (distances, classes, coefficients, keypoints)
    )
    boxes = torch.cat([CELLS + 0.5 - distances[..., :2], CELLS + 0.5 + distances[..., 2:]], 2) * 8
    points = keypoints.reshape(-1, 96, 5, 3)
    points = torch.cat([(points[..., :2] * 2 + CELLS[:, None]) * 8, points[..., 2:].sigmoid()], 3)
    return boxes, classes.sigmoid(), coefficients, points


def turned(distances, classes, angle, unit=1.0):
    distances, classes, angle = (head.flatten(2).transpose(1, 2) for head in (distances, classes, angle))
    before, after = distances[..., :2], distances[..., 2:]
    rotated = torch.cat([(CELLS + 0.5 + (after - before) / 2) * 8, (before + after) * 8, angle * unit], 2)
    return torch.zeros_like(distances), classes.sigmoid(), rotated


@pytest.mark.parametrize("is_onnx", [False, True])
@pytest.mark.parametrize("way", [{"boxes": Distances()}, {"decode": decode}], ids=["described", "decoded"])
def test_masks_and_keypoints(way, is_onnx, tmp_path):
    network = save(Fielded(), tmp_path) if is_onnx else Fielded()
    model = CustomModel(network, SIZE, Preprocess(), fields=[Masks(8), Keypoints(5)], **way)
    found = run_ours(model, tmp_path, nms="none", batch=2)[1]
    level, prototypes = Fielded()(PIXELS)
    expected = zip(("boxes", "scores", "masks", "keypoints", "prototypes"), (*decode(*level), prototypes), strict=True)
    for name, values in expected:
        np.testing.assert_allclose(found[name], values[0], atol=1e-3)


@pytest.mark.parametrize("way", [{"boxes": Distances()}, {"decode": turned}], ids=["described", "decoded"])
def test_rotated_boxes(way, tmp_path):
    network = Fielded([1], False)
    model = CustomModel(network, SIZE, Preprocess(), fields=[RotatedBoxes("linear", None)], **way)
    metadata, found = run_ours(model, tmp_path, max_det=5)
    _, [scores], [rotated] = turned(*network(PIXELS)[0])
    x, y, width, height, angle = best = rotated[scores.amax(1).argmax()].tolist()
    points = cv2.boxPoints(((x, y), (width, height), math.degrees(angle)))
    assert metadata.nms.rule == "probiou"
    np.testing.assert_allclose(found["rotated_boxes"][0], best, atol=1e-3)
    np.testing.assert_allclose(found["boxes"][0], [*points.min(0), *points.max(0)], atol=1e-2)


def changing_points(change):
    return lambda *heads: (*decode(*heads)[:3], change(decode(*heads)[3]))


def test_keypoints_without_confidence_get_one():
    fields, function = [Masks(8), Keypoints(5, confidence=False)], changing_points(lambda points: points[..., :2])
    model = load_checkpoint(CustomModel(Fielded(), SIZE, Preprocess(), decode=function, fields=fields)).model
    points = model.decoder.decode_all(model.network(PIXELS), SIZE)["keypoints"]
    assert points[..., :2].allclose(decode(*Fielded()(PIXELS)[0])[3][..., :2]) and (points[..., 2] == 1).all()


BOTH = [Masks(8), Keypoints(5)]


@pytest.mark.parametrize(
    ("network", "way", "fields", "message"),
    [
        (Fielded(), {"boxes": Distances()}, [Masks(8, 8), Keypoints(5)], r"prototypes, \[1, 8, 8, 12\].*16, 24"),
        (Fielded(has_prototypes=False), {"boxes": Distances()}, BOTH, "must return the prototypes"),
        (Fielded(), {"boxes": Distances()}, [Masks(8), Keypoints(4)], "12 for keypoints"),
        (Fielded(), {"boxes": Distances()}, Keypoints(5), "fields are a list"),
        (Fielded(last=torch.sigmoid), {"boxes": Distances()}, BOTH, "keypoint confidences always lie"),
        (Fielded([1], False, torch.sigmoid), {"boxes": Distances()}, [RotatedBoxes()], "angles always lie"),
        (Fielded(), {"decode": changing_points(lambda p: p / torch.tensor([96, 64, 1]))}, BOTH, "in input pixels"),
        (Fielded(), {"decode": changing_points(lambda p: p * torch.tensor([1, 1, 9]))}, BOTH, "confidences from 0"),
        (Fielded([1], False), {"decode": lambda *heads: turned(*heads, 90)}, [RotatedBoxes()], "in degrees"),
    ],
)
def test_slips_are_refused(network, way, fields, message):
    with pytest.raises(InputError, match=message):
        load_checkpoint(CustomModel(network, SIZE, Preprocess(), fields=fields, **way))


def test_the_manuals_fields(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "my_project", SimpleNamespace(MySegmenter=Fielded))
    exec(next(code for code in EXAMPLES if "MySegmenter" in code), {})
    found = Detector("mine.onnx")(make_scene((200, 300), 0).pixels, "rgb")
    assert found.keypoints.shape == (len(found), 5, 3)
    assert any(found.masks[n].shape == (200, 300) and found.masks[n].any() for n in range(len(found)))


def test_the_manuals_fastestdet(data, val_images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fastestdet.onnx").symlink_to(data / "third-party/fastestdet.onnx")
    code = next(code for code in EXAMPLES if "fastestdet" in code)
    assert len(code.splitlines()) <= 15
    exec(code, {})
    detector, count = Detector("ready.onnx"), 0
    for path in val_images[:8]:
        image = cv2.resize(cv2.imread(str(path)), (352, 352))
        [[output]] = run_theirs("fastestdet.onnx", torch.from_numpy(image).permute(2, 0, 1)[None] / 255)
        scores = output[0] ** 0.6 * output[5:].max(0) ** 0.4
        if scores.max() < 0.65:
            continue
        y, x = np.unravel_index(scores.argmax(), scores.shape)
        center, size = (np.tanh(output[1:3, y, x]) + np.array([x, y])) / 22, 1 / (1 + np.exp(-output[3:5, y, x]))
        found, count = detector(image, "bgr"), count + 1
        assert (found.scores[0], found.class_ids[0]) == (
            pytest.approx(scores.max(), abs=1e-3),
            output[5:, y, x].argmax(),
        )
        np.testing.assert_allclose(
            found.boxes[0], np.r_[center - size / 2, center + size / 2].clip(0, 1) * 352, atol=0.05
        )
    assert count >= 4
