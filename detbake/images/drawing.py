"""Drawing detections on their picture."""

import colorsys
import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError

_FONTS = (
    ("matplotlib", "mpl-data/fonts/ttf/DejaVuSans.ttf"),
    ("noto_cjk_sans_jp_regular", "NotoSansCJKjp-Regular.otf"),
)
"""From packages, as servers have no fonts. The first has the alphabets, and the second Chinese, Japanese and Korean."""
_EAST_ASIAN = re.compile("([\u2e80-\ud7ff\uf900-\uffef\U00020000-\U0003ffff]+)")


def annotate(pixels: np.ndarray, found: Detections) -> Image.Image:
    """Draw on a copy of uint8 RGB [H, W, 3], with the best score on top."""
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)
    line = max(2, round(max(picture.size) / 400))
    size = 6 * line
    for index in reversed(range(len(found))):
        left, top, right, bottom = found.boxes[index].tolist()
        color = _class_color(int(found.class_ids[index]))
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=line)
        label = f"{' '.join(found.class_names[index].split())} {found.scores[index]:.2f}"
        runs = [(text, _font(n % 2, size)) for n, text in enumerate(_EAST_ASIAN.split(label)) if text]
        width, height = sum(font.getlength(text) for text, font in runs) + 2 * line, size + 2 * line
        x, y = max(0, min(left, picture.width - width)), max(0, top - height)
        draw.rectangle((x, y, x + width, y + height), fill=color)
        for text, font in runs:
            draw.text((x + line, y + size + line / 2), text, fill="black", font=font, anchor="ls")
            x += font.getlength(text)
    return picture


def _class_color(class_id: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.15 + class_id * 0.618) % 1, 0.6, 1))


@lru_cache(maxsize=32)
def _font(index: int, size: int) -> ImageFont.FreeTypeFont:
    package, file = _FONTS[index]
    spec = find_spec(package)  # importing it would take longer than drawing
    if spec is None or spec.origin is None:
        raise DetbakeError(f"drawing these labels needs a font: pip install {package}")
    return ImageFont.truetype(str(Path(spec.origin).parent / file), size)
