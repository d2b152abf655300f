"""The check of the wrapper that `--input frame` puts around a graph, against the host's own letterbox and mapping.

The graph inside has been checked already. Detections alone would prove nothing on an image without objects, so the
wrapper is run by itself, on generated images and made-up detections.
"""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.detections import Detections
from detbake.core.errors import StageError
from detbake.core.geometry import Placement
from detbake.core.metadata import Metadata
from detbake.core.settings import Size, format_size
from detbake.core.tensors import INPUT_NAME, Tensors, detection_layouts
from detbake.graph.artifact import to_onnx
from detbake.graph.frame import CANVAS, inner_name, with_frame
from detbake.graph.session import cpu_session, run_by_name
from detbake.images.letterbox import fit
from detbake.images.scenes import make_scene

FRAME_SIZES = ((720, 1280), (777, 431), (97, 150))
"""Reduced and enlarged, padded on each axis, and with an odd amount of padding."""
_MOST_LEVELS, _MEAN_LEVELS = 8, 0.5
"""Resizing in fixed point differs by one grey level, and OpenCV 4's warp, which steps by 1/32 px, by up to 8."""
_PIXELS = 0.05
_ROWS = 16


def add_checked_frame(exported: onnx.ModelProto, metadata: Metadata) -> tuple[onnx.ModelProto, Metadata]:
    """`with_frame`, and then `check_frame`."""
    exported, metadata = with_frame(exported, metadata)
    check_frame(exported, metadata)
    return exported, metadata


def check_frame(exported: onnx.ModelProto, metadata: Metadata) -> None:
    """Raise StageError unless the wrapper letterboxes, and maps detections back, as `Detector` does."""
    inner = _made_up_outputs(metadata)
    try:
        session = cpu_session(_wrapper_alone(exported))
    except Exception as error:  # onnxruntime's errors share no base class
        raise StageError("preprocess", f"the graph's letterbox cannot be run: {error!r}") from error
    given = {name: inner[name.removeprefix(inner_name(""))] for name in (i.name for i in session.get_inputs()[1:])}
    for seed, size in enumerate(FRAME_SIZES):
        image = make_scene(size, seed).pixels
        canvas, at = fit(image, metadata)
        seen = run_by_name(session, {INPUT_NAME: image[None], **given})
        _check_canvas(seen.pop(CANVAS)[0], canvas, size)
        _check_positions(seen, inner, at, metadata)


def _wrapper_alone(exported: onnx.ModelProto) -> bytes:
    """The wrapper for one image, with the canvas as an output and the outputs of NMS as inputs."""
    graph = gs.import_onnx(exported)
    tensors = graph.tensors()
    restored = [tensor for tensor in graph.outputs if inner_name(tensor.name) in tensors]
    cut = [tensors["num_dets"], *(tensors[inner_name(tensor.name)] for tensor in restored)]
    for tensor in cut:
        tensor.inputs.clear()
    graph.inputs, graph.outputs, graph.functions = [*graph.inputs, *cut], [tensors[CANVAS], *restored], []
    for tensor in (*graph.inputs, *graph.outputs):
        tensor.shape = [1, *tensor.shape[1:]]
    return to_onnx(graph).SerializeToString()


def _made_up_outputs(metadata: Metadata) -> Tensors:
    """Positions all over the canvas and beyond its edges."""
    rng, layouts = np.random.default_rng(0), detection_layouts(1, metadata.nms.max_det, metadata.fields)
    outputs = {name: np.zeros(shape, dtype) for name, (shape, dtype) in layouts.items()}
    outputs["num_dets"][:] = count = min(_ROWS, metadata.nms.max_det)
    for name in ("det_boxes", *(field.output_name for field in metadata.fields)):
        outputs[name][0, :count] = rng.uniform(0, 1.1 * max(metadata.size), outputs[name][0, :count].shape)
    return outputs


def _check_canvas(canvas: np.ndarray, expected: np.ndarray, size: Size) -> None:
    image = f"an image of {format_size(size)}"
    if canvas.shape != expected.shape:
        raise StageError("preprocess", f"the graph fits {image} into {canvas.shape[:2]}, not {expected.shape[:2]}")
    errors = np.abs(canvas - expected)
    if not (errors.max() <= _MOST_LEVELS and errors.mean() <= _MEAN_LEVELS):
        raise StageError("preprocess", f"the graph's letterbox of {image} is off by up to {errors.max():g} grey levels")


def _check_positions(seen: Tensors, inner: Tensors, at: Placement, metadata: Metadata) -> None:
    found = Detections.from_outputs(inner, 0, at, metadata)
    columns = {"det_boxes": found.boxes} | {field.output_name: column for field, column in found.columns.items()}
    for name, expected in columns.items():
        if not np.allclose(seen.get(name, inner[name])[0, : len(found)], expected, rtol=1e-4, atol=_PIXELS):
            raise StageError("preprocess", f"{name} is not in the pixels of an image of {format_size(at.original)}")
