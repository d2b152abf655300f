"""A field that a custom model declares comes back everywhere that boxes do. Triton's turn is in serving/."""

import json
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
import torch
from PIL import Image

from detbake import CheckError, Detector, InputError, Values, build_engine, export_onnx, validate
from detbake.export import pipeline
from detbake.graph.artifact import to_onnx
from detbake.images.scenes import make_scene
from tests.support.commands import run
from tests.support.fields import decode, own_model

IMAGES = [make_scene((64, 64), seed).pixels for seed in range(3)]


def assert_belongs(image, boxes, scores, ripeness, tolerance=1e-4):
    """Each detection's values are those of the cell that has its box and its score, in plain PyTorch."""
    with torch.no_grad():
        levels = own_model().network(torch.tensor(image).permute(2, 0, 1)[None] / 255)
        all_boxes, all_scores, expected = (column[0].numpy() for column in decode(*levels[0], *levels[1]))
    distances = np.abs(np.array(boxes)[:, None] - all_boxes.clip(0, 64)).max(2)
    cells = (distances + np.abs(np.array(scores)[:, None] - all_scores.max(1))).argmin(1)
    assert len(set(cells)) > 5
    np.testing.assert_allclose(ripeness, expected[cells], atol=tolerance)


@pytest.mark.parametrize(
    ("way", "options"),
    [
        ("tuple", {}),
        ("one map", {"nms": "static", "batch": 2}),
        ("function", {"nms": "onnx", "batch": "dynamic"}),
        ("tuple", {"nms": "none", "dynamic_size": True}),
        ("tuple", {"target": "cpu"}),
        ("one map", {"target": "cpu", "conf": 0.4}),
    ],
    ids=str,
)
def test_the_field_follows_its_box(way, options, exported):
    for image, found in zip(IMAGES, Detector(exported(own_model(way), **options)).stream(IMAGES, "rgb"), strict=True):
        assert_belongs(image, found.boxes, found.scores, found.fields["ripeness"])


def test_it_survives_other_thresholds_and_selection(exported):
    lower, higher = (Detector(exported(own_model()), conf=conf)(IMAGES[0], "rgb") for conf in (0.01, 0.5))
    for found in (lower, higher, lower[lower.scores < np.median(lower.scores)]):
        assert_belongs(IMAGES[0], found.boxes, found.scores, found.fields["ripeness"])


def test_it_is_written_as_json_lines_and_shown(exported, tmp_path):
    Image.fromarray(IMAGES[0]).save(tmp_path / "a.png")
    record = json.loads(run("predict", exported(own_model()), tmp_path / "a.png", "--jsonl", "-").stdout)
    assert_belongs(IMAGES[0], record["boxes"], record["scores"], record["ripeness"])
    assert "ripeness [3]" in run("inspect", exported(own_model())).stdout


def test_it_is_a_further_output_and_a_box_model_has_the_plugins_own_four(exported):
    graph = onnx.load(exported()).graph
    plugin = next(node for node in graph.node if node.op_type == "EfficientNMS_TRT")
    assert [output.name for output in graph.output] == list(plugin.output)
    assert [output.name for output in onnx.load(exported(own_model())).graph.output] == [*plugin.output, "det_ripeness"]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_it_builds_and_validates_in_lower_precision(precision, rtx, exported, shapes, tmp_path):
    file = exported(own_model(), precision=precision, calib=shapes, min_agreement=0 if precision == "int8" else None)
    assert build_engine(file, tmp_path / "a.engine").fields[0].name == "ripeness"
    if precision == "fp16":
        assert validate(own_model(), file, images=shapes).passed


def test_a_wrong_field_fails_the_export(monkeypatch, tmp_path):
    honest = pipeline.assemble

    def assemble(network, model, metadata):
        graph = gs.import_onnx(honest(network, model, metadata))
        next(node for node in graph.nodes if node.op == "Tanh").op = "Sigmoid"
        return to_onnx(graph, metadata)

    monkeypatch.setattr(pipeline, "assemble", assemble)
    with pytest.raises(CheckError, match="not its ripeness"):
        export_onnx(own_model(), tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([Values("scores", 3)], "cannot be named"),
        ([Values("a b", 3)], "lower-case letters"),
        ([Values("ripeness", 2)], "2 for ripeness"),
        ([Values("ripeness", 2), Values("ripeness", 1)], "the same name"),
    ],
)
def test_a_wrong_declaration_is_refused(fields, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export_onnx(replace(own_model(), fields=fields), tmp_path / "a.onnx")
