"""YOLO's `data.yaml`: finding its validation images, and the text file of labels for each."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.images.sources import list_images
from detbake.labels.dataset import Dataset, LabelledImage, image_ids, numbers
from detbake.labels.names import ordered_names
from detbake.labels.parsing import read_yaml
from detbake.labels.paths import Finder, absolute, as_path, folded
from detbake.labels.yolo_text import read_label_files

log = logging.getLogger(__name__)

_ROBOFLOW_SPLIT = re.compile(r"\.\./(train|valid|test)/images", re.IGNORECASE)


def read_yolo(path: Path, images: Path | None) -> Dataset:
    """Read a data.yaml and its labels. `images` replaces the file's `val`."""
    settings, finder = read_yaml(path), Finder()
    if not isinstance(settings, dict) or not settings.get("names"):
        raise InputError(f"{path} is not a YOLO data file: it has no names")
    names = ordered_names(settings["names"], path)
    if settings.get("nc", str(len(names))) != str(len(names)):
        raise InputError(f"{path} has nc: {settings['nc']}, but {len(names)} names")
    listed = list_images(images) if images else _validation_images(path, settings, finder)
    files = list({absolute(file): file for file in listed}.values())
    label_files: Sequence[Path | None]
    if settings.get("labels") == ".":  # as `predict --yolo-labels` writes it
        labelled_files = _labels_beside(path, files, images or as_path(str(settings.get("path", ""))))
        files, label_files = list(labelled_files), list(labelled_files.values())
        settings.setdefault("kpt_shape", "none")
    else:
        label_files = _label_files(path, files, finder)
    labels, description = read_label_files(label_files, len(names), settings.get("kpt_shape"), path)
    labelled = [
        LabelledImage(file, key, rows, in_fractions=True)
        for file, key, rows in zip(files, image_ids(files), labels, strict=True)
    ]
    used, sigmas = list(filter(None, label_files)), _keypoint_sigmas(settings.get("kpt_oks_sigmas"), path)
    return Dataset(path, description, names, range(len(names)), labelled, used, keypoint_sigmas=sigmas)


def _keypoint_sigmas(entry: Any, path: Path) -> list[float] | None:
    if not entry:
        return None
    sigmas = numbers(entry, len(entry), f"{path}, kpt_oks_sigmas")
    if min(sigmas) <= 0:
        raise InputError(f"{path}: each of kpt_oks_sigmas must be over 0; got {min(sigmas):g}")
    return sigmas


def _validation_images(path: Path, settings: dict[str, Any], finder: Finder) -> list[Path]:
    entries = settings.get("val")
    if not entries:
        raise InputError(f"{path} names no val images; add them, or give their folder with --images")
    entries = entries if isinstance(entries, list) else [entries]
    if not all(isinstance(entry, str) for entry in (*entries, settings.get("path", ""))):
        raise InputError(f"{path}: val must be a path or a list of paths, and path must be one folder")
    images = []
    for entry in dict.fromkeys(entries):
        places = list(_places(path.parent, as_path(entry), settings, finder))
        if not (source := finder.first(*places)):
            raise InputError(f"{path} has its val images at {places[0]}, which does not exist; give them with --images")
        if source.suffix.lower() == ".txt":
            lines = map(as_path, filter(None, map(str.strip, read_text(source).splitlines())))
            images += [finder.first(source.parent / line, path.parent / line) or source.parent / line for line in lines]
            if absent := [image for image in images if not finder.find(image)]:
                raise InputError(f"{len(absent)} of the images in {source} are missing, as {absent[0]} is")
        else:
            images += list_images(source)
    if not images:
        raise InputError(f"{path} names no val images: its list is empty")
    return images


