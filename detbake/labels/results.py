"""Detections that another program wrote: JSON Lines as from `predict --jsonl`, or COCO results."""

import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.core.settings import Size
from detbake.labels.box_formats import COCO_FORMAT
from detbake.labels.coco import id_text, recorded_size
from detbake.labels.dataset import numbers
from detbake.labels.parsing import parse_json

_IMAGE_FIELDS = ("source", "boxes", "scores", "class_ids")
_COCO_FIELDS = ("image_id", "category_id", "bbox", "score")
_Record = tuple[str, Any]
"""Its place in the file, and its content."""


@dataclass(frozen=True)
class ImageResult:
    """One image's detections, in the file's order."""

    name: str
    """The image's path or id."""
    boxes: np.ndarray
    """float64 [N, 4], as written: corners in JSON Lines, and a `bbox` in COCO results."""
    scores: np.ndarray
    classes: Sequence[str]
    """Class indices or category ids, as text."""
    class_names: Sequence[str] | None = None
    size: Size | None = None
    file_name: str | None = None
    """Where a COCO result gives one beside its id."""
    further: Mapping[str, Any] = field(default_factory=dict)
    """Every other key, with its value for each detection. It is unchecked, since only a model's own fields are read."""


@dataclass(frozen=True)
class Results:
    """A file of detections."""

    source: Path
    is_coco: bool
    """COCO results have no entry for an image without detections."""
    images: Sequence[ImageResult]


def read_results(path: Path) -> Results:
    """Read a file of detections. Its content tells the format.

    Args:
        path: JSON Lines or a JSON list, of records for images or of COCO results.

    Returns:
        The detections of each image.

    Raises:
        InputError: The file is in neither format, is damaged, or holds no detection.
    """
    records = _records(path)
    is_coco = bool(records) and isinstance(records[0][1], dict) and "bbox" in records[0][1]
    fields = _COCO_FIELDS if is_coco else _IMAGE_FIELDS
    for place, record in records:
        if absent := [key for key in fields if not isinstance(record, dict) or record.get(key) is None]:
            raise InputError(
                f"{place}: it has no {absent[0]}. Expected JSON Lines with {', '.join(_IMAGE_FIELDS)} for each image, "
                f"or COCO results with {', '.join(_COCO_FIELDS)} for each detection"
            )
    images = _coco_images(records) if is_coco else [_image(*record) for record in records]
    if not any(len(image.scores) for image in images):
        raise InputError(f"{path} holds no detection, which proves nothing; use images that show the model's classes")
    return Results(path, is_coco, images)


def _records(path: Path) -> list[_Record]:
    text = read_text(path)
    lines = [(f"{path} line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines or (lines[0][1].lstrip().startswith("{") and lines[0][1].rstrip().endswith("}")):
        records = [(place, parse_json(line, place)) for place, line in lines]
    elif isinstance(contents := parse_json(text, path), list):
        records = [(f"{path}[{number}]", record) for number, record in enumerate(contents)]
    else:
        records = [(str(path), contents)]
    if records and isinstance(records[0][1], dict) and "annotations" in records[0][1]:
        raise InputError(f"{path} holds COCO labels, not detections; give labels with --data")
    return records


def _image(place: str, record: dict[str, Any]) -> ImageResult:
    if record.get("frame") is not None:
        raise InputError(f"{place}: it is a video's frame; save the frames as images, and detect in those")
    columns = [record[key] for key in _IMAGE_FIELDS[1:]]
    if (names := record.get("class_names")) is not None:
        columns.append(names)
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        raise InputError(f"{place}: boxes, scores, class_ids and any class_names must be lists of one length")
    boxes = np.array([numbers(box, 4, f"{place}, boxes") for box in record["boxes"]]).reshape(-1, 4)
    if (backwards := boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)]).size:
        raise InputError(f"{place}: the box {backwards[0].tolist()} ends before it starts; write x1, y1, x2, y2")
    classes, size = list(map(id_text, record["class_ids"])), recorded_size(record, place)
    names = None if names is None else list(map(str, names))
    further = {key: value for key, value in record.items() if key not in _IMAGE_FIELDS and value is not None}
    scores = _scores(record["scores"], place)
    return ImageResult(str(record["source"]), boxes, scores, classes, names, size, further=further)


def _coco_images(records: Sequence[_Record]) -> list[ImageResult]:
    by_image = defaultdict(list)
    for place, record in records:
        box = numbers(record["bbox"], 4, f"{place}, bbox")
        if min(box[2:]) < 0:
            raise InputError(f"{place}: its bbox {box} has a negative side; it must be {COCO_FORMAT}")
        file_name = str(record["file_name"]) if record.get("file_name") else None
        row = (box, _scores([record["score"]], place)[0], id_text(record["category_id"]), record)
        by_image[id_text(record["image_id"]), file_name].append(row)
    images = []
    for (name, file_name), rows in by_image.items():
        boxes, scores, classes, own = zip(*rows, strict=True)
        keys = {key for record in own for key, value in record.items() if value not in (None, [])} - set(_COCO_FIELDS)
        further = {key: [record.get(key) for record in own] for key in keys}
        images.append(ImageResult(name, np.array(boxes), np.array(scores), classes, None, None, file_name, further))
    return images


def _scores(values: list[Any], place: str) -> np.ndarray:
    scores = numbers(values, len(values), f"{place}, scores")
    if not all(0 <= score <= 1 for score in scores):
        raise InputError(f"{place}: scores must be from 0 to 1, not percentages or logits; got {reprlib.repr(scores)}")
    return np.array(scores)
