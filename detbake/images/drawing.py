"""Drawing detections on their image."""

import colorsys
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detbake.core.detections import Detections
from detbake.core.fields import kind_of

log = logging.getLogger(__name__)


_TINT = 90
"""A mask's opacity, of 255."""
_UNTRACKED = (200, 200, 200)
_CROWD = 20
"""From so many detections, lines and labels are sized for the objects, and not for the image."""
_MOST_HIDDEN = 0.7
"""How many objects a label may hide, as the sum of the shares of their boxes that it covers."""


@dataclass(frozen=True)
class _Canvas:
    """What the kinds of field draw one detection with."""

    image: Image.Image
    color: tuple[int, ...]
    width: int
    """Of a line."""

    def tint(self, crop: np.ndarray, left: int, top: int) -> None:
        """The rim is opaque, so that touching objects of one class can be told apart."""
        if crop.size:
            opacity, kernel = crop.astype(np.uint8, order="C") * np.uint8(255), np.ones((self.width // 2 * 2 + 1,) * 2)
            inner = cv2.erode(opacity, kernel, borderType=cv2.BORDER_CONSTANT, borderValue=(0,))
            self.image.paste(self.color, (left, top), Image.fromarray(np.where(inner, np.uint8(_TINT), opacity)))

    def line(self, points: np.ndarray, number: int) -> None:
        ImageDraw.Draw(self.image).line(self._within_reach(points), _class_color(number + 1), self.width)

    def outline(self, corners: np.ndarray) -> None:
        closed = np.concatenate([corners, corners[:2]])
        ImageDraw.Draw(self.image).line(self._within_reach(closed), self.color, self.width, "curve")

    def dot(self, point: np.ndarray, number: int) -> None:
        (x, y), radius = self._within_reach(point), self.width + 1
        bounds = (x - radius, y - radius, x + radius, y + radius)
        ImageDraw.Draw(self.image).ellipse(bounds, _class_color(number + 1), "black", max(1, self.width // 4))

    def _within_reach(self, points: np.ndarray) -> list[float]:
        """Pillow walks the whole of a line, however far outside the image it ends."""
        reach = 4 * max(self.image.size)
        return np.nan_to_num(points).clip(-reach, reach).ravel().tolist()


def annotate(pixels: np.ndarray, found: Detections) -> Image.Image:
    """Draw on a copy of uint8 RGB [H, W, 3], with the best score on top. A label that has no room is left out."""
    image = Image.fromarray(pixels)
    line = _line_width(image, found)
    canvases = [_Canvas(image, _color(found, index), line) for index in range(len(found))]
    for declared, column in found.columns.items():  # first, so that no mask covers a box
        for index in reversed(range(len(found))):
            kind_of(declared).draw(canvases[index], column, index)
    draw, corners = ImageDraw.Draw(image), found.corners
    for index in reversed(range(len(found))):
        if corners is None:
            left, top, right, bottom = found.boxes[index].tolist()
            draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=canvases[index].color, width=line)
        else:
            canvases[index].outline(corners[index])
    highest = found.boxes[:, :2] if corners is None else corners[np.arange(len(found)), corners[..., 1].argmin(axis=1)]
    _draw_labels(image, found, highest, line)
    return image


def _line_width(image: Image.Image, found: Detections) -> int:
    width = max(image.size) / 400
    if len(found) >= _CROWD:
        width = min(width, float(np.median((found.boxes[:, 2:] - found.boxes[:, :2]).max(axis=1))) / 25)
    return max(2, round(width))


def _draw_labels(image: Image.Image, found: Detections, anchors: np.ndarray, line: int) -> None:
    """Best first, each above its point in [N, 2] `anchors`, below it, or under its box, and never on another label.

    It may hide a small object only if its class has no label yet. A track without room gets its number alone.
    """
    draw, size, named = ImageDraw.Draw(image), 6 * line, set()
    taken, half_areas = np.empty((0, 4)), (found.boxes[:, 2:] - found.boxes[:, :2]).prod(axis=1) / 2
    for index, (left, top) in enumerate(anchors.tolist()):
        name, track, height = " ".join(found.class_names[index].split()), _track(found, index), size + 2 * line
        number = f"{found.scores[index]:.2f}" if track is None else f"#{track}"
        whole = *_runs(name), (f" {number}", _default_font())
        tops = [max(0, min(y, image.height - height)) for y in (top - height, top, float(found.boxes[index, 3]))]
        for label in [whole] if track is None else [whole, ((number, _default_font()),)]:
            runs = [(text, _font(file, size)) for text, file in label]
            width = sum(font.getlength(text) for text, font in runs) + 2 * line
            x = max(0, min(left, image.width - width))
            free = [place for y in tops if not _covered(taken, place := (x, y, x + width, y + height)).any()]
            clear = [place for place in free if not (_covered(found.boxes, place) > half_areas).any()]
            if places := clear or ([] if name in named else free):
                taken = np.vstack([taken, places[0]])
                named.add(name)
                draw.rectangle(places[0], fill=_color(found, index))
                for text, font in runs:
                    draw.text((x + line, places[0][1] + size + line / 2), text, fill="black", font=font, anchor="ls")
                    x += font.getlength(text)
                break


def _covered(boxes: np.ndarray, place: tuple[float, ...]) -> np.ndarray:
    """[N]: the area of each of [N, 4] boxes that lies under the corners `place`."""
    return (np.minimum(boxes[:, 2:], place[2:]) - np.maximum(boxes[:, :2], place[:2])).clip(min=0).prod(axis=1)


def _track(found: Detections, index: int) -> int | None:
    return None if found.track_ids is None or found.track_ids[index] < 0 else int(found.track_ids[index])


def _color(found: Detections, index: int) -> tuple[int, ...]:
    """That of a detection's class or, with tracking, of its track. It is grey until it has one."""
    if found.track_ids is None:
        return _class_color(int(found.class_ids[index]))
    return _UNTRACKED if (track := _track(found, index)) is None else _class_color(track)


def _class_color(class_id: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.15 + class_id * 0.618) % 1, 0.6, 1))


@lru_cache(maxsize=4096)
def _runs(name: str) -> tuple[tuple[str, str], ...]:
    """Split a class name into pieces of text, each with the file of a font that has its glyphs."""
    if missing := [character for character in name if _font_with(character) is None]:
        log.warning(
            "no installed font has %r, in the class name %r, so it is drawn as an empty box. Install one that has, "
            "such as with `apt install fonts-noto-cjk fonts-noto-core`",
            missing[0],
            name,
        )
    return tuple(("".join(text), file or _default_font()) for file, text in groupby(name, _font_with))


@cache
def _default_font() -> str:
    """DejaVu Sans from matplotlib, as servers have no fonts. Importing matplotlib would take longer than drawing."""
    spec = find_spec("matplotlib")
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError("drawing labels needs matplotlib, for its font", name="matplotlib")
    return str(Path(spec.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf")


@cache
def _font_with(character: str) -> str | None:
    if character.isascii():
        return _default_font()
    from matplotlib.font_manager import get_font

    for file in _font_files():
        with suppress(OSError, RuntimeError):  # a damaged font, or one of bitmaps such as coloured emoji
            if (font := get_font(file)).scalable and font.get_char_index(ord(character)):
                return file
    return None


@cache
def _font_files() -> list[str]:
    """The default font and then the system's, with regular sans-serif faces first."""
    from matplotlib.font_manager import findSystemFonts

    return [
        _default_font(),
        *sorted(findSystemFonts(), key=lambda file: ("Regular" not in file, "Sans" not in file, file)),
    ]


@lru_cache(maxsize=32)
def _font(file: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(file, size)
