"""Building through NVIDIA's command-line tool, here or on another machine."""

import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from pathlib import Path

from detbake.core.errors import DetbakeError
from detbake.core.metadata import Metadata, ShapeProfile
from detbake.core.progress import track
from detbake.core.tensors import INPUT_NAME
from detbake.deploy.backends.tensorrt.release import Release

_RTX_PROGRAM = "tensorrt_rtx"
"""TensorRT-RTX's build of trtexec."""
_JETSON_FOLDER = "/usr/src/tensorrt/bin"


def find_trtexec() -> str | None:
    """The path of trtexec or of TensorRT-RTX's build of it, if either is installed."""
    folders = os.pathsep.join([os.environ.get("PATH", ""), _JETSON_FOLDER])
    return shutil.which("trtexec", path=folders) or shutil.which(_RTX_PROGRAM)


def require_trtexec() -> tuple[str, Release]:
    """The program's path and its release. Raises DetbakeError if it is missing or does not say its version."""
    if (program := find_trtexec()) is None:
        raise DetbakeError(
            "trtexec is not on the PATH. It comes with TensorRT's deb, rpm and tar packages and its containers, not "
            "with pip's; detbake needs it only for --trtexec"
        )
    banner = subprocess.run([program, "--help"], capture_output=True, text=True, errors="replace", check=False)
    if Path(program).stem == _RTX_PROGRAM:
        return program, Release.parse("rtx")
    # v100300 is 10.3.0; releases before 10 wrote four digits, as in v8601.
    if not (match := re.search(r"TensorRT v(?:(\d\d)(\d\d)|(\d)(\d))(\d\d)\]", banner.stdout + banner.stderr)):
        raise DetbakeError(f"`{program} --help` did not say its version: {(banner.stderr or banner.stdout)[-300:]}")
    return program, Release(False, tuple(int(part) for part in match.groups() if part), has_plugin=True)


def command(
    release: Release, onnx: Path, engine: Path, metadata: Metadata, shapes: ShapeProfile, tf32: bool
) -> list[str]:
    """The words of the command that builds a strongly typed `engine` from `onnx`, for the range of `shapes`."""
    words = [_RTX_PROGRAM if release.is_rtx else "trtexec", f"--onnx={onnx}", f"--saveEngine={engine}"]
    if not release.is_rtx:  # RTX is always strongly typed
        words.append("--stronglyTyped")
    if not tf32:
        words.append("--noTF32")
    if -1 in metadata.input_layout()[0]:
        for bound, extent in (("min", shapes.min), ("opt", shapes.opt), ("max", shapes.max)):
            words.append(f"--{bound}Shapes={INPUT_NAME}:{'x'.join(map(str, metadata.input_shape(*extent)))}")
    return [*words, "--skipInference"]


def build(
    program: str,
    release: Release,
    model: bytes,
    metadata: Metadata,
    shapes: ShapeProfile,
    tf32: bool,
    timing_cache: Path | None,
) -> bytes:
    """Build a serialised `model` with `program`, and return the plan. Raises DetbakeError if that fails."""
    with tempfile.TemporaryDirectory(prefix="detbake-") as folder:
        onnx, engine = Path(folder, "model.onnx"), Path(folder, "model.engine")
        onnx.write_bytes(model)
        words = [program, *command(release, onnx, engine, metadata, shapes, tf32)[1:]]
        if timing_cache is not None:
            words.append(f"--timingCacheFile={timing_cache}")
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace") as process:
            assert process.stdout is not None
            lines = deque(track(map(str.strip, process.stdout), "Running trtexec"), maxlen=200)
        if process.returncode or not engine.exists():
            reasons = [line for line in lines if "[E]" in line][:5] or list(lines)[-5:]
            raise DetbakeError(f"trtexec failed with status {process.returncode}: {' '.join(reasons)}")
        return engine.read_bytes()
