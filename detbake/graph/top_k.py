"""Ranking more values than TensorRT's TopK takes at once."""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.settings import MAX_TOP_K
from detbake.graph.builder import Builder


def split_large_top_k(b: Builder) -> None:
    """Replace each TopK that is too large by several, each of which ranks what those before it have left."""
    for node in [node for node in b.graph.nodes if node.op == "TopK" and isinstance(node.inputs[1], gs.Constant)]:
        remaining, count, axis = node.inputs[0], int(node.inputs[1].values.item()), node.attrs.get("axis", -1)
        if count <= MAX_TOP_K:
            continue
        passes = []
        for start in range(0, count, MAX_TOP_K):
            best, rows = b.node("TopK", (remaining, [min(MAX_TOP_K, count - start)]), 2, {"axis": axis}).outputs
            remaining = b.op("ScatterElements", remaining, rows, b.op("Min", best, -np.inf), axis=axis)
            passes.append((best, rows))
        outputs = list(node.outputs)
        node.inputs, node.outputs = [], []
        b.graph.nodes = [other for other in b.graph.nodes if other is not node]
        for output, parts in zip(outputs, zip(*passes, strict=True), strict=True):
            b.node("Concat", parts, 1, {"axis": axis}).outputs = [output]
