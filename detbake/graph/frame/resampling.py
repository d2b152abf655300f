"""`images.letterbox.letterbox` as nodes of a graph.

Each pixel is a weighted sum of gathered rows, and then of gathered columns. ONNX's Resize cannot serve: TensorRT
refuses its antialiasing, and it knows no warp.
"""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.graph.builder import Builder
from detbake.graph.frame.placement import FramePlacement

_CUBIC = -0.75
"""OpenCV's parameter of the cubic kernel."""


def letterbox_frame(b: Builder, frames: gs.Tensor, at: FramePlacement, metadata: Metadata) -> gs.Tensor:
    """Scale and pad uint8 RGB [B, h, w, 3] to float32 RGB [B, H, W, 3], from 0 to 255 and not yet rounded."""
    # TensorRT accepts no other operator on uint8. Elsewhere, only the rows that are read need converting.
    x = b.cast(frames, np.float32) if metadata.traits.builds_engines else frames
    coverages = []
    # Each pass works on axis 1, where whole lines are contiguous.
    for axis, order in enumerate(([0, 2, 3, 1], [0, 3, 1, 2])):
        indices, weights = _taps(b, at, axis, metadata)
        lines = b.cast(b.op("Gather", x, indices, axis=1), np.float32)
        weighted = b.op("Mul", lines, b.op("Unsqueeze", weights, [0, 3, 4]))
        x = b.op("Transpose", b.op("ReduceSum", weighted, [1], keepdims=0), perm=order)
        coverages.append(b.op("Unsqueeze", b.op("ReduceSum", weights, [0]), [2 - axis, 3]))
    padding = np.array(metadata.preprocess.pad, np.float32).reshape(1, 1, 1, 3)
    x = b.op("Add", x, b.op("Mul", b.op("Sub", 1.0, b.op("Mul", *coverages)), padding))
    return b.op("Clip", x, 0.0, 255.0) if metadata.preprocess.interpolation == "cubic" else x


def _taps(b: Builder, at: FramePlacement, axis: int, metadata: Metadata) -> tuple[gs.Tensor, gs.Tensor]:
    """int32 and float32 [taps, side]: the lines of the image that each line of the canvas reads, and their weights.

    The weights of a line of padding are zero.
    """
    kind = metadata.preprocess.interpolation
    original, resized, corner, gain, shift = (
        b.op("Gather", pair, axis) for pair in (at.original, at.resized, at.corner, at.gain, at.shift)
    )
    lines = b.op("Identity", np.arange(metadata.size[axis], dtype=np.float32)[None])
    if at.canvas is not None:
        lines = b.op("Slice", lines, [0], b.op("Gather", at.canvas, [axis]), [1])
    inner, last, step = b.op("Sub", lines, corner), b.op("Sub", original, 1.0), b.op("Div", original, resized)
    if kind == "warp":
        centres = b.op("Div", b.op("Sub", lines, shift), gain)
    elif kind == "corners":
        centres = b.op("Mul", inner, b.op("Div", last, b.op("Max", b.op("Sub", resized, 1.0), 1.0)))
    else:
        centres = b.op("Sub", b.op("Mul", b.op("Add", inner, 0.5), step), 0.5)

    sources = b.op("Add", b.op("Floor", centres), _offsets(b, at, axis, kind))
    distances = b.op("Abs", b.op("Sub", sources, centres))
    if kind == "antialiased":
        distances = b.op("Div", distances, b.op("Max", step, 1.0))
    weights = _cubic(b, distances) if kind == "cubic" else b.op("Relu", b.op("Sub", 1.0, distances))
    nearest = b.op("Min", b.op("Max", sources, 0.0), last)
    if kind in ("warp", "antialiased"):  # the others repeat the image's border
        weights = b.op("Where", b.op("Equal", nearest, sources), weights, 0.0)
    if kind == "antialiased":
        weights = b.op("Div", weights, b.op("Max", b.op("ReduceSum", weights, [0]), 1e-6))
    if kind != "warp":
        is_inside = b.op("And", b.op("Greater", inner, -0.5), b.op("Less", inner, resized))
        weights = b.op("Where", is_inside, weights, 0.0)
    return b.cast(nearest, np.int32), weights


def _offsets(b: Builder, at: FramePlacement, axis: int, kind: str) -> gs.Tensor | np.ndarray:
    """float32 [taps, 1]: from the line before a centre to each line that the kernel reaches."""
    if kind != "antialiased":
        return np.array([-1, 0, 1, 2] if kind == "cubic" else [0, 1], np.float32)[:, None]
    reach = b.op("Gather", b.op("Add", b.op("Div", b.op("Sub", at.sides, [1]), at.resized_sides), [1]), axis)
    offsets = b.op("Range", b.op("Sub", 1, reach), b.op("Add", reach, 1), 1)
    return b.op("Unsqueeze", b.cast(offsets, np.float32), [1])


def _cubic(b: Builder, distances: gs.Tensor) -> gs.Tensor:
    def polynomial(first: float, *coefficients: float) -> gs.Tensor:
        value: gs.Tensor | float = first
        for coefficient in coefficients:
            value = b.op("Add", b.op("Mul", value, distances), coefficient)
        return value

    near = polynomial(_CUBIC + 2, -_CUBIC - 3, 0.0, 1.0)
    far = polynomial(_CUBIC, -5 * _CUBIC, 8 * _CUBIC, -4 * _CUBIC)
    return b.op("Where", b.op("Less", distances, 1.0), near, far)
