"""From a file's bytes, or a PIL image, to upright uint8 RGB [H, W, 3]. A ValueError gives the cause of a refusal."""

import io
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin

from detbake.core.geometry import Reduction
from detbake.core.settings import Size
from detbake.images.depth import to_8_bits
from detbake.images.pages import is_animation, starting_at, tiff_pages

try:
    import simplejpeg
except ImportError:  # Triton's Python may have only OpenCV, which decodes the same pixels but reports no damage
    simplejpeg = None

log = logging.getLogger(__name__)

_MOST_PIXELS = 1 << 30
"""OpenCV's limit."""
_DARK = 64
"""The brightest that 14 bits of 16 come out in 8."""
_WEBP_HAS_EXIF = 0x08
_RGB = getattr(cv2, "IMREAD_COLOR_RGB", None)  # since OpenCV 4.11
_LOST_DATA = ("premature end", "bad huffman code", "bad arithmetic code", "instead of rst")
"""What libjpeg says when it fills part of an image with grey or noise."""
_ORIENTATIONS = {2: (0, 1, 0), 3: (0, 1, 1), 4: (0, 0, 1), 5: (1, 0, 0), 6: (1, 1, 0), 7: (1, 1, 1), 8: (1, 0, 1)}
"""EXIF's, as the arguments of `reorient`."""
_REDUCTIONS = (8, 4, 2)
"""Those for which libjpeg has vector code, or needs none."""
_LEAST_REDUCED = 16
_SEVERAL_FRAMES = "it is an animation, of which only one frame would be read; convert it to a video or to images"


def decode_file(data: bytes, source: object) -> np.ndarray:
    """`source` names the file in warnings."""
    return decode_reduced(data, source, lambda size: size)[0]


def decode_reduced(data: bytes, source: object, needed: Callable[[Size], Size]) -> tuple[np.ndarray, Reduction | None]:
    """Decode a JPEG at a half, a quarter or an eighth, if it then still has the size `needed` for its upright size."""
    jpeg = _decode_jpeg(data, source, needed) if data.startswith(b"\xff\xd8") else None
    return jpeg or (_decode_other(data), None)


def _decode_other(data: bytes) -> np.ndarray:
    if len(pages := tiff_pages(io.BytesIO(data))) > 1:
        raise ValueError(
            f"it has {len(pages)} pages, and one image is expected here. `predict` without --ray reads every page of a "
            ".tif file, and so does detector.stream(detbake.split_pages(path))"
        )
    if is_animation(data):
        raise ValueError(_SEVERAL_FRAMES)
    # OpenCV ignores an AVIF's rotation and mirroring, and OpenCV 4 a WebP's EXIF, which a flag in its header announces.
    if data[4:8] == b"ftyp" or (data[8:16] == b"WEBPVP8X" and int.from_bytes(data[20:21], "big") & _WEBP_HAS_EXIF):
        return _decode_with_pillow(data)
    array = np.frombuffer(data, np.uint8)
    return decode_with_opencv(starting_at(array.copy(), pages[0]) if pages else array)  # a thumbnail may come first


def decode_with_opencv(data: np.ndarray) -> np.ndarray:
    """`data` is uint8 [N]."""
    pixels = _imdecode(data, _RGB or cv2.IMREAD_COLOR)
    # OpenCV gives nothing, or nearly black, for deep samples that do not fill their type's range.
    if pixels is None or (pixels[::16].max() < _DARK and pixels.max() < _DARK):
        deep = _imdecode(data, cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
        if deep is not None and deep.dtype != np.uint8:
            return cv2.cvtColor(to_8_bits(deep), cv2.COLOR_BGR2RGB if deep.ndim == 3 else cv2.COLOR_GRAY2RGB)
    if pixels is None:
        raise ValueError("it is damaged, or not a JPEG, PNG, WebP, BMP or TIFF image")
    return pixels if _RGB else cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)


