"""DOTA's text: a file for each image, with four corners, a class name and a difficulty in each row."""

import logging
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from detbake.core.errors import InputError
from detbake.core.files import open_input
from detbake.images.sources import IMAGE_SUFFIXES, list_files
from detbake.labels.dataset import Dataset, Label, LabelledImage, image_ids, numbers, polygon_label
from detbake.labels.paths import Finder, folded
from detbake.labels.yolo_text import text_rows

log = logging.getLogger(__name__)

_HEADER = re.compile(r"[a-z_ ]+:", re.IGNORECASE)
"""Such as `imagesource:GoogleEarth` and `gsd:0.27`."""
_START = re.compile(r"^\s*(imagesource:|gsd:|([-+.\de]+[ \t]+){8}[^-+.\d\s])", re.MULTILINE)


def dota_files(source: Path) -> list[Path]:
    """The text files that `source` stands for, if they are DOTA's. Pascal VOC's XML files go before them."""
    files = list_files(source)
    if any(file.suffix.lower() == ".xml" for file in files):
        return []
    texts, folders = [file for file in files if file.suffix.lower() == ".txt"], set()
    for file in texts:
        if file.parent not in folders and _starts_as_dota(file):
            folders.add(file.parent)
    return [file for file in texts if file.parent in folders and folded(file.stem) not in ("classes", "readme")]


def read_dota(source: Path, files: Sequence[Path], images: Path | None) -> Dataset:
    """Read DOTA's label files.

    Args:
        source: What the user gave.
        files: Its `dota_files`.
        images: The images' folder, if they are neither beside the files nor in an `images` folder near them.

    Returns:
        The images and their labels.

    Raises:
        InputError: A row is malformed, or a file has no image or shares it with another.
    """
    finder, index, names = Finder(), cache(_images_by_stem), dict[str, int]()
    described_by: dict[Path, Path] = {}
    folders = set()
    for file in files:
        near = (file.parent / inner for inner in (".", "../images", f"../../images/{file.parent.name}"))
        places = [images] if images else [folder for folder in map(finder.find, near) if folder]
        folder = next((place for place in places if folded(file.stem) in index(place, place != file.parent)), None)
        if folder is None:
            raise InputError(f"{file} has no image of its name; give the images' folder with --images")
        image, *others = index(folder, folder != file.parent)[folded(file.stem)]
        if others:
            raise InputError(f"{file} fits both {image} and {others[0]}; give the images' folder with --images")
        if described_by.setdefault(image, file) != file:
            raise InputError(f"{described_by[image]} and {file} both fit {image}; give --data the folder of one")
        folders.add((folder, folder != file.parent))
    present = (image for folder in sorted(folders) for named in index(*folder).values() for image in named)
    if source.is_dir() and (unlabelled := [image for image in present if image not in described_by]):
        log.warning("leaving out images with no label file: %d, such as %s", len(unlabelled), unlabelled[0])
    labelled = [
        LabelledImage(image, key, _labels(file, names))
        for (image, file), key in zip(described_by.items(), image_ids(list(described_by)), strict=True)
    ]
    return Dataset(source, "DOTA text", list(names), list(names), labelled, files)


def _starts_as_dota(file: Path) -> bool:
    with open_input(file) as opened:
        return _START.search(opened.read(4096).decode("utf-8-sig", errors="replace")) is not None


def _images_by_stem(folder: Path, at_any_depth: bool) -> dict[str, list[Path]]:
    by_stem: dict[str, list[Path]] = {}
    for file in list_files(folder) if at_any_depth else sorted(folder.iterdir()):
        if file.suffix.lower() in IMAGE_SUFFIXES:
            by_stem.setdefault(folded(file.stem), []).append(file)
    return by_stem


def _labels(file: Path, names: dict[str, int]) -> list[Label]:
    labels = []
    for place, fields in text_rows(file):
        if _HEADER.match(" ".join(fields)):
            continue
        corners, words = numbers(fields[:8], 8, f"{place}, x and y of four corners"), fields[8:]
        difficulty = words.pop() if len(words) > 1 and words[-1].isdecimal() else "0"
        if not words or (len(words) > 1 and re.fullmatch(r"[-.\d]+", words[0]) is not None):
            raise InputError(f"{place}: expected four corners, a class name and a difficulty; got {len(fields)} values")
        label = polygon_label(corners, names.setdefault(" ".join(words), len(names)))
        labels.append(label._replace(is_ignored=difficulty.strip("0") != ""))
    return labels
