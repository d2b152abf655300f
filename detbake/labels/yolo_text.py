"""The rows of YOLO's label files: boxes, polygons, and boxes with keypoints."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.labels.dataset import Label, numbers, polygon_label

_SLACK = 0.01
"""Labelling tools let a box reach a little outside the image."""
_CORNER_SLACK = 0.5
"""A rotated box that the edge cuts off has corners well outside the image."""
_NO_KEYPOINTS: tuple[object, ...] = ([], "none")
_ROWS_TO_TELL_BY = 1000


def read_label_files(
    files: Sequence[Path | None], classes: int, kpt_shape: Any, source: Path
) -> tuple[list[list[Label]], str]:
    """Read each image's labels, in fractions of its sides.

    Args:
        files: One for each image, or None where it has none.
        classes: The number of class names.
        kpt_shape: That entry of data.yaml, or None.
        source: The data.yaml, for errors.

    Returns:
        The labels of each file, and the format in words.

    Raises:
        InputError: A row is malformed, or may be either a polygon or a box with keypoints.
    """
    if kpt_shape is None:
        shape = _infer_keypoints(files, source)
    else:
        shape = None if kpt_shape in _NO_KEYPOINTS else _keypoint_shape(kpt_shape, source)
    labels = [[_label(fields, place, classes, shape) for place, fields in text_rows(file)] for file in files]
    return labels, "YOLO text" + (f" with {shape[0]} keypoints" if shape else "")


def text_rows(file: Path | None) -> Iterator[tuple[str, list[str]]]:
    """The place and the words of each line of a label file that is not empty or a comment."""
    for number, line in enumerate(read_text(file).splitlines() if file else (), 1):
        if fields := line.partition("#")[0].split():
            yield f"{file} line {number}", fields


def _keypoint_shape(kpt_shape: Any, source: Path) -> tuple[int, int]:
    count, width = numbers(kpt_shape, 2, f"{source}, kpt_shape")
    if count < 1 or not count.is_integer() or width not in (2, 3):
        raise InputError(f"{source}: kpt_shape must be the number of keypoints, and then 2 or 3; got {kpt_shape}")
    return int(count), int(width)


def _label(fields: list[str], place: str, classes: int, keypoints: tuple[int, int] | None) -> Label:
    is_polygon = not keypoints and len(fields) > 6 and len(fields) % 2 == 1
    count, layout = len(fields) if is_polygon else 5, "class x y width height"
    if keypoints and len(fields) != 5:
        count, layout = 5 + keypoints[0] * keypoints[1], f"{layout} and keypoints of kpt_shape {list(keypoints)}"
    category, *values = numbers(fields, count, f"{place}, {layout}")
    if not (category.is_integer() and 0 <= category < classes):
        raise InputError(f"{place}: class {fields[0][:20]} is not one of 0 to {classes - 1}")
    values, points = (values, []) if is_polygon else (values[:4], values[4:])
    slack = _CORNER_SLACK if len(values) == 8 else _SLACK
    if min(values) < -slack or max(values) > 1 + slack:
        raise InputError(
            f"{place}: coordinates must be fractions of the image, from 0 to 1; got {' '.join(fields)[:80]}"
        )
    if is_polygon:
        return polygon_label(values, int(category))
    x, y, width, height = values
    if min(width, height) < 0:
        raise InputError(f"{place}: its box has a negative side")
    if keypoints and keypoints[1] == 2:  # without a visibility, a point that was not labelled is at 0, 0 or negative
        pairs = zip(points[::2], points[1::2], strict=True)
        points = [value for pair in pairs for value in (*pair, float(min(pair) >= 0 and max(pair) > 0))]
    box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return Label(box, int(category), keypoints=points or None)


def _infer_keypoints(files: Sequence[Path | None], source: Path) -> tuple[int, int] | None:
    """For a data.yaml without `kpt_shape`. Rows with keypoints all have one length, and polygons seldom do."""
    long_rows: list[list[float]] = []
    for place, fields in (row for file in files for row in text_rows(file) if len(row[1]) > 6):
        if long_rows and len(fields) != len(long_rows[0]):
            return None
        long_rows.append(numbers(fields, len(fields), place))
        if len(long_rows) == _ROWS_TO_TELL_BY:
            break
    if not long_rows:
        return None
    boxes, tails = np.hsplit(np.array(long_rows)[:, 1:], [4])
    if tails.shape[1] % 3 == 0 and np.isin(tails[:, 2::3], (0, 1, 2)).all():  # COCO's visibility flags
        points = tails.reshape(len(tails), -1, 3)
        if tails.shape[1] % 2 or (points[..., 2] == 2).any() or _lie_in_boxes(points[..., :2], boxes):
            return points.shape[1], 3
    if tails.shape[1] % 2 == 0 and tails.size >= 8 and _lie_in_boxes(tails.reshape(len(tails), -1, 2), boxes):
        raise InputError(
            f"the labels of {source} may be polygons, but look like boxes with keypoints. Add "
            f"`kpt_shape: [{tails.shape[1] // 2}, 2]` to it for keypoints, or `kpt_shape: none` for polygons"
        )
    return None


def _lie_in_boxes(points: np.ndarray, boxes: np.ndarray) -> bool:
    """Whether [N, K, 2] points look like the keypoints of [N, 4] boxes of centre and size.

    A small polygon's later vertices also lie in the "box" that its first two make, but then so does its second.
    """
    centres, sizes = boxes[:, :2], boxes[:, 2:]
    is_inside = (np.abs(points - centres[:, None]) <= 0.55 * sizes[:, None]).all(axis=2)
    is_marked = (points > 0).any(axis=2)
    size_is_outside = (np.abs(sizes - centres) > 0.55 * sizes).any(axis=1)
    return bool(is_marked.any() and is_inside[is_marked].mean() >= 0.9 and size_is_outside.mean() >= 0.3)
