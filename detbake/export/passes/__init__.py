"""Exact rewrites of a float network that are particular to detectors. onnxslim has done the general work.

Each changes the graph in place, and leaves it to `rewrite` to remove what is then unused.
"""

from collections.abc import Callable, Iterable

import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.export.passes.branches import merge_branches
from detbake.export.passes.copies import convolve_before_upsampling, split_weights
from detbake.export.passes.padding import make_padding_explicit
from detbake.export.passes.stem import fold_focus

Pass = Callable[[gs.Graph], None]


def passes_for(metadata: Metadata) -> list[Pass]:
    passes: list[Pass] = [make_padding_explicit, merge_branches, fold_focus, split_weights]
    # It adds a sum before an activation, which costs INT8 a rounding and TensorRT a fusion.
    return passes + [convolve_before_upsampling] * (metadata.target == "cpu" and metadata.precision == "fp32")


def rewrite(graph: gs.Graph, passes: Iterable[Pass]) -> gs.Graph:
    for change in passes:
        change(graph)
        graph.cleanup().toposort()
    return graph
