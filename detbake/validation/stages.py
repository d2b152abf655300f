"""Finding the first stage of an artifact that diverges. Each is judged on what the one before really gave it."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import onnx

from detbake.core.errors import StageError
from detbake.core.metadata import Metadata
from detbake.core.tensors import THRESHOLD_NAME
from detbake.export.checks.frame import check_frame
from detbake.export.checks.probe import Probe
from detbake.export.checks.stages import check_candidates, check_heads, check_nms
from detbake.export.targets import target_named
from detbake.graph.batching import without_loop
from detbake.graph.frame import without_frame
from detbake.images.letterbox import fit, normalise
from detbake.images.reading import read_image
from detbake.models.model import Model
from detbake.plugins.plugin_form import PLUGIN_NAME, RANK_THRESHOLD, plugin_fields

_PIXEL_TOLERANCE = 1e-4
"""Of the input's range. Both sides are a subtraction and a multiplication in FP32."""


def check_preprocess(model: Model, metadata: Metadata) -> None:
    """What the metadata tells every runtime to do, against the checkpoint's own rule."""
    expected, recorded = asdict(model.preprocess), asdict(metadata.preprocess)
    if faults := [f"{k} {recorded[k]} where the model needs {v}" for k, v in expected.items() if recorded[k] != v]:
        raise StageError("preprocess", f"the metadata has {'; '.join(faults)}")


def check_graph(exported: onnx.ModelProto, model: Model, metadata: Metadata, images: Sequence[Path]) -> None:
    """Raises StageError. The metadata must have passed `check_preprocess`."""
    exported, metadata = without_loop(exported, metadata)
    if metadata.input == "frame":
        check_frame(exported, metadata)
        exported, metadata = without_frame(exported, metadata)
    probe, runs = Probe(exported, model, metadata), []
    for image in images:
        canvas = fit(read_image(image), metadata)[0][None]
        runs.append(seen := probe.run(canvas.repeat(metadata.batch or 1, axis=0)))
        _check_pixels(seen.pixels[-1:], normalise(canvas, target_named(metadata.target).network_input(metadata)))
        heads = [head[-1:] for head in seen.heads]
        try:
            check_heads(heads, model, normalise(canvas, model.preprocess), metadata.precision, seen.selections)
        except StageError:
            _check_color_order(heads, canvas, model, metadata)
            raise
    for seen in runs:
        check_candidates(probe, seen)
    if metadata.nms_form != "none":
        _check_plugin(exported, metadata)
        check_nms(exported, seen.candidates, metadata)
        _check_gate(exported, metadata)


def _check_gate(exported: onnx.ModelProto, metadata: Metadata) -> None:
    for tensor in (tensor for tensor in exported.graph.initializer if tensor.name == THRESHOLD_NAME):
        if (threshold := onnx.numpy_helper.to_array(tensor).item()) > np.float32(metadata.nms.conf):
            raise StageError("decode", f"cells must score {threshold:g}, and the metadata says {metadata.nms.conf:g}")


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
    settings = replace(metadata.nms, conf=RANK_THRESHOLD) if metadata.fields else metadata.nms
    for node in (node for node in exported.graph.node if node.op_type == PLUGIN_NAME):
        fields = {field.name: onnx.helper.get_attribute_value(field) for field in node.attribute}
        for name, value in plugin_fields(settings).items():
            if not isinstance(value, str) and not np.isclose(found := fields.get(name, np.nan), value):
                raise StageError("NMS", f"the plugin node has {name} {found:g}, and the metadata {value:g}")
