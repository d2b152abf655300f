"""The nodes that FP16 is too coarse or too narrow for on some image, whatever a measurement on a few images shows."""

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from detbake.export.passes.units import is_variable

PRODUCTS = frozenset({"Conv", "MatMul", "Gemm"})
"""The operators that do nearly all of the work, and gain most from a lower precision."""
_WHOLE_NORMS = ("ReduceL2", "ReduceSumSquare", "LpNormalization", "LayerNormalization")
_TO_A_SCALE = ("Add", "Cast", "Clip", "Expand", "Max", "Pow", "Reciprocal", "Sqrt")
"""What lies between a norm's mean of squares and its division."""


def sensitive_nodes(graph: gs.Graph) -> frozenset[str]:
    """Norms, fused or split, sampling, and the arithmetic on coordinates.

    A coordinate from 0.5 to 1 has steps of 1/2048 in FP16, which is half a pixel of a large input. Coordinates are
    what is sampled at, what a position embedding takes the sine of, and what goes into a table of queries.
    """
    names = {node.name for node in graph.nodes if node.op in (*_WHOLE_NORMS, "GridSample", "Sin", "Cos")}
    coordinates = [node.inputs[1] for node in graph.nodes if node.op == "GridSample"]
    coordinates += [node.inputs[0] for node in graph.nodes if node.op in ("Sin", "Cos")]
    coordinates += [head for head in graph.outputs if len(head.shape or ()) == 3]
    names |= since_last_product(coordinates)
    for node in filter(_is_square, graph.nodes):
        names |= _split_norm(node)
    return frozenset(names)


def since_last_product(tensors: Iterable[gs.Tensor]) -> set[str]:
    """The nodes that make `tensors` from the outputs of the nearest `PRODUCTS`."""
    names, waiting = set(), list(tensors)
    while waiting:
        for maker in waiting.pop().inputs:
            if maker.op not in (*PRODUCTS, "Shape") and maker.name not in names:
                names.add(maker.name)
                waiting += maker.inputs
    return names


def _is_square(node: gs.Node) -> bool:
    if node.op == "Pow":
        return not is_variable(node.inputs[1]) and bool((node.inputs[1].values == 2).all())
    return node.op == "Mul" and node.inputs[0] is node.inputs[1]


def _split_norm(square: gs.Node) -> set[str]:
    """From the square to the division, if it is summed. Squares overflow from 256, and an epsilon rounds to zero."""
    waiting = [reader for reader in square.outputs[0].outputs if reader.op in ("ReduceMean", "ReduceSum")]
    names = {square.name, *(node.name for node in waiting)} if waiting else set()
    while waiting:
        for reader in waiting.pop().outputs[0].outputs:
            is_on_the_way = reader.op in _TO_A_SCALE or (
                reader.op == "Div" and not all(map(is_variable, reader.inputs))
            )
            if reader.name not in names and (is_on_the_way or reader.op in ("Div", "Mul")):
                names.add(reader.name)
                waiting += [reader] if is_on_the_way else []
    return names
