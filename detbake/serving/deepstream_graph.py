"""An artifact's graph, with the input that nvinfer feeds and the outputs that a parser of the DeepStream SDK reads."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata
from detbake.core.settings import REJECTED, format_size
from detbake.core.tensors import INPUT_NAME
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder
from detbake.plugins.pairs import counted_rows
from detbake.serving.deepstream_input import Content, adapt_input

log = logging.getLogger(__name__)

_MASK_SIDES = (112, 56, 28)
_MASK_BYTES = 32 << 20
"""For one frame, all of which nvinfer copies to the host. NVIDIA's own Mask R-CNN takes 27 MiB."""
_MOST_MASK_BYTES = 1 << 30
_ROTATED_PARSERS_WIDTH = 640
"""The parser of rotated boxes multiplies every position by the input's width over this."""

_Tensors = Mapping[str, gs.Tensor]
_Outputs = dict[str, tuple[gs.Tensor, tuple[int, ...]]]
"""By name and in order, each with its shape for one frame."""


@dataclass(frozen=True)
class Parser:
    """A function of the SDK's libnvds_infercustomparser.so, and what makes the outputs that it reads."""

    function: str
    has_masks: bool
    outputs: Callable[[Builder, _Tensors, Content, Metadata], _Outputs]


def choose_parser(metadata: Metadata) -> Parser:
    """The parser that carries the most of a model's results. A field that it cannot carry is named in a warning."""
    names = [field.name for field in metadata.fields]
    carried = next((name for name in _PARSERS if name in names), "boxes")
    if lost := [name for name in names if name != carried]:
        log.warning("DeepStream ships no parser for %s, so its objects will have %s only", ", ".join(lost), carried)
    return _PARSERS[carried]


def adapt_graph(model: onnx.ModelProto, metadata: Metadata, parser: Parser) -> onnx.ModelProto:
    """The graph for nvinfer and `parser`. It has no metadata, since it is no longer a file that `Detector` can run.

    Args:
        model: An artifact with NMS, whose input is uint8 or float.
        metadata: Its metadata.
        parser: From `choose_parser`.

    Raises:
        InputError: The parser would get this model's results wrong.
    """
    graph = gs.import_onnx(model)
    b, found = Builder(graph, "deepstream"), {tensor.name: tensor for tensor in graph.outputs}
    for tensor in (*graph.inputs, *graph.outputs):
        tensor.name = f"deepstream/{tensor.name}"
    batch = graph.inputs[0].shape[0]
    frames = gs.Variable(INPUT_NAME, np.float32, [batch, 3, *metadata.size])
    content = adapt_input(b, frames, graph.inputs[0], metadata)
    graph.inputs, graph.outputs = [frames], []
    for name, (tensor, shape) in parser.outputs(b, found, content, metadata).items():
        tensor.name, tensor.dtype, tensor.shape = name, tensor.dtype or np.dtype(np.float32), [batch, *shape]
        graph.outputs.append(tensor)
    return to_onnx(graph)


def _corners(b: Builder, boxes: gs.Tensor, content: Content, metadata: Metadata) -> tuple[gs.Tensor, gs.Tensor]:
    """Both corners [B, N, 2] as y and x, in a form that neither a parser nor nvinfer drops or shifts.

    They move a box that starts outside the frame without shortening it, and drop one that is flipped or empty. One
    parser aborts the process unless some coordinate is 2 or more.
    """
    last = np.array(metadata.size, np.float32) - 1
    first, second = (
        b.op("Min", b.op("Max", b.op("Gather", boxes, order, axis=2), content.low), content.high)
        for order in ([1, 0], [3, 2])
    )
    low = b.op("Min", b.op("Min", first, second), last - 1)
    high = b.op("Max", b.op("Max", first, second), b.op("Max", b.op("Add", low, 0.01), 2.0))
    return low, b.op("Min", high, last)


def _labels(b: Builder, found: _Tensors, metadata: Metadata) -> tuple[gs.Tensor, gs.Tensor]:
    """float32 classes and scores [B, N, 1], for a parser that takes no count. Unused rows are under any threshold."""
    is_used = counted_rows(b, found["num_dets"], metadata.nms.max_det)
    classes, scores = b.cast(found["det_classes"], np.float32), b.op("Where", is_used, found["det_scores"], REJECTED)
    return b.op("Unsqueeze", classes, [2]), b.op("Unsqueeze", scores, [2])


def _box_outputs(b: Builder, found: _Tensors, content: Content, metadata: Metadata) -> _Outputs:
    """Read by position. The SDK's parsers for YOLO would stop at 201 objects, and this one has no limit."""
    rows, corners = metadata.nms.max_det, _corners(b, found["det_boxes"], content, metadata)
    return {
        "num_dets": (b.cast(found["num_dets"], np.int32), (1,)),
        "det_boxes": (b.op("Concat", *corners, axis=2), (rows, 4)),
        "det_scores": (b.op("Identity", found["det_scores"]), (rows,)),
        "det_classes": (b.cast(found["det_classes"], np.float32), (rows,)),
    }


