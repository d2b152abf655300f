"""`--input frame`: a wrapper that makes a finished artifact take images of any size and answer in their own pixels.

On an image that is letterboxed already, the wrapper changes nothing. So detbake's own runners treat such a file as any
other, and only code that rewrites or inspects the graph has to take the wrapper off.
"""

from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder
from detbake.graph.frame.placement import place_frame
from detbake.graph.frame.resampling import letterbox_frame
from detbake.graph.frame.restoring import RESTORED_KINDS, restore_outputs

SCOPE = "frame"
CANVAS = f"{SCOPE}/canvas"
"""float32 [B, H, W, 3]: the letterboxed image, in whole grey levels."""


def inner_name(output: str) -> str:
    """The name, inside the wrapper, of an output's value in network-input pixels."""
    return f"{SCOPE}/{output}"


def require_frame_support(metadata: Metadata) -> None:
    """Raise InputError, with the reason, if the artifact that `metadata` describes cannot take the wrapper."""
    if metadata.nms_form == "none":
        raise InputError("--input frame maps final detections back to the image, so it needs NMS; leave out --nms none")
    if metadata.dynamic_size and not metadata.minimal_padding:
        raise InputError("--input frame fits every image into one --size; leave out --dynamic-size")
    for field in metadata.fields:
        if field.kind not in RESTORED_KINDS:
            raise InputError(
                f"--input frame cannot give {field.name} in the image's own pixels: that would be an output of "
                f"{metadata.nms.max_det} whole images for each frame. Leave out --input frame, and use Detector, "
                "`package --triton` or `package --deepstream`"
            )


def with_frame(model: onnx.ModelProto, metadata: Metadata) -> tuple[onnx.ModelProto, Metadata]:
    """Wrap an artifact whose input is uint8.

    Raises:
        InputError: As `require_frame_support`.
    """
    require_frame_support(metadata)
    graph = gs.import_onnx(model)
    b, canvas = Builder(graph, SCOPE), graph.inputs[0]
    frames = gs.Variable(INPUT_NAME, np.uint8, [canvas.shape[0], "frame_height", "frame_width", 3])
    at = place_frame(b, frames, metadata)
    canvas.name, canvas.dtype = CANVAS, np.dtype(np.float32)
    b.node("Round", [letterbox_frame(b, frames, at, metadata)], 0, {}).outputs = [canvas]
    graph.inputs = [frames]

    outputs = {tensor.name: tensor for tensor in graph.outputs}
    for name, restored in restore_outputs(b, outputs, at, metadata).items():
        inner, outputs[name] = outputs[name], restored
        inner.name = inner_name(name)
        restored.name, restored.dtype, restored.shape = name, inner.dtype, inner.shape
    graph.outputs = list(outputs.values())
    wrapped = replace(metadata, input="frame")
    return to_onnx(graph, wrapped), wrapped


def without_frame(model: onnx.ModelProto, metadata: Metadata) -> tuple[onnx.ModelProto, Metadata]:
    """The inverse of `with_frame`. Any other artifact is returned as it is.

    Raises:
        InputError: The graph was changed after its export.
    """
    if metadata.input != "frame":
        return model, metadata
    graph = gs.import_onnx(model)
    tensors = graph.tensors()
    if (canvas := tensors.get(CANVAS)) is None or not canvas.shape:
        raise InputError(f"the graph has no shaped tensor {CANVAS!r}; it was changed after export, so export again")
    canvas.inputs.clear()
    graph.inputs, names = [canvas], [tensor.name for tensor in graph.outputs]
    graph.outputs = [tensors.get(inner_name(name), tensors[name]) for name in names]
    graph.cleanup()  # first, since it goes by name
    canvas.name, canvas.dtype = INPUT_NAME, np.dtype(np.uint8)
    for tensor, name in zip(graph.outputs, names, strict=True):
        tensor.name = name
    plain = replace(metadata, input="uint8")
    return to_onnx(graph, plain), plain
