"""Masks as runs of pixels, and COCO's RLE of them. Work and memory grow with a mask's outline, not with its image.

Pixels are numbered down each column in turn, as COCO does: `x * height + y`. A mask's runs are int64 [R, 2], each the
first pixel of a run and the one after its last. They are in order, and neither empty nor touching.
"""

from collections.abc import Sequence

import numpy as np

from detbake.core.settings import Size

_BITS, _MORE, _FIRST_CHARACTER = 5, 32, 48
"""An RLE string holds signed numbers five bits at a time. A sixth bit says that the number goes on."""
_MOST_DIGITS = 8
_DIGIT_LIMITS = 1 << (_BITS * np.arange(1, _MOST_DIGITS, dtype=np.int64) - 1)


def tidy_runs(edges: np.ndarray) -> np.ndarray:
    """Runs from the sorted pixel numbers at which a mask turns on and off, where a number may repeat."""
    runs = edges.reshape(-1, 2)
    edges = runs[runs[:, 0] < runs[:, 1]].ravel()
    is_kept = np.ones(len(edges), bool)
    is_kept[1:-1] = np.repeat(edges[1:-1:2] < edges[2::2], 2)
    return edges[is_kept].reshape(-1, 2).astype(np.int64, copy=False)


def unite_runs(masks: Sequence[np.ndarray]) -> np.ndarray:
    """The runs of the pixels that are in any of `masks`."""
    runs = np.concatenate([np.empty((0, 2), np.int64), *masks])
    runs = runs[np.argsort(runs[:, 0])]
    runs[:, 1] = np.maximum.accumulate(runs[:, 1])
    runs[1:, 0] = np.maximum(runs[1:, 0], runs[:-1, 1])
    return tidy_runs(runs)


def runs_of_crop(crop: np.ndarray, left: int, top: int, height: int) -> np.ndarray:
    """The runs of a bool [h, w] array whose corner lies at `left`, `top` in an image of `height`."""
    x, y = np.nonzero(np.diff(crop.T.astype(bool), axis=1, prepend=False, append=False))
    return tidy_runs((x + left) * height + y + top)


def bounds_of_runs(runs: np.ndarray, height: int) -> tuple[int, int, int, int]:
    """Left, top, right and bottom of the smallest box around a mask. All are 0 for an empty mask."""
    if not len(runs):
        return 0, 0, 0, 0
    x, y = np.divmod(runs - (0, 1), height)
    spans_columns = (x[:, 0] != x[:, 1]).any()
    top, bottom = (0, height) if spans_columns else (int(y[:, 0].min()), int(y[:, 1].max()) + 1)
    return int(x[0, 0]), top, int(x[-1, 1]) + 1, bottom


def crop_of_runs(runs: np.ndarray, height: int) -> tuple[np.ndarray, int, int]:
    """The inverse of `runs_of_crop`: the smallest bool [h, w] array that holds a mask, and its left and top."""
    left, top, right, bottom = bounds_of_runs(runs, height)
    x, y = np.divmod(runs.ravel(), height)
    edges = np.concatenate([[0], (x - left) * (bottom - top) + y - top, [(right - left) * (bottom - top)]])
    # A run that ends on the image's last row has its end at the top of the next column.
    edges[1:-1][y < top] += top
    pixels = np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))
    return pixels.reshape(right - left, bottom - top).T, left, top


def area_of_runs(runs: np.ndarray) -> int:
    """How many pixels a mask has."""
    return int((runs[:, 1] - runs[:, 0]).sum())


def shared_area(first: np.ndarray, second: np.ndarray) -> int:
    """How many pixels are in both masks."""
    if not len(first) or not len(second):
        return 0
    lengths = np.repeat(second[:, 1] - second[:, 0], 2)
    lengths[::2] = 0
    pixels_before = np.interp(first, second.ravel(), lengths.cumsum())
    return round((pixels_before[:, 1] - pixels_before[:, 0]).sum())


def encode_rle(runs: np.ndarray, size: Size) -> str:
    """The `counts` of COCO's compressed RLE, for an image of `size`."""
    counts = np.diff(runs.ravel(), prepend=0, append=size[0] * size[1])
    counts = counts if counts[-1] else counts[:-1]
    counts[3:] = counts[3:] - counts[1:-2]
    last = np.searchsorted(_DIGIT_LIMITS, np.maximum(counts, ~counts), side="right")[:, None]
    places = np.arange(last.max() + 1)
    digits = ((counts[:, None] >> (_BITS * places)) & (_MORE - 1)) + _MORE * (places < last) + _FIRST_CHARACTER
    return digits[places <= last].astype(np.uint8).tobytes().decode()


def decode_rle(counts: str | bytes | Sequence[int], size: Size) -> np.ndarray:
    """The runs of COCO's RLE, whose `counts` may be compressed or a list.

    Raises:
        ValueError: The counts are not those of an image of `size`.
    """
    lengths = _read_counts(counts) if isinstance(counts, str | bytes) else np.array(counts, np.int64)
    if lengths.ndim != 1 or (lengths < 0).any() or lengths.sum() != size[0] * size[1]:
        raise ValueError(f"the RLE's counts do not add up to an image of width {size[1]} and height {size[0]}")
    return tidy_runs(lengths.cumsum()[: len(lengths) // 2 * 2])


def _read_counts(text: str | bytes) -> np.ndarray:
    digits = np.frombuffer(text.encode() if isinstance(text, str) else text, np.uint8).astype(np.int64)
    digits -= _FIRST_CHARACTER
    if not len(digits) or digits.min() < 0 or digits.max() >= 2 * _MORE or digits[-1] >= _MORE:
        raise ValueError("the counts are not COCO's compressed RLE")
    ends = np.flatnonzero(digits < _MORE)
    starts = np.append(0, ends[:-1] + 1)
    places = np.arange(len(digits)) - np.repeat(starts, ends - starts + 1)
    digits &= _MORE - 1
    digits[ends] -= _MORE * (digits[ends] >= _MORE // 2)  # the highest bit of a number's last digit is its sign
    counts = np.add.reduceat(digits << (_BITS * np.minimum(places, _MOST_DIGITS)), starts)
    counts[1::2], counts[2::2] = counts[1::2].cumsum(), counts[2::2].cumsum()
    return counts
