"""Keypoints: x, y and a confidence for each of a fixed number of points."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.fields.declaration import Field
from detbake.core.fields.kind import Canvas, Kind, RawField
from detbake.core.geometry import Placement
from detbake.core.settings import Size

CONFIDENT = 0.5
"""A keypoint under this confidence is taken as hidden: it is not drawn, and its position is not compared."""
COCO_KEYPOINTS = 17
_COCO_LIMBS = (
    ((5, 7), (7, 9), (11, 13), (13, 15)),  # the left arm and leg
    ((0, 1), (0, 2), (1, 3), (2, 4), (3, 5), (4, 6), (5, 6), (5, 11), (6, 12), (11, 12)),  # the head and trunk
    ((6, 8), (8, 10), (12, 14), (14, 16)),  # the right arm and leg
)
_SPREAD = 0.1
"""Of the root of a box's area: the standard deviation of the OKS by which two models are compared. It is about the
mean of COCO's, whose areas are those of masks."""


class KeypointKind(Kind):
    """float32 [N, K, 3]: x and y, clipped to the image, and a confidence from 0 to 1."""

    decimals = 3

    def check(self, field: Field) -> None:
        """Require three values for each point."""
        if field.shape[1:] != (3,):
            raise InputError(f"field {field.name} needs the shape (K, 3), for x, y and confidence; got {field.shape}")

    def restore(self, raw: RawField, at: Placement) -> np.ndarray:
        """Map each point as a box's corner is mapped."""
        keypoints = raw.rows.copy()
        keypoints[..., :2] = at.to_original(keypoints[..., :2]).clip(0, at.original[::-1])
        return keypoints

    def shift(self, column: np.ndarray, left: int, top: int, size: Size) -> np.ndarray:
        """Move each point."""
        return column + np.array([left, top, 0], np.float32)

    def merge(self, parts: np.ndarray) -> np.ndarray:
        """Take each point from the part that is most confident of it."""
        return np.take_along_axis(parts, parts[..., 2:].argmax(axis=0)[None], axis=0)

    def distances(self, expected: np.ndarray, found: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """1 - OKS with each point weighted by its confidence, or the mean change in confidence if that is larger."""
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(axis=1, keepdims=True).clip(min=1)
        misses = 1 - np.exp(-np.square(found - expected)[..., :2].sum(axis=2) / (2 * _SPREAD**2 * areas))
        in_position = np.average(misses, axis=1, weights=expected[..., 2].clip(min=1e-6))
        if (expected[..., 2] % 1 == 0).all():  # flags of visibility, as another pipeline may write, are no confidences
            return in_position
        return np.maximum(in_position, np.abs(found - expected)[..., 2].mean(axis=1))

    def moves(self, expected: np.ndarray, found: np.ndarray) -> np.ndarray:
        """Those of the points that both sides are confident of."""
        return np.abs(found - expected)[..., :2] * (np.minimum(expected, found)[..., 2:] >= CONFIDENT)

    def draw(self, canvas: Canvas, column: np.ndarray, index: int) -> None:
        """Draw the confident points. Seventeen are taken for COCO's person, and joined by its limbs."""
        points, is_shown = column[index, :, :2], column[index, :, 2] >= CONFIDENT
        is_person = len(points) == COCO_KEYPOINTS
        for group, limbs in enumerate(_COCO_LIMBS if is_person else ()):
            for limb in map(list, limbs):
                if is_shown[limb].all():
                    canvas.line(points[limb], group)
        for number in np.flatnonzero(is_shown).tolist():
            canvas.dot(points[number], number)

    def to_coco(self, column: np.ndarray) -> list[Any]:
        """One flat list for each detection."""
        return self.to_json(column.reshape(len(column), 3 * column.shape[1]))

    def from_json(self, field: Field, values: Sequence[Any], size: Size) -> np.ndarray:
        """Points without a confidence get 1, and all are clipped to the image as ours are."""
        points = np.array(values, np.float32)
        if points.shape[1:] == (field.shape[0], 2):
            values = np.dstack([points, np.ones(points.shape[:2])]).tolist()
        keypoints = super().from_json(field, values, size)
        keypoints[..., :2] = keypoints[..., :2].clip(0, size[::-1])
        return keypoints
