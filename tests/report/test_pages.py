"""The pages as headless Chromium shows them."""

import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import Image

from detbake import Detections
from detbake.core.metadata import METADATA_KEY
from detbake.demo import CHECKPOINTS
from detbake.graph.artifact import read_artifact
from detbake.images.drawing import annotate
from tests.support.commands import run

NAMES = ("猫 épi", "<script>document.title='ran'</script>", "_$\\bad{$ & {{ 7*7 }}")
QUIET = ("gpu", "quic", "background-networking", "component-update", "sync")


@pytest.fixture
def browse(tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on the PATH")
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}/profile", "--window-size=1200,1600"]
    flags += [*(f"--disable-{name}" for name in QUIET), *["--no-sandbox"] * (os.geteuid() == 0)]

    def show(page):
        """The document once it has loaded, and its first screens as RGB."""
        dom, _ = (
            subprocess.run(
                [chromium, *flags, action, page.as_uri()], capture_output=True, check=True, timeout=120
            ).stdout
            for action in ("--dump-dom", f"--screenshot={tmp_path}/page.png")
        )
        return dom.decode(), np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))

    return show


def assert_self_contained_text(dom):
    assert "<script" not in dom
    assert "<b>" not in dom
    assert not re.search(r'(?:src|href)="(?!data:|#)', dom)
    assert "猫 épi" in dom
    assert "&lt;script&gt;" in dom
    assert "{{ 7*7 }}" in dom


def share(pixels, color):
    return (pixels == color).all(axis=2).mean()


@pytest.mark.slow
def test_the_validation_report(browse, exported, shapes, labelled_shapes, tmp_path):
    model, metadata = read_artifact(exported(precision="int8", calib=shapes))  # renamed, to spare a calibration
    onnx.helper.set_model_props(model, {METADATA_KEY: replace(metadata, class_names=NAMES).to_json()})
    onnx.save(model, tmp_path / "<b>int8.onnx")
    files = [exported(names=NAMES), tmp_path / "<b>int8.onnx", "--report", tmp_path / "report.html"]
    done = run(
        "validate", CHECKPOINTS["retinanet"], *files, "--data", labelled_shapes(NAMES)["coco"], "--min-agreement", 70
    )
    assert done.exit_code == 0, done.output
    dom, pixels = browse(tmp_path / "report.html")
    assert_self_contained_text(dom)
    assert re.search(r'<body>\s*<h1 class="passed">Passed on 6 images', dom)
    for part in (
        "Score drift",
        "Box error",
        "most sensitive layers",
        "Precision and recall",
        "files a second",
        "onnxruntime",
    ):
        assert part in dom
    assert dom.count("<image ") == 8
    assert share(pixels[:120], (0xE9, 0xF7, 0xED)) > 0.2  # the verdict's green
    assert share(pixels, (0x4F, 0xC3, 0xFF)) > 0 < share(pixels, (0xFF, 0xA2, 0x3E))  # both sides' boxes


def test_a_failure_is_reported_too(browse, exported, shapes, tmp_path):
    assert (
        run("validate", CHECKPOINTS["fcos"], exported(), "--images", shapes, "--report", tmp_path / "a.html").exit_code
        == 1
    )
    dom, pixels = browse(tmp_path / "a.html")
    assert "The first stage to diverge is network" in dom
    assert share(pixels[:120], (0xFD, 0xEC, 0xEC)) > 0.2


def test_the_evaluation_report(browse, exported, labelled_shapes, tmp_path):
    done = run("eval", exported(names=NAMES), "--data", labelled_shapes(NAMES)["voc"], "--report", tmp_path / "a.html")
    assert done.exit_code == 0, done.output
    assert_self_contained_text(browse(tmp_path / "a.html")[0])


@pytest.mark.parametrize("pair", ["猫狗", "车马", "éè", "łő", "개말"])
def test_saved_images_have_glyphs_for_any_name(pair):
    """A font that lacks both would draw the same empty box for each."""
    box = np.array([[10, 40, 90, 90]]), np.ones(1), np.zeros(1, int)
    first, second = (annotate(np.zeros((100, 100, 3), np.uint8), Detections(*box, [f"a{n}"], 100, 100)) for n in pair)
    assert first.tobytes() != second.tobytes()
