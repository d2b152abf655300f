"""A folder of annotated pictures, in which none replaces an input or another of them."""

import os
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.files import replacing, require_writable
from detbake.images.drawing import annotate
from detbake.images.reading import read_picture
from detbake.images.sources import PICTURE_SUFFIXES


class Gallery:
    def __init__(self, folder: Path, sources: Sequence[Path], pictures: Sequence[Path]) -> None:
        """Each picture keeps its path below the folder that all `sources` share."""
        root = os.path.commonpath([_absolute(source if source.is_dir() else source.parent) for source in sources])
        self._paths = {
            str(picture): _with_suffix(folder / _absolute(picture).relative_to(root)) for picture in pictures
        }
        inputs = {picture.resolve() for picture in pictures}
        if clash := next((path for path in self._paths.values() if path.resolve() in inputs), None):
            raise InputError(f"--save {folder} would overwrite the input {clash}; choose a folder outside the inputs")
        require_writable(next(iter(self._paths.values())))

    def add(self, found: Detections) -> None:
        assert found.source is not None
        path = self._paths[found.source]
        picture = annotate(read_picture(found.source), found)
        kind = Image.registered_extensions()[path.suffix.lower()]
        with replacing(path) as scratch:
            picture.save(scratch, kind, **{"JPEG": {"quality": 92}, "PNG": {"compress_level": 1}}.get(kind, {}))


def _absolute(path: Path) -> Path:
    """Without following links, so that a linked picture keeps the name that it was found under."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _with_suffix(path: Path) -> Path:
    return path if path.suffix.lower() in PICTURE_SUFFIXES else path.with_name(f"{path.name}.jpg")
