"""Drawing detections on their picture."""

import colorsys
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detbake.core.detections import Detections

# Widest coverage first. Pillow looks each name up in the system's font folders.
_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "msyh.ttc",
    "Arial Unicode.ttf",
    "DejaVuSans.ttf",
    "arial.ttf",
)


def annotate(pixels: np.ndarray, found: Detections) -> Image.Image:
    """Draw on a copy of uint8 RGB [H, W, 3], with the best score on top."""
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)
    line = max(2, round(max(picture.size) / 400))
    font = _font(6 * line)
    for index in reversed(range(len(found))):
        left, top, right, bottom = found.boxes[index].tolist()
        color = _class_color(int(found.class_ids[index]))
        draw.rectangle((left, top, max(left, right), max(top, bottom)), outline=color, width=line)
        label = f"{found.class_names[index]} {found.scores[index]:.2f}"
        _, _, width, height = draw.textbbox((line, line), label, font)
        x, y = max(0, min(left, picture.width - width - line)), max(0, top - height - line)
        draw.rectangle((x, y, x + width + line, y + height + line), fill=color)
        draw.text((x + line, y + line // 2), label, fill="black", font=font)
    return picture


def _class_color(class_id: int) -> tuple[int, ...]:
    # Steps of the golden ratio keep neighbouring classes far apart in hue.
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb((0.15 + class_id * 0.618) % 1, 0.6, 1))


@lru_cache(maxsize=32)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in _FONTS:
        try:
            return ImageFont.truetype(name, size)
        except OSError:
            continue
    return ImageFont.load_default(size)
