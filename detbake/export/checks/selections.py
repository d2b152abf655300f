"""Comparing networks that select their own queries with a top-k.

The least rounding reorders such queries and swaps the last ones, so rows cannot be compared as they come. They are
matched by the cell that each was made from: the reference takes the graph's selection, provided that by the
reference's own scores it is as good as the reference's. Every query can then be held to the usual tolerance.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from detbake.export.precision.simulator import Simulator, execute
from detbake.models.model import Model


def network_selections(exported: onnx.ModelProto) -> list[str]:
    """The names of an artifact's selections: the indices [B, ...] of each TopK in its network that something reads."""
    nodes = [node for node in exported.graph.node if node.name.startswith("network/")]
    read = {name for node in nodes for name in node.input}
    return [node.output[1] for node in nodes if node.op_type == "TopK" and node.output[1] in read]


def with_selections(network: gs.Graph) -> gs.Graph:
    """A copy that gives its selections after its heads."""
    network = network.copy()
    for indices in [node.outputs[1] for node in network.nodes if node.op == "TopK" and node.outputs[1].outputs]:
        indices.dtype = np.dtype(np.int64)
        network.outputs.append(indices)
    return network


@torch.no_grad()
def reference_heads(
    model: Model, pixels: np.ndarray, selections: Sequence[np.ndarray], tolerance: float
) -> list[np.ndarray]:
    """The model's own heads, for the queries that a graph selected.

    Args:
        model: The reference.
        pixels: float32 [N, 3, H, W].
        selections: The graph's, for those pixels. Rows past the first N are ignored.
        tolerance: The RMS shortfall of the selected scores, over the standard deviation of all scores, up to which a
            selection is followed. Past it the reference keeps its own, and the heads differ.
    """
    if selections and model.graph is not None:  # onnxruntime cannot be steered, so the file's nodes are simulated
        simulator = Simulator(model.graph)
        guides = [_Guide([chosen[n : n + 1] for chosen in selections], tolerance) for n in range(len(pixels))]
        runs = [simulator.run(image[None], guide.visit) for image, guide in zip(pixels, guides, strict=True)]
        if any(guide.has_steered for guide in guides):
            return [torch.cat(parts).cpu().numpy() for parts in zip(*runs, strict=True)]
        selections = ()
    if not selections:
        return [head.numpy() for head in model.network(torch.from_numpy(pixels))]
    with _Steering(_Guide(selections, tolerance)):
        return [head.numpy() for head in model.network(torch.from_numpy(pixels))]


class _Guide:
    """Hands a graph's selections, in order, to the reference's top-k calls of the same shape."""

    def __init__(self, selections: Sequence[np.ndarray], tolerance: float) -> None:
        self._waiting, self._tolerance = list(selections), tolerance
        self.has_steered = False

    def follow(self, scores: Tensor, axis: int, best: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
        """Values and indices, in place of the reference's `best` and `own`."""
        if not self._waiting or self._waiting[0][: len(own)].shape != own.shape:
            return best, own
        given = torch.tensor(self._waiting.pop(0)[: len(own)], device=own.device)
        if torch.equal(given, own) or int(given.max()) >= scores.shape[axis]:
            return best, own
        values = scores.gather(axis, given)
        shortfall = torch.where(values == best, 0, values - best).float().square().mean().sqrt()
        usable = scores[scores.abs() < 1e30].float()  # cells that are ruled out score an infinity, or nearly so
        if not shortfall <= self._tolerance * usable.std():
            return best, own
        self.has_steered = True
        return values, given

    def visit(self, node: gs.Node, operands: list[Any]) -> list[Tensor]:
        """For the simulator."""
        results = execute(node, operands)
        return list(self.follow(operands[0], node.attrs.get("axis", -1), *results)) if node.op == "TopK" else results


class _Steering(TorchFunctionMode):
    def __init__(self, guide: _Guide) -> None:
        super().__init__()
        self._guide = guide

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        result = func(*args, **kwargs)
        if name not in ("topk", "sort", "argsort") or not args:
            return result
        position = 2 if name == "topk" else 1
        axis = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis", -1))
        if name == "argsort":
            return self._guide.follow(args[0], axis, args[0].gather(axis, result), result)[1]
        return type(result)(self._guide.follow(args[0], axis, *result))
