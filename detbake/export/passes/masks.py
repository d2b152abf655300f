"""Attention masks, whose hugely negative logits only mean "no weight" and need no range of their own."""

from collections.abc import Iterator

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.contract import graph_pass

HIDDEN = -1e4
"""A masked logit is at most this. Libraries write -1e4, -1e9, the lowest float or minus infinity."""
_NARROWED = np.float32(-3e4)
"""Two of these still sum to a number in FP16."""
_ON_THE_WAY = ("Add", "Expand", "Reshape", "Slice", "Tile", "Unsqueeze", "Where")


def _masks(graph: gs.Graph) -> Iterator[tuple[gs.Node, int, set[str]]]:
    """Each Where that hides logits from softmaxes alone, the place of its constant, and the tensors in between."""
    for where in [node for node in graph.nodes if node.op == "Where"]:
        for index, fill in enumerate(where.inputs):
            is_hiding = isinstance(fill, gs.Constant) and fill.dtype == np.float32 and (fill.values <= HIDDEN).all()
            if is_hiding and (between := _up_to_softmaxes(where.outputs[0])):
                yield where, index, between


def _up_to_softmaxes(start: gs.Tensor) -> set[str]:
    """The tensors that carry `start` to softmaxes, or none if anything else reads its values."""
    names, waiting = set(), [start]
    while waiting:
        tensor = waiting.pop()
        names.add(tensor.name)
        readers = [reader for reader in tensor.outputs if reader.op not in ("Softmax", "Shape")]
        if not tensor.outputs or any(reader.op not in _ON_THE_WAY for reader in readers):
            return set()
        waiting += [reader.outputs[0] for reader in readers if reader.outputs[0].name not in names]
    return names


def masked_tensors(graph: gs.Graph) -> set[str]:
    """The tensors and constants in which masked logits may stand."""
    return {name for where, index, between in _masks(graph) for name in (where.inputs[index].name, *between)}


@graph_pass()
def narrow_masks(graph: gs.Graph) -> None:
    """Bring masked logits within FP16's range, so that their attention needs no FP32 and fuses into one kernel."""
    for where, index, _ in list(_masks(graph)):
        narrowed = np.asarray(np.maximum(where.inputs[index].values, _NARROWED))
        where.inputs[index] = gs.Constant(f"{where.outputs[0].name}.hidden{index}", narrowed)
