"""Adding named nodes to a graphsurgeon graph."""

from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs


class Builder:
    """Nodes and tensors are named `scope/Op_n`. A Python int becomes an int64 constant, and a float a float32 one."""

    def __init__(self, graph: gs.Graph, scope: str) -> None:
        self.graph, self.scope, self._count = graph, scope, 0

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> gs.Variable:
        """Add a node of the operator `kind` with one output, and return that output."""
        return self.node(kind, inputs, 1, attributes).outputs[0]

    def node(self, kind: str, inputs: Any, output_count: int, attributes: dict[str, Any]) -> gs.Node:
        """Add a node with `output_count` outputs, and return it. Inputs that are not tensors become constants."""
        self._count += 1
        name = f"{self.scope}/{kind}_{self._count}"
        tensors = [_as_tensor(value, f"{name}.in{index}") for index, value in enumerate(inputs)]
        outputs = [gs.Variable(f"{name}.out{index}") for index in range(output_count)]
        self.graph.nodes.append(gs.Node(kind, name, attributes, tensors, outputs))
        return self.graph.nodes[-1]

    def cast(self, tensor: gs.Tensor, dtype: type) -> gs.Variable:
        """Add a Cast to a NumPy type, and return its output."""
        result = self.op("Cast", tensor, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
        result.dtype, result.shape = np.dtype(dtype), tensor.shape
        return result

    def columns(self, tensor: gs.Tensor, start: int, stop: int) -> gs.Variable:
        """Add a Slice from `start` to `stop` of the last axis, and return its output."""
        return self.op("Slice", tensor, [start], [stop], [-1])

    def top(self, values: gs.Tensor, count: int | gs.Tensor) -> list[gs.Variable]:
        """The `count` largest along the last axis, best first, and their indices."""
        return list(self.node("TopK", (values, [count] if isinstance(count, int) else count), 2, {}).outputs)


def _as_tensor(value: Any, name: str) -> gs.Tensor:
    if isinstance(value, gs.Tensor):
        return value
    values = np.asarray(value)
    return gs.Constant(name, values.astype(np.float32) if values.dtype == np.float64 else values)
