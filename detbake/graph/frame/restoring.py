"""`Detections.from_outputs` as nodes of a graph: from network-input pixels to the image's own."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.graph.builder import Builder
from detbake.graph.frame.placement import FramePlacement

RESTORED_KINDS = ("values", "keypoints", "rotated_boxes")
"""The kinds of field that a graph can give in the image's own pixels. Plain values need no change."""


@dataclass(frozen=True)
class _Mapping:
    """Each tensor is float32 [2], for x and y."""

    b: Builder
    gain: gs.Tensor
    shift: gs.Tensor
    extent: gs.Tensor

    def to_original(self, points: gs.Tensor) -> gs.Tensor:
        return self.b.op("Div", self.b.op("Sub", points, self.shift), self.gain)

    def clip(self, points: gs.Tensor) -> gs.Tensor:
        return self.b.op("Min", self.b.op("Relu", points), self.extent)


def restore_outputs(
    b: Builder, outputs: Mapping[str, gs.Tensor], at: FramePlacement, metadata: Metadata
) -> dict[str, gs.Tensor]:
    """Those of the `outputs` of NMS that hold positions, in pixels of the image. Unused rows stay zero."""
    mapping = _Mapping(b, *(b.op("Gather", pair, [1, 0]) for pair in (at.gain, at.shift, at.original)))
    corners = [mapping.to_original(b.columns(outputs["det_boxes"], start, start + 2)) for start in (0, 2)]
    rows = np.arange(metadata.nms.max_det, dtype=np.int32)[None]
    is_used = b.op("Unsqueeze", b.op("Less", rows, outputs["num_dets"]), [2])
    restored = {}
    for field in metadata.fields:
        values = outputs[field.output_name]
        if field.kind == "keypoints":
            points = mapping.clip(mapping.to_original(b.columns(values, 0, 2)))
            values = b.op("Concat", points, b.columns(values, 2, 3), axis=3)
            restored[field.output_name] = b.op("Where", b.op("Unsqueeze", is_used, [3]), values, 0.0)
        elif field.kind == "rotated_boxes":
            values = _restore_rotated(b, values, mapping)
            restored[field.output_name], corners = b.op("Where", is_used, values, 0.0), _corners_around(b, values)
    boxes = b.op("Concat", *map(mapping.clip, corners), axis=2)
    # The zeros come from the inner boxes, so that those stay in the graph even where rotated boxes replace them.
    return {"det_boxes": b.op("Where", is_used, boxes, outputs["det_boxes"]), **restored}


def _restore_rotated(b: Builder, boxes: gs.Tensor, mapping: _Mapping) -> gs.Tensor:
    """As `RotatedBoxKind.restore`, for [B, N, 5]: the result keeps the centre, the area and the longer side."""
    sizes, angles = b.columns(boxes, 2, 4), b.columns(boxes, 4, 5)
    cos, sin = b.op("Cos", angles), b.op("Sin", angles)
    # The last axis of these is the box's width and height.
    x, y = b.op("Concat", cos, b.op("Neg", sin), axis=2), b.op("Concat", sin, cos, axis=2)
    gain_x, gain_y = (b.op("Gather", mapping.gain, axis) for axis in (0, 1))
    new_x, new_y = b.op("Div", x, gain_x), b.op("Div", y, gain_y)
    scales = b.op("Sqrt", b.op("Add", b.op("Mul", new_x, new_x), b.op("Mul", new_y, new_y)))
    cross = b.op("Sub", b.op("Mul", x, new_y), b.op("Mul", y, new_x))
    turns = b.op("Atan", b.op("Div", cross, b.op("Add", b.op("Mul", x, new_x), b.op("Mul", y, new_y))))
    lengths = b.op("Mul", sizes, scales)
    is_wide = b.op("GreaterOrEqual", b.columns(lengths, 0, 1), b.columns(lengths, 1, 2))
    scale, turn = (b.op("Where", is_wide, b.columns(pair, 0, 1), b.columns(pair, 1, 2)) for pair in (scales, turns))
    other = b.op("Div", 1.0, b.op("Mul", b.op("Mul", gain_x, gain_y), scale))
    scales = b.op("Where", is_wide, b.op("Concat", scale, other, axis=2), b.op("Concat", other, scale, axis=2))
    centres = mapping.to_original(b.columns(boxes, 0, 2))
    return b.op("Concat", centres, b.op("Mul", sizes, scales), b.op("Add", angles, turn), axis=2)


def _corners_around(b: Builder, boxes: gs.Tensor) -> list[gs.Tensor]:
    """The two corners [B, N, 2] of the upright box around each rotated one."""
    centres, sizes, angles = b.columns(boxes, 0, 2), b.columns(boxes, 2, 4), b.columns(boxes, 4, 5)
    along = b.op("Abs", b.op("Mul", sizes, b.op("Cos", angles)))
    across = b.op("Abs", b.op("Mul", b.op("Gather", sizes, [1, 0], axis=2), b.op("Sin", angles)))
    reach = b.op("Mul", b.op("Add", along, across), 0.5)
    return [b.op("Sub", centres, reach), b.op("Add", centres, reach)]
