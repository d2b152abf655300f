"""COCO's JSON."""

import json
from pathlib import Path, PureWindowsPath
from typing import Any

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.labels.dataset import Dataset, Label, LabelledPicture, numbers


def read_coco(path: Path, images: Path | None) -> Dataset:
    try:
        contents = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"cannot parse {path}: {error}") from error
    categories = _by_id(_records(contents, "categories", ("id", "name"), path), "categories", path)
    pictures = _by_id(_records(contents, "images", ("id", "file_name"), path), "images", path)
    index_of = {key: index for index, key in enumerate(categories)}
    labels: dict[str, list[Label]] = {key: [] for key in pictures}
    for number, record in enumerate(_records(contents, "annotations", ("image_id", "category_id", "bbox"), path)):
        place = f"{path}, annotations[{number}]"
        for field, known in (("image_id", pictures), ("category_id", categories)):
            if _id(record[field]) not in known:
                raise InputError(f"{place}: its {field} {record[field]!r} is not defined")
        x, y, width, height = numbers(record["bbox"], 4, f"{place}, bbox")
        if min(width, height) < 0:
            raise InputError(f"{place}: its bbox {record['bbox']} has a negative side; it must be x, y, width, height")
        crowd, area = numbers([record.get("iscrowd") or 0, record.get("area") or 0], 2, f"{place}, iscrowd and area")
        label = Label((x, y, x + width, y + height), index_of[_id(record["category_id"])], bool(crowd), area or None)
        labels[_id(record["image_id"])].append(label)
    files = {key: PureWindowsPath(str(record["file_name"])).as_posix() for key, record in pictures.items()}
    folder = images or _find_folder(path, next(iter(files.values()), ""))
    return Dataset(
        path,
        "COCO JSON",
        names=[str(record["name"]) for record in categories.values()],
        category_ids=[record["id"] for record in categories.values()],
        pictures=[
            LabelledPicture(folder / files[key], record["id"], labels[key], _size(record, f"{path}, image {key}"))
            for key, record in pictures.items()
        ],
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


def _id(value: Any) -> str:
    """7, 7.0 and "7" are one id."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_id(records: list[dict[str, Any]], name: str, path: Path) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    for number, record in enumerate(records):
        if found.setdefault(_id(record["id"]), record) is not record:
            raise InputError(f"{path}, {name}[{number}]: its id {record['id']!r} is already taken")
    return found


def _size(record: dict[str, Any], place: str) -> tuple[int, int] | None:
    height, width = numbers([record.get("height") or 0, record.get("width") or 0], 2, f"{place}, height and width")
    return (int(height), int(width)) if height and width else None


def _find_folder(path: Path, first: str) -> Path:
    """Beside the file, as Roboflow has them; under its name; or as in COCO's own layout."""
    here, split = path.parent, path.stem.removeprefix("instances_")
    near = (base / inner for base in (here, here / "..") for inner in (split, f"images/{split}", "images", "."))
    for folder in near:
        if (folder / first).is_file():
            return folder
    raise InputError(f"cannot find {first}, the first picture of {path}, near that file; give its folder with --images")
