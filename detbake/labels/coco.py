"""COCO's JSON."""

import logging
import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.labels.box_formats import COCO_FORMAT, infer_box_format, to_corners
from detbake.labels.dataset import Dataset, Label, LabelledImage, numbers
from detbake.labels.parsing import parse_json
from detbake.labels.paths import Finder, as_path

log = logging.getLogger(__name__)


def read_coco(path: Path, images: Path | None) -> Dataset:
    """Read a COCO label file. `images` is the images' folder, if it is not near the file."""
    contents = parse_json(read_text(path), path)
    categories = _by_id(_records(contents, "categories", ("id", "name"), path), "categories", path)
    entries = _by_id(_records(contents, "images", ("id", "file_name"), path), "images", path)
    annotations = _records(contents, "annotations", ("image_id", "category_id", "bbox"), path)
    sizes = {key: recorded_size(record, f"{path}, image {key}") for key, record in entries.items()}
    rows = np.empty((len(annotations), 8))
    for number, record in enumerate(annotations):
        place = f"{path}, annotations[{number}]"
        for field, known in (("image_id", entries), ("category_id", categories)):
            if id_text(record[field]) not in known:
                raise InputError(f"{place}: its {field} {reprlib.repr(record[field])} is not defined")
        box = numbers(record["bbox"], 4, f"{place}, bbox")
        if min(box[2:]) < 0:
            raise InputError(f"{place}: its bbox {record['bbox']} has a negative side; it must be {COCO_FORMAT}")
        extras = numbers([record.get("iscrowd") or 0, record.get("area") or 0], 2, f"{place}, iscrowd and area")
        rows[number] = (*box, *extras, *(sizes[id_text(record["image_id"])] or (np.nan, np.nan)))
    boxes, is_crowd, areas = rows[:, :4], rows[:, 4] != 0, rows[:, 5]
    written = infer_box_format(boxes, areas, rows[:, :5:-1], path)
    description = "COCO JSON"
    if not written.is_standard:
        description += f", with boxes as {written.describe()}"
        log.warning("%s does not hold COCO's boxes; reading them as %s", path, written.describe())
        # An area that was computed from such numbers is not in square pixels.
        areas = areas * ((areas > 1.5) & ~np.isclose(areas, boxes[:, 2:].prod(axis=1), rtol=0.01))
    index_of = {key: index for index, key in enumerate(categories)}
    labels: dict[str, list[Label]] = {key: [] for key in entries}
    columns = (to_corners(boxes, written.order).tolist(), is_crowd.tolist(), areas.clip(min=0).tolist())
    for record, corners, crowd, area in zip(annotations, *columns, strict=True):
        category = index_of[id_text(record["category_id"])]
        label = Label(
            tuple(corners), category, crowd, area or None, record.get("segmentation"), record.get("keypoints")
        )
        labels[id_text(record["image_id"])].append(label)
    files, finder = {key: as_path(str(record["file_name"])) for key, record in entries.items()}, Finder()
    info = contents.get("info")
    recorded = info.get("image_folder") if isinstance(info, dict) else None  # as `predict --coco` writes it
    if not images and isinstance(recorded, str) and finder.find(Path(recorded, next(iter(files.values()), ""))):
        images = Path(recorded)
    folder = images or _find_folder(path, next(iter(files.values()), Path()), finder)
    return Dataset(
        path,
        description,
        names=[str(record["name"]) for record in categories.values()],
        category_ids=[record["id"] for record in categories.values()],
        images=[
            LabelledImage(
                finder.spelling(folder / files[key]), entry["id"], labels[key], sizes[key], written.in_fractions
            )
            for key, entry in entries.items()
        ],
        other_box_formats=written.other_orders,
    )


def _records(contents: Any, name: str, required: tuple[str, ...], path: Path) -> list[dict[str, Any]]:
    records = contents.get(name) if isinstance(contents, dict) else None
    if not isinstance(records, list):
        raise InputError(f"{path} is not a COCO label file: it has no list of {name}")
    for number, record in enumerate(records):
        for field in required:
            if not isinstance(record, dict) or record.get(field) is None:
                raise InputError(f"{path}, {name}[{number}]: it has no {field}")
    return records


def id_text(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_id(records: list[dict[str, Any]], name: str, path: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for number, record in enumerate(records):
        if found.setdefault(id_text(record["id"]), record) is not record:
            raise InputError(f"{path}, {name}[{number}]: its id {record['id']!r} is already taken")
    return found


def recorded_size(record: dict[str, Any], place: str) -> tuple[int, int] | None:
    """The height and width of a record that has both."""
    height, width = numbers([record.get("height") or 0, record.get("width") or 0], 2, f"{place}, height and width")
    return (int(height), int(width)) if height and width else None


def _find_folder(path: Path, first: Path, finder: Finder) -> Path:
    """Beside the file, as Roboflow has them; under its name; or as in COCO's own layout."""
    here, split = path.parent, path.stem.removeprefix("instances_").removeprefix("person_keypoints_")
    near = (base / inner for base in (here, here / "..") for inner in (split, f"images/{split}", "images", "."))
    for folder in near:
        if finder.find(folder / first):
            return folder
    raise InputError(f"cannot find {first}, the first image of {path}, near that file; give its folder with --images")
