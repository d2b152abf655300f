"""Files that hold more than one image."""

import io
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import GifImagePlugin, PngImagePlugin, TiffImagePlugin, WebPImagePlugin

from detbake.core.files import PathLike

TIFF_SUFFIXES = (".tif", ".tiff")
_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101
# Pillow's own classes read a header without the limit on pixels that `Image.open` applies.
_ANIMATIONS: dict[bytes, Any] = {
    b"GIF8": GifImagePlugin.GifImageFile,
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}


@dataclass(frozen=True)
class Page:
    """One page of a TIFF file that has several."""

    path: Path
    number: int
    """From 0."""
    offset: int
    """Of its directory of tags, in the file."""


def split_pages(path: PathLike) -> list[Path | Page]:
    """List the images in a file, for `Detector.stream`.

    Args:
        path: Any image file. If it cannot be read, the detector reports that later.

    Returns:
        Each page of a multi-page TIFF, whose result has the page's number as its `frame`; otherwise the path alone.
    """
    path = Path(path)
    if path.suffix.lower() in TIFF_SUFFIXES and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            if len(offsets := tiff_pages(file)) > 1:
                return [Page(path, number, offset) for number, offset in enumerate(offsets)]
    return [path]


def tiff_pages(file: IO[bytes]) -> list[int]:
    """The offsets of a TIFF's pages, without thumbnails, smaller levels and masks. Empty for other formats."""
    header, pages, seen = file.read(16), list[int](), set[int]()
    if header[:4] not in TiffImagePlugin.PREFIXES:
        return []
    size = file.seek(0, io.SEEK_END)
    with suppress(struct.error, SyntaxError, TypeError, ValueError):  # the decoder names a damaged file
        directory = TiffImagePlugin.ImageFileDirectory_v2(header if header[2] == ord("+") else header[:8])
        while (offset := directory.next) and offset not in seen:
            seen.add(offset)
            if offset >= size:  # a page that was cut off still counts, so that it is reported
                return [*pages, offset]
            file.seek(offset)
            directory.load(file)
            if not directory.get(_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK:
                pages.append(offset)
    return pages


def starting_at(data: np.ndarray, offset: int) -> np.ndarray:
    """Point the header of a TIFF's writable uint8 [N] at another page. OpenCV 4.8 cannot decode just one of them."""
    order, width = "little" if data[0] == ord("I") else "big", 8 if data[2] == ord("+") else 4
    data[width : 2 * width] = list(offset.to_bytes(width, order))  # type: ignore[arg-type]
    return data


def is_animation(data: bytes) -> bool:
    """Whether a file's bytes are a GIF, PNG or WebP with several frames."""
    if reader := _ANIMATIONS.get(data[:4]):
        with suppress(Exception):  # the decoder names a damaged file
            return reader(io.BytesIO(data)).is_animated
    return False
