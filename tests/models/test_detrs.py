"""Query detectors against their own libraries, from the image to the detections."""

import json
import shutil
import sys

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from safetensors.torch import load_file, save_file

from detbake import Detector, InputError, export_onnx, validate
from detbake.images.scenes import make_scene
from detbake.models.loading import load_checkpoint
from tests.support import detrs

CONF = 0.01
PADDED = {"size": {"max_height": 128, "max_width": 128}, "pad_size": {"height": 128, "width": 128}}


def assert_same(expected, found, pixels=0.05, score=1e-4):
    """By default only the order of FP32 operations may differ."""
    assert len(found) == len(expected[0]) > 10
    assert detrs.share_matched(expected, found, pixels, score) == 1


@pytest.fixture(scope="module")
def detr(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detr")
    return folder, *detrs.save("detr", folder, PADDED)


@pytest.mark.parametrize(
    "name", [name if name == "rf-detr" else pytest.param(name, marks=pytest.mark.slow) for name in detrs.MODELS]
)
def test_each_family_matches_transformers(name, tmp_path):
    model, processor = detrs.save(name, tmp_path)
    metadata = export_onnx(tmp_path, tmp_path / "a.onnx", conf=CONF, batch="dynamic")
    assert name.startswith(metadata.family)
    assert (metadata.class_names, metadata.size, metadata.assumptions) == (detrs.NAMES, detrs.SIZE, ())
    pixels = make_scene(detrs.SIZE, 5).pixels
    assert_same(detrs.detect(model, processor, pixels, CONF), Detector(tmp_path / "a.onnx")(pixels, color="rgb"))


@pytest.mark.parametrize("name", ["rt-detr", "rf-detr"])
def test_images_are_resized_as_the_processor_does(name, tmp_path):
    from detbake.images.letterbox import letterbox, normalise

    _, processor = detrs.save(name, tmp_path)
    rule = load_checkpoint(tmp_path).model.preprocess
    noise = np.random.default_rng(0).integers(0, 256, (300, 250, 3), np.uint8)
    ours = normalise(letterbox(noise, detrs.SIZE, rule)[0][None], rule)
    expected = processor(images=noise, return_tensors="pt")["pixel_values"].numpy()
    assert np.abs(ours - expected).max() < 2 / 255 / min(rule.std)  # each side rounds to whole levels


@pytest.mark.parametrize("target", ["tensorrt", "cpu"])
def test_padding_is_masked_as_the_processor_masks_it(detr, target, exported):
    folder, model, processor = detr
    detector = Detector(exported(folder, conf=CONF, target=target))
    for shape in ((70, 128), (128, 50), (128, 128)):
        pixels = make_scene(shape, 5).pixels
        assert_same(detrs.detect(model, processor, pixels, CONF), detector(pixels, color="rgb"))


def test_masked_attention_stays_in_fp16(detr, few_shapes, tmp_path, caplog):
    folder, model, processor = detr
    export_onnx(folder, tmp_path / "a.onnx", conf=CONF, precision="fp16", calib=few_shapes)
    assert "FP16's range" not in caplog.text
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "a.onnx")))
    softmaxes = [node for node in graph.nodes if node.op == "Softmax" and node.name.startswith("network/")]
    assert {node.outputs[0].dtype for node in softmaxes} == {np.dtype(np.float16)}
    pixels = make_scene((70, 128), 5).pixels
    found = Detector(tmp_path / "a.onnx")(pixels, color="rgb")
    assert_same(detrs.detect(model, processor, pixels, CONF), found, pixels=2, score=0.02)  # FP16's usual tolerance
    (link,) = validate(folder, tmp_path / "a.onnx", images=few_shapes / "01.png", layers=True).links
    assert link.first_layer.startswith("none of")


def test_a_shortest_edge_becomes_a_stated_size(tmp_path):
    detrs.save("conditional-detr", tmp_path, {"size": {"shortest_edge": 96, "longest_edge": 160}})
    model = load_checkpoint(tmp_path / "model.safetensors").model
    assert (model.size, model.preprocess.placement, model.nms.max_det) == ((128, 128), "top_left", 100)
    assert [guess.flag for guess in model.assumptions] == ["--size"]


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def drop_classifier(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: value for name, value in tensors.items() if "classifier" not in name}, folder / "model.safetensors"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda folder: edit_config(folder, auto_map={"AutoModel": "own.Model"}), "code of its own"),
        (lambda folder: edit_config(folder, model_type="bert"), "'bert', and not detr"),
        (lambda folder: edit_config(folder, num_queries=7), r"has shape \[20, 32\]"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "no safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "cannot load it"),
        (lambda folder: (folder / "config.json").unlink(), "without config.json"),
        (drop_classifier, "class_labels_classifier.bias is missing"),
    ],
)
def test_an_unusable_folder_is_refused(change, message, detr, tmp_path):
    folder = shutil.copytree(detr[0], tmp_path / "model")
    change(folder)
    with pytest.raises(InputError, match=message):
        load_checkpoint(folder)


def test_without_transformers_the_extra_is_named(detr, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"detbake\[transformers\]"):
        load_checkpoint(detr[0])


def test_a_repository_is_taken_from_the_hubs_cache(detr, tmp_path, monkeypatch):
    from huggingface_hub import constants

    repository, commit = tmp_path / "models--acme--shapes", "0" * 40
    shutil.copytree(detr[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    loaded = load_checkpoint("hf://acme/shapes")
    assert (loaded.family, loaded.file, loaded.sha256) == ("detr", "acme/shapes", load_checkpoint(detr[0]).sha256)


@pytest.mark.parametrize(
    ("resnet", "options"),
    [
        (False, {"batch": "dynamic", "dynamic_size": True}),
        pytest.param(True, {}, marks=pytest.mark.slow),
        pytest.param(False, {"trust_checkpoint": True}, marks=pytest.mark.slow),
    ],
)
def test_rtdetr_matches_ultralytics(resnet, options, upstream, tmp_path):
    from ultralytics import RTDETR

    detrs.save_ultralytics(tmp_path / "a.pt", resnet)
    metadata = export_onnx(tmp_path / "a.pt", tmp_path / "a.onnx", conf=CONF, **options)
    assert (metadata.family, metadata.size, metadata.class_names) == ("rt-detr-ultralytics", (128, 128), detrs.NAMES)
    pixels = make_scene((150, 200), 5).pixels
    with torch.no_grad():
        rows = RTDETR(tmp_path / "a.pt").predict(pixels[..., ::-1], conf=CONF, imgsz=128, verbose=False)[0].boxes.data
    expected = rows[:, :4].numpy().clip(0, [200, 150] * 2), rows[:, 4].numpy(), rows[:, 5].numpy()
    assert_same(expected, Detector(tmp_path / "a.onnx")(pixels, color="rgb"))
