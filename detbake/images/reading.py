"""Every route by which a picture arrives ends as one upright uint8 RGB array."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from PIL import Image

from detbake.core.errors import InputError
from detbake.core.files import PathLike, open_input, read_input
from detbake.core.settings import Color, require_choice
from detbake.images.decoding import decode_file, decode_pillow, decode_with_opencv
from detbake.images.pages import Page, starting_at

_DLPACK_CUDA = (2, 13)
"""Device and managed memory."""


class DLPackArray(Protocol):
    """Such as a torch tensor or a CuPy array."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


@dataclass(frozen=True)
class Encoded:
    """The contents of a picture's file."""

    data: bytes
    source: str


Picture = PathLike | Encoded | Page | np.ndarray | Image.Image | DLPackArray


def read_picture(picture: Picture, color: Color | None = None) -> np.ndarray:
    """Return uint8 RGB [H, W, 3]. `color` is the channel order of an array, which must state it."""
    if isinstance(picture, str | os.PathLike):
        return decode(read_input(Path(picture)), picture)
    if isinstance(picture, Encoded):
        return decode(picture.data, picture.source)
    if isinstance(picture, Image.Image):
        with _naming(getattr(picture, "filename", "") or "the PIL image"):
            return decode_pillow(picture)
    if isinstance(picture, Page):
        # Mapped, with changes kept in memory, so that a page costs its own size and not the whole file's.
        with open_input(picture.path) as file, _naming(f"page {picture.number} of {picture.path}"):
            return decode_with_opencv(starting_at(np.memmap(file, mode="c"), picture.offset))
    if isinstance(picture, np.ndarray):
        return _from_array(picture, color)
    if is_on_gpu(picture):
        raise InputError("a frame on the GPU needs an engine; for an ONNX file, copy it to the host first")
    if hasattr(picture, "__dlpack__"):
        return _from_array(np.from_dlpack(picture), color)  # type: ignore[arg-type]
    raise InputError(f"a picture is a path, a NumPy array or a PIL image; got {type(picture).__name__}")


def decode(data: bytes, source: object) -> np.ndarray:
    """Decode a file's bytes, turned as its EXIF orientation asks. `source` names it in errors."""
    with _naming(source):
        return decode_file(data, source)


@contextmanager
def _naming(source: object) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InputError(f"cannot decode {source}: {error}") from error


def encode(picture: Picture, color: Color | None) -> Encoded:
    """A file as it is, and anything else without loss."""
    if isinstance(picture, str | os.PathLike):
        return Encoded(read_input(Path(picture)), os.fspath(picture))
    if isinstance(picture, Encoded):
        return picture
    pixels = cv2.cvtColor(read_picture(picture, color), cv2.COLOR_RGB2BGR)
    return Encoded(cv2.imencode(".bmp", pixels)[1].tobytes(), "a frame")


def _from_array(pixels: np.ndarray, color: Color | None) -> np.ndarray:
    channels = rgb_channels(pixels.shape, pixels.dtype, color)
    if channels == (0, 1, 2):
        return pixels[..., :3]
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if any(channels) else cv2.COLOR_GRAY2RGB)


def rgb_channels(shape: tuple[int, ...], dtype: object, color: Color | None) -> tuple[int, ...]:
    """Where red, green and blue lie along an array's last axis."""
    if dtype != np.uint8 or 0 in shape or len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"a picture must be uint8 [H, W, 3], [H, W, 4] or [H, W]; got {dtype} {list(shape)}")
    if shape[2:] in ((), (1,)):
        return 0, 0, 0
    if color is None:
        raise InputError('an array must state its channel order: color="rgb", or color="bgr" if it came from OpenCV')
    require_choice("color", color, Color)
    return (2, 1, 0) if color == "bgr" else (0, 1, 2)


def is_on_gpu(picture: object) -> bool:
    return hasattr(picture, "__dlpack_device__") and picture.__dlpack_device__()[0] in _DLPACK_CUDA
