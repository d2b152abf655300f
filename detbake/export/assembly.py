"""Joining input, network, decode and NMS into the graph that users get."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.spec import INPUT_NAME, PIXELS, Preprocess
from detbake.export.tracing import BATCH, HEIGHT, WIDTH
from detbake.plugins.artifact import to_onnx
from detbake.plugins.attach import attach_nms
from detbake.plugins.builder import Builder


def assemble(network: gs.Graph, decode: gs.Graph, metadata: Metadata) -> onnx.ModelProto:
    """Neither graph is changed."""
    graph = gs.Graph(name=metadata.family, opset=network.opset)
    size = (HEIGHT, WIDTH) if metadata.dynamic_size else metadata.size
    dtype = np.dtype(np.uint8 if metadata.input == "uint8" else np.float32)
    graph.inputs = [images] = [gs.Variable(INPUT_NAME, dtype, metadata.input_shape(metadata.batch or BATCH, *size))]
    pixels = _normalise(Builder(graph, "input"), images, metadata.preprocess) if metadata.input == "uint8" else images
    heads = _append(graph, network, "network", {PIXELS: pixels})
    graph.outputs = list(_append(graph, decode, "decode", {PIXELS: pixels, **heads}).values())
    for head in heads.values():
        head.shape = None
    attach_nms(graph, metadata.nms_form, metadata.nms)
    return to_onnx(graph, metadata)


def _normalise(b: Builder, images: gs.Tensor, rule: Preprocess) -> gs.Tensor:
    # TensorRT accepts no other operator on uint8, so the cast comes first.
    x = b.op("Transpose", b.cast(images, np.float32), perm=[0, 3, 1, 2])
    if rule.color == "bgr":
        x = b.op("Gather", x, [2, 1, 0], axis=1)
    mean, std = (np.array(values).reshape(1, 3, 1, 1) for values in (rule.mean, rule.std))
    if mean.any():
        x = b.op("Sub", x, mean * rule.divisor)
    factor = 1 / (std * rule.divisor)
    return x if (factor == 1).all() else b.op("Mul", x, factor)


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
