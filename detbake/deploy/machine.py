"""What this machine has, and what to do about what it lacks."""

import platform
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import Literal

import cpuinfo
import numpy as np
import onnxruntime

from detbake.core.errors import DetbakeError
from detbake.core.resources import has_nvidia_driver, usable_cores
from detbake.core.settings import Preprocess
from detbake.core.tensors import INPUT_NAME
from detbake.deploy.backends.tensorrt.api import installed_module
from detbake.deploy.backends.tensorrt.build import installed_release
from detbake.deploy.backends.tensorrt.cuda import resize
from detbake.deploy.backends.tensorrt.cuda.driver import NO_DRIVER, Gpu, find_gpu, import_cuda
from detbake.deploy.backends.tensorrt.trtexec import require_trtexec
from detbake.graph.artifact import read_artifact
from detbake.graph.session import cpu_fallbacks

_PACKAGES = re.compile(
    r"detbake|numpy|onnx|onnxruntime.*|opencv-.*|torch|tensorrt([-_]rtx)?([-_]cu\d+)?|cuda-(core|bindings)"
    r"|nvidia-(cuda-nvrtc|cudnn)(-cu\d+)?"
)


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`'s report."""

    topic: str
    state: Literal["ok", "missing", "not run", "failed"]
    """Only "failed" means that something which is there does not work."""
    detail: str


def package_versions() -> dict[str, str]:
    """The version of each installed package that bears on detbake, by name."""
    # In reverse, as the first on the path is the one in use: a Jetson's environment also sees the system's packages.
    found = {(package.name or "").lower(): package.version for package in reversed(list(distributions()))}
    return {name: found[name] for name in sorted(found) if _PACKAGES.fullmatch(name)}


def describe_machine() -> dict[str, object]:
    """The CPU, GPU, system and package versions, as a benchmark records them."""
    gpu = find_gpu()
    return {
        "cpu": cpuinfo.get_cpu_info().get("brand_raw", platform.machine()),
        "cores": usable_cores(),
        "gpu": f"{gpu}, driver for CUDA {gpu.cuda}" if gpu else None,
        "system": platform.platform(),
        "versions": {"python": platform.python_version(), **package_versions()},
    }


def examine() -> Iterator[Finding]:
    """Yield a finding for the driver, the GPU, TensorRT, trtexec and onnxruntime."""
    yield from _gpu()
    yield from _tensorrt()
    try:
        program, release = require_trtexec()
        yield Finding("trtexec", "ok", f"{program}, {release}")
    except DetbakeError as error:
        yield Finding("trtexec", "missing", str(error))
    yield from _onnxruntime()


def _gpu() -> Iterator[Finding]:
    if not has_nvidia_driver():
        yield Finding("driver", "missing", f"{NO_DRIVER}. Export and ONNX inference work without one")
        yield Finding("GPU", "missing", "none can be seen without a driver. Engines need one to run")
        return
    try:
        gpu = Gpu()
    except DetbakeError as error:
        yield Finding("driver", "ok", "installed")
        yield Finding("GPU", "missing", str(error))
        return
    yield Finding("driver", "ok", f"serves CUDA up to {gpu.info.cuda}")
    yield Finding("GPU", "ok", f"{gpu.info}, {gpu.info.memory / 2**30:.0f} GiB")
    try:
        cubin = resize.compile_kernel(resize.kernel_source((64, 64), Preprocess(), "uint8"), gpu.info.capability)
        with closing(gpu), gpu.current():
            gpu.kernel(cubin, resize.KERNEL_NAME)
        yield Finding("NVRTC", "ok", "compiles the resize kernel, and the driver loads it")
    except DetbakeError as error:
        yield Finding("NVRTC", "failed", str(error))
    try:
        import_cuda("cuda.core")
        yield Finding("cuda-core", "ok", "frames that are already on the GPU can be passed in")
    except DetbakeError as error:
        yield Finding("cuda-core", "failed" if "cuda-core" in package_versions() else "missing", str(error))


def _tensorrt() -> Iterator[Finding]:
    try:
        release = installed_release()
    except DetbakeError as error:
        yield Finding("TensorRT", "failed" if installed_module() else "missing", str(error))
        return
    yield Finding("TensorRT", "ok", str(release))
    if release.has_plugin:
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


def cuda_provider_remedy(built_for: str | None, driver_cuda: int | None, packages: Collection[str]) -> str:
    """Say how to make onnxruntime's CUDA provider work without breaking torch.

    Args:
        built_for: The CUDA version of this onnxruntime, such as "12.2"; empty or None for a CPU build.
        driver_cuda: The major version of the newest CUDA that the driver serves, if that is known.
        packages: The names of the installed packages.

    Returns:
        The advice, as a clause.
    """
    if not built_for:
        return "for CUDA, replace onnxruntime with onnxruntime-gpu (on a Jetson, NVIDIA's build), or build an engine"
    major = int(built_for.partition(".")[0])
    if driver_cuda is not None and driver_cuda < major:
        return f"this onnxruntime needs a driver for CUDA {major}. Update the driver, or build an engine"
    if others := [
        name for name in packages if name.startswith("nvidia-cudnn-cu") and name != f"nvidia-cudnn-cu{major}"
    ]:
        return (
            f"this onnxruntime needs cuDNN for CUDA {major}, which would overwrite the files of {others[0]} that torch "
            "uses. Build an engine, or run ONNX files from an environment without torch, as docs/install.md describes"
        )
    return f'CUDA needs a driver and `pip install "onnxruntime-gpu[cuda,cudnn]=={onnxruntime.__version__}"`'


def examine_cuda_provider(onnx: Path) -> Finding:
    """Run an exported file once on onnxruntime's CUDA provider, and say which operators fell back to the CPU.

    Raises:
        InputError: `onnx` is not a file that detbake exported.
    """
    model, metadata = read_artifact(onnx)
    images = np.zeros(metadata.input_shape(metadata.batch or 1, *metadata.size), metadata.input_dtype)
    try:
        on_cpu = cpu_fallbacks(model.SerializeToString(), {INPUT_NAME: images})
    except RuntimeError as error:
        gpu = find_gpu()
        needed = getattr(onnxruntime, "cuda_version", None)
        remedy = cuda_provider_remedy(needed, gpu.cuda_major if gpu else None, package_versions())
        return Finding("CUDA provider", "missing", f"{error}. ONNX files run on the CPU; {remedy}")
    listed = ", ".join(f"{count} {operator}" for operator, count in on_cpu.most_common())
    fallbacks = f"left to the CPU: {listed}. An engine, or --nms static, keeps more on the GPU"
    return Finding(
        "CUDA provider", "ok", f"runs {onnx.name}; {fallbacks if on_cpu else 'no node falls back to the CPU'}"
    )
