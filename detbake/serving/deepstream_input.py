"""From what nvinfer feeds, float32 RGB planes from 0 to 255 with black padding, to an artifact's own input."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.graph.builder import Builder


@dataclass(frozen=True)
class Content:
    """The part of the input that is not padding. Each corner is float32 [B, 1, 2], as y and x."""

    low: gs.Tensor | np.ndarray
    high: gs.Tensor | np.ndarray


def adapt_input(b: Builder, frames: gs.Tensor, inner: gs.Variable, metadata: Metadata) -> Content:
    """Compute the artifact's input `inner` from nvinfer's `frames` [B, 3, H, W], with the family's own padding."""
    rule, x = metadata.preprocess, frames
    content = Content(np.zeros((1, 1, 2), np.float32), np.array([[metadata.size]], np.float32))
    if rule.placement != "stretch":
        content = _find_content(b, frames, metadata)
        x = _repaint_padding(b, frames, content, metadata) if any(rule.pad) else frames
    if metadata.input == "float":
        mean, std = (np.array(values).reshape(1, 3, 1, 1) * rule.divisor for values in (rule.mean, rule.std))
        x = b.op("Gather", x, [2, 1, 0], axis=1) if rule.color == "bgr" else x
        node = b.node("Div", (b.op("Sub", x, mean), std), 0, {})
    else:  # it cancels the artifact's own transposition
        node = b.node("Transpose", [x], 0, {"perm": [0, 2, 3, 1]})
    node.outputs, inner.dtype, inner.shape = [inner], np.dtype(np.float32), None
    return content


def _find_content(b: Builder, frames: gs.Tensor, metadata: Metadata) -> Content:
    """The graph is not told the frame's size, so padding is the wholly black lines where nvinfer would put it.

    nvinfer pads one axis only. Black lines on both belong to the image, and then nothing is taken for padding.
    """
    brightest = b.op("ReduceMax", frames, [1], keepdims=0)
    befores: list[gs.Tensor] = []
    afters: list[gs.Tensor] = []
    for axis, side in enumerate(metadata.size):
        is_lit = b.op("Greater", b.op("ReduceMax", brightest, [2 - axis], keepdims=0), 0.0)
        lines = np.arange(side, dtype=np.float32)[None]
        for margins, distances in ((befores, lines), (afters, side - 1 - lines)):
            margins.append(b.op("ReduceMin", b.op("Where", is_lit, distances, float(side)), [1]))
    before, after = (b.op("Unsqueeze", b.op("Concat", *margins, axis=1), [1]) for margins in (befores, afters))
    if metadata.preprocess.placement == "center":  # the odd line is below or to the right
        before = b.op("Min", before, after)
        after = b.op("Min", after, b.op("Add", before, 1.0))
    else:
        before = b.op("Mul", before, 0.0)
    is_padding = b.op("Equal", b.op("ReduceMin", after, [2]), 0.0)
    before, after = (b.op("Where", is_padding, margin, 0.0) for margin in (before, after))
    return Content(before, b.op("Sub", np.array([[metadata.size]], np.float32), after))


def _repaint_padding(b: Builder, frames: gs.Tensor, content: Content, metadata: Metadata) -> gs.Tensor:
    insides = []
    for axis, side in enumerate(metadata.size):
        low, high = (b.op("Gather", corner, [axis], axis=2) for corner in (content.low, content.high))
        lines = np.arange(side, dtype=np.float32)[None, None]
        is_inside = b.op("And", b.op("GreaterOrEqual", lines, low), b.op("Less", lines, high))
        insides.append(b.op("Unsqueeze", is_inside, [3 - axis]))
    padding = np.array(metadata.preprocess.pad, np.float32).reshape(1, 3, 1, 1)
    return b.op("Where", b.op("And", *insides), frames, padding)
