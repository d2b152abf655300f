"""Cutting another tool's ONNX export at its raw heads: the body before them, and the tail after them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.settings import Size
from detbake.core.tensors import PIXELS
from detbake.models.formats.onnx.file import free_batch, in_our_opset, open_graph, run
from detbake.models.formats.onnx.input import take_color
from detbake.models.formats.onnx.tail import Tail


@dataclass(frozen=True)
class Pick:
    """One of the decoder's maps: these channels of the head with this tensor name."""

    head: str
    channels: Tensor


class ForeignGraph:
    def __init__(self, graph: gs.Graph) -> None:
        self.graph, shape = graph, graph.inputs[0].shape
        self.batch = shape[0] if isinstance(shape[0], int) and shape[0] > 0 else 1
        self.channels: int = shape[1]
        self.size: Size | None = tuple(shape[2:]) if all(isinstance(n, int) and n > 0 for n in shape[2:]) else None
        self.bins: tuple[float, ...] = ()
        self.heads = self._find_heads()

    def _find_heads(self) -> list[str]:
        """The outputs of the last convolutions. One that averages a softmax belongs to the decode."""
        found, seen, waiting = set(), set(), list(self.graph.outputs)
        while waiting:
            tensor = waiting.pop()
            if tensor.name in seen or not tensor.inputs or tensor.inputs[0].op == "Shape":
                continue
            node = tensor.inputs[0]
            if node.op == "Conv" and not _follows_softmax(node):
                found.add(tensor.name)
                continue
            if node.op == "Conv":
                self.bins = tuple(node.inputs[1].values.ravel().tolist())
            seen.add(tensor.name)
            waiting += node.inputs
        return [node.outputs[0].name for node in self.graph.nodes if node.outputs[0].name in found]

    def tail(self, size: Size) -> Tail:
        """What the file makes of its heads, for an input of `size`."""
        graph = self.graph.copy()
        later = set(self.heads)
        for node in graph.nodes:
            if any(tensor.name in later for tensor in node.inputs):
                later.update(tensor.name for tensor in node.outputs)
        shapes = [node.outputs[0].name for node in graph.nodes if node.op == "Shape"]
        names = [*self.heads, *(name for name in shapes if name not in later)]
        tensors = graph.tensors()
        measuring = graph.copy()
        measuring.outputs = [measuring.tensors()[name] for name in self.heads]
        measuring.outputs += [t for name, t in measuring.tensors().items() if name in names[len(self.heads) :]]
        pixels = np.zeros((self.batch, self.channels, *size), np.float32)
        for name, values in zip(names, run(open_graph(measuring), names, {PIXELS: pixels}), strict=True):
            tensors[name].inputs.clear()
            if name in self.heads:
                tensors[name].shape, tensors[name].dtype = list(values.shape), values.dtype
            else:
                tensors[name].to_constant(values)
        graph.inputs = [tensors[name] for name in self.heads]
        return Tail(graph.cleanup(), size)

    def body(self) -> gs.Graph:
        """From three channels to the heads, no longer tied to a batch or, as far as its constants allow, a size."""
        graph = self.graph.copy()
        tensors = graph.tensors()
        graph.outputs = [tensors[name] for name in self.heads]
        free_batch(graph.cleanup(), self.batch)
        if self.channels == 1:
            take_color(graph)
        graph.inputs[0].shape = ["batch", 3, "height", "width"]
        return graph


class OnnxNetwork(nn.Module):
    """Runs the file's own convolutions on onnxruntime, as the reference that the export is checked against."""

    def __init__(self, body: gs.Graph, picks: Sequence[Pick]) -> None:
        super().__init__()
        self._session, self._picks = open_graph(body), picks

    def forward(self, x: Tensor) -> list[Tensor]:
        names = [pick.head for pick in self._picks]
        rows = [run(self._session, names, {PIXELS: image[None].numpy()}) for image in x]
        maps = (torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True))
        return [head[:, pick.channels] for head, pick in zip(maps, self._picks, strict=True)]

    def follows(self, size: Size, finest_stride: int) -> bool:
        """Whether it runs at `size`, with maps that grow with the input."""
        try:
            heads = self(torch.zeros(1, 3, *size))
        except InputError:
            return False
        finest = tuple(side // finest_stride for side in size)
        return max(head.shape[2:] for head in heads) == finest and all(len(head) == 1 for head in heads)


def with_heads(body: gs.Graph, picks: Sequence[Pick], names: Sequence[str]) -> gs.Graph:
    """A copy of `body` in our opset, whose outputs are `picks`, each made by a convolution of its own."""
    graph = body.copy()
    makers = {tensor.name: tensor.inputs[0] for tensor in graph.outputs}
    graph.outputs = [gs.Variable(name, np.float32, [None] * 4) for name in names]
    for pick, output in zip(picks, graph.outputs, strict=True):
        conv, rows = makers[pick.head], pick.channels.numpy()
        weights = [gs.Constant(f"{output.name}.{n}", w.values[rows]) for n, w in enumerate(conv.inputs[1:])]
        graph.nodes.append(gs.Node("Conv", f"{output.name}/Conv", conv.attrs, [conv.inputs[0], *weights], [output]))
    seen = set()
    for index, node in enumerate(graph.cleanup().toposort().nodes):
        node.name = node.name if node.name and node.name not in seen else f"{node.op}#{index}"
        seen.add(node.name)
    return in_our_opset(graph)


def _follows_softmax(node: gs.Node) -> bool:
    while node.inputs[0].inputs and (node := node.i()).op == "Transpose":
        pass
    return node.op == "Softmax"
