"""Running a network graph in torch, node by node, so that any tensor can be measured, changed or differentiated.

A node that torch cannot compute, or computes otherwise than onnxruntime does, is *opaque*: it runs on onnxruntime.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
import torch
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter
from torch import Tensor

from detbake.core.errors import InputError
from detbake.graph.artifact import IR_VERSION, OPSET
from detbake.graph.session import cpu_session
from detbake.models.formats.onnx.operators import OPERATORS, run_in_torch

Visitor = Callable[[gs.Node, list[Any]], list[Tensor]]
"""Computes a node's outputs from its `operands_of`, usually by way of `execute`."""
_SMALL = 16
"""An operand of at most this many values may be a setting, such as axes or scales."""
_opaque: dict[str, bool] = {}
"""By a node's operator, settings and input shapes."""


class Simulator:
    """Runs on a GPU when torch has one."""

    def __init__(self, graph: gs.Graph) -> None:
        self.graph = graph
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._constants = {
            name: torch.tensor(tensor.values, device=self.device)
            for name, tensor in graph.tensors().items()
            if isinstance(tensor, gs.Constant)
        }
        self._last_reader = {tensor.name: node for node in graph.nodes for tensor in operands_of(node)}
        for output in graph.outputs:
            self._last_reader.pop(output.name, None)

    @staticmethod
    def exact_arithmetic() -> AbstractContextManager[None]:
        """Repeatable, and in true FP32, on a GPU too."""
        return torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)

    def run(self, pixels: np.ndarray | Tensor, visit: Visitor) -> list[Tensor]:
        """The heads for float32 `pixels` [B, 3, H, W]."""
        first = torch.as_tensor(pixels).to(self.device, memory_format=torch.channels_last)
        values = {**self._constants, self.graph.inputs[0].name: first}
        with self.exact_arithmetic():
            for node in self.graph.nodes:
                results = visit(node, [values.get(tensor.name) for tensor in operands_of(node)])
                values.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
                for tensor in operands_of(node):
                    if self._last_reader.get(tensor.name) is node:
                        values.pop(tensor.name, None)
        return [values[output.name] for output in self.graph.outputs]


def operands_of(node: gs.Node) -> list[gs.Tensor]:
    """Its inputs, and then the tensors that its branches or its loop body read from the graph around it."""
    bodies = [value for value in node.attrs.values() if isinstance(value, gs.Graph)]
    return [*node.inputs, *{name: t for body in bodies for name, t in body._foreign_tensors().items()}.values()]


def execute(node: gs.Node, operands: Sequence[Any]) -> list[Tensor]:
    """A node's outputs, from torch or, if it is opaque, from onnxruntime."""
    return list(_OpaqueNode.apply(node, *operands)) if is_opaque(node, operands) else run_in_torch(node, operands)


def is_opaque(node: gs.Node, operands: Sequence[Any]) -> bool:
    """Found by trying, once for each kind of node, so that no attribute can be ignored unnoticed."""
    if node.op not in OPERATORS:
        return True
    settings = [t.values.tolist() for t in node.inputs if isinstance(t, gs.Constant) and t.values.size <= _SMALL]
    layouts = [None if value is None else (value.shape, value.dtype) for value in operands]
    key = repr((node.op, node.attrs, len(node.outputs), settings, layouts))
    if key not in _opaque:
        _opaque[key] = not _agrees(node, operands)
    return _opaque[key]


@torch.no_grad()
def _agrees(node: gs.Node, operands: Sequence[Any]) -> bool:
    try:
        ours = run_in_torch(node, operands)
    except (TypeError, ValueError, RuntimeError, LookupError, AttributeError):
        return False
    theirs = _run_on_onnxruntime(node, operands)
    if [(value.shape, value.dtype) for value in ours] != [(value.shape, value.dtype) for value in theirs]:
        return False
    # Sums taken in another order differ by about 1e-6 of a tensor's norm, and another mode by more than 1e-2.
    return all(
        torch.equal(a, b) or bool((a.double() - b.double()).norm() <= 1e-4 * b.double().norm())
        for a, b in zip(ours, theirs, strict=True)
    )


def _run_on_onnxruntime(node: gs.Node, operands: Sequence[Any]) -> list[Tensor]:
    given = {t.name: value for t, value in zip(operands_of(node), operands, strict=True) if value is not None}
    feed = {name: value.detach().cpu().contiguous().numpy() for name, value in given.items()}
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(value.dtype), None)
        for name, value in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=tensor.name) for tensor in node.outputs if tensor.name]
    graph = onnx.helper.make_graph([OnnxExporter.export_node(node)], node.op, inputs, outputs)
    model = onnx.helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[onnx.helper.make_opsetid("", OPSET + 1)]
    )
    device = next((value.device for value in given.values()), "cpu")
    try:
        results = iter(_session(model.SerializeToString()).run(None, feed))
        return [
            torch.from_numpy(next(results)).to(device) if tensor.name else torch.zeros(1) for tensor in node.outputs
        ]
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"the network's {node.op} node {node.name} cannot be run by itself: {error}") from error


@lru_cache(maxsize=64)
def _session(model: bytes) -> ort.InferenceSession:
    return cpu_session(model, 1)


class _OpaqueNode(torch.autograd.Function):
    """Its gradient has the right size but random signs, which serves to weigh the errors of the layers before it."""

    @staticmethod
    def forward(context: Any, node: gs.Node, *operands: Any) -> tuple[Tensor, ...]:
        context.node, context.operands = node, [None if value is None else value.detach() for value in operands]
        results = _run_on_onnxruntime(node, operands)
        context.results = [result.clone() for result in results]
        return tuple(results)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        needed = context.needs_input_grad[1:]
        return None, *(_rough_gradient(context, n, gradients) if need else None for n, need in enumerate(needed))


def _rough_gradient(context: Any, index: int, gradients: Sequence[Tensor]) -> Tensor:
    """Nudge one operand at random, and spread the effect on the weighted outputs evenly over its values."""
    operands, value = list(context.operands), context.operands[index]
    signs = torch.empty(value.shape).bernoulli_(generator=torch.Generator().manual_seed(0)).mul_(2).sub_(1).to(value)
    step = 0.01 * float(value.abs().mean()) + 1e-6  # about what INT8's rounding moves it by
    operands[index] = value + step * signs
    effect = sum(
        float(((after - before) * gradient).nan_to_num(0, 0, 0).square().sum())
        for after, before, gradient in zip(
            _run_on_onnxruntime(context.node, operands), context.results, gradients, strict=True
        )
        if after.is_floating_point() and after.shape == before.shape
    )
    return signs * (effect / value.numel()) ** 0.5 / step
