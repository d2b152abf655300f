import json
from dataclasses import replace
from pathlib import Path

import onnxruntime as ort
import pytest

from detbake import CheckError, Detector
from detbake.demo.proof import compare
from detbake.deploy.backends.tensorrt.cuda.driver import find_gpu
from detbake.deploy.machine import cuda_provider_remedy
from detbake.evaluation.timing import Timing
from detbake.graph.session import nodes_on_cpu
from detbake.images.scenes import make_scene
from tests.support.commands import run


def test_bench_side_by_side(true_batches, exported, shapes, tmp_path):
    files = [exported(), exported("fcos", batch=4)]
    result = run("bench", *files, "--images", shapes, "--runs", 7, "--json", tmp_path / "times.json")
    report = json.loads((tmp_path / "times.json").read_text())
    assert {"cpu", "cores", "gpu"} < report["machine"].keys()
    assert {"detbake", "python", "numpy"} < report["machine"]["versions"].keys()
    for file, batch, timing in zip(files, (1, 4), report["results"], strict=True):
        assert (timing["artifact"], timing["batch"], timing["runs"]) == (str(file), batch, 7)
        assert list(timing["latency_ms"]) == ["decode", "preprocess", "network", "postprocess", "total"]
        for stage in timing["latency_ms"].values():
            assert 0 < stage["p50"] <= stage["p95"] <= stage["p99"] <= timing["latency_ms"]["total"]["p99"]
        assert f"{timing['throughput']:.1f} at batch {batch}" in result.stdout


def test_bench_needs_no_images(exported):
    assert "generated 1080p" in run("bench", exported(), "--runs", 1).stdout


@pytest.mark.slow
def test_doctor_never_calls_a_built_engine_proven(rtx):
    result = run("doctor")
    states = {line[9:24].strip(): line[:8].strip() for line in result.stdout.splitlines()}
    assert result.exit_code == 0
    assert {"driver", "GPU", "trtexec", "onnxruntime", "CUDA provider"} < states.keys()
    assert (states["TensorRT"], states["EfficientNMS"]) == ("ok", "missing")
    assert states["retinanet fp32"] == states["fcos int8"] == ("ok" if find_gpu() else "not run")


def test_doctor_without_tensorrt(monkeypatch):
    monkeypatch.setattr("detbake.deploy.backends.tensorrt.api._RTX", "absent_module")
    monkeypatch.setattr("detbake.deploy.backends.tensorrt.api._FULL", "absent_module")
    result = run("doctor")
    assert result.exit_code == 0
    assert "pip install tensorrt-cu13" in result.stdout
    assert "exported and checked; an engine needs TensorRT" in result.stdout


FAULTS = {
    "shifted": lambda found: replace(found, boxes=found.boxes + 8),
    "sunk": lambda found: replace(found, scores=found.scores - 0.05),
    "relabelled": lambda found: replace(found, class_ids=found.class_ids + 1),
    "empty": lambda found: found.above(1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_doctors_comparison_can_fail(fault, exported, shapes):
    found = list(Detector(exported("fcos", conf=0.5)).stream(sorted(shapes.iterdir())[:3]))
    assert compare(found, found, "fp32") > 3
    wrong = list(map(FAULTS[fault], found))
    for sides in ((found, wrong), (wrong, found)):
        with pytest.raises(CheckError):
            compare(*sides, "fp32")


def test_cpu_nodes_are_read_from_a_real_profile(exported, tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = ort.InferenceSession(exported(), options, providers=["CPUExecutionProvider"])
    session.run(None, {"images": make_scene((256, 256), 0).pixels[None]})
    assert nodes_on_cpu(Path(session.end_profiling()))["NonMaxSuppression"] == 1


@pytest.mark.parametrize(("int8_rate", "is_said"), [(90, True), (200, False)])
@pytest.mark.slow
def test_bench_says_when_int8_gains_nothing(int8_rate, is_said, exported, shapes, monkeypatch):
    timings = [Timing("", 1, 1, {"total": {"p50": 1.0}}, rate) for rate in (100, int8_rate)]
    monkeypatch.setattr("detbake.evaluation.timing.time_detectors", lambda *arguments: timings)
    done = run("bench", exported(), exported(precision="int8", calib=shapes))
    assert ("INT8 gains nothing" in done.stdout) == is_said


@pytest.mark.parametrize(
    ("built_for", "driver", "cudnn", "advice"),
    [
        ("12.2", 13, "nvidia-cudnn-cu13", "environment without torch"),
        ("13.0", 13, "nvidia-cudnn-cu12", "environment without torch"),
        ("13.0", 12, "nvidia-cudnn-cu13", "Update the driver"),
        ("", 12, "nvidia-cudnn-cu12", "replace onnxruntime"),
        ("12.2", 13, "nvidia-cudnn-cu12", "[cuda,cudnn]"),
        ("13.0", None, "numpy", "[cuda,cudnn]"),
    ],
)
def test_the_remedy_for_cuda_never_overwrites_torchs_cudnn(built_for, driver, cudnn, advice):
    remedy = cuda_provider_remedy(built_for, driver, [cudnn])
    assert advice in remedy
    assert ("pip install" in remedy) == (advice == "[cuda,cudnn]")
