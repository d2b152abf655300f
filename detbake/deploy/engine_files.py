"""An engine is a plain TensorRT plan, with its metadata beside it."""

import hashlib
from pathlib import Path

from detbake.core.errors import InputError
from detbake.core.files import read_input
from detbake.core.metadata import Metadata

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")


def is_engine(path: Path) -> bool:
    return path.suffix.lower() in ENGINE_SUFFIXES


def sidecar_of(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.json")


def read_engine(engine: Path, metadata_file: Path | None = None) -> tuple[bytes, Metadata]:
    """The plan and its metadata, from `metadata_file` (JSON, or the ONNX file) or else from beside it."""
    plan = read_input(engine)
    source = metadata_file or sidecar_of(engine)
    if metadata_file is None and not source.exists():
        raise InputError(
            f"{engine} has no {source.name} beside it; if trtexec built it, give its ONNX file with --metadata"
        )
    metadata = _read_metadata(source)
    recorded, actual = metadata.engine and metadata.engine.sha256, hashlib.sha256(plan).hexdigest()
    if recorded and recorded != actual:
        raise InputError(
            f"{engine} is truncated, or is not the engine that {source} describes: its SHA-256 starts {actual[:12]}, "
            f"and the metadata has {recorded[:12]}. {rebuild_advice(engine, metadata)}"
        )
    return plan, metadata


def rebuild_advice(engine: Path, metadata: Metadata) -> str:
    return f"Rebuild it with: detbake build {metadata.engine.onnx if metadata.engine else 'MODEL.onnx'} -o {engine}"


def _read_metadata(path: Path) -> Metadata:
    if path.suffix.lower() == ".onnx":
        from detbake.plugins.artifact import read_artifact  # onnx is slow to import and rarely needed

        return read_artifact(path)[1]
    return Metadata.from_json(read_input(path), path)
