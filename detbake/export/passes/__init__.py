"""Exact rewrites of a float network that are particular to detectors. onnxslim has done the general work.

Each changes the graph in place, and leaves it to `rewrite` to remove what is then unused.
"""

from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

Pass = Callable[[gs.Graph], None]


def rewrite(graph: gs.Graph, passes: Iterable[Pass]) -> gs.Graph:
    for change in passes:
        change(graph)
        graph.cleanup().toposort()
    return graph
