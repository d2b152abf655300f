"""A pass states what it needs of a graph and what it leaves. Both are checked, and an error names the pass."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.errors import CheckError, DetbakeError

Pass = Callable[..., None]
"""Changes the graph that it is given, in place."""


@dataclass(frozen=True)
class Condition:
    """Something that holds of a graph."""

    text: str
    """In words that follow "needs" and "should leave"."""
    offenders: Callable[[gs.Graph], Iterable[gs.Node | gs.Tensor]]
    """The nodes or tensors for which it does not hold."""


def graph_pass(needs: Sequence[Condition] = (), leaves: Sequence[Condition] = ()) -> Callable[[Pass], Pass]:
    """Make a function that edits a graph into a checked pass, which also removes unused nodes and sorts the rest.

    Args:
        needs: What must hold before it, besides a sorted graph.
        leaves: What must hold after it. Every pass also leaves the same inputs and outputs, every tensor computed, and
            no name used twice.

    Returns:
        A decorator. The pass that it gives raises CheckError if a condition fails, or if the function itself does.
    """

    def decorate(change: Pass) -> Pass:
        @wraps(change)
        def checked(graph: gs.Graph, **options: Any) -> None:
            name, ends = change.__name__, _ends(graph)
            _require(graph, (_SORTED, *needs), f"the graph pass {name} needs")
            try:
                change(graph, **options)
                _require(graph, [_UNIQUE_NAMES], f"the graph pass {name} should leave")  # cleaning up goes by name
                graph.cleanup().toposort()
            except DetbakeError:
                raise
            except Exception as error:  # a graph that the pass did not foresee can fail it in any way
                raise CheckError(f"the graph pass {name} failed: {type(error).__name__}: {error}") from error
            if _ends(graph) != ends:
                raise CheckError(f"the graph pass {name} changed the inputs and outputs from {ends} to {_ends(graph)}")
            _require(graph, (_SORTED, *leaves), f"the graph pass {name} should leave")

        return checked

    return decorate


def _require(graph: gs.Graph, conditions: Iterable[Condition], claim: str) -> None:
    for condition in conditions:
        for offender in condition.offenders(graph):
            raise CheckError(f"{claim} {condition.text}, which does not hold at {offender.name}")


def _ends(graph: gs.Graph) -> list[str]:
    return [tensor.name for tensor in (*graph.inputs, *graph.outputs)]


def _read_too_early(graph: gs.Graph) -> Iterable[gs.Tensor]:
    known = {"", *(tensor.name for tensor in graph.inputs)}
    for node in graph.nodes:
        yield from (tensor for tensor in node.inputs if isinstance(tensor, gs.Variable) and tensor.name not in known)
        known.update(tensor.name for tensor in node.outputs)
    yield from (tensor for tensor in graph.outputs if isinstance(tensor, gs.Variable) and tensor.name not in known)


def _written_twice(graph: gs.Graph) -> Iterable[gs.Tensor]:
    first: dict[str, gs.Tensor] = {}
    outputs = (tensor for node in graph.nodes for tensor in node.outputs if tensor.name)
    return (tensor for tensor in outputs if first.setdefault(tensor.name, tensor) is not tensor)


def _lowered_convs(graph: gs.Graph) -> Iterable[gs.Node]:
    for node in graph.nodes:
        weights = node.inputs[1] if node.op == "Conv" else None
        if node.op == "DequantizeLinear" or (isinstance(weights, gs.Constant) and weights.dtype != np.float32):
            yield node


_SORTED = Condition("every tensor computed before it is read", _read_too_early)
_UNIQUE_NAMES = Condition("no two tensors of one name", _written_twice)
FP32_WEIGHTS = Condition("weights in FP32, before any precision is lowered", _lowered_convs)
