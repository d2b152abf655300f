"""The install without torch, by docs/install.md's commands, beside the NumPy and OpenCV that a Jetson has."""

import importlib.util
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import av
import pytest
from packaging.requirements import Requirement
from PIL import Image

from detbake import Detector
from tests.support.compare import assert_same, columns
from tests.support.videos import write_video

ROOT = Path(__file__).parents[1]
ALREADY_THERE = {"numpy": "1.26.4", "opencv-python-headless": "4.8.1.78"}
RUNTIME = [
    Requirement(line)
    for line in (ROOT / "requirements-runtime.txt").read_text().splitlines()
    if line and not line.startswith("#")
]


@pytest.fixture(scope="module")
def home(rtx, tmp_path_factory):
    """A checkout, with the environment in `env`."""
    folder = tmp_path_factory.mktemp("light")
    for name in ("pyproject.toml", "README.md", "LICENSE", "requirements-runtime.txt"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "detbake", folder / "detbake", ignore=shutil.ignore_patterns("__pycache__"))
    subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
    section = (ROOT / "docs/install.md").read_text().split("\n## Without torch\n")[1].split("\n## ")[0]
    commands = [shlex.split(line) for line in re.findall(r"^pip install (.*)", section, re.MULTILINE)]
    assert commands[:2] == [["-r", "requirements-runtime.txt"], ["--no-deps", "."]]
    for arguments in ([f"{name}=={version}" for name, version in ALREADY_THERE.items()], *commands[:2]):
        pip(folder, "install", "--quiet", "--no-compile", *arguments)
    # TensorRT-RTX is large, and depends on nothing: it is borrowed, as a Jetson's TensorRT is from the system.
    import tensorrt_rtx

    for package in Path(tensorrt_rtx.__file__).parents[1].glob("tensorrt_rtx*"):
        (next(folder.glob("env/lib/*/site-packages")) / package.name).symlink_to(package)
    return folder


def pip(home, *arguments):
    return subprocess.check_output([home / "env/bin/pip", *arguments], cwd=home, text=True)


@pytest.fixture
def detbake(home, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def run(*arguments, status=0):
        done = subprocess.run([home / "env/bin/detbake", *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    return run


@pytest.mark.slow
def test_it_brings_no_torch_and_upgrades_nothing(home):
    installed = {package["name"]: package["version"] for package in json.loads(pip(home, "list", "--format=json"))}
    assert installed.items() >= ALREADY_THERE.items()
    assert "torch" not in installed
    assert list(home.glob("env/lib/*/site-packages/detbake/py.typed"))


@pytest.mark.slow
def test_images_give_the_full_installs_detections(detbake, exported, shapes, tmp_path):
    for file in (exported(), exported(target="cpu", precision="int8", calib=shapes)):
        done = detbake("predict", file, shapes / "01.png", "--jsonl", "-", "--conf", "0.2")
        found = [json.loads(done.stdout)[key] for key in ("boxes", "scores", "class_ids")]
        assert_same(columns(Detector(file, conf=0.2)(shapes / "01.png")), found, pixels=1, score=0.02)
    detbake("predict", exported(names=("épi", "猫", "c")), shapes / "01.png", "--save", "out")
    with Image.open(tmp_path / "out/01.png") as drawn, Image.open(shapes / "01.png") as plain:
        assert drawn.size == plain.size
        assert drawn.tobytes() != plain.tobytes()


@pytest.mark.slow
def test_video(detbake, exported, tmp_path):
    write_video(tmp_path / "drive.mp4", range(0, 240, 40))
    done = detbake("predict", exported(), "drive.mp4", "--jsonl", "-", "--save", "out")
    assert [bool(json.loads(line)["scores"]) for line in done.stdout.splitlines()] == [True] * 6
    with av.open(tmp_path / "out/drive.mp4") as video:
        assert len(list(video.decode(video=0))) == 6


@pytest.mark.slow
def test_build_and_doctor(detbake, exported, tmp_path):
    assert "TensorRT-RTX" in detbake("build", exported(batch="dynamic"), "-o", "a.engine").stdout
    assert (tmp_path / "a.engine").stat().st_size > exported().stat().st_size / 2
    findings = detbake("doctor", exported()).stdout
    assert "numpy 1.26.4" in findings
    assert re.search("^ok +TensorRT ", findings, re.MULTILINE)
    assert "leaves out" in detbake("export", "a.pt", "-o", "a.onnx", status=1).stderr


@pytest.mark.slow
def test_its_bounds_are_the_packages_own(home):
    (metadata,) = home.glob("env/lib/*/site-packages/detbake-*/METADATA")
    declared = [Requirement(line) for line in re.findall("^Requires-Dist: (.*)", metadata.read_text(), re.MULTILINE)]
    bounds = {(requirement.name, requirement.specifier) for requirement in declared}
    assert [str(line) for line in RUNTIME if (line.name, line.specifier) not in bounds] == [
        'numpy<2; "tegra" in platform_release'
    ]


def test_a_jetson_keeps_its_own_opencv():
    jetson = {"platform_release": "5.15.148-tegra", "platform_machine": "aarch64", "python_version": "3.10"}
    wanted = [line for line in RUNTIME if line.marker is None or line.marker.evaluate(jetson)]
    assert not [line for line in wanted if "opencv" in line.name]
    assert [
        all(version in line.specifier for line in wanted if line.name == "numpy") for version in ("1.26.4", "2.0")
    ] == [True, False]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the last cuda-core for Python 3.10 has no floor")
@pytest.mark.parametrize("major", [12, 13])
def test_only_bindings_that_cuda_core_accepts_are_allowed(major, rtx):
    import cuda.core

    (file,) = Path(cuda.core.__path__[0]).parent.glob(f"**/cu{major}/_build_info.*.so")
    spec = importlib.util.spec_from_file_location("_build_info", file)
    spec.loader.exec_module(build := importlib.util.module_from_spec(spec))
    (allowed,) = (line.specifier for line in RUNTIME if line.name == "cuda-bindings" and line.marker.evaluate())
    versions = [(major, minor, patch) for minor in range(10) for patch in range(12)]
    assert min(v for v in versions if ".".join(map(str, v)) in allowed) == tuple(build.CUDA_BINDINGS_FLOOR)