def decode_pillow(image: Image.Image) -> np.ndarray:
    """Upright uint8 RGB [H, W, 3]. Raises ValueError for an image whose pixels cannot be read."""
    try:
        upright = ImageOps.exif_transpose(image)
    except (OSError, SyntaxError, EOFError, RuntimeError) as error:  # Pillow reads the pixels only now
        raise ValueError(str(error)) from error
    if not upright.width or not upright.height:
        raise ValueError("it has no pixels")
    if upright.mode.startswith(("I", "F")):  # Pillow would clip these instead of scaling them
        upright = Image.fromarray(to_8_bits(np.asarray(upright)))
    return np.asarray(upright.convert("RGB"))


def reorient(pixels: np.ndarray, transpose: int, flip_x: int, flip_y: int) -> np.ndarray:
    """Swap the rows and columns of [H, W, 3] if asked, and then mirror it left to right and top to bottom."""
    if transpose:
        pixels = cv2.transpose(pixels)
    if flip_x or flip_y:
        pixels = cv2.flip(pixels, -1 if flip_x and flip_y else 1 if flip_x else 0)
    return pixels


def _imdecode(data: np.ndarray, flags: int) -> np.ndarray | None:
    try:
        return cv2.imdecode(data, flags) if data.size else None
    except cv2.error as error:
        too_large = "it has over 1,073 megapixels, or a side over 1,048,576"
        raise ValueError(too_large if "CV_IO_MAX" in error.err else error.err) from error


def _decode_jpeg(
    data: bytes, source: object, needed: Callable[[Size], Size]
) -> tuple[np.ndarray, Reduction | None] | None:
    """None leaves the file to OpenCV: one in CMYK, one too large, or one with a fault that costs no pixels."""
    if simplejpeg is None:
        return None
    try:
        height, width, colors, _ = simplejpeg.decode_jpeg_header(data)
        if height * width > _MOST_PIXELS:
            return None
        turn = _jpeg_orientation(data)
        upright = (width, height) if turn and turn[0] else (height, width)
        spare = min(side // least for side, least in zip(upright, needed(upright), strict=True))
        # libjpeg takes the smallest size that is as large as asked, which in a tiny image may be another fraction's.
        factor = next((n for n in _REDUCTIONS if n <= spare and min(upright) >= _LEAST_REDUCED), 1)
        least = {"min_height": -(-height // factor), "min_width": -(-width // factor)} if factor > 1 else {}
        pixels = simplejpeg.decode_jpeg(data, **least)
    except (ValueError, KeyError) as error:
        if any(sign in str(error).lower() for sign in _LOST_DATA):
            raise ValueError(f"it is damaged or truncated ({error})") from error
        if "Corrupt" in str(error):  # stray bytes are either a camera's padding or what damage left over
            _warn_once(f"{source} may be damaged ({error})")
        return None
    if turn is None or colors in ("CMYK", "YCCK"):
        return None
    start = -turn[1] * (-upright[1] % factor), -turn[2] * (-upright[0] % factor)
    return reorient(pixels, *turn), Reduction(upright, factor, start) if factor > 1 else None


def _jpeg_orientation(data: bytes) -> tuple[int, int, int] | None:
    with suppress(Exception):  # Pillow raises many types for a header that it does not understand
        exif = Image.Exif()
        exif.load(JpegImagePlugin.JpegImageFile(io.BytesIO(data)).info.get("exif", b""))
        return _ORIENTATIONS.get(exif.get(ExifTags.Base.Orientation, 1), (0, 0, 0))
    return None


def _decode_with_pillow(data: bytes) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(data))
    except (OSError, RuntimeError, Image.DecompressionBombError) as error:
        raise ValueError("it is damaged, too large, or of a kind that this Pillow does not read, as HEIC is") from error
    if getattr(image, "is_animated", False):
        raise ValueError(_SEVERAL_FRAMES)
    return decode_pillow(image)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    """A file is read again to draw on it, or to calibrate."""
    log.warning("%s", message)
