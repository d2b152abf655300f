"""`build_engine`: from an exported ONNX file to a TensorRT engine, here or by a command for another machine."""

import hashlib
import logging
import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

import platformdirs
from onnx import ModelProto

from detbake.core.errors import InputError
from detbake.core.files import PathLike, require_writable, write_together
from detbake.core.metadata import EngineInfo, Metadata
from detbake.core.spec import NmsChoice, SizeLike, require_choice
from detbake.deploy import trtexec as tool
from detbake.deploy.engine_files import ENGINE_SUFFIXES, is_engine, sidecar_of
from detbake.deploy.gpu.driver import find_gpu
from detbake.deploy.profile import ProfileRequest
from detbake.deploy.target import Target, lower
from detbake.deploy.tensorrt_api import load_tensorrt
from detbake.plugins.artifact import read_artifact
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
) -> Metadata:
    """Build a strongly typed engine, write its metadata to `OUTPUT.json`, and return that.

    The options are those of `detbake build`. Precision is whatever the ONNX file holds.
    """
    onnx, output = Path(onnx), Path(output)
    _check_request(onnx, output, nms)
    model, metadata = _read_buildable(onnx)
    shapes = ProfileRequest(opt_batch, max_batch, min_size, opt_size, max_size).resolve(metadata)
    if trtexec:
        program, target = tool.require_trtexec()
        builder = partial(tool.build, program, target)
    else:
        target, builder = installed_target(), partial(load_tensorrt().build)
    lowered, metadata = lower(model, metadata, target, nms, metadata.nms.changed(conf, multi_label))
    # RTX times its kernels on the user's GPU, and not while it builds.
    cache = None if target.is_rtx else Path(timing_cache or _default_timing_cache(target))
    if cache is not None:
        require_writable(cache, onnx, output)
        cache.parent.mkdir(parents=True, exist_ok=True)
    log.info("Building with %s", target)
    plan = builder(lowered, metadata, shapes, tf32, cache)
    gpu = find_gpu()
    info = EngineInfo(str(target), shapes, tf32, onnx.name, hashlib.sha256(plan).hexdigest(), str(gpu) if gpu else None)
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
) -> str:
    """Write the ONNX file lowered for TensorRT `version` and its metadata, and return the command that builds it."""
    _check_request(onnx, output, nms)
    target = Target.parse(version)
    lowered_path = output.with_name(f"{output.stem}.{'rtx' if target.is_rtx else f'trt{version}'}.onnx")
    require_writable(lowered_path, onnx)
    model, metadata = _read_buildable(onnx)
    shapes = request.resolve(metadata)
    lowered, metadata = lower(model, metadata, target, nms, metadata.nms.changed(conf, multi_label))
    metadata = replace(metadata, engine=EngineInfo(str(target), shapes, tf32, onnx.name))
    # An engine that is already here keeps its own metadata.
    sidecar = lowered_path.with_suffix(".json") if output.exists() else sidecar_of(output)
    write_together({lowered_path: lowered, sidecar: metadata.to_json(indent=2).encode()})
    log.info("Copy %s to the other machine, and %s as %s. There, run:", lowered_path, sidecar, sidecar_of(output).name)
    return shlex.join(tool.command(target, lowered_path, output, metadata, shapes, tf32))


def installed_target() -> Target:
    tensorrt = load_tensorrt()
    return Target(tensorrt.is_rtx, tensorrt.version, tensorrt.has_plugin(PLUGIN_NAME))


def _default_timing_cache(target: Target) -> Path:
    return platformdirs.user_cache_path("detbake") / f"{target}.timing".replace(" ", "-")


def _read_buildable(onnx: Path) -> tuple[ModelProto, Metadata]:
    model, metadata = read_artifact(onnx)
    if metadata.target == "cpu":
        calib = " --calib PHOTOS" * (metadata.precision == "int8")
        raise InputError(
            f"{onnx} was exported with --target cpu, whose shapes and INT8 are not TensorRT's. Make one for it with: "
            f"detbake export {shlex.quote(metadata.origin.checkpoint)} -o gpu.onnx "
            f"--precision {metadata.precision}{calib}"
        )
    return model, metadata


def _check_request(onnx: Path, output: Path, nms: NmsChoice) -> None:
    require_choice("nms", nms, NmsChoice)
    for path in (output, sidecar_of(output)):
        require_writable(path, onnx)
    if not is_engine(output):
        raise InputError(f"the engine's name must end in {' or '.join(ENGINE_SUFFIXES)}; got {output}")
