"""Shapes of feature maps, computed from the network's input instead of read from the maps."""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import Size
from detbake.export.passes.contract import FP32_WEIGHTS, graph_pass
from detbake.export.passes.units import take_over
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder
from detbake.graph.session import cpu_session


@graph_pass(needs=[FP32_WEIGHTS])
def derive_shapes(graph: gs.Graph, size: Size, stride: int) -> None:
    """Replace the Shape of each feature map, as attention reads it, by arithmetic on the Shape of the input.

    OpenVINO 2026.5 computes a quantized convolution wrongly, and without an error, if the shape of its output is read.
    """
    (pixels,) = graph.inputs
    readers = [node for node in graph.nodes if node.op == "Shape" and not node.attrs and node.inputs[0] is not pixels]
    if not readers or isinstance(pixels.shape[2], int):
        return
    probe = graph.copy()
    probe.outputs = [probe.tensors()[node.outputs[0].name] for node in readers]
    for output in probe.outputs:
        output.dtype = np.dtype(np.int64)
    session = cpu_session(to_onnx(probe).SerializeToString())
    # Odd and even multiples of the stride, so that a map which is padded or rounded shows it.
    inputs = np.array([(1, 3, size[0] + extra * stride, size[1] + 2 * extra * stride) for extra in range(2)])
    inputs = np.vstack([inputs, inputs[0] + (not isinstance(pixels.shape[0], int), 0, 0, stride)])
    runs = [session.run(None, {pixels.name: np.zeros(shape, np.float32)}) for shape in inputs]
    b = Builder(graph, "shapes")
    for node, seen in zip(readers, map(np.array, zip(*runs, strict=True)), strict=True):
        if seen.shape != inputs.shape or not seen.all():
            continue
        divisors = np.array([1, 3, *np.maximum(inputs[0, 2:] // seen[0, 2:], 1)])
        factors = np.array([1, seen[0, 1], 1, 1])
        if not (inputs % divisors).any() and np.array_equal(inputs // divisors * factors, seen):
            take_over(b.node("Mul", (b.op("Div", b.op("Shape", pixels), divisors), factors), 1, {}), node.outputs[0])
