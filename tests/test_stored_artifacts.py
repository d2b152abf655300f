"""Files that an earlier release wrote. Never regenerate them: add one for each new metadata version."""

import hashlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from detbake import Detector, build_engine, package_triton, validate
from detbake.core.metadata import Metadata
from detbake.graph.artifact import read_artifact
from detbake.images.scenes import make_scene
from tests.support.commands import run
from tests.support.compare import assert_same, columns, count_matches
from tests.support.stored import stored_model

FOLDER = Path(__file__).parent / "artifacts"
VERSION_2 = FOLDER / "version2"
NAMES = ("circle", "square", "triangle")
FILES = ["plugin", "static", "none", "cpu-int8"]
"""Exports of `stored_model()` by detbake 0.2.0. detections.json holds what that release found with them."""


@pytest.mark.parametrize("conf", [None, 0.2])  # a lower threshold rebuilds the graph's NMS
def test_version_1_still_detects(conf):
    scene = make_scene((128, 128), 3)
    found = Detector(FOLDER / "version1.onnx", conf=conf)(scene.pixels, "rgb")
    drawn = (scene.boxes, np.ones(len(scene.boxes)), scene.class_ids)
    assert count_matches(drawn, columns(found), pixels=5, score=0.75) == len(scene.boxes) > 0


def test_version_1_still_builds(rtx, tmp_path):
    assert build_engine(FOLDER / "version1.onnx", tmp_path / "a.engine").precision == "int8"


def assert_within(stored, read):
    for name, value in stored.items():
        if isinstance(value, dict):
            assert_within(value, read[name])
        elif name != "version":
            assert read[name] == value


@pytest.mark.parametrize("name", ["version1.engine.json", "version2/static.engine.json"])
def test_no_field_of_an_engines_metadata_is_lost(name):
    text = (FOLDER / name).read_text()
    assert_within(json.loads(text), json.loads(Metadata.from_json(text, name).to_json()))


def test_version_2_opens_whole():
    stored = json.loads((VERSION_2 / "metadata.json").read_text())
    read = json.loads(Metadata.from_json(json.dumps(stored), "version 2").to_json())
    added = {"overrides": {}, "assumptions": [], "reference": None, "fields": [], "any_batch": False}
    assert read == stored | added | {"version": 3}


@pytest.mark.parametrize("name", FILES)
def test_a_version_2_file_opens_whole(name):
    (entry,) = (entry for entry in onnx.load(VERSION_2 / f"{name}.onnx").metadata_props if entry.key == "detbake")
    stored = json.loads(entry.value)
    assert stored["version"] == 2
    assert_within(stored, json.loads(read_artifact(VERSION_2 / f"{name}.onnx")[1].to_json()))
    assert "circle, square, triangle" in run("inspect", VERSION_2 / f"{name}.onnx").stdout


@pytest.mark.parametrize("name", FILES)
def test_a_version_2_file_detects_the_same_at_its_own_threshold_and_a_lower_one(name):
    # Between CPUs, a sum in float can round to the neighbouring INT8 level.
    limits = {"pixels": 1, "score": 0.02} if "int8" in name else {}
    own, lower = json.loads((VERSION_2 / "detections.json").read_text())[name]
    assert len(lower["images"][0]["scores"]) > len(own["images"][0]["scores"])
    for case in (own, lower):
        with Detector(VERSION_2 / f"{name}.onnx", conf=case["conf"]) as detector:
            for number, expected in enumerate(case["images"]):
                found = detector(VERSION_2 / f"images/{number}.png")
                assert_same([expected[key] for key in ("boxes", "scores", "class_ids")], columns(found), **limits)


@pytest.mark.parametrize("name", FILES)
def test_a_version_2_file_validates(name):
    result = validate(stored_model(), VERSION_2 / f"{name}.onnx", images=VERSION_2 / "images")
    assert result.passed, result.verdict


@pytest.mark.parametrize("name", ["plugin", "static", "none"])
def test_a_version_2_file_builds(name, rtx, tmp_path):
    metadata = build_engine(VERSION_2 / f"{name}.onnx", tmp_path / "a.engine")
    assert (metadata.nms_form, metadata.class_names) == (name.replace("plugin", "static"), NAMES)


@pytest.mark.parametrize("name", FILES)
def test_a_version_2_file_is_packaged(name, tmp_path):
    package_triton(file := VERSION_2 / f"{name}.onnx", tmp_path, name="a", backend="python")
    assert tuple((tmp_path / "a_network/labels.txt").read_text().split()) == NAMES
    image = VERSION_2 / "images/0.png"
    assert_same(columns(Detector(file)(image)), columns(Detector(tmp_path / "a_network/1/model.onnx")(image)))


def test_a_version_2_engine_is_packaged_for_its_profile(tmp_path):
    """The plan is too large to store, and Triton cannot load TensorRT-RTX's, so those two fields are replaced."""
    stored = json.loads((VERSION_2 / "static.engine.json").read_text())
    (tmp_path / "a.engine").write_bytes(plan := b"a plan")
    stored["engine"] |= {"sha256": hashlib.sha256(plan).hexdigest(), "tensorrt": "TensorRT 10.3.0"}
    (tmp_path / "a.engine.json").write_text(json.dumps(stored))
    package_triton(tmp_path / "a.engine", tmp_path / "models")
    assert "max_batch_size: 8\n" in (tmp_path / "models/a_network/config.pbtxt").read_text()
