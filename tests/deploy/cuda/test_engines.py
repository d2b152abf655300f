"""Real engines: what can be refused without a GPU, and with one, the real thing."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from detbake import DetbakeError, Detector, InputError, build_engine
from detbake.demo.proof import compare
from detbake.deploy.backends.tensorrt.api import installed_module
from detbake.deploy.backends.tensorrt.runner import with_engine_shapes
from detbake.deploy.runner import batch_size, input_size
from detbake.graph.artifact import read_artifact
from detbake.images.scenes import make_scene
from tests.support.commands import run, run_fresh


@pytest.fixture(scope="module")
def built(rtx, exported, tmp_path_factory):
    engine = tmp_path_factory.mktemp("engine") / "a.engine"
    build_engine(exported(), engine)
    return engine


@pytest.fixture
def engine(built, tmp_path):
    shutil.copytree(built.parent, tmp_path, dirs_exist_ok=True)
    return tmp_path / built.name


def test_a_missing_driver(engine, monkeypatch):
    monkeypatch.setattr("detbake.deploy.backends.tensorrt.cuda.driver.has_nvidia_driver", lambda: False)
    with pytest.raises(DetbakeError, match=r"no NVIDIA driver.*ONNX file runs"):
        Detector(engine)


def test_a_truncated_engine(engine, exported):
    whole = engine.read_bytes()
    engine.write_bytes(whole[:5000])
    with pytest.raises(InputError, match=r"truncated.*detbake build model\.onnx -o"):
        Detector(engine)
    with pytest.raises(InputError, match=f"5,000 of {len(whole):,} bytes.*detbake build"):
        Detector(engine, metadata=exported())


def test_another_engines_metadata(engine, exported):
    build_engine(exported("fcos"), engine.with_name("b.engine"))
    theirs = json.loads(engine.with_name("b.engine.json").read_text())["engine"]["sha256"]
    with pytest.raises(InputError, match=f"not the engine that .*b.engine.json describes.*{theirs[:12]}"):
        Detector(engine, metadata=engine.with_name("b.engine.json"))


def test_an_engine_from_another_version(engine, exported):
    plan = bytearray(engine.read_bytes())
    plan[24:28] = 1, 2, 0, 54
    engine.write_bytes(plan)
    with pytest.raises(
        InputError, match=r"built by TensorRT-RTX 1\.2\.0\.54, and this is TensorRT-RTX 1\.\d+.*Rebuild"
    ):
        Detector(engine, metadata=exported())


def test_an_engine_from_ultralytics(engine, exported):
    engine.write_bytes(b"\x02\0\0\0{}" + engine.read_bytes())
    with pytest.raises(InputError, match="starts with JSON"):
        Detector(engine, metadata=exported())


def test_a_threshold_below_the_engines(engine):
    with pytest.raises(InputError, match=r"0\.25 built in.*--conf 0\.1"):
        Detector(engine, conf=0.1)


def tensors(batch=-1, side=256, rows=300):
    whole, real = np.dtype(np.int32), np.dtype(np.float32)
    return {
        "det_scores": ((batch, rows), real),
        "images": ((batch, side, side, 3), np.dtype(np.uint8)),
        "num_dets": ((batch, 1), whole),
        "det_boxes": ((batch, rows, 4), real),
        "det_classes": ((batch, rows), whole),
    }


def test_the_profile_of_an_engine_from_trtexec_is_its_own(exported):
    shapes = [(batch, 256, 256, 3) for batch in (2, 4, 16)]
    metadata = with_engine_shapes(read_artifact(exported(batch="dynamic"))[1], tensors(), shapes, Path("a"), "TensorRT")
    assert (batch_size(metadata, None), batch_size(metadata, 5), input_size(metadata, None)) == (16, 5, (256, 256))
    with pytest.raises(InputError, match="batches of 2 to 16, not 32; for others, rebuild with --max-batch"):
        batch_size(metadata, 32)


@pytest.mark.parametrize(
    ("change", "sign"), [({"side": 640}, "640, 640"), ({"rows": 100}, "100, 4"), ({"batch": 8}, "8, 1")]
)
def test_metadata_that_does_not_fit_the_tensors(change, sign, exported):
    with pytest.raises(InputError, match=f"the engine has .*{sign}.*the metadata describes .*1, 256, 256, 3"):
        with_engine_shapes(read_artifact(exported())[1], tensors(**{"batch": 1} | change), [], Path("a"), "TensorRT")


@pytest.fixture
def tensorrt(real_gpu):
    if installed_module() is None:
        pytest.skip("needs TensorRT or TensorRT-RTX")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [{}, {"precision": "fp16"}, {"batch": "dynamic"}, {"batch": 4}, {"dynamic_size": True}, {"input": "float"}]
    + [{"nms": form} for form in ("static", "onnx", "none")]
    + [{"conf": 0.001}],
    ids=str,
)
def test_an_engine_finds_what_onnxruntime_finds(options, tensorrt, exported, shapes, tmp_path):
    onnx, images = exported("fcos", **{"conf": 0.5} | options), sorted(shapes.iterdir())[:11]
    metadata = build_engine(onnx, tmp_path / "a.engine")
    expected = list(Detector(onnx, device="cpu").stream(images))
    for source in (None, onnx):  # the second is how an engine from trtexec is opened
        with Detector(tmp_path / "a.engine", metadata=source) as detector:
            for found in (list(detector.stream(images)), list(map(detector, images))):
                assert compare(expected, found, metadata.precision) > 20


@pytest.mark.parametrize("runtime", ["onnx", pytest.param("engine", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_fp16_past_1024_pixels_has_fine_boxes_and_no_duplicates(runtime, exported, request, tmp_path):
    mosaic = np.block([[[make_scene((256, 256), 5 * row + n).pixels] for n in range(5)] for row in range(5)])
    artifact = exported(size=1280, conf=0.5, precision="fp16")
    if runtime == "engine":
        request.getfixturevalue("tensorrt")
        build_engine(artifact, artifact := tmp_path / "a.engine")
    expected, found = (
        Detector(exported(size=1280, conf=0.5), device="cpu")(mosaic, "rgb"),
        Detector(artifact)(mosaic, "rgb"),
    )
    assert compare([expected], [found], "fp16") > 20
    assert 0.5 <= found.scores.min() <= found.scores.max() <= 1
    assert (found.boxes[found.boxes > 1024] % 1 > 0).mean() > 0.8  # FP16 has only whole numbers there


@pytest.mark.gpu
def test_a_new_process_loads_the_engine_with_or_without_detbake(tensorrt, exported, shapes, tmp_path):
    build_engine(exported(), engine := tmp_path / "a.engine")
    assert json.loads(run_fresh("predict", engine, shapes / "00.png", "--jsonl", "-").stdout)["boxes"]
    code = (
        f"import sys, {installed_module()} as trt\n"
        "trt.init_libnvinfer_plugins(logger := trt.Logger(), '')\n"
        "runtime = trt.Runtime(logger)\n"
        "print(runtime.deserialize_cuda_engine(sys.stdin.buffer.read()).num_io_tensors)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], input=engine.read_bytes()).split()[-1] == b"5"


@pytest.mark.gpu
def test_doctor_proves_the_whole_path(tensorrt):
    result = run("doctor")
    assert result.exit_code == 0, result.stdout
    assert result.stdout.count("agree with onnxruntime") == 6


@pytest.mark.gpu
def test_onnxruntime_on_cuda(real_gpu, exported, shapes):
    detector, images = Detector(exported("fcos", conf=0.5)), sorted(shapes.iterdir())
    if "on CUDA" not in detector.runtime:
        pytest.skip(f"needs onnxruntime's CUDA provider: {detector.runtime}")
    expected = Detector(exported("fcos", conf=0.5), device="cpu").stream(images)
    assert compare(list(expected), list(detector.stream(images)), "fp32") > 40
