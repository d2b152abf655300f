"""Cutting a large image into overlapping tiles, and merging what is found in them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from detbake.core.detections import Detections
from detbake.core.fields import kind_of
from detbake.core.geometry import box_iou, boxes_around
from detbake.core.settings import Size

OVERLAP = 0.2
"""The least share of a tile's side that its neighbour has too."""
_SAME_OBJECT = 0.5
"""The IoU from which two boxes are one object, within the part of the image that both their windows show."""
_SHARED_SHAPE = 0.15
"""Of the smaller mask or rotated box. It is under OVERLAP, which is all that two parts of a long object share."""
_MARGIN = 0.01
"""A box that ends within this share of a tile's side from a seam may go on beyond it."""
_CREDIBLE = 0.25
"""A view of a whole object replaces its parts if it has this share of the best part's score."""
_Clipped = tuple[np.ndarray, np.ndarray]
"""The rows of one window's detections that another window also shows, and their [N, 4] boxes within both."""


def tile_windows(image: Size, tile: Size) -> np.ndarray:
    """int [W, 4] corners of the windows to detect in: the whole image, and then its tiles unless it fits in one."""
    whole = (0, 0, image[1], image[0])
    rows, columns = (_spans(length, side) for length, side in zip(image, tile, strict=True))
    tiles = [(left, top, right, bottom) for top, bottom in rows for left, right in columns]
    return np.array([whole, *tiles] if len(tiles) > 1 else [whole])


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    if length <= side:
        return [(0, length)]
    count = math.ceil((length - side) / (side * (1 - OVERLAP))) + 1
    return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]


def merge_tiles(results: Sequence[Detections], windows: np.ndarray, agnostic: bool = False) -> Detections:
    """Join what was found in each of `tile_windows`, so that every object comes out once.

    Detections of one window are never merged, since NMS has already told them apart.

    Args:
        results: One for each window, in its own pixels.
        windows: As `tile_windows` gives them.
        agnostic: Whether detections of different classes can be one object.

    Returns:
        The detections in the image's pixels, best first. Each has the best score and class of those that it joins.
    """
    if len(results) == 1:
        return results[0]
    found = _concatenate(results, windows)
    window_of = np.repeat(np.arange(len(results)), [len(result) for result in results])
    is_cut = _touches_seam(found.boxes, windows[window_of], windows[0])
    groups = list(_groups(found.scores, window_of, is_cut, _partners(found, window_of, is_cut, windows, agnostic)))
    parts = [_outlining(rows, found.scores, is_cut) for rows in groups]
    merged, firsts = found[[rows[0] for rows in groups]], [rows[0] for rows in parts]
    if not groups:
        return merged
    boxes, columns = found.boxes[firsts], {}
    for index, rows in enumerate(parts):
        if len(rows) > 1:
            boxes[index] = boxes_around(found.boxes[rows].reshape(1, -1, 2))[0]
    for declared, column in found.columns.items():
        kind, joined = kind_of(declared), [index for index, rows in enumerate(parts) if len(rows) > 1]
        order = np.array(firsts)
        order[joined] = len(found) + np.arange(len(joined))
        columns[declared] = kind.concatenate([column, *(kind.merge(column[parts[index]]) for index in joined)])[order]
    merged = replace(merged, boxes=boxes, columns=columns)
    if (corners := merged.corners) is not None:
        boxes[:] = boxes_around(corners.clip(0, (found.width, found.height)))
    return merged


def _concatenate(results: Sequence[Detections], windows: np.ndarray) -> Detections:
    whole, corners = results[0], windows[:, :2].tolist()
    columns = {}
    for declared, column in whole.columns.items():
        kind, size = kind_of(declared), (whole.height, whole.width)
        tiles = zip(results[1:], corners[1:], strict=True)
        shifted = (kind.shift(tile.columns[declared], left, top, size) for tile, (left, top) in tiles)
        columns[declared] = kind.concatenate([column, *shifted])
    boxes = [result.boxes + np.array(corner * 2, np.float32) for result, corner in zip(results, corners, strict=True)]
    return replace(
        whole,
        boxes=np.concatenate(boxes),
        scores=np.concatenate([result.scores for result in results]),
        class_ids=np.concatenate([result.class_ids for result in results]),
        class_names=[name for result in results for name in result.class_names],
        truncated=any(result.truncated for result in results),
        columns=columns,
    )


