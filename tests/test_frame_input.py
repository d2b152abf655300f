"""A file with `--input frame`: by itself, in the examples, and in every command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from detbake import Detector, InputError, evaluate, validate
from detbake.demo import CHECKPOINTS
from detbake.deploy.backends.tensorrt.runner import with_engine_shapes
from detbake.graph.artifact import read_artifact
from detbake.graph.session import cpu_session
from detbake.images.scenes import make_scene
from tests.support.commands import run
from tests.support.compare import assert_same, columns

EXAMPLES = Path(__file__).parents[1] / "examples"
IMAGES = [make_scene(size, seed).pixels for seed, size in enumerate([(720, 1280), (777, 431), (200, 230)])]


def run_alone(session, image):
    count, *outputs = session.run(None, {"images": image[None]})
    return [output[0, : count[0, 0]] for output in outputs]


@pytest.mark.parametrize("options", [{}, pytest.param({"target": "cpu"}, marks=pytest.mark.slow)], ids=str)
def test_the_file_alone_finds_what_detector_finds_with_the_usual_file(options, exported):
    session, detector = cpu_session(exported(input="frame", **options).read_bytes()), Detector(exported(**options))
    for image in IMAGES:
        assert_same(columns(detector(image, "rgb")), run_alone(session, image), pixels=2, score=0.02)


@pytest.mark.parametrize("conf", [None, 0.05])
def test_detector_gives_the_usual_files_results(conf, exported):
    usual, frame = (Detector(exported(**options), conf=conf) for options in ({}, {"input": "frame"}))
    for expected, found in zip(usual.stream(IMAGES, "rgb"), frame.stream(IMAGES, "rgb"), strict=True):
        assert_same(columns(expected), columns(found))
    with pytest.raises(InputError, match="another --size"):
        Detector(exported(input="frame"), size=512)


def test_eval_and_inspect_take_it(exported, labelled_shapes):
    labels = labelled_shapes()["coco"]
    usual, frame = (evaluate(exported(**options), labels).accuracy.map for options in ({}, {"input": "frame"}))
    assert frame == pytest.approx(usual) != 0
    assert "any size" in run("inspect", exported(input="frame")).stdout


def test_validate_checks_the_wrapper_too(exported, few_shapes, tmp_path):
    model = onnx.load(exported(input="frame"))
    for node in model.graph.node:
        node.op_type = "Ceil" if node.name.startswith("frame/Floor") else node.op_type
    onnx.save(model, tmp_path / "broken.onnx")
    checked = validate(CHECKPOINTS["retinanet"], exported(input="frame"), tmp_path / "broken.onnx", images=few_shapes)
    assert [link.fault and link.fault.stage for link in checked.links] == [None, "preprocess"]


def test_a_build_elsewhere_gets_the_frame_sizes(exported, tmp_path):
    options = ["-o", tmp_path / "a.engine", "--print-command", "--for", "10.3", "--max-size", "721x1281"]
    command = run("build", exported(input="frame"), *options).stdout
    assert "--minShapes=images:1x16x16x3 --optShapes=images:1x721x1281x3 --maxShapes=images:1x721x1281x3" in command


def test_detector_refuses_an_engine_that_cannot_take_its_canvas(exported):
    metadata = read_artifact(exported(input="frame"))[1]
    tensors = {name: (shape, np.dtype(dtype)) for name, (shape, dtype) in metadata.layouts().items()}
    with pytest.raises(InputError, match="takes only frames of 1080x1920"):
        with_engine_shapes(metadata, tensors, [(1, 1080, 1920, 3)] * 3, Path("a.engine"), "TensorRT")


@pytest.mark.parametrize("program", ["python/detect.py", "javascript/detect.mjs"])
def test_an_example_finds_the_shapes_without_detbake(program, exported, tmp_path):
    if program.endswith(".mjs") and not (shutil.which("node") and (EXAMPLES / "javascript/node_modules").is_dir()):
        pytest.skip("needs Node.js, and `npm ci` in examples/javascript, which `make test` runs")
    assert "import detbake" not in (EXAMPLES / program).read_text()
    Image.fromarray(IMAGES[1]).save(image := tmp_path / "a.jpg", quality=98, subsampling=0)
    command = ["node" if program.endswith(".mjs") else sys.executable, EXAMPLES / program]
    lines = subprocess.check_output([*command, exported(input="frame"), image], text=True).splitlines()
    found = [[json.loads(line)[key] for line in lines] for key in ("box", "score", "class_id")]
    assert_same(columns(Detector(exported())(image)), found, pixels=2, score=0.02)
    refused = subprocess.run([*command, exported(), image], capture_output=True, text=True, check=False)
    assert refused.returncode
    assert "with --input frame" in refused.stderr
