"""YOLO's `data.yaml`, and a text file of labels for each picture."""

import logging
from pathlib import Path, PureWindowsPath
from typing import Any

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.images.sources import list_pictures
from detbake.labels.dataset import Dataset, Label, LabelledPicture, numbers
from detbake.labels.names import ordered_names, read_yaml

log = logging.getLogger(__name__)

_SLACK = 0.01
"""Labelling tools let a box reach a little outside the picture."""


def read_yolo(path: Path, images: Path | None) -> Dataset:
    settings = read_yaml(path)
    if not isinstance(settings, dict) or not settings.get("names"):
        raise InputError(f"{path} is not a YOLO data file: it has no names")
    names = ordered_names(settings["names"], path)
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise InputError(f"{path} has nc: {settings['nc']}, but {len(names)} names")
    files = list(dict.fromkeys(list_pictures(images) if images else _validation_pictures(path, settings)))
    label_files = [_label_file(file) for file in files]
    unlabelled = [file for file in label_files if not file.exists()]
    if len(unlabelled) == len(files):
        raise InputError(
            f"none of the {len(files)} pictures of {path} has a label file; looked first for {unlabelled[0]}"
        )
    if unlabelled:
        log.info("Pictures with no label file, taken to show nothing: %d, such as %s", len(unlabelled), unlabelled[0])
    pictures = [
        LabelledPicture(file, picture_id(file), _read_labels(labels, len(names)), in_fractions=True)
        for file, labels in zip(files, label_files, strict=True)
    ]
    return Dataset(path, "YOLO text", names, range(len(names)), pictures, label_files)


def picture_id(file: Path) -> int | str:
    """As COCO numbers its files."""
    return int(file.stem) if file.stem.isdecimal() else file.stem


def _validation_pictures(path: Path, settings: dict[str, Any]) -> list[Path]:
    entries = settings.get("val")
    if not entries or isinstance(entries, dict):
        raise InputError(f"{path} names no val pictures; add them, or give their folder with --images")
    pictures = []
    for entry in entries if isinstance(entries, list) else [entries]:
        source = _locate(path, _as_path(settings.get("path", "")), _as_path(entry))
        if source.suffix.lower() == ".txt":
            lines = filter(None, map(str.strip, read_text(source).splitlines()))
            pictures += [source.parent / _as_path(line) for line in lines]
        else:
            pictures += list_pictures(source)
    if not pictures:
        raise InputError(f"{path} names no val pictures: its list is empty")
    return pictures


def _as_path(text: Any) -> Path:
    return Path(PureWindowsPath(str(text)).as_posix())


def _locate(path: Path, root: Path, entry: Path) -> Path:
    """`root` is from the file's folder, or names that very folder. Roboflow puts `../` before a folder beside it."""
    inner = Path(*entry.parts[1:]) if entry.parts[:1] == ("..",) else entry
    places = (path.parent / root / entry, path.parent / root / inner, path.parent / entry, root / entry)
    for place in places:
        if place.exists():
            return place
    raise InputError(f"{path} has its val pictures at {places[0]}, which does not exist; give them with --images")


def _label_file(picture: Path) -> Path:
    """Under `labels` in place of the last `images` folder, or else beside the picture."""
    beside = picture.absolute().with_suffix(".txt")
    parts = beside.parts
    if "images" not in parts:
        return beside
    last = len(parts) - 1 - parts[::-1].index("images")
    usual = Path(*parts[:last], "labels", *parts[last + 1 :])
    return beside if beside.exists() and not usual.exists() else usual


def _read_labels(path: Path, classes: int) -> list[Label]:
    labels = []
    for number, line in enumerate(read_text(path).splitlines() if path.exists() else (), 1):
        if not (fields := line.partition("#")[0].split()):
            continue
        place, is_outline = f"{path} line {number}", len(fields) > 6 and len(fields) % 2
        category, *values = numbers(fields, len(fields) if is_outline else 5, f"{place}, class x y width height")
        if not (category.is_integer() and 0 <= category < classes):
            raise InputError(f"{place}: class {fields[0]} is not one of 0 to {classes - 1}")
        if min(values) < -_SLACK or max(values) > 1 + _SLACK:
            raise InputError(f"{place}: coordinates must be fractions of the picture, from 0 to 1; got {line.strip()}")
        if is_outline:
            box = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
        else:
            x, y, width, height = values
            box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        labels.append(Label(box, int(category)))
    return labels