def _touches_seam(boxes: np.ndarray, windows: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """bool [N], for [N, 4] boxes and the window of each. The image's own edge is no seam."""
    margins = _MARGIN * np.tile(windows[:, 2:] - windows[:, :2], 2)
    return ((np.abs(boxes - windows) <= margins) & (windows != whole)).any(axis=1)


def _partners(
    found: Detections, window_of: np.ndarray, is_cut: np.ndarray, windows: np.ndarray, agnostic: bool
) -> dict[int, list[int]]:
    """For each row, its best match in each other window, closest first."""
    starts = np.searchsorted(window_of, np.arange(len(windows) + 1))
    matches: list[tuple[float, int, int]] = []
    for one, window in enumerate(windows):
        lows, highs = np.maximum(window[:2], windows[:one, :2]), np.minimum(window[2:], windows[:one, 2:])
        for other in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            sides = [_within(found.boxes, starts[n], starts[n + 1], lows[other], highs[other]) for n in (one, other)]
            matches += _matches(found, is_cut, sides[0], sides[1], agnostic)
    partners, matched_in = defaultdict(list), set[tuple[int, int]]()
    for _, row, partner in sorted(matches, reverse=True):
        if matched_in.isdisjoint(claims := [(row, window_of[partner]), (partner, window_of[row])]):
            matched_in.update(claims)
            partners[row].append(partner)
            partners[partner].append(row)
    return partners


def _within(boxes: np.ndarray, start: int, stop: int, low: np.ndarray, high: np.ndarray) -> _Clipped:
    corners = boxes[start:stop].reshape(-1, 2, 2).clip(low, high)
    is_seen = (corners[:, 0] < corners[:, 1]).all(axis=1)
    return start + np.flatnonzero(is_seen), corners[is_seen].reshape(-1, 4)


def _matches(
    found: Detections, is_cut: np.ndarray, one: _Clipped, other: _Clipped, agnostic: bool
) -> Iterator[tuple[float, int, int]]:
    """The pairs of rows from two windows that may be one object, each after a measure of how alike they are."""
    table = box_iou(one[1], other[1])
    pairs = np.nonzero((table > 0) & (agnostic | (found.class_ids[one[0], None] == found.class_ids[other[0]])))
    first, second, likeness = one[0][pairs[0]], other[0][pairs[1]], table[pairs]
    is_match = likeness >= _SAME_OBJECT
    # Boxes mislead for slanted objects: neighbours have much the same box, and two parts of one object do not.
    asked = np.flatnonzero(is_match | is_cut[first] | is_cut[second])
    for declared, column in found.columns.items() if len(asked) else ():
        if (overlaps := kind_of(declared).overlaps(column[first[asked]], column[second[asked]])) is not None:
            is_match[asked] = overlaps >= _SHARED_SHAPE
            likeness[asked] += overlaps
    return zip(likeness[is_match].tolist(), first[is_match].tolist(), second[is_match].tolist(), strict=True)


def _groups(
    scores: np.ndarray, window_of: np.ndarray, is_cut: np.ndarray, partners: dict[int, list[int]]
) -> Iterator[list[int]]:
    """The rows of each object, best first. It has at most one from each window, and is followed across seams."""
    is_taken = np.zeros(len(scores), bool)
    for best in np.argsort(-scores, kind="stable").tolist():
        if is_taken[best]:
            continue
        rows, seen_in, is_taken[best] = [best], {window_of[best]}, True
        for row in rows:
            for partner in partners.get(row, ()) if row == best or is_cut[best] else ():
                if not is_taken[partner] and window_of[partner] not in seen_in:
                    rows.append(partner)
                    seen_in.add(window_of[partner])
                    is_taken[partner] = True
        yield sorted(rows, key=lambda row: -scores[row])


def _outlining(rows: list[int], scores: np.ndarray, is_cut: np.ndarray) -> list[int]:
    """Those of an object's `rows` that give its shape: the best view of all of it, or else its parts."""
    credible = [row for row in rows if scores[row] >= _CREDIBLE * scores[rows[0]]]
    return [row for row in credible if not is_cut[row]][:1] or credible
