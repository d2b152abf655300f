"""Every route by which an image arrives ends as one upright uint8 RGB array."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from PIL import Image

from detbake.core.errors import InputError
from detbake.core.files import PathLike, open_input, read_input
from detbake.core.geometry import Reduction
from detbake.core.settings import Color, Size, require_choice
from detbake.images.decoding import decode_file, decode_pillow, decode_reduced, decode_with_opencv
from detbake.images.pages import Page, starting_at

_DLPACK_CUDA = (2, 13)
"""Device and managed memory."""


class DLPackArray(Protocol):
    """Such as a torch tensor or a CuPy array."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


@dataclass(frozen=True)
class Encoded:
    """The contents of an image's file."""

    data: bytes
    source: str


ImageLike = PathLike | Encoded | Page | np.ndarray | Image.Image | DLPackArray


def read_image(image: ImageLike, color: Color | None = None) -> np.ndarray:
    """Return uint8 RGB [H, W, 3]. `color` is the channel order of an array, which must state it."""
    if isinstance(image, str | os.PathLike):
        return decode(read_input(Path(image)), image)
    if isinstance(image, Encoded):
        return decode(image.data, image.source)
    if isinstance(image, Image.Image):
        with _naming(getattr(image, "filename", "") or "the PIL image"):
            return decode_pillow(image)
    if isinstance(image, Page):
        # Mapped, with changes kept in memory, so that a page costs its own size and not the whole file's.
        with open_input(image.path) as file, _naming(f"page {image.number} of {image.path}"):
            return decode_with_opencv(starting_at(np.memmap(file, mode="c"), image.offset))
    if isinstance(image, np.ndarray):
        return _from_array(image, color)
    if is_on_gpu(image):
        raise InputError("a frame on the GPU needs an engine; for an ONNX file, copy it to the host first")
    if hasattr(image, "__dlpack__"):
        return _from_array(np.from_dlpack(image), color)  # type: ignore[arg-type]
    raise InputError(f"an image is a path, a NumPy array or a PIL image; got {type(image).__name__}")


def read_reduced(file: PathLike | Encoded, needed: Callable[[Size], Size]) -> tuple[np.ndarray, Reduction | None]:
    """`read_image`, with a large JPEG decoded only to about the size `needed` for its upright size."""
    encoded = encode(file, None)
    with _naming(encoded.source):
        return decode_reduced(encoded.data, encoded.source, needed)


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


def encode(image: ImageLike, color: Color | None) -> Encoded:
    """A file as it is, and anything else without loss."""
    if isinstance(image, str | os.PathLike):
        return Encoded(read_input(Path(image)), os.fspath(image))
    if isinstance(image, Encoded):
        return image
    pixels = cv2.cvtColor(read_image(image, color), cv2.COLOR_RGB2BGR)
    return Encoded(cv2.imencode(".bmp", pixels)[1].tobytes(), "a frame")


def _from_array(pixels: np.ndarray, color: Color | None) -> np.ndarray:
    channels = rgb_channels(pixels.shape, pixels.dtype, color)
    if channels == (0, 1, 2):
        return pixels[..., :3]
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB if any(channels) else cv2.COLOR_GRAY2RGB)


def rgb_channels(shape: tuple[int, ...], dtype: object, color: Color | None) -> tuple[int, ...]:
    """Where red, green and blue lie along an array's last axis."""
    if dtype != np.uint8 or 0 in shape or len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"an image must be uint8 [H, W, 3], [H, W, 4] or [H, W]; got {dtype} {list(shape)}")
    if shape[2:] in ((), (1,)):
        return 0, 0, 0
    if color is None:
        raise InputError('an array must state its channel order: color="rgb", or color="bgr" if it came from OpenCV')
    require_choice("color", color, Color)
    return (2, 1, 0) if color == "bgr" else (0, 1, 2)


def is_on_gpu(image: object) -> bool:
    """Whether it is an array in CUDA memory."""
    return hasattr(image, "__dlpack_device__") and image.__dlpack_device__()[0] in _DLPACK_CUDA
