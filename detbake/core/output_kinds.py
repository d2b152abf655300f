"""The kinds of file that detbake writes, and how the content of each shows that detbake wrote it."""

import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detbake.core.files import file_sha256

ANNOTATED_MARK = "Annotated by detbake"
"""In the metadata of every image and video that has boxes drawn on it."""
_HEAD = 4096
_LARGEST_JSON = 32 << 20


@dataclass(frozen=True)
class OutputKind:
    """A kind of file that a later run may replace."""

    name: str
    """With its article, for messages."""
    recognises: Callable[[Path], bool]
    """Whether an existing file is an earlier output of this kind."""


def starting_with(name: str, pattern: bytes) -> OutputKind:
    """The kind whose first bytes match a regular expression."""
    return OutputKind(name, lambda path: re.match(pattern, _head(path), re.DOTALL) is not None)


def json_with_keys(name: str, *keys: str) -> OutputKind:
    """The kind that is one JSON object with at least these keys."""
    return OutputKind(name, lambda path: _json_object(_head(path, _LARGEST_JSON)).keys() >= set(keys))


def _head(path: Path, size: int = _HEAD) -> bytes:
    with path.open("rb") as file:
        return file.read(size)


def _json_object(text: bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _is_engine(path: Path) -> bool:
    """A plan has no room for a mark, so its metadata vouches for it. One for a trtexec command has no checksum."""
    sidecar = path.with_name(f"{path.name}.json")
    engine = _json_object(_head(sidecar, _LARGEST_JSON)).get("engine") if sidecar.is_file() else None
    return isinstance(engine, dict) and "tensorrt" in engine and engine.get("sha256") in (None, file_sha256(path))


def _is_detections(path: Path) -> bool:
    with path.open("rb") as file:
        first = _json_object(file.readline(_LARGEST_JSON))
    return first.keys() >= {"source", "width", "height", "boxes", "scores", "class_ids", "class_names"}


def _is_coco_results(path: Path) -> bool:
    """The format has no room for a mark. Ours shows in its spacing, its order of keys and its unrounded scores."""
    head = _head(path)
    row = rb'\[\{"image_id": [^{}]+, "category_id": [^{}]+, "bbox": \[[^{}]+\], "score": (\d\.\d+(?:e-\d+)?)[},]'
    if match := re.match(row, head):
        return struct.unpack("f", struct.pack("f", float(match[1])))[0] == float(match[1])
    return head == b"[]"


def _page(name: str, title: bytes) -> OutputKind:
    policy = rb"default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    return starting_with(name, rb"<!DOCTYPE html>.*" + policy + rb".*<title>" + title)


ONNX = starting_with("an ONNX file", rb"\x08.\x12\x07detbake\x1a")  # the IR version, and then the producer's name
ENGINE = OutputKind("an engine", _is_engine)
ENGINE_METADATA = json_with_keys("an engine's metadata", "version", "family", "class_names", "nms_form", "engine")
# TensorRT does not document the format, but Polygraphy and trtexec both leave a lock file beside a cache.
TIMING_CACHE = OutputKind("a timing cache", lambda path: path.with_name(f"{path.name}.lock").exists())
DETECTIONS = OutputKind("a file of detections", _is_detections)
RAY_SETTINGS = json_with_keys("the settings of a --ray run", "sha256", "conf", "size")
COCO_RESULTS = OutputKind("a file of COCO results", _is_coco_results)
EVALUATION_JSON = json_with_keys("an evaluation's JSON", "map", "map50", "best_f1", "protocol")
VALIDATION_JSON = json_with_keys("a validation's JSON", "passed", "verdict", "checkpoint", "links")
BENCH_JSON = json_with_keys("a benchmark's JSON", "machine", "images", "results")
EVALUATION_PAGE = _page("an evaluation report", b"Evaluation of ")
VALIDATION_PAGE = _page("a validation report", b"Validation of ")
