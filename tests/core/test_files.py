import json
from dataclasses import replace

import pytest

from detbake import DetbakeError, InputError
from detbake.core.metadata import Metadata
from detbake.core.outputs import replacing, write_together
from detbake.graph.artifact import read_artifact


def test_an_interrupted_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_no_file_of_a_pair_changes_unless_both_can(tmp_path):
    path = tmp_path / "a"
    path.write_text("old")
    with pytest.raises(DetbakeError, match="cannot write"):
        write_together({path: b"new", path / "b": b"new"})
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_metadata_round_trip(exported):
    metadata = replace(read_artifact(exported())[1], class_names=("épi", "猫", "\n"))
    assert Metadata.from_json(metadata.to_json().encode(), "here") == metadata


@pytest.mark.parametrize(
    ("change", "message"),
    [({"version": 999}, "upgrade detbake"), ({"size": None}, "size"), ({"nms": {"depth": 1}}, "not hold valid")],
)
def test_metadata_that_cannot_be_trusted(change, message, exported):
    fields = json.loads(read_artifact(exported())[1].to_json())
    with pytest.raises(InputError, match=message):
        Metadata.from_json(json.dumps(fields | change), "here")
