"""Every route by which a picture arrives ends as one upright uint8 RGB array."""

import os
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from detbake.core.errors import InputError
from detbake.core.files import PathLike, read_input
from detbake.core.spec import Color, require_choice

Picture = PathLike | np.ndarray | Image.Image


def read_picture(picture: Picture, color: Color | None = None) -> np.ndarray:
    """Return uint8 RGB [H, W, 3]. `color` is the channel order of an array, which must state it."""
    if isinstance(picture, str | os.PathLike):
        return decode(read_input(Path(picture)), picture)
    if isinstance(picture, Image.Image):
        return _from_pillow(picture)
    if isinstance(picture, np.ndarray):
        return _from_array(picture, color)
    raise InputError(f"a picture is a path, a NumPy array or a PIL image; got {type(picture).__name__}")


def decode(data: bytes, source: object) -> np.ndarray:
    """Decode a file's bytes, turned as its EXIF orientation asks. `source` names it in errors."""
    try:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB) if data else None
    except cv2.error as error:
        raise InputError(f"cannot decode {source}: {error.err}") from error
    if pixels is None:
        raise InputError(f"cannot decode {source}: it is damaged, or not a JPEG, PNG, WebP, BMP or TIFF picture")
    return pixels


def _from_pillow(picture: Image.Image) -> np.ndarray:
    upright = ImageOps.exif_transpose(picture)
    if upright.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white instead of scaling it
        upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
    return np.asarray(upright.convert("RGB"))


def _from_array(pixels: np.ndarray, color: Color | None) -> np.ndarray:
    if (
        pixels.dtype != np.uint8
        or pixels.size == 0
        or pixels.ndim < 2
        or pixels.shape[2:] not in ((), (1,), (3,), (4,))
    ):
        raise InputError(
            f"a picture must be uint8 [H, W, 3], [H, W, 4] or [H, W]; got {pixels.dtype} {list(pixels.shape)}"
        )
    if pixels.shape[2:] in ((), (1,)):
        return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)
    if color is None:
        raise InputError('an array must state its channel order: color="rgb", or color="bgr" if it came from OpenCV')
    require_choice("color", color, Color)
    return cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB) if color == "bgr" else pixels[..., :3]
