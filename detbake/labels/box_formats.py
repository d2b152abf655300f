"""Telling how the four numbers of a COCO `bbox` were really written. Converters often get this wrong."""

from dataclasses import dataclass

import numpy as np

from detbake.core.errors import InputError

COCO_FORMAT = "x, y, width, height"
CORNER_FORMAT = "corners x1, y1, x2, y2"
CENTRE_FORMAT = "centre x, centre y, width, height"
_SLACK = 0.03
"""Labelling tools let a box reach this share of a side outside the image."""
_LEAST_PROOF = 3
"""Fewer boxes that leave the image may be objects that are cut off by its edge."""


@dataclass(frozen=True)
class BoxFormat:
    """How a file's boxes are written."""

    order: str = COCO_FORMAT
    in_fractions: bool = False
    other_orders: tuple[str, ...] = ()
    """Those that the numbers allow as well."""

    @property
    def is_standard(self) -> bool:
        """Whether it is COCO's own."""
        return self.order == COCO_FORMAT and not self.in_fractions

    def describe(self) -> str:
        """The order and the unit, in words."""
        return f"{self.order} in {'fractions of the image' if self.in_fractions else 'pixels'}"


def to_corners(boxes: np.ndarray, order: str) -> np.ndarray:
    """[N, 4] corners of [N, 4] boxes that are written in `order`."""
    if order == CORNER_FORMAT:
        return boxes
    start = boxes[:, :2] - (boxes[:, 2:] / 2 if order == CENTRE_FORMAT else 0)
    return np.hstack([start, start + boxes[:, 2:]])


def infer_box_format(boxes: np.ndarray, areas: np.ndarray, sides: np.ndarray, source: object) -> BoxFormat:
    """Take COCO's own format, unless the file's numbers rule it out.

    Args:
        boxes: [N, 4], as written.
        areas: [N] recorded areas, or 0.
        sides: [N, 2] width and height of each box's image, or NaN.
        source: Names the file in errors.

    Returns:
        The format to read the boxes in.

    Raises:
        InputError: The boxes are not in COCO's format, and the file does not tell which other they are in.
    """
    if not len(boxes):
        return BoxFormat()
    advice = f"Rewrite each bbox as {COCO_FORMAT} in pixels, inside its image"
    is_fraction = (np.abs(boxes) <= 1.5).all(axis=1)
    in_fractions = bool(is_fraction.all())
    if not in_fractions and (mixed := np.flatnonzero(is_fraction & (boxes[:, 2:] % 1 > 0).all(axis=1))).size:
        raise InputError(
            f"{source} mixes boxes in pixels with boxes in fractions of the image, such as {boxes[mixed[0]].tolist()}. "
            f"{advice}"
        )
    limits = np.ones_like(sides) if in_fractions else sides
    outside = {
        order: _outside(to_corners(boxes, order), limits) for order in (COCO_FORMAT, CORNER_FORMAT, CENTRE_FORMAT)
    }
    others = tuple(order for order in (CORNER_FORMAT, CENTRE_FORMAT) if outside[order].mean() <= 0.02)
    as_sides, as_corners = (
        _has_areas(to_corners(boxes, order), areas, sides if in_fractions else None)
        for order in (COCO_FORMAT, CORNER_FORMAT)
    )
    if CORNER_FORMAT in others and as_corners and not as_sides:
        return BoxFormat(CORNER_FORMAT, in_fractions)
    # Objects that the edge cuts off leave the image too, but in real labels they do so on all four sides.
    if outside[COCO_FORMAT].mean() <= 0.1 or not others:
        return BoxFormat(COCO_FORMAT, in_fractions, others)
    if others == (CORNER_FORMAT,) and not as_sides and outside[COCO_FORMAT].sum() >= _LEAST_PROOF:
        return BoxFormat(CORNER_FORMAT, in_fractions)
    if others == (CENTRE_FORMAT,) and outside[COCO_FORMAT].sum() < _LEAST_PROOF:
        return BoxFormat(COCO_FORMAT, in_fractions, others)
    first = outside[COCO_FORMAT].argmax()
    raise InputError(
        f"{source} does not seem to hold COCO's boxes: as {COCO_FORMAT}, {outside[COCO_FORMAT].sum()} of {len(boxes)} "
        f"leave their image, such as {boxes[first].tolist()}. They fit as "
        f"{' or as '.join(others)}. {advice}"
    )


def _outside(corners: np.ndarray, sides: np.ndarray) -> np.ndarray:
    start, end = corners[:, :2], corners[:, 2:]
    return ((start < -_SLACK * sides) | (end > (1 + _SLACK) * sides) | (end < start)).any(axis=1)


def _has_areas(corners: np.ndarray, areas: np.ndarray, scale: np.ndarray | None) -> bool:
    """Whether nearly all recorded areas are those of the boxes. Boxes in fractions may have areas in pixels."""
    own = (corners[:, 2:] - corners[:, :2]).prod(axis=1)
    is_equal = np.isclose(areas, own, rtol=0.01)
    if scale is not None:
        is_equal |= np.isclose(areas, own * scale.prod(axis=1), rtol=0.01)
    return bool(areas.any() and is_equal[areas != 0].mean() >= 0.9)
