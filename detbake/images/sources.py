"""Finding the pictures that a path stands for."""

import os
from collections.abc import Collection
from pathlib import Path

from detbake.core.errors import InputError

PICTURE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"})


def list_pictures(source: Path) -> list[Path]:
    if not (pictures := list_files(source, PICTURE_SUFFIXES)):
        raise InputError(f"{source} holds no pictures ({' '.join(sorted(PICTURE_SUFFIXES))})")
    return pictures


def list_files(source: Path, suffixes: Collection[str]) -> list[Path]:
    """The file itself, or a folder's files of these kinds at any depth, sorted. Hidden ones are passed over."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if not source.is_dir():
        return [source]
    found = []
    for folder, subfolders, names in os.walk(source, onerror=_refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(path for path in found if path.suffix.lower() in suffixes)


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}") from error
