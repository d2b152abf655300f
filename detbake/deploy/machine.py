"""What this machine has, and what to do about what it lacks."""

import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

import cpuinfo
import numpy as np
import onnxruntime

from detbake.core.errors import DetbakeError
from detbake.core.resources import has_nvidia_driver, usable_cores
from detbake.core.spec import INPUT_NAME, Preprocess
from detbake.deploy.build import installed_target
from detbake.deploy.gpu import resize
from detbake.deploy.gpu.driver import NO_DRIVER, Gpu, find_gpu
from detbake.deploy.trtexec import require_trtexec
from detbake.plugins.artifact import read_artifact
from detbake.plugins.session import cpu_fallbacks

_PACKAGES = re.compile(
    r"detbake|numpy|onnx|onnxruntime.*|opencv-.*|torch|tensorrt([-_]rtx)?([-_]cu\d+)?|cuda-(core|bindings)"
)


@dataclass(frozen=True)
class Finding:
    topic: str
    state: Literal["ok", "missing", "not run", "failed"]
    """Only "failed" means that something which is there does not work."""
    detail: str


def package_versions() -> dict[str, str]:
    found = {package.name.lower(): package.version for package in distributions()}
    return {name: found[name] for name in sorted(found) if _PACKAGES.fullmatch(name)}


def describe_machine() -> dict[str, object]:
    gpu = find_gpu()
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": usable_cores(),
        "gpu": f"{gpu}, driver for CUDA {gpu.cuda}" if gpu else None,
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), **package_versions()},
    }


def examine() -> Iterator[Finding]:
    yield from _gpu()
    yield from _tensorrt()
    try:
        program, target = require_trtexec()
        yield Finding("trtexec", "ok", f"{program}, {target}")
    except DetbakeError as error:
        yield Finding("trtexec", "missing", str(error))
    yield from _onnxruntime()


def _gpu() -> Iterator[Finding]:
    if not has_nvidia_driver():
        yield Finding("driver", "missing", f"{NO_DRIVER}. Export and ONNX inference work without one")
        yield Finding("GPU", "missing", "none can be seen without a driver. Engines need one to run")
        return
    try:
        gpu = Gpu().info
    except DetbakeError as error:
        yield Finding("driver", "ok", "installed")
        yield Finding("GPU", "missing", str(error))
        return
    yield Finding("driver", "ok", f"serves CUDA up to {gpu.cuda}")
    yield Finding("GPU", "ok", f"{gpu}, {gpu.memory / 2**30:.0f} GiB")
    try:
        resize.compile_kernel(resize.kernel_source((64, 64), Preprocess(), "uint8"), gpu.capability)
        yield Finding("NVRTC", "ok", "compiles the resize kernel")
    except DetbakeError as error:
        yield Finding("NVRTC", "failed", f"{error}. Try `pip install --upgrade nvidia-cuda-nvrtc`")


def _tensorrt() -> Iterator[Finding]:
    try:
        target = installed_target()
    except DetbakeError as error:
        yield Finding("TensorRT", "missing", str(error))
        return
    yield Finding("TensorRT", "ok", str(target))
    if target.has_plugin:
        yield Finding("EfficientNMS", "ok", "registered")
    else:
        yield Finding("EfficientNMS", "missing", "not in this TensorRT. Nothing to do: builds take the static form")


def _onnxruntime() -> Iterator[Finding]:
    builds = [name for name in package_versions() if name.startswith("onnxruntime")]
    if len(builds) > 1:
        remedy = f"Run `pip uninstall {' '.join(builds)}`, then install one"
        yield Finding("onnxruntime", "failed", f"{' and '.join(builds)} overwrite each other. {remedy}")
    else:
        providers = ", ".join(name.removesuffix("ExecutionProvider") for name in onnxruntime.get_available_providers())
        yield Finding("onnxruntime", "ok", f"{onnxruntime.__version__}, built with the providers {providers}")


def examine_cuda_provider(onnx: Path) -> Finding:
    model, metadata = read_artifact(onnx)
    images = np.zeros(metadata.input_shape(metadata.batch or 1, *metadata.size), metadata.input_dtype)
    try:
        on_cpu = cpu_fallbacks(model.SerializeToString(), {INPUT_NAME: images})
    except RuntimeError as error:
        remedy = 'ONNX files run on the CPU; CUDA needs a driver and `pip install "onnxruntime-gpu[cuda,cudnn]"`'
        return Finding("CUDA provider", "missing", f"{error}. {remedy}")
    listed = ", ".join(f"{count} {operator}" for operator, count in on_cpu.most_common())
    fallbacks = f"left to the CPU: {listed}. An engine, or --nms static, keeps more on the GPU"
    return Finding(
        "CUDA provider", "ok", f"runs {onnx.name}; {fallbacks if on_cpu else 'no node falls back to the CPU'}"
    )
