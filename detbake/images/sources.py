"""Finding the images that a path stands for."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path, PurePath
from typing import TypeVar

from detbake.core.addresses import refuse_address
from detbake.core.errors import InputError

log = logging.getLogger(__name__)

IMAGE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"})
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".m2ts", ".mpg", ".mpeg", ".flv", ".wmv"}
)
_OTHER_IMAGES = frozenset({".heic", ".heif", ".avif", ".gif", ".jxl", ".jp2", ".dng", ".cr2", ".cr3", ".nef", ".arw"})

File = TypeVar("File", bound=PurePath)


def list_images(source: Path) -> list[Path]:
    """The file itself, whatever its name, or a folder's images."""
    files = list_files(source)
    return only_images(files, source) if source.is_dir() else files


def only_images(files: Iterable[File], folder: object) -> list[File]:
    """The images among a folder's `files`. Labels and the like are left out in silence, but no image or video is."""
    files = list(files)
    if others := [file for file in files if file.suffix.lower() in _OTHER_IMAGES]:
        log.warning("leaving out images of a kind that is not read: %d, such as %s", len(others), others[0])
    if videos := [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]:
        advice = "A folder stands for its images; `predict` reads a video that is named by itself"
        log.warning("leaving out the videos in %s: %d, such as %s. %s", folder, len(videos), videos[0], advice)
    if not (images := [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]):
        raise InputError(f"{folder} holds no images ({' '.join(sorted(IMAGE_SUFFIXES))})")
    return images


def list_files(source: Path) -> list[Path]:
    """The file itself, or a folder's files at any depth, sorted. Hidden ones are passed over."""
    refuse_address(source)
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if not source.is_dir():
        return [source]
    found: list[Path] = []
    roots, seen = [source], set()
    for root in roots:  # linked folders come after the real ones, and no folder comes twice
        for folder, subfolders, names in os.walk(root, onerror=_refuse):
            if (real := os.path.realpath(folder)) in seen:
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
            links = (path for name in subfolders if (path := Path(folder, name)).is_symlink())
            roots += [link for link in links if not Path(real).is_relative_to(link.resolve())]
            found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}") from error
