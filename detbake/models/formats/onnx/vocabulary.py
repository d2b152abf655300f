"""YOLO-World and YOLOE score each map against text embeddings. Once those are fixed, that is a convolution."""

import numpy as np
import onnx_graphsurgeon as gs


def fold_vocabulary(graph: gs.Graph) -> None:
    """Make one convolution of each product with fixed embeddings, and of the scale and shift that follow it."""
    for node in graph.nodes:
        if not (found := _product(node)):
            continue
        embeddings, features, result = found
        if embeddings.ndim != 3 or (embeddings != embeddings[:1]).any():
            continue
        weights, bias = embeddings[0, :, :, None, None], np.zeros(embeddings.shape[1], np.float32)
        while len(result.outputs) == 1 and (step := result.outputs[0]).op in ("Mul", "Add"):
            numbers = [t.values.item() for t in step.inputs if isinstance(t, gs.Constant) and t.values.size == 1]
            if not numbers:
                break
            weights, bias = (
                (weights * numbers[0], bias * numbers[0]) if step.op == "Mul" else (weights, bias + numbers[0])
            )
            result = step.outputs[0]
        result.inputs.clear()
        node.op, node.attrs, node.outputs = "Conv", {"kernel_shape": [1, 1]}, [result]
        constants = gs.Constant(f"{result.name}.weight", weights), gs.Constant(f"{result.name}.bias", bias)
        node.inputs = [features, *constants]
    graph.cleanup().toposort()


def _product(node: gs.Node) -> tuple[np.ndarray, gs.Tensor, gs.Tensor] | None:
    """The embeddings [B, classes, C], the map [B, C, h, w] and the result [B, classes, h, w], in either spelling."""
    if node.op == "Einsum" and node.attrs["equation"].replace(" ", "") == "bchw,bkc->bkhw":
        features, embeddings = node.inputs
        return (embeddings.values, features, node.outputs[0]) if isinstance(embeddings, gs.Constant) else None
    if node.op != "MatMul" or not isinstance(node.inputs[0], gs.Constant):
        return None
    steps = [*node.inputs[1].inputs, *node.outputs[0].outputs]
    if [step.op for step in steps] != ["Reshape", "Reshape"]:
        return None
    features, result = steps[0].inputs[0], steps[1].outputs[0]
    given, made = list(features.shape or ()), list(result.shape or ())
    is_by_position = len(given) == 4 and given[1] == node.inputs[0].shape[-1] and given[2:] == made[2:]
    return (node.inputs[0].values, features, result) if is_by_position else None
