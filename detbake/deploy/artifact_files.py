"""An engine is a plain TensorRT plan, with its metadata beside it."""

import hashlib
import shlex
from collections.abc import Sequence
from pathlib import Path

from detbake.core.errors import InputError
from detbake.core.files import PathLike, read_input
from detbake.core.metadata import Metadata

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def is_engine(path: Path) -> bool:
    """Whether the name is that of a TensorRT engine."""
    return path.suffix.lower() in ENGINE_SUFFIXES


def sidecar_of(engine: Path) -> Path:
    """The path of the metadata that lies beside an engine."""
    return engine.with_name(f"{engine.name}.json")


def tensorrt_name(is_rtx: bool, version: Sequence[int]) -> str:
    """A release's name as the metadata records it, such as "TensorRT 10.3.0"."""
    return f"TensorRT{'-RTX' if is_rtx else ''} {'.'.join(map(str, version))}".strip()


def read_engine(engine: Path, metadata_file: PathLike | None = None) -> tuple[bytes, Metadata]:
    """Read a plan and its metadata, which is in `metadata_file` (JSON, or the ONNX file) or else beside it.

    Raises:
        InputError: Either is missing, or the plan is not the one that the metadata describes.
    """
    plan = read_input(engine)
    source = Path(metadata_file or sidecar_of(engine))
    if metadata_file is None and not source.exists():
        raise InputError(
            f"{engine} has no {source.name} beside it; if trtexec built it, give its ONNX file with --metadata"
        )
    is_onnx = source.suffix.lower() == ".onnx"
    metadata = _from_onnx(source) if is_onnx else Metadata.from_json(read_input(source), source)
    recorded, actual = metadata.engine and metadata.engine.sha256, hashlib.sha256(plan).hexdigest()
    if recorded and recorded != actual:
        raise InputError(
            f"{engine} is truncated, or is not the engine that {source} describes: its SHA-256 starts {actual[:12]}, "
            f"and the metadata has {recorded[:12]}. {rebuild_advice(engine, metadata)}"
        )
    return plan, metadata


def read_metadata(artifact: Path, metadata_file: PathLike | None = None) -> Metadata:
    """The metadata of an engine or an ONNX file. Raises InputError if it has none, or cannot be read."""
    return read_engine(artifact, metadata_file)[1] if is_engine(artifact) else _from_onnx(artifact)


def build_command(metadata: Metadata, engine: PathLike, *options: str) -> str:
    """The `detbake build` command that makes `engine` from the ONNX file that `metadata` names, with `options`."""
    onnx = metadata.engine.onnx if metadata.engine else "MODEL.onnx"
    return shlex.join(["detbake", "build", onnx, "-o", str(engine), *options])


def rebuild_advice(engine: Path, metadata: Metadata) -> str:
    """The sentence that ends an error about an engine which cannot be used."""
    return f"Rebuild it with: {build_command(metadata, engine, '--overwrite')}"


def _from_onnx(path: Path) -> Metadata:
    from detbake.graph.artifact import read_artifact  # onnx is slow to import and rarely needed

    return read_artifact(path)[1]