def _mask_outputs(b: Builder, found: _Tensors, content: Content, metadata: Metadata) -> _Outputs:
    """Each mask is a square of probabilities that spans its box. The parser wants a copy of it for every class."""
    field = next(field for field in metadata.fields if field.name == "masks")
    (prototypes,), rows, classes = field.maps, metadata.nms.max_det, len(metadata.class_names)
    side, grid = _mask_side(rows, classes), [extent // prototypes.stride for extent in metadata.size]
    low, high = _corners(b, found["det_boxes"], content, metadata)
    flat = b.op("MatMul", found[field.output_name], b.op("Reshape", found[prototypes.name], [0, 0, -1]))
    shares, weights = (np.arange(side, dtype=np.float32) + 0.5) / side, []
    for axis, cells in enumerate(grid):
        start, stop = (b.columns(corner, axis, axis + 1) for corner in (low, high))
        pixels = b.op("Add", start, b.op("Mul", b.op("Sub", stop, start), shares))
        places = b.op("Clip", b.op("Sub", b.op("Div", pixels, float(prototypes.stride)), 0.5), 0.0, cells - 1.0)
        distances = b.op("Abs", b.op("Sub", b.op("Unsqueeze", places, [3]), np.arange(cells, dtype=np.float32)))
        weights.append(b.op("Relu", b.op("Sub", 1.0, distances)))  # bilinear, [B, N, side, cells]
    logits = b.op("MatMul", weights[0], b.op("Reshape", flat, [0, 0, *grid]))
    masks = b.op("Sigmoid", b.op("MatMul", logits, b.op("Transpose", weights[1], perm=[0, 1, 3, 2])))
    planes = b.op("Expand", b.op("Unsqueeze", masks, [2]), [1, 1, classes, 1, 1])
    return {
        "generate_detections": (b.op("Concat", low, high, *_labels(b, found, metadata), axis=2), (rows, 6)),
        "mask_fcn_logits/BiasAdd": (planes, (rows, classes, side, side)),
    }


def _mask_side(rows: int, classes: int) -> int:
    side = next((side for side in _MASK_SIDES if 4 * rows * classes * side**2 <= _MASK_BYTES), _MASK_SIDES[-1])
    if (size := 4 * rows * classes * side**2) > _MASK_BYTES:
        problem = (
            f"DeepStream's parser needs a mask for each of {classes} classes and {rows} detections, which is "
            f"{size / 2**20:,.0f} MiB for every frame; export with a lower --max-det"
        )
        if size > _MOST_MASK_BYTES:
            raise InputError(problem)
        log.warning("%s for more speed", problem)
    log.info("Each mask has %d x %d values, stretched over its box", side, side)
    return side


def _rotated_outputs(b: Builder, found: _Tensors, content: Content, metadata: Metadata) -> _Outputs:
    """The parser's layout of rows. Its other layout runs an NMS of upright boxes, which drops neighbours."""
    height, width = metadata.size
    if height > width:
        raise InputError(
            f"DeepStream's parser of rotated boxes clips y to the input's width, so it cannot take "
            f"{format_size(metadata.size)}; export with a --size that is at least as wide as it is high"
        )
    if metadata.preprocess.placement == "stretch":
        raise InputError(
            "this model stretches its images, and nvinfer would map its rotated boxes back with the wrong angles; "
            "use Detector, or `package --triton`"
        )
    boxes = found["det_rotated_boxes"]
    sizes, angles = b.columns(boxes, 2, 4), b.columns(boxes, 4, 5)
    # nvinfer crops a box to the frame as if it were upright, so it gets the description that is nearest to upright.
    quarters = b.op("Round", b.op("Div", angles, math.pi / 2))
    is_even = b.op("Equal", b.op("Mul", b.op("Floor", b.op("Mul", quarters, 0.5)), 2.0), quarters)
    sizes = b.op("Where", is_even, sizes, b.op("Gather", sizes, [1, 0], axis=2))
    angles = b.op("Sub", angles, b.op("Mul", quarters, math.pi / 2))
    positions = b.op("Mul", b.op("Concat", b.columns(boxes, 0, 2), sizes, axis=2), _ROTATED_PARSERS_WIDTH / width)
    classes, scores = _labels(b, found, metadata)
    table = b.op("Unsqueeze", b.op("Concat", positions, scores, angles, classes, axis=2), [1])
    return {"detections": (table, (1, metadata.nms.max_det, 7))}


_PARSERS = {
    "rotated_boxes": Parser("NvDsInferParseCustomYoloV11OBB", False, _rotated_outputs),
    "masks": Parser("NvDsInferParseCustomMrcnnTLTV2", True, _mask_outputs),
    "boxes": Parser("NvDsInferParseCustomEfficientDetTAO", False, _box_outputs),
}
