"""Exact rewrites of a float network that are particular to detectors. onnxslim has done the general work."""

from collections.abc import Iterable

import onnx_graphsurgeon as gs

from detbake.export.passes.contract import Pass

__all__ = ["Pass", "rewrite"]


def rewrite(graph: gs.Graph, passes: Iterable[Pass]) -> gs.Graph:
    """Apply `passes` in order to `graph`, in place, and return it.

    Raises:
        CheckError: A pass fails, or a condition that it states does not hold. The message names the pass.
    """
    graph.cleanup().toposort()
    for change in passes:
        change(graph)
    return graph
