"""Finding the pictures that a path stands for."""

import os
from pathlib import Path

from detbake.core.errors import InputError

PICTURE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff"})


def list_pictures(source: Path) -> list[Path]:
    """The file itself, or a folder's pictures at any depth, sorted. Hidden files and folders are passed over."""
    if not source.exists():
        raise InputError(f"{source} does not exist")
    if not source.is_dir():
        return [source]
    found = []
    for folder, subfolders, names in os.walk(source, onerror=_refuse):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    pictures = sorted(path for path in found if path.suffix.lower() in PICTURE_SUFFIXES)
    if not pictures:
        raise InputError(f"{source} holds no pictures ({' '.join(sorted(PICTURE_SUFFIXES))})")
    return pictures


def _refuse(error: OSError) -> None:
    raise InputError(f"cannot list {error.filename}: {error.strerror}") from error
