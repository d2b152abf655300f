"""Opening an engine for `Detector`, and saying exactly why one cannot be used."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detbake.core.errors import DetbakeError, InputError
from detbake.core.metadata import EngineInfo, Metadata, ShapeProfile
from detbake.core.settings import NmsSettings, format_size
from detbake.deploy.artifact_files import build_command, read_engine, rebuild_advice, tensorrt_name
from detbake.deploy.backends.tensorrt.api import LoadedEngine, TensorRT, load_tensorrt
from detbake.deploy.backends.tensorrt.cuda.driver import OUT_OF_MEMORY, Gpu
from detbake.deploy.backends.tensorrt.cuda.network import Layout
from detbake.deploy.backends.tensorrt.cuda.pipeline import GpuRunner
from detbake.deploy.runner import Request, batch_size, input_size


def open_engine(path: Path, metadata_file: Path | None, request: Request) -> GpuRunner:
    """Load an engine on the first visible GPU.

    Args:
        path: The plan.
        metadata_file: Its JSON or ONNX file, if that does not lie beside it.
        request: The threshold, size and batch to run with.

    Raises:
        InputError: The engine is damaged, was built for another TensorRT or GPU, or cannot serve the request.
        DetbakeError: There is no TensorRT or no GPU.
    """
    plan, metadata = read_engine(path, metadata_file)
    advice = rebuild_advice(path, metadata)
    metadata, settings = request.settle(metadata)
    if settings is not None:
        raise _other_nms_needed(path, metadata, settings)
    maker = _maker_of(plan, metadata, path, advice)
    tensorrt = load_tensorrt(rtx=maker.is_rtx if maker else None)
    if maker and (maker.is_rtx, maker.version[:2]) != (tensorrt.is_rtx, tensorrt.version[:2]):
        raise InputError(
            f"{path} was built by {tensorrt_name(maker.is_rtx, maker.version)}, and this is {tensorrt}. {advice}"
        )
    try:
        gpu = Gpu()
    except DetbakeError as error:
        raise DetbakeError(f"cannot run {path}: {error}. Its ONNX file runs on any machine") from error
    try:
        with gpu.current():
            engine = _load(tensorrt, plan, metadata, gpu, path, advice)
            metadata = with_engine_shapes(metadata, engine.tensors, engine.input_range, path, str(tensorrt))
        assert metadata.engine is not None
        batches = {metadata.engine.profile.min[0], batch_size(metadata, request.batch)}
        return GpuRunner(gpu, engine.bind, metadata, input_size(metadata, request.size), sorted(batches), str(tensorrt))
    except BaseException:
        gpu.close()
        raise


def _other_nms_needed(path: Path, metadata: Metadata, settings: NmsSettings) -> InputError:
    built, labels = metadata.nms, "--multi-label" if settings.multi_label else "--best-class"
    options = ["--conf", f"{settings.conf:g}", *[labels] * (settings.multi_label != built.multi_label)]
    command = build_command(metadata, f"{path.stem}-{settings.conf:g}{path.suffix}", *options)
    too_high = f"has the threshold {built.conf:g} built in, and cannot go down to {settings.conf:g}"
    problem = too_high if settings.conf < built.conf else f"was not built with {labels}"
    return InputError(f"{path} {problem}. Build one that is fit with: {command}")


@dataclass(frozen=True)
class _Maker:
    is_rtx: bool
    version: tuple[int, ...]


def _maker_of(plan: bytes, metadata: Metadata, path: Path, advice: str) -> _Maker | None:
    """The TensorRT that built the plan, where that is known for sure."""
    if plan[4:5] == b"{":
        raise InputError(f"{path} starts with JSON, as Ultralytics' engines do; detbake did not build it. {advice}")
    if plan[:4] == b"vtrt" and len(plan) >= 28:  # the header that RTX writes
        length, *version = struct.unpack_from("<Q4B", plan, 16)
        if length != len(plan):
            raise InputError(f"{path} is truncated or padded: it has {len(plan):,} of {length:,} bytes. {advice}")
        return _Maker(version[0] < 8, tuple(version))
    if metadata.engine and metadata.engine.sha256:  # the metadata is this very plan's
        name, _, number = metadata.engine.tensorrt.partition(" ")
        return _Maker(name.endswith("RTX"), tuple(map(int, number.split(".")))) if number else None
    return None


def _load(tensorrt: TensorRT, plan: bytes, metadata: Metadata, gpu: Gpu, path: Path, advice: str) -> LoadedEngine:
    try:
        return tensorrt.load(plan)
    except InputError as error:
        info, free = metadata.engine, gpu.free_memory()
        # TensorRT gives no code for a refusal. A whole plan from this very TensorRT and GPU is not at fault.
        is_native = info is not None and info.sha256 and (info.tensorrt, info.gpu) == (str(tensorrt), str(gpu.info))
        memory = f"The GPU has {free / 2**20:,.0f} MiB free"
        if is_native or free < len(plan):
            raise DetbakeError(f"cannot load {path}: {error}. {memory}. Most likely {OUT_OF_MEMORY}") from error
        built = f"{info.tensorrt} for {info.gpu or 'an unrecorded GPU'}" if info else "an unrecorded TensorRT"
        raise InputError(
            f"{path} was built by {built}, and this is {tensorrt} on {gpu.info}. {error}. {memory}. {advice}"
        ) from error


def with_engine_shapes(
    metadata: Metadata, tensors: Mapping[str, Layout], input_range: list[tuple[int, ...]], path: Path, tensorrt: str
) -> Metadata:
    """Check that the metadata describes an engine with these `tensors`, and give it the engine's real profile.

    An engine from trtexec has no checksum to tie it to its metadata, and its profile is whatever the user chose.

    Raises:
        InputError: The tensors are not those that the metadata describes.
    """
    found, expected = _describe(tensors), _describe(_expected_tensors(metadata, tensors))
    if found != expected:
        raise InputError(
            f"{path} does not go with its metadata: the engine has {found}, and the metadata describes {expected}. "
            f"Give the right file with --metadata. {rebuild_advice(path, metadata)}"
        )
    extents = [(shape[0], *shape[2:]) if metadata.input == "float" else shape[:3] for shape in input_range]
    profile = ShapeProfile(*((batch, height, width) for batch, height, width in extents))
    bounds = zip(profile.min[1:], metadata.size, profile.max[1:], strict=True)
    if metadata.input == "frame" and not all(low <= side <= high for low, side, high in bounds):
        raise InputError(
            f"Detector letterboxes each image to {format_size(metadata.size)} itself, and {path} takes only frames of "
            f"{format_size(profile.min[1:])} to {format_size(profile.max[1:])}. {rebuild_advice(path, metadata)}"
        )
    return replace(
        metadata, engine=replace(metadata.engine or EngineInfo(tensorrt, profile, False, "MODEL.onnx"), profile=profile)
    )


def _expected_tensors(metadata: Metadata, found: Mapping[str, Layout]) -> dict[str, Layout]:
    """A free axis is -1, or whatever the engine fixed it at."""
    expected = {name: (shape, np.dtype(dtype)) for name, (shape, dtype) in metadata.layouts().items()}
    for name, (shape, dtype) in expected.items():
        if name in found and len(found[name][0]) == len(shape):
            expected[name] = tuple(got if n == -1 else n for n, got in zip(shape, found[name][0], strict=True)), dtype
    return expected


def _describe(tensors: Mapping[str, Layout]) -> str:
    return ", ".join(f"{name} {dtype} {list(shape)}" for name, (shape, dtype) in sorted(tensors.items()))
