"""`build_engine`: from an exported ONNX file to a TensorRT engine, here or by a command for another machine."""

import hashlib
import logging
import re
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import platformdirs
from onnx import ModelProto

from detbake.core import output_kinds
from detbake.core.errors import InputError
from detbake.core.files import PathLike
from detbake.core.metadata import EngineInfo, Metadata
from detbake.core.outputs import check_outputs, write_together
from detbake.core.settings import NmsChoice, SizeLike, require_choice
from detbake.deploy.artifact_files import ENGINE_SUFFIXES, is_engine, sidecar_of
from detbake.deploy.backends.tensorrt import trtexec as tool
from detbake.deploy.backends.tensorrt.api import load_tensorrt
from detbake.deploy.backends.tensorrt.cuda.driver import GpuInfo, find_gpu
from detbake.deploy.backends.tensorrt.profile import ProfileRequest
from detbake.deploy.backends.tensorrt.release import Release, lower
from detbake.graph.artifact import read_artifact
from detbake.plugins.plugin_form import PLUGIN_NAME

log = logging.getLogger(__name__)


def build_engine(
    onnx: PathLike,
    output: PathLike,
    *,
    opt_batch: int | None = None,
    max_batch: int | None = None,
    min_size: SizeLike | None = None,
    opt_size: SizeLike | None = None,
    max_size: SizeLike | None = None,
    tf32: bool = False,
    nms: NmsChoice = "auto",
    conf: float | None = None,
    multi_label: bool | None = None,
    trtexec: bool = False,
    timing_cache: PathLike | None = None,
    overwrite: bool = False,
) -> Metadata:
    """Build a strongly typed engine, in the precision that the ONNX file holds.

    Args:
        onnx: A file from `export_onnx`.
        output: The engine to write. Its metadata goes to `OUTPUT.json`.
        opt_batch: The dynamic batch to tune for. By default it is the largest, which streams use.
        max_batch: The largest dynamic batch, 8 by default.
        min_size: The smallest dynamic size, two strides by default. For `input="frame"` the three sizes are those
            of the images, by default 16, 1080x1920 and 4096.
        opt_size: The dynamic size to tune for. By default it is the exported one.
        max_size: The largest dynamic size. By default it is the exported one.
        tf32: Let FP32 layers use the faster, coarser TF32.
        nms: The form of NMS. "auto" keeps the file's form if this TensorRT can build it.
        conf: The lowest score to keep, in place of the exported one.
        multi_label: Whether a box may come out under several classes, in place of the exported setting.
        trtexec: Build with trtexec in place of TensorRT's Python package.
        timing_cache: Where TensorRT keeps its kernel timings. By default it is in the user's cache folder.
        overwrite: Replace files that detbake did not write.

    Returns:
        The engine's metadata.

    Raises:
        InputError: If the file or an option cannot be used.
        CheckError: If the graph fails on part of the range of shapes.
        DetbakeError: If TensorRT is missing, or cannot build the graph.
    """
    onnx, output = Path(onnx), Path(output)
    _check_request(onnx, output, nms)
    check_outputs(
        [(output, output_kinds.ENGINE), (sidecar_of(output), output_kinds.ENGINE_METADATA)], [onnx], overwrite
    )
    model, metadata = _read_buildable(onnx)
    shapes = ProfileRequest(opt_batch, max_batch, min_size, opt_size, max_size).resolve(metadata)
    if trtexec:
        program, release = tool.require_trtexec()
        builder = partial(tool.build, program, release)
    else:
        release, builder = installed_release(), partial(load_tensorrt().build)
    gpu = find_gpu()
    if release.is_rtx:  # it times its kernels on the user's GPU, and not while it builds
        cache = None
    elif timing_cache is None:
        cache = _default_timing_cache(release, gpu)
    else:
        cache = Path(timing_cache)
        check_outputs([(cache, output_kinds.TIMING_CACHE)], [onnx, output, sidecar_of(output)], overwrite)
        cache.parent.mkdir(parents=True, exist_ok=True)
    lowered, metadata = lower(model, metadata, release, nms, metadata.nms.changed(conf, multi_label), shapes)
    log.info("Building with %s", release)
    plan = builder(lowered, metadata, shapes, tf32, cache)
    info = EngineInfo(
        str(release), shapes, tf32, onnx.name, hashlib.sha256(plan).hexdigest(), str(gpu) if gpu else None
    )
    metadata = replace(metadata, engine=info)
    write_together({output: plan, sidecar_of(output): metadata.to_json(indent=2).encode()})
    return metadata


