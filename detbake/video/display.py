"""A decoded frame as players show it: with square pixels, turned and mirrored."""

import av
import numpy as np
from av.sidedata.sidedata import Type

from detbake.images.decoding import reorient


class Display:
    """Turns and scales decoded frames as a player does."""

    def __init__(self, pixel_aspect: float) -> None:
        self._pixel_aspect = pixel_aspect
        self._rotation: int | None = None
        self._orientation = (False, False, False)

    def show(self, frame: av.VideoFrame) -> np.ndarray:
        """uint8 RGB [H, W, 3]. The stored height stays, and the stored width is scaled."""
        if frame.rotation != self._rotation:  # in PyAV, a frame whose side data was read waits for the cycle collector
            self._rotation, self._orientation = frame.rotation, _orientation(frame)
        width = max(1, round(frame.width * self._pixel_aspect))
        return reorient(frame.to_ndarray(format="rgb24", width=width), *self._orientation)


def _orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """The arguments of `reorient`. The display matrix takes (x, y) to (a x + c y, b x + d y)."""
    if (matrix := frame.side_data.get(Type.DISPLAYMATRIX)) is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)