def _places(home: Path, entry: Path, settings: dict[str, Any], finder: Finder) -> Iterator[Path]:
    """Where `entry` may lie, likeliest first, for a data.yaml in the folder `home`."""
    root = as_path(settings.get("path", ""))
    inner = Path(*entry.parts[1:]) if entry.parts[:1] == ("..",) else entry
    # Roboflow writes `../valid/images` for a folder beside the file. One folder up may lie another data set.
    is_split = not root.parts and _ROBOFLOW_SPLIT.fullmatch(entry.as_posix())
    if is_split and ("roboflow" in settings or finder.first(home / inner, home / "train/images")):
        yield home / inner
        return
    # Its download client writes paths from the working folder of that day, or absolute ones.
    whole = root / entry
    if whole.parts[-3:-2] == (home.resolve().name,) and _ROBOFLOW_SPLIT.fullmatch("/".join(("..", *whole.parts[-2:]))):
        yield home.joinpath(*whole.parts[-2:])
    yield from (home / whole, home / root / inner, home / entry, home / inner)
    for start in range(1, len(whole.parts)):
        if start < len(whole.parts) - 1 or whole.parts[start - 1] == home.resolve().name:
            yield home.joinpath(*whole.parts[start:])
    # Ultralytics reads a relative path from the working folder, which is mostly one above the file.
    if "roboflow" not in settings:
        if root.parts:
            yield home / ".." / whole
        if root.parts or len(entry.parts) > 2:
            yield whole


def _labels_beside(source: Path, images: Sequence[Path], root: Path) -> dict[Path, Path]:
    """Each image's label file, which lies below the folder of `source` as the image lies below `root`.

    An image that shows nothing has an empty file, so one without a file was never labelled, and is left out.
    """
    places = {image: source.parent / Path(os.path.relpath(image, root)).with_suffix(".txt") for image in images}
    if not (found := {image: file for image, file in places.items() if file.is_file()}):
        raise InputError(
            f"none of the images of {source} has a label file such as {places[images[0]]}; if they have moved, "
            "give their folder with --images"
        )
    if absent := [image for image in images if image not in found]:
        log.warning("leaving out images that have no label file: %d, such as %s", len(absent), absent[0])
    return found


def _label_files(source: Path, images: Sequence[Path], finder: Finder) -> list[Path | None]:
    usual = [_label_places(image) for image in images]
    spoken_for = {place.with_suffix("") for places in usual for place in places}
    files: list[Path | None] = []
    for places in usual:
        file = finder.first(*places)
        # Where `a.jpg` and `A.jpg` both exist, `a.txt` belongs to the first alone.
        is_anothers = file and file.with_suffix("") in spoken_for and file.stem not in [p.stem for p in places]
        files.append(None if is_anothers else file)
    unlabelled = [places[0] for places, file in zip(usual, files, strict=True) if file is None]
    if len(unlabelled) == len(files):
        raise InputError(
            f"none of the {len(files)} images of {source} has a label file; looked first for {unlabelled[0]}"
        )
    if unlabelled:
        log.info("Images with no label file, taken to show nothing: %d, such as %s", len(unlabelled), unlabelled[0])
        _warn_of_unused(set(filter(None, files)), finder)
    return files


def _label_places(image: Path) -> list[Path]:
    """Under `labels` in place of the last `images` folder, or else beside the image."""
    folder = image.absolute().parent
    parts, folders = folder.parts, [folder]
    if ".." in parts:  # the working folder's own name must not count, and links further down must stay
        end = len(parts) - parts[::-1].index("..")
        parts = (*Path(os.path.realpath(Path(*parts[:end]))).parts, *parts[end:])
    if marks := [index for index, part in enumerate(parts) if folded(part) == "images"]:
        folders.insert(0, Path(*parts[: marks[-1]], "labels", *parts[marks[-1] + 1 :]))
    return [folder / f"{name}.txt" for name in (image.stem, image.name) for folder in folders]


def _warn_of_unused(used: set[Path], finder: Finder) -> None:
    """An image without labels beside labels without an image suggests that one of them was renamed."""
    folders = sorted({file.parent for file in used})
    present = (folder / name for folder in folders for names in finder.listing(folder).values() for name in names)
    texts = (file for file in present if file.suffix.lower() == ".txt" and folded(file.stem) != "classes")
    if unused := [file for file in texts if file not in used]:
        log.warning("label files that belong to none of the images: %d, such as %s", len(unused), unused[0])
