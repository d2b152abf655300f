"""Joining input, network, decode and NMS into the graph that users get."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.settings import INPUT_NAME, PIXELS, THRESHOLD_NAME
from detbake.export.passes.mish import vectorise_mish
from detbake.export.passes.sparse import compute_sparsely, sparse_units
from detbake.export.tracing import BATCH, HEIGHT, WIDTH, network_rule, trace_decode, trace_selection
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder
from detbake.models.heads.grid import GridDecoder
from detbake.models.model import Model
from detbake.plugins.attach import attach_nms


def assemble(network: gs.Graph, model: Model, metadata: Metadata) -> onnx.ModelProto:
    """`network` is not changed."""
    graph = gs.Graph(name=metadata.family, opset=network.opset)
    size = (HEIGHT, WIDTH) if metadata.dynamic_size else metadata.size
    dtype = np.dtype(metadata.input_dtype)
    graph.inputs = [images] = [gs.Variable(INPUT_NAME, dtype, metadata.input_shape(metadata.batch or BATCH, *size))]
    pixels = _normalise(Builder(graph, "input"), images, metadata) if metadata.input == "uint8" else images
    heads = _append(graph, network, "network", {PIXELS: pixels})
    for head in heads.values():
        head.shape = None
    if selects_by_score(model, metadata):
        candidates = _append_selection(graph, {PIXELS: pixels, **heads}, model, metadata)
    else:
        candidates = _append(graph, trace_decode(model, metadata), "decode", {PIXELS: pixels, **heads})
    graph.outputs = list(candidates.values())
    if metadata.target == "cpu":
        vectorise_mish(graph)
    attach_nms(graph, metadata.nms_form, metadata.nms, fixed_shapes=metadata.target != "cpu")
    return to_onnx(graph, metadata)


def selects_by_score(model: Model, metadata: Metadata) -> bool:
    """Whether the graph takes the cells that reach the threshold, in place of a fixed number of the best."""
    is_single = metadata.target == "cpu" and metadata.batch == 1
    return is_single and metadata.nms_form != "none" and isinstance(model.decoder, GridDecoder)


def _append_selection(
    graph: gs.Graph, tensors: dict[str, gs.Tensor], model: Model, metadata: Metadata
) -> dict[str, gs.Tensor]:
    decoder, (gating, decoding) = model.grid, trace_selection(model, metadata)
    kinds, names = len(decoder.map_kinds), decoder.head_names
    graph.outputs = [tensors[name] for name in names]
    units = sparse_units(graph, decoder)
    threshold = gs.Constant(THRESHOLD_NAME, np.array([metadata.nms.conf], np.float32))
    masks = _append(graph, gating, "gate", tensors | {THRESHOLD_NAME: threshold})
    ungated = [
        [tensors[n] for n in names[at : at + kinds] if n not in decoder.gate_heads]
        for at in range(0, len(names), kinds)
    ]
    levels = compute_sparsely(graph, units, list(masks.values()), ungated)
    for level, (heads, (positions, rows)) in enumerate(zip(ungated, levels, strict=True)):
        tensors[f"positions{level}"] = positions
        for head, values in zip(heads, rows, strict=True):
            tensors[head.name], values.name, head.name = values, head.name, f"{head.name}.map"
    return _append(graph, decoding, "decode", tensors)


def _normalise(b: Builder, images: gs.Tensor, metadata: Metadata) -> gs.Tensor:
    rule, planar = network_rule(metadata), {"perm": [0, 3, 1, 2]}
    if metadata.target == "cpu":
        x = b.cast(b.op("Transpose", images, **planar), np.float32)
    else:  # TensorRT accepts no other operator on uint8, so the cast comes first
        x = b.op("Transpose", b.cast(images, np.float32), **planar)
    if rule.color == "bgr":
        x = b.op("Gather", x, [2, 1, 0], axis=1)
    mean, std = (np.array(values).reshape(1, 3, 1, 1) for values in (rule.mean, rule.std))
    if mean.any():
        x = b.op("Sub", x, mean * rule.divisor)
    factor = 1 / (std * rule.divisor)
    if (factor == 1).all():
        return x
    return b.op("Mul", x, factor if np.ptp(factor) else factor[:, :1])  # one number multiplies faster


def _append(graph: gs.Graph, part: gs.Graph, scope: str, inputs: dict[str, gs.Tensor]) -> dict[str, gs.Tensor]:
    """Copy `part` into `graph` with its inner names under `scope`, and return its outputs."""
    part = part.copy()
    outputs = {tensor.name: tensor for tensor in part.outputs}
    for name, tensor in part.tensors().items():
        if name not in inputs and name not in outputs:
            tensor.name = f"{scope}/{name.lstrip('/')}"
            if isinstance(tensor, gs.Variable):  # runtimes infer these, and the traced names of axes would clash
                tensor.shape = tensor.dtype = None
    for node in part.nodes:
        node.name = f"{scope}/{node.name.lstrip('/')}"
        node.inputs = [inputs.get(tensor.name, tensor) for tensor in node.inputs]
    graph.nodes.extend(part.nodes)
    return outputs
