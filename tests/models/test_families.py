"""Every family against its own library's inference, preprocessing, decode and NMS included."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from train_demo import make_model

from detbake import Detector, InputError, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import seeded
from tests.support.commands import run_fresh
from tests.support.compare import assert_same, columns, count_matches
from tests.support.matrix import slow_except

IMAGE = make_scene(seeded.SIZE, 7).pixels


QUICK = [*product(["v5", "v7", "v8", "11", "26", "v3u-tiny", "x", "ssdlite-pickled"], ["tensorrt"]), ("11", "cpu")]
ON_CPU = ["v5", "v7-one-class", "v8", "11", "26", "x", "retinanet-v2", "fcos", "ssdlite-pickled"]


@pytest.mark.parametrize(
    ("name", "target"), slow_except(QUICK, [*product(seeded.MODELS, ["tensorrt"]), *product(ON_CPU, ["cpu"])])
)
def test_finds_what_upstream_finds(name, target, seeded_model, exported):
    model = seeded_model(name)
    size = seeded.OWN_SIZES.get(name, seeded.SIZE)
    image = make_scene(size, 7).pixels
    conf = float(model.detect(image, 0.05)[1][:60][-2:].mean())  # many detections, and none right at the threshold
    detector = Detector(exported(model.path, size=size, conf=conf, target=target))
    assert detector.metadata.family == model.family
    assert_same(model.detect(image, conf), columns(detector(image, "rgb")), least=20)


@pytest.mark.parametrize("fault", slow_except(["offset"], ["colour order", "anchors", "offset"]))
def test_the_comparison_notices_a_wrong_convention(fault, seeded_model, monkeypatch, tmp_path):
    model = seeded_model("v8")
    loaded = load_checkpoint(model.path)
    ours, decoder = loaded.model, loaded.model.decoder
    wrong = {
        "colour order": replace(ours, preprocess=replace(ours.preprocess, color="bgr")),
        "anchors": replace(ours, decoder=replace(decoder, anchors=decoder.anchors[::-1])),
        "offset": replace(ours, decoder=replace(decoder, coding=replace(decoder.coding, offset=0))),
    }[fault]
    monkeypatch.setattr("detbake.export.pipeline.load_checkpoint", lambda *_: replace(loaded, model=wrong))
    export_onnx(model.path, tmp_path / "wrong.onnx", size=seeded.SIZE, conf=0.2)
    expected = model.detect(IMAGE, 0.2)
    found = columns(Detector(tmp_path / "wrong.onnx")(IMAGE, "rgb"))
    assert count_matches(expected, found, 1, 0.005) < len(expected[1]) / 2


@pytest.mark.slow
def test_a_trusted_checkpoint_brings_its_own_layers(upstream, tmp_path, monkeypatch):
    from ultralytics.nn import tasks

    monkeypatch.setattr(tasks, "Conv", tasks.Conv2)  # a block that no stock model has
    model = seeded.make("v8", tmp_path / "a.pt")
    with pytest.raises(InputError, match=r"Conv2\b.*--trust-checkpoint"):
        export_onnx(model.path, tmp_path / "a.onnx")
    export_onnx(model.path, tmp_path / "a.onnx", size=seeded.SIZE, conf=0.2, trust_checkpoint=True)
    assert_same(model.detect(IMAGE, 0.2), columns(Detector(tmp_path / "a.onnx")(IMAGE, "rgb")), least=20)
    done = run_fresh("export", model.path, "-o", tmp_path / "a.onnx", "--trust-checkpoint")
    assert (done.returncode, "needs its training library" in done.stderr) == (2, True)


def demo_in_torchvision(family, **options):
    model = make_model(family, **options)
    model.load_state_dict(torch.load(CHECKPOINTS[family])["model"])
    return model


@pytest.mark.parametrize("family", CHECKPOINTS)
@pytest.mark.parametrize("size", [(256, 256), (160, 352)])  # strides 64 and 128 divide neither side of the second
def test_trained_demo_matches_torchvision(family, size, exported):
    oracle = demo_in_torchvision(family, min_size=size[0], max_size=size[1])
    detector = Detector(exported(family, size=size, conf=0.1))
    for seed in range(8):
        pixels = make_scene(size, seed).pixels
        assert_same(seeded.torchvision_detect(oracle, pixels, 0.1), columns(detector(pixels, "rgb")))


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_demo_finds_the_shapes_that_were_drawn(family, exported):
    detector = Detector(exported(family, conf=0.5))
    drawn = matched = found = 0
    for seed in range(20):
        scene = make_scene((480, 640), seed)
        result = detector(scene.pixels, "rgb")
        truth = (scene.boxes, np.ones(len(scene.boxes)), scene.class_ids)
        matched += count_matches(truth, columns(result), pixels=10, score=0.5)
        drawn, found = drawn + len(scene.boxes), found + len(result)
    assert matched >= 0.9 * max(drawn, found)
