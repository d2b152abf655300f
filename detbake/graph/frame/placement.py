"""`core.geometry.place` as nodes of a graph, for an image whose size is known only when the graph runs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.settings import MAX_SIDE, Size
from detbake.graph.builder import Builder

_PAST_HALF_A_STEP = 1.000001
"""An error of exactly half a float64 step is rounded away."""


@dataclass(frozen=True)
class FramePlacement:
    """Where the image lies in the network's input. Each tensor is float32 [2], for y and x, unless it says more."""

    original: gs.Tensor
    resized: gs.Tensor
    corner: gs.Tensor
    gain: gs.Tensor
    shift: gs.Tensor
    sides: gs.Tensor
    """int64: `original` in whole numbers."""
    resized_sides: Any
    """int64: `resized` in whole numbers."""
    canvas: gs.Tensor | None
    """int64: the size of the network's input, where minimal padding makes that vary."""


def place_frame(b: Builder, frames: gs.Tensor, metadata: Metadata) -> FramePlacement:
    """The placement of uint8 `frames` [B, h, w, 3] by the artifact's rule."""
    rule, sides = metadata.preprocess, b.op("Shape", frames, start=1, end=3)
    canvas: Any = np.array(metadata.size, np.int64)
    axis = _limiting_axis(b, sides, canvas, [0])
    whole = canvas if rule.placement == "stretch" else _fitted(b, sides, canvas, axis, metadata)
    if metadata.minimal_padding:
        canvas = b.op(
            "Mul", b.op("Div", b.op("Add", whole, [metadata.stride - 1]), [metadata.stride]), [metadata.stride]
        )
        whole = _fitted(b, sides, canvas, _limiting_axis(b, sides, canvas, axis), metadata)
    original, resized, room = (_as_float(b, pair) for pair in (sides, whole, canvas))
    share = [0.5 if rule.placement == "center" else 0.0]
    margin = b.op("Mul", b.op("Sub", room, resized), share)
    corner, gain = b.op("Floor", margin), b.op("Div", resized, original)
    shift = margin if rule.restore == "centered" else corner
    if rule.restore == "nominal" and rule.placement != "stretch":
        gain = b.op("Expand", b.op("ReduceMin", b.op("Div", room, original), [0]), [2])
        shift = b.op("Mul", b.op("Sub", room, b.op("Mul", original, gain)), share)
    return FramePlacement(
        original, resized, corner, gain, shift, sides, whole, canvas if metadata.minimal_padding else None
    )


def _as_float(b: Builder, pair: Any) -> gs.Tensor:
    return b.cast(pair, np.float32) if isinstance(pair, gs.Tensor) else b.op("Identity", pair.astype(np.float32))


def _limiting_axis(b: Builder, sides: gs.Tensor, canvas: Any, on_a_tie: Any) -> gs.Tensor:
    """int64 [1]: 0 if the image's height decides its scale, and 1 if its width does."""
    crossed = b.op("Mul", canvas, b.op("Gather", sides, [1, 0]))
    by_height, by_width = (b.op("Gather", crossed, [axis]) for axis in (0, 1))
    return b.cast(b.op("Greater", b.op("Add", by_height, on_a_tie), by_width), np.int64)


def _fitted(b: Builder, sides: gs.Tensor, canvas: Any, axis: gs.Tensor, metadata: Metadata) -> gs.Tensor:
    """int64 [2]: the scaled sides. The scale is kept as a fraction, since float32 would round some sides wrongly."""
    rounding = metadata.preprocess.rounding
    numerator, denominator = b.op("Gather", canvas, axis), b.op("Gather", sides, axis)
    doubled = b.op("Mul", b.op("Mul", sides, numerator), [2])
    halves = b.op("Div", doubled, denominator)
    if rounding != "integer":
        is_exact = b.op("Equal", b.op("Mul", halves, denominator), doubled)
        error = _float64_error(b, halves, axis, numerator, denominator, metadata.size)
        falls_short = b.op("Less", error, [-_PAST_HALF_A_STEP])
        if rounding == "nearest":  # a true tie goes to the even side
            is_even_below = b.op("Equal", b.op("Sub", halves, b.op("Mul", b.op("Div", halves, [4]), [4])), [1])
            falls_short = b.op("Or", falls_short, b.op("And", is_even_below, b.op("Less", error, [_PAST_HALF_A_STEP])))
        halves = b.op("Sub", halves, b.cast(b.op("And", is_exact, falls_short), np.int64))
    return b.op("Max", b.op("Div", b.op("Add", halves, [int(rounding == "nearest")]), [2]), [1])


def _float64_error(
    b: Builder, halves: gs.Tensor, axis: gs.Tensor, numerator: gs.Tensor, denominator: gs.Tensor, size: Size
) -> gs.Tensor:
    """float32 [2]: how far float64's `side * scale` is from its true value of `halves` / 2, in half steps of float64.

    The families compute that product in float64, which TensorRT lacks. Its error decides the rounding of some
    sizes: YOLOX scales a side of 720 to 415, and not to 416. So the error of each scale is looked up.
    Where minimal padding changes the scale a second time there is no entry, and a side may differ by a pixel.
    """
    errors = np.zeros((2, MAX_SIDE + 2), np.float32)
    for row, fitted in zip(errors, size, strict=True):
        ratios = enumerate(((fitted / side).as_integer_ratio() for side in range(1, MAX_SIDE + 1)), 1)
        row[1:-1] = [(top * side - fitted * bottom) * 2**53 / (fitted * bottom) for side, (top, bottom) in ratios]
    mantissas = 2 * np.frexp(np.arange(2 * max(size) + 1))[0]
    mantissas[mantissas == 1] = 2  # below a power of two, the steps are half as long
    place = b.op("Add", b.op("Mul", axis, [errors.shape[1]]), b.op("Min", denominator, [MAX_SIDE + 1]))
    is_listed = b.op("Equal", numerator, b.op("Gather", np.array(size, np.int64), axis))
    error = b.op("Gather", errors.ravel(), b.op("Mul", place, b.cast(is_listed, np.int64)))
    return b.op("Mul", error, b.op("Gather", mantissas, halves))
