"""Files that an earlier release wrote. Never regenerate them: add one for each new metadata version."""

import json
from pathlib import Path

import numpy as np
import pytest

from detbake import Detector, build_engine
from detbake.core.metadata import Metadata
from detbake.images.scenes import make_scene
from tests.support.compare import columns, count_matches

FOLDER = Path(__file__).parent / "artifacts"


@pytest.mark.parametrize("conf", [None, 0.2])  # a lower threshold rebuilds the graph's NMS
def test_version_1_still_detects(conf):
    scene = make_scene((128, 128), 3)
    found = Detector(FOLDER / "version1.onnx", conf=conf)(scene.pixels, "rgb")
    drawn = (scene.boxes, np.ones(len(scene.boxes)), scene.class_ids)
    assert count_matches(drawn, columns(found), pixels=5, score=0.75) == len(scene.boxes) > 0


def test_version_1_still_builds(rtx, tmp_path):
    assert build_engine(FOLDER / "version1.onnx", tmp_path / "a.engine").precision == "int8"


def test_no_field_of_version_1_is_lost():
    def assert_within(stored, read):
        for name, value in stored.items():
            if isinstance(value, dict):
                assert_within(value, read[name])
            elif name != "version":
                assert read[name] == value

    text = (FOLDER / "version1.engine.json").read_text()
    assert_within(json.loads(text), json.loads(Metadata.from_json(text, "version 1").to_json()))


def test_version_2_opens_whole():
    stored = json.loads((FOLDER / "version2.json").read_text())
    read = json.loads(Metadata.from_json(json.dumps(stored), "version 2").to_json())
    assert read == stored | {"version": 3, "overrides": {}, "assumptions": [], "reference": None, "fields": []}
