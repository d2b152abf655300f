"""The part of an ONNX file that follows its heads: decode, any arithmetic of its own, and perhaps NMS.

It is run on heads that we make up. On an image it may find nothing, and then any reading of it would pass.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs
import onnxslim
import torch
from torch import Tensor

from detbake.core.settings import Size
from detbake.models.formats.onnx.file import UnreadableError, free_batch, in_our_opset, open_graph, run, to_model
from detbake.models.formats.onnx.operators import OPERATORS, run_in_torch

Maps = Mapping[str, Tensor]
"""Each head's values [1, ...], by its tensor's name."""
EMPTY = -14.0
"""A logit that scores under 0.001, even after a root."""


class Tail:
    """A graph from a file's heads to its outputs, for an input of `size`."""

    def __init__(self, graph: gs.Graph, size: Size, batch: int) -> None:
        self.graph, self.size, self.batch = graph, size, batch
        self.shapes = {head.name: (head.shape[0] // batch, *head.shape[1:]) for head in graph.inputs}
        self.output_names = [output.name for output in graph.outputs]
        self._inner_names = [tensor.name for node in graph.nodes for tensor in node.outputs if tensor.name]
        self._session = open_graph(graph, self._inner_names)

    def nodes(self, *operators: str) -> list[gs.Node]:
        """Those in branches too, where torchvision's batched NMS puts its own."""
        graphs = [self.graph, *self.graph.subgraphs(recursive=True)]
        return [node for graph in graphs for node in graph.nodes if node.op in operators]

    def constants(self, operators: Sequence[str], index: int) -> list[float]:
        """The distinct single numbers that such nodes have as their input at `index`, largest first."""
        inputs = [node.inputs[index] for node in self.nodes(*operators) if len(node.inputs) > index]
        numbers = [t.values.item() for t in inputs if isinstance(t, gs.Constant) and t.values.size == 1]
        return sorted({round(number, 6) for number in numbers}, reverse=True)

    def noise(self) -> Maps:
        """Random heads, the same on every call."""
        random = torch.Generator().manual_seed(0)
        return {name: 2 * torch.randn(shape, generator=random) for name, shape in self.shapes.items()}

    def run(self, maps: Maps, names: Sequence[str] | None = None) -> list[Tensor]:
        """The outputs, or the tensors with these `names`. Any further images of the file's batch are empty."""
        feed = {
            name: torch.cat([head, torch.full((self.batch - 1, *head.shape[1:]), EMPTY)]).numpy()
            for name, head in maps.items()
        }
        results = run(self._session, self.output_names if names is None else names, feed)
        return [torch.tensor(result if isinstance(result, np.ndarray) else 0.0).float() for result in results]

    def inner(self, maps: Maps) -> dict[str, Tensor]:
        """Every tensor that it computes, the last first."""
        names = self._inner_names[::-1]
        return dict(zip(names, self.run(maps, names), strict=True)) if names else {}

    def as_function(self, names: Sequence[str]) -> Callable[..., list[Tensor]]:
        """The nodes from the heads to the tensors with these `names`, as a torch function that can be traced."""
        graph = self.graph.copy()
        tensors = graph.tensors()
        graph.outputs = [tensors[name].to_variable(np.float32, tensors[name].shape) for name in names]
        graph = gs.import_onnx(onnxslim.slim(to_model(in_our_opset(graph.cleanup())))).toposort()
        if unknown := sorted({node.op for node in graph.nodes} - OPERATORS.keys()):
            raise UnreadableError(f"it changes its boxes or scores with {', '.join(unknown)}, which cannot be kept")
        free_batch(graph, self.batch)
        constants = {n: torch.tensor(t.values) for n, t in graph.tensors().items() if isinstance(t, gs.Constant)}

        def function(*heads: Tensor) -> list[Tensor]:
            values = constants | dict(zip(self.shapes, heads, strict=True))
            for node in graph.nodes:
                results = run_in_torch(node, [values.get(tensor.name) for tensor in node.inputs])
                values.update(zip((tensor.name for tensor in node.outputs), results, strict=True))
            return [values[name] for name in names]

        return function
