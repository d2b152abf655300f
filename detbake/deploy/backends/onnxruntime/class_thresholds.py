"""Rejecting candidates by their class inside the graph, so that they take none of the rows of NMS."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.settings import REJECTED
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder


def with_class_thresholds(model: onnx.ModelProto, metadata: Metadata, thresholds: np.ndarray) -> onnx.ModelProto | None:
    """The same detector, with every score rejected that is under its class's entry of [C] `thresholds`.

    Returns:
        None if that would come too late, because the decode itself keeps only `max_det` candidates.
    """
    graph = gs.import_onnx(model)
    scores = graph.tensors().get("scores")
    if scores is None or not scores.shape:
        return None
    decode_selects = any(node.op == "TopK" and node.name.startswith("decode") for node in graph.nodes)
    if decode_selects and scores.shape[1] == metadata.nms.max_det:
        return None
    b, source, given = Builder(graph, "classes"), scores.inputs[0], gs.Variable("classes/given")
    source.outputs[[output.name for output in source.outputs].index("scores")] = given
    least = thresholds.reshape(1, 1, -1)
    if not metadata.nms.multi_label:  # a box whose best class is rejected must not come out under its second best
        least = b.op("Max", least, b.op("ReduceMax", given, [2]))
    b.node("Where", (b.op("GreaterOrEqual", given, least), given, REJECTED), 0, {}).outputs = [scores]
    return to_onnx(graph, metadata)
