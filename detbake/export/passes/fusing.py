"""Equal forms of attention, pooling pyramids and small convolutions, for which TensorRT needs fewer kernels.

Each was chosen by the list of kernels in TensorRT-RTX's plan. `scripts/benchmark_plan.py` counts what each saves.
"""

import math
from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import Condition, graph_pass
from detbake.export.passes.units import geometry_of, has_fixed_weights, has_size, is_variable, maker_of, take_over
from detbake.graph.builder import Builder

_SWAP = [0, 1, 3, 2]
_PRODUCT_CHANNELS = 256
"""With this many inputs and outputs, TensorRT computes a 1x1 convolution as a matrix product."""
_SMALL = 128e6
"""In multiply-adds. Above it, a faster product may repay the kernels around it."""


def _transposed_attention(graph: gs.Graph) -> Iterator[tuple[gs.Node, gs.Node, gs.Node]]:
    """Each `values @ softmax(queries @ keys).T`, as its first product, its softmax and its last product."""
    for last in [node for node in graph.nodes if node.op == "MatMul"]:
        swap = maker_of(last.inputs[1], "Transpose")
        softmax = maker_of(swap.inputs[0], "Softmax") if swap is not None and swap.attrs.get("perm") == _SWAP else None
        if softmax is None or softmax.attrs.get("axis", -1) not in (-1, 3):
            continue
        scale = maker_of(softmax.inputs[0], "Mul")
        is_scaled = scale is not None and not is_variable(scale.inputs[1])
        first = maker_of(scale.inputs[0] if scale is not None and is_scaled else softmax.inputs[0], "MatMul")
        if first is not None and all(isinstance(_width(tensor), int) for tensor in (first.inputs[1], last.inputs[0])):
            yield first, softmax, last


def _width(tensor: gs.Tensor) -> object:
    """Of [B, heads, width, positions]."""
    return tensor.shape[2] if len(tensor.shape or ()) == 4 else None


_PLAIN = Condition("no attention on transposed values", lambda graph: (a[2] for a in _transposed_attention(graph)))


@graph_pass(leaves=[_PLAIN])
def standardise_attention(graph: gs.Graph) -> None:
    """Turn YOLO's attention into `softmax(queries @ keys) @ values`, all of one width, which fuses into one kernel."""
    b = Builder(graph, "attention")

    def typed(tensor: gs.Tensor) -> gs.Tensor:
        tensor.dtype = np.dtype(np.float32)
        return tensor

    for first, softmax, last in list(_transposed_attention(graph)):
        (queries, keys), values = first.inputs, last.inputs[0]
        if (spare := values.shape[2] - keys.shape[2]) > 0:
            padded = (queries, [0] * 7 + [spare]), (keys, [0] * 6 + [spare, 0])
            first.inputs = [typed(b.op("Pad", *operands)) for operands in padded]
        attended = typed(b.op("MatMul", softmax.outputs[0], typed(b.op("Transpose", values, perm=_SWAP))))
        take_over(b.node("Transpose", [attended], 1, {"perm": _SWAP}), last.outputs[0])


@graph_pass()
def join_pools_at_once(graph: gs.Graph) -> None:
    """Have a pyramid of max pools concatenated by one kernel.

    TensorRT would place each map inside the result, and then copy it out again for the pool that reads it. The result's
    maximum with itself changes no value, and makes the concatenation a kernel of its own.
    """
    b = Builder(graph, "pools")
    for concat in [node for node in graph.nodes if node.op == "Concat"]:
        if sum(maker_of(part, "MaxPool") is not None for part in concat.inputs) > 1:
            joined = b.op("Concat", *concat.inputs, **concat.attrs)
            joined.dtype = np.dtype(np.float32)
            take_over(b.node("Max", (joined, joined), 1, {}), concat.outputs[0])


@graph_pass()
def keep_small_convolutions(graph: gs.Graph) -> None:
    """Keep small 1x1 convolutions from becoming matrix products, whose reshapes cost up to three more kernels.

    A dilation means nothing to a 1x1 kernel, but TensorRT then leaves it a convolution.
    """
    for conv in filter(has_fixed_weights, graph.nodes):
        (outputs, inputs, *kernel), result = conv.inputs[1].shape, conv.outputs[0]
        is_product = kernel == [1, 1] and min(inputs, outputs) >= _PRODUCT_CHANNELS and geometry_of(conv)["group"] == 1
        if is_product and has_size(result) and inputs * math.prod(result.shape) <= _SMALL:
            conv.attrs = conv.attrs | {"dilations": [2, 2]}
