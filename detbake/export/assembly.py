"""Joining input, network, decode and NMS into the graph that users get."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME, PIXELS, THRESHOLD_NAME, map_layouts
from detbake.export.passes import rewrite
from detbake.export.passes.sparse import compute_sparsely, sparse_units
from detbake.export.targets import target_named
from detbake.export.tracing import BATCH, HEIGHT, WIDTH, trace_decode, trace_selection
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder
from detbake.models.model import Model
from detbake.plugins.attach import attach_nms


def assemble(network: gs.Graph, model: Model, metadata: Metadata) -> onnx.ModelProto:
    """`network` is not changed."""
    graph, target = gs.Graph(name=metadata.family, opset=network.opset), target_named(metadata.target)
    size = (HEIGHT, WIDTH) if metadata.dynamic_size else metadata.size
    dtype = np.dtype(metadata.input_dtype)
    graph.inputs = [images] = [gs.Variable(INPUT_NAME, dtype, metadata.input_shape(metadata.batch or BATCH, *size))]
    pixels = _normalise(Builder(graph, "input"), images, metadata) if metadata.input == "uint8" else images
    heads = _append(graph, network, "network", {PIXELS: pixels})
    for head in heads.values():
        head.shape = None
    if target.selects_by_score(model, metadata):
        candidates = _append_selection(graph, {PIXELS: pixels, **heads}, model, metadata)
    else:
        candidates = _append(graph, trace_decode(model, metadata), "decode", {PIXELS: pixels, **heads})
    maps = map_layouts(metadata.batch or BATCH, None if metadata.dynamic_size else metadata.size, metadata.fields)
    for name, (shape, _) in maps.items():
        heads[name].shape = [f"{name}_{axis}" if extent == -1 else extent for axis, extent in enumerate(shape)]
    graph.outputs = [*candidates.values(), *(heads[name] for name in maps)]
    rewrite(graph, target.final_passes())
    attach_nms(graph, metadata.nms_form, metadata.nms, metadata.fields, fixed_shapes=metadata.traits.builds_engines)
    return to_onnx(graph, metadata)


def _append_selection(
    graph: gs.Graph, tensors: dict[str, gs.Tensor], model: Model, metadata: Metadata
) -> dict[str, gs.Tensor]:
    decoder, (gating, decoding) = model.grid, trace_selection(model, metadata)
    graph.outputs = [tensors[name] for name in decoder.head_names]
    units = sparse_units(graph, decoder)
    threshold = gs.Constant(THRESHOLD_NAME, np.array([metadata.nms.conf], np.float32))
    masks = _append(graph, gating, "gate", tensors | {THRESHOLD_NAME: threshold})
    ungated = [
        [tensors[name] for name in level.values() if name not in decoder.gate_heads]
        for level in decoder.by_level(decoder.head_names)
    ]
    levels = compute_sparsely(graph, units, list(masks.values()), ungated)
    for level, (heads, (positions, rows)) in enumerate(zip(ungated, levels, strict=True)):
        tensors[f"positions{level}"] = positions
        for head, values in zip(heads, rows, strict=True):
            tensors[head.name], values.name, head.name = values, head.name, f"{head.name}.map"
    return _append(graph, decoding, "decode", tensors)


def _normalise(b: Builder, images: gs.Tensor, metadata: Metadata) -> gs.Tensor:
    target = target_named(metadata.target)
    x, rule = target.to_planes(b, images), target.network_input(metadata)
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
