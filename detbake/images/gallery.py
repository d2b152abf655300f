"""A folder of annotated images, each marked as detbake's so that a later run may replace it."""

import io
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from detbake.core.detections import Detections
from detbake.core.output_kinds import ANNOTATED_MARK, OutputKind
from detbake.core.outputs import writing
from detbake.images.drawing import annotate
from detbake.images.pages import Page
from detbake.images.reading import read_image
from detbake.images.sources import IMAGE_SUFFIXES

_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 92}, "PNG": {"compress_level": 1}}
_BMP_RESERVED, _BMP_MARK = slice(6, 10), b"dtbk"
"""BMP has no metadata, but leaves four bytes of its header to the application."""


class Gallery:
    """The folder of `predict --save`."""

    def __init__(self, folder: Path, sources: Sequence[Path], images: Sequence[Path | Page]) -> None:
        """Each image keeps its path below the folder that all `sources` share."""
        root = os.path.commonpath([_absolute(source if source.is_dir() else source.parent) for source in sources])
        self._entries: dict[tuple[str | None, int | None], tuple[Path | Page, Path]] = {}
        for image in images:
            file, page = (image.path, image.number) if isinstance(image, Page) else (image, None)
            path = folder / _absolute(file).relative_to(root)
            if page is not None:
                path = path.with_stem(f"{path.stem}.page{page}")
            elif path.suffix.lower() not in IMAGE_SUFFIXES:
                path = path.with_name(f"{path.name}.jpg")
            self._entries[str(file), page] = image, path
        # One file may be named twice, in two ways.
        self.paths = list({(_file_of(image), path): path for image, path in self._entries.values()}.values())

    def add(self, found: Detections) -> None:
        """Draw the detections on their image, and write it."""
        image, path = self._entries[found.source, found.frame]
        write_marked(annotate(read_image(image), found), path)


def write_marked(image: Image.Image, path: Path) -> None:
    """Save `image` in the format that `path` names, as an `ANNOTATED_IMAGE`."""
    kind, exif, buffer = Image.registered_extensions()[path.suffix.lower()], Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Software] = ANNOTATED_MARK
    with writing(path) as file:
        image.save(buffer, kind, exif=exif, **_OPTIONS.get(kind, {}))
        data = buffer.getbuffer()
        if kind == "BMP":
            data[_BMP_RESERVED] = _BMP_MARK
        file.write(data)


def _is_marked(path: Path) -> bool:
    """Searches the bytes, since opening a large image in Pillow warns. WebP keeps its metadata at the end."""
    with suppress(OSError), path.open("rb") as file:
        if (head := file.read(4096)).startswith(b"BM"):
            return head[_BMP_RESERVED] == _BMP_MARK
        file.seek(max(0, path.stat().st_size - 256))
        return ANNOTATED_MARK.encode() in head + file.read()
    return False


ANNOTATED_IMAGE = OutputKind("an annotated image", _is_marked)


def _absolute(path: Path) -> Path:
    """Without following links, so that a linked image keeps the name that it was found under."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _file_of(image: Path | Page) -> Path:
    return _absolute(image.path if isinstance(image, Page) else image)
