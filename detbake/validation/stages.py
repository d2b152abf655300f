"""Finding the first stage of an artifact that diverges. Each is judged on what the one before really gave it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx

from detbake.core.errors import StageError
from detbake.core.metadata import Metadata
from detbake.core.spec import CANDIDATE_NAMES, INPUT_NAME
from detbake.export.check import check_decode, check_heads, check_nms, with_outputs
from detbake.images.prepare import as_input, letterbox, normalise
from detbake.images.reading import read_picture
from detbake.models.model import Model
from detbake.plugins.plugin_form import PLUGIN_NAME, plugin_fields
from detbake.plugins.session import cpu_session

_PIXEL_TOLERANCE = 1e-4
"""Of the input's range. Both sides are a subtraction and a multiplication in FP32."""


def check_preprocess(model: Model, metadata: Metadata) -> None:
    """What the metadata tells every runtime to do, against the checkpoint's own rule."""
    expected, recorded = asdict(model.preprocess), asdict(metadata.preprocess)
    if faults := [f"{k} {recorded[k]} where the model needs {v}" for k, v in expected.items() if recorded[k] != v]:
        raise StageError("preprocess", f"the metadata has {'; '.join(faults)}")


def check_graph(exported: onnx.ModelProto, model: Model, metadata: Metadata, photos: Sequence[Path]) -> None:
    """Raises StageError."""
    tensors = {name for node in exported.graph.node for name in node.output}
    names = [*model.decoder.head_names, *CANDIDATE_NAMES]
    if absent := [name for name in names if name not in tensors]:
        raise StageError("network", f"the graph has no tensor {absent[0]}; it is of another model, or was rewritten")
    entry = _network_input(exported)
    session = cpu_session(with_outputs(exported, [entry, *names]))
    decodes = []
    for photo in photos:
        canvas = letterbox(read_picture(photo), metadata.size, model.preprocess)[0][None]
        feed = {INPUT_NAME: as_input(canvas.repeat(metadata.batch or 1, axis=0), metadata)}
        given, *heads, boxes, scores = session.run([entry, *names], feed)
        heads, pixels = [head[-1:] for head in heads], normalise(canvas, model.preprocess)
        _check_pixels(given[-1:], pixels)
        try:
            check_heads(heads, model, pixels, metadata.precision)
        except StageError:
            _check_color_order(heads, canvas, model, metadata)
            raise
        decodes.append((heads, boxes[-1], scores[-1], model, canvas.shape[1:3]))
    for arguments in decodes:
        check_decode(*arguments)
    if metadata.nms_form != "none":
        _check_plugin(exported, metadata)
        check_nms(exported, boxes, scores, metadata)


def _network_input(exported: onnx.ModelProto) -> str:
    nodes = exported.graph.node
    inside = [node for node in nodes if node.name.startswith("network/")]
    outside = {name for node in nodes if not node.name.startswith("network/") for name in node.output}
    return next((name for node in inside for name in node.input if name in outside), INPUT_NAME)


def _check_pixels(given: np.ndarray, pixels: np.ndarray) -> None:
    slack = _PIXEL_TOLERANCE * max(1, np.abs(pixels).max())
    if given.shape == pixels.shape and not np.abs(given - pixels).max() <= slack:
        is_swapped = np.abs(given[:, ::-1] - pixels).max() <= slack
        ranges = " where PyTorch's has ".join(f"{side.min():.3g} to {side.max():.3g}" for side in (given, pixels))
        raise StageError(
            "preprocess", "red and blue are swapped" if is_swapped else f"the network's input has {ranges}"
        )


def _check_color_order(heads: list[np.ndarray], canvas: np.ndarray, model: Model, metadata: Metadata) -> None:
    """A swap inside the first convolution's weights shows only in what comes out."""
    other = replace(model.preprocess, color="bgr" if model.preprocess.color == "rgb" else "rgb")
    try:
        check_heads(
            heads, model, normalise(canvas, other), "fp16" if metadata.precision == "int8" else metadata.precision
        )
    except StageError:
        return
    raise StageError("preprocess", "red and blue are swapped: the heads are PyTorch's for the other colour order")


def _check_plugin(exported: onnx.ModelProto, metadata: Metadata) -> None:
    """TensorRT goes by the node's fields, which the function that onnxruntime runs does not read."""
    for node in (node for node in exported.graph.node if node.op_type == PLUGIN_NAME):
        fields = {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
        for name, value in plugin_fields(metadata.nms).items():
            if not isinstance(value, str) and not np.isclose(found := fields.get(name, np.nan), value):
                raise StageError("NMS", f"the plugin node has {name} {found:g}, and the metadata {value:g}")
