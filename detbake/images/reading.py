"""Every route by which a picture arrives ends as one upright uint8 RGB array."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np
from PIL import Image, ImageOps

from detbake.core.errors import InputError
from detbake.core.files import PathLike, read_input
from detbake.core.spec import Color, require_choice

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


Picture = PathLike | Encoded | np.ndarray | Image.Image | DLPackArray


def read_picture(picture: Picture, color: Color | None = None) -> np.ndarray:
    """Return uint8 RGB [H, W, 3]. `color` is the channel order of an array, which must state it."""
    if isinstance(picture, str | os.PathLike):
        return decode(read_input(Path(picture)), picture)
    if isinstance(picture, Encoded):
        return decode(picture.data, picture.source)
    if isinstance(picture, Image.Image):
        return _from_pillow(picture)
    if isinstance(picture, np.ndarray):
        return _from_array(picture, color)
    if is_on_gpu(picture):
        raise InputError("a frame on the GPU needs an engine; for an ONNX file, copy it to the host first")
    if hasattr(picture, "__dlpack__"):
        return _from_array(np.from_dlpack(picture), color)  # type: ignore[arg-type]
    raise InputError(f"a picture is a path, a NumPy array or a PIL image; got {type(picture).__name__}")


def decode(data: bytes, source: object) -> np.ndarray:
    """Decode a file's bytes, turned as its EXIF orientation asks. `source` names it in errors."""
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB) if data else None
    except cv2.error as error:
        reason = "it has over 1,073 megapixels, or a side over 1,048,576" if "CV_IO_MAX" in error.err else error.err
        raise InputError(f"cannot decode {source}: {reason}") from error
    if pixels is None:
        raise InputError(f"cannot decode {source}: it is damaged, or not a JPEG, PNG, WebP, BMP or TIFF picture")
    return pixels


def encode(picture: Picture, color: Color | None) -> Encoded:
    """A file as it is, and anything else without loss."""
    if isinstance(picture, str | os.PathLike):
        return Encoded(read_input(Path(picture)), os.fspath(picture))
    if isinstance(picture, Encoded):
        return picture
    pixels = cv2.cvtColor(read_picture(picture, color), cv2.COLOR_RGB2BGR)
    return Encoded(cv2.imencode(".bmp", pixels)[1].tobytes(), "a frame")


def _from_pillow(picture: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white instead of scaling it
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return np.asarray(upright.convert("RGB"))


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
