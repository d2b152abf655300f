import functools
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

from detbake import export_onnx
from detbake.demo import CHECKPOINTS
from detbake.images.scenes import make_scene
from tests.support import recorded, seeded
from tests.support.labels import write_formats


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail any test that skips, unless it needs a GPU.")


def pytest_configure(config):
    """Under xdist each worker keeps to its own cores: torch's spinning threads are ten times slower on shared ones."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        own = cores[int(config.workerinput["workerid"][2:]) % len(cores) :: count]
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))
        torch.set_num_threads(len(own))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Caches and settings, ours and the training libraries', stay out of the user's home."""
    for name in ("XDG_CACHE_HOME", "YOLO_CONFIG_DIR", "YOLOV5_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def data():
    folder = Path(os.environ.get("DETBAKE_TEST_DATA", "no folder"))
    if not (folder / "weights").is_dir():
        pytest.skip("needs real weights and images: set DETBAKE_TEST_DATA, as CONTRIBUTING.md describes")
    return folder.resolve()


@pytest.fixture(scope="session")
def val_images(data):
    return sorted((data / "coco/val").glob("*.jpg"))


@pytest.fixture(scope="session")
def rtx():
    if not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("needs TensorRT-RTX: pip install tensorrt-rtx-cu13")
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"


@pytest.fixture(scope="session")
def upstream():
    """Makes the training libraries importable in this process. Commands run as subprocesses never see them."""
    folder = Path(__file__).parents[1] / ".upstream"
    if not (folder / "ultralytics").is_dir():
        pytest.skip("needs the training libraries of tests/upstream.txt, which `make test` installs")
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false")
    sys.path.append(str(folder))
    return folder


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """Export a checkpoint, or a demo family, once for each set of options. Tests must not change the file."""

    @functools.cache
    def export(checkpoint="retinanet", **options):
        path = tmp_path_factory.mktemp("export") / "model.onnx"
        export_onnx(CHECKPOINTS.get(checkpoint, checkpoint), path, **options)
        return path

    return export


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder of 24 images for the demo detectors, in three proportions."""
    folder = tmp_path_factory.mktemp("shapes")
    for seed in range(24):
        Image.fromarray(_scene(seed).pixels).save(folder / f"{seed:02}.png")
    return folder


def _scene(seed):
    return make_scene([(256, 256), (300, 400), (500, 320)][seed % 3], 100 + seed)


@pytest.fixture
def labelled_shapes(shapes, tmp_path):
    """Writes labels for six of `shapes` in every format."""

    def write(names=("circle", "square", "triangle")):
        scenes = {shapes / f"{seed:02}.png": _scene(seed) for seed in range(6)}
        images = [
            (path, *scene.pixels.shape[1::-1], list(zip(scene.boxes.tolist(), scene.class_ids.tolist(), strict=True)))
            for path, scene in scenes.items()
        ]
        return write_formats(tmp_path / "set", images, names)

    return write


@pytest.fixture(scope="session")
def seeded_model(upstream, tmp_path_factory):
    """One of `seeded.MODELS`, as its own library builds and saves it."""
    return functools.cache(lambda name: seeded.make(name, tmp_path_factory.mktemp("seeded") / f"{name}.pt"))


@pytest.fixture(scope="session")
def recorded_model(request, tmp_path_factory):
    """The checkpoint of one of `recorded.CASES`."""

    @functools.cache
    def write(name):
        case, record = recorded.CASES[name], recorded.read_record(name)
        data = request.getfixturevalue("data") if case.family == "darknet" else None
        path, fingerprint = recorded.write_checkpoint(case, record["shapes"], tmp_path_factory.mktemp(name), data)
        # Our own network measured the norms, and would absorb a new fault of scale into them.
        assert fingerprint == pytest.approx(record["fingerprint"], rel=1e-4)
        return path

    return write
