"""The programs of docs/recipes.md, run as written."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from detbake.images.scenes import make_scene
from tests.support import videos

PAGE = (Path(__file__).parents[1] / "docs/recipes.md").read_text()
SCENE = make_scene((256, 256), 8)
STEP, FRAMES = 4, 16


@pytest.fixture
def run_recipe(exported, shapes, tmp_path, monkeypatch):
    """In `drive.mp4`, one scene slides to the right."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(exported(), "best.onnx")
    shutil.copy(shapes / "02.png", "street.jpg")
    Path("photos").mkdir()
    shutil.copy(shapes / "01.png", "photos")
    padded = np.pad(SCENE.pixels, [(0, 0), (STEP * FRAMES, 0), (0, 0)], "edge")
    monkeypatch.setattr(videos, "scene", lambda number, size: padded[:, STEP * (FRAMES - number) :][:, :256])
    videos.write_video("drive.mp4", range(0, 40 * FRAMES, 40), (256, 256))

    def run(title):
        exec(re.search(rf"## {title}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names := {})
        return names

    return run


@pytest.mark.parametrize("title", ["An OpenCV camera loop", "Large images", "Pseudo-labels"])
def test_a_recipe_finds_shapes(title, run_recipe, capsys):
    run_recipe(title)
    assert re.search("circle|square", capsys.readouterr().out)


def test_the_objects_that_cross_the_line_are_counted(run_recipe):
    counts, centres = run_recipe("Counting objects across a line")["counts"], SCENE.boxes[:, ::2].mean(axis=1)
    crossing = np.count_nonzero((centres < 128 - 5) & (centres + STEP * (FRAMES - 1) > 128 + 5))
    assert {direction for _, direction in counts} == {"to the right"}
    assert counts.total() == crossing == 2