def prepare_command(
    onnx: Path,
    output: Path,
    version: str,
    request: ProfileRequest,
    tf32: bool,
    nms: NmsChoice,
    conf: float | None,
    multi_label: bool | None,
    overwrite: bool = False,
) -> str:
    """Write the ONNX file lowered for TensorRT `version` and its metadata, and return the command that builds it."""
    _check_request(onnx, output, nms)
    release = Release.parse(version)
    lowered_path = output.with_name(f"{output.stem}.{'rtx' if release.is_rtx else f'trt{version}'}.onnx")
    # An engine that is already here keeps its own metadata.
    sidecar = lowered_path.with_suffix(".json") if output.exists() else sidecar_of(output)
    check_outputs([(lowered_path, output_kinds.ONNX), (sidecar, output_kinds.ENGINE_METADATA)], [onnx], overwrite)
    model, metadata = _read_buildable(onnx)
    shapes = request.resolve(metadata)
    lowered, metadata = lower(model, metadata, release, nms, metadata.nms.changed(conf, multi_label), shapes)
    metadata = replace(metadata, engine=EngineInfo(str(release), shapes, tf32, onnx.name))
    write_together({lowered_path: lowered, sidecar: metadata.to_json(indent=2).encode()})
    log.info("Copy %s to the other machine, and %s as %s. There, run:", lowered_path, sidecar, sidecar_of(output).name)
    return shlex.join(tool.command(release, lowered_path, output, metadata, shapes, tf32))


def installed_release() -> Release:
    """The TensorRT for Python on this machine. Raises DetbakeError if there is none, or it is too old."""
    tensorrt = load_tensorrt()
    # Release refuses TensorRT 8 first, whose registry cannot be asked this way.
    release = Release(tensorrt.is_rtx, tensorrt.version, has_plugin=False)
    return replace(release, has_plugin=tensorrt.has_plugin(PLUGIN_NAME))


def _default_timing_cache(release: Release, gpu: GpuInfo | None) -> Path | None:
    """TensorRT refuses the timings of another version or GPU. None where the cache folder is read-only."""
    name = re.sub(r"[^\w.]+", "-", f"{release} {gpu.name if gpu else ''}".strip())
    cache = platformdirs.user_cache_path("detbake") / f"{name}.timing"
    try:
        check_outputs([(cache, output_kinds.TIMING_CACHE)], [], overwrite=True)
        cache.parent.mkdir(parents=True, exist_ok=True)
    except (InputError, OSError) as error:
        log.info("Building without a timing cache: %s", error)
        return None
    return cache


def _read_buildable(onnx: Path) -> tuple[ModelProto, Metadata]:
    model, metadata = read_artifact(onnx)
    if not metadata.traits.builds_engines:
        calib = " --calib IMAGES" * (metadata.precision == "int8")
        raise InputError(
            f"{onnx} was exported with --target cpu, whose shapes and INT8 are not TensorRT's. Make one for it with: "
            f"detbake export {shlex.quote(metadata.origin.checkpoint)} -o gpu.onnx "
            f"--precision {metadata.precision}{calib}"
        )
    return model, metadata


def _check_request(onnx: Path, output: Path, nms: NmsChoice) -> None:
    require_choice("nms", nms, NmsChoice)
    # Naming the input is a worse mistake than the wrong suffix, so it is said first.
    check_outputs([(output, output_kinds.ENGINE)], [onnx], overwrite=True)
    if not is_engine(output):
        raise InputError(f"the engine's name must end in {' or '.join(ENGINE_SUFFIXES)}; got {output}")
