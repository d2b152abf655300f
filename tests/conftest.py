import functools
import gc
import hashlib
import importlib.util
import inspect
import os
import re
import shutil
import sys
import uuid
from dataclasses import replace
from pathlib import Path

import onnx
import onnxslim
import pytest
import torch
from PIL import Image

from detbake import CustomModel, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.images.scenes import make_scene
from tests.support import recorded, seeded
from tests.support.cache import RunCache
from tests.support.labels import write_formats

NO_DATA = "needs real weights and images: set DETBAKE_TEST_DATA, as CONTRIBUTING.md describes"


def pytest_addoption(parser):
    parser.addoption(
        "--no-skips",
        action="store_true",
        help="Fail any test that skips, unless it needs a GPU, or needs the data and DETBAKE_TEST_DATA is not set.",
    )


def pytest_configure(config):
    """Under xdist each worker keeps to its own cores: torch's spinning threads are ten times slower on shared ones."""
    if hasattr(config, "workerinput") and hasattr(os, "sched_setaffinity"):
        cores, count = sorted(os.sched_getaffinity(0)), config.workerinput["workercount"]
        own = cores[int(config.workerinput["workerid"][2:]) % len(cores) :: count]
        os.sched_setaffinity(0, own)
        os.environ["OMP_NUM_THREADS"] = str(len(own))
        torch.set_num_threads(len(own))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark the tests that exhaustive.txt names. In a run of all tests, each of its patterns must name one."""
    lines = Path(__file__).with_name("exhaustive.txt").read_text().splitlines()
    for line in (line for line in lines if line and not line.startswith("#")):
        pattern = re.compile(".*".join(map(re.escape, line.split("*"))))
        named = [item for item in items if pattern.fullmatch(item.nodeid)]
        if not named and config.args == ["tests"]:
            raise pytest.UsageError(f"tests/exhaustive.txt: no test is called {line}")
        for item in named:
            item.add_marker("slow")
            item.add_marker("exhaustive")


def pytest_collection_finish():
    """The garbage collector would otherwise walk through all of torch again and again during each export."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        reason = report.longrepr[-1]
        if not reason.endswith(NO_DATA):
            report.outcome, report.longrepr = "failed", f"skipped under --no-skips: {reason}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _private_folders(tmp_path_factory):
    """Caches and settings, ours and the training libraries', stay out of the user's home."""
    for name in ("XDG_CACHE_HOME", "YOLO_CONFIG_DIR", "YOLOV5_CONFIG_DIR"):
        os.environ[name] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("DETBAKE_TEST_DATA"):
        pytest.skip(NO_DATA)
    folder = Path(os.environ["DETBAKE_TEST_DATA"])
    assert (folder / "weights").is_dir(), f"DETBAKE_TEST_DATA is {folder}, which does not hold the test data"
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
def run_cache(request, tmp_path_factory):
    """Shared by xdist's workers, and by all the runs that are given the same DETBAKE_TEST_CACHE."""
    own = tmp_path_factory.getbasetemp()
    of_the_run = own.parent if hasattr(request.config, "workerinput") else own
    return RunCache(Path(os.environ.get("DETBAKE_TEST_CACHE") or of_the_run / "cache").resolve())


@pytest.fixture(scope="session", autouse=True)
def _simplify_each_graph_once(run_cache):
    """onnxslim takes up to half of an export's time, and many exports give it the very same bytes."""
    slim = onnxslim.slim

    def slim_once(model, *arguments, **options):
        if arguments or options or not isinstance(model, onnx.ModelProto):
            return slim(model, *arguments, **options)
        key = "slim", hashlib.sha256(model.SerializeToString()).digest()
        folder = run_cache.folder(key, lambda folder: onnx.save(slim(model), folder / "slim.onnx"))
        return onnx.load(folder / "slim.onnx", load_external_data=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxslim, "slim", slim_once)
        yield


@pytest.fixture(scope="session")
def exported(run_cache):
    """Export a checkpoint, or a demo family, once for each set of options.

    Tests must not change the file, nor call this while they patch the exporter.
    """
    # A CustomModel is known by its identity, so only within this process.
    token_of = functools.cache(lambda model: uuid.uuid4())
    defaults = {name: option.default for name, option in inspect.signature(export_onnx).parameters.items()}

    def export(checkpoint="retinanet", **options):
        source = CHECKPOINTS.get(checkpoint, checkpoint)
        changed = sorted((name, value) for name, value in options.items() if value != defaults[name])
        key = "export", token_of(source) if isinstance(source, CustomModel) else source, changed
        return (
            run_cache.folder(key, lambda folder: export_onnx(source, folder / "model.onnx", **options)) / "model.onnx"
        )

    return export


@pytest.fixture
def true_batches(monkeypatch):
    """`Detector` gives a graph whole batches, as it does on a GPU. On a CPU it would take one image at a time."""
    runner = "detbake.deploy.backends.onnxruntime.runner"
    monkeypatch.setattr(f"{runner}.runs_on_cpu", lambda session: False)
    monkeypatch.setattr(f"{runner}.OnnxRunner._model_for_cpu", None)


@pytest.fixture(scope="session")
def shapes(run_cache):
    """A folder of 24 images for the demo detectors, in three proportions."""
    return run_cache.folder("shapes", functools.partial(_draw_shapes, 24))


@pytest.fixture(scope="session")
def few_shapes(run_cache):
    """A folder of the first 8 of `shapes`, which is the fewest that a calibration takes."""
    return run_cache.folder("few shapes", functools.partial(_draw_shapes, 8))


def _draw_shapes(count, folder):
    for seed in range(count):
        Image.fromarray(_scene(seed).pixels).save(folder / f"{seed:02}.png")


@functools.cache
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
def seeded_model(upstream, run_cache, tmp_path_factory):
    """One of `seeded.MODELS`, as its own library builds and saves it."""

    @functools.cache
    def make(name):
        # Every process needs the module. They all build the same one, and share one path so as to share its exports.
        own = seeded.make(name, tmp_path_factory.mktemp("seeded") / f"{name}.pt")
        shared = run_cache.folder(("seeded", name), functools.partial(shutil.move, own.path))
        return replace(own, path=shared / own.path.name)

    return make


@pytest.fixture(scope="session")
def recorded_model(request, run_cache):
    """The checkpoint of one of `recorded.CASES`."""

    def write(name, folder):
        case, record = recorded.CASES[name], recorded.read_record(name)
        data = request.getfixturevalue("data") if case.needs_stock_cfg else None
        _, fingerprint = recorded.write_checkpoint(case, record["shapes"], folder, data)
        # Our own network measured the norms, and would absorb a new fault of scale into them.
        assert fingerprint == pytest.approx(record["fingerprint"], rel=1e-4)

    def checkpoint(name):
        folder = run_cache.folder(("recorded", name), functools.partial(write, name))
        return next(path for path in folder.iterdir() if path.suffix != ".cfg")

    return checkpoint
