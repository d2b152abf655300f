"""Cutting another tool's ONNX export at its heads: the body before them, and the tail after them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.settings import Size
from detbake.core.tensors import PIXELS
from detbake.models.formats.onnx.file import OnnxFile, free_batch, in_our_opset, open_graph, run
from detbake.models.formats.onnx.input import take_color
from detbake.models.formats.onnx.regions import Regions
from detbake.models.formats.onnx.tail import Tail


@dataclass(frozen=True)
class Pick:
    """One of the decoder's heads: the tensor with this name, or these of its channels."""

    head: str
    channels: Tensor | None = None

    def take(self, head: Tensor) -> Tensor:
        """Its part of the whole tensor [B, channels, ...]."""
        return head if self.channels is None else head[:, self.channels]


class ForeignGraph:
    """A file's graph in the form that `OnnxFile.plain_graph` gives, which can be cut at any of its tensors."""

    def __init__(self, file: OnnxFile) -> None:
        graph, self.takes_bytes, self.plugin_settings = file.plain_graph()
        self.file, self.graph, shape = file, graph, graph.inputs[0].shape
        self.has_fixed_batch = isinstance(shape[0], int) and shape[0] > 0
        self.batch: int = shape[0] if self.has_fixed_batch else 1
        self.channels: int = shape[1]
        self.size: Size | None = file.size
        self.refresh()

    def refresh(self) -> None:
        """Take note of any nodes and outputs that were added to `graph`."""
        self.regions, self.output_names = Regions(self.graph), [output.name for output in self.graph.outputs]

    def sample(self, names: Sequence[str], inputs: Iterable[np.ndarray]) -> list[dict[str, np.ndarray]]:
        """The tensors with these `names`, for each of `inputs` [1, 3, H, W] repeated to fill the file's batch."""
        session = open_graph(self._up_to(names), names)
        feeds = ({PIXELS: pixels[:, : self.channels].repeat(self.batch, 0)} for pixels in inputs)
        return [dict(zip(names, run(session, names, feed), strict=True)) for feed in feeds]

    def tail(self, heads: Sequence[str], size: Size, outputs: Sequence[str] | None = None) -> Tail:
        """What the file makes of `heads`, up to `outputs` or else its own, for an input of `size`."""
        graph = self._up_to(self.output_names if outputs is None else outputs)
        shapes = [node.outputs[0].name for node in graph.nodes if node.op == "Shape"]
        names = [*heads, *(name for name in shapes if name not in self.regions.selected)]
        tensors = graph.tensors()
        for name, values in self.sample(names, [np.zeros((1, 3, *size), np.float32)])[0].items():
            tensors[name].inputs.clear()
            if name in heads:
                tensors[name].shape, tensors[name].dtype = list(values.shape), values.dtype
            else:
                tensors[name].to_constant(values)
        graph.inputs = [tensors[name] for name in heads]
        return Tail(graph.cleanup(), size, self.batch)

    def body(self, heads: Sequence[str]) -> gs.Graph:
        """From three channels to `heads`, no longer tied to a batch or, as far as its constants allow, a size."""
        graph = self._up_to(heads)
        free_batch(graph, self.batch if self.has_fixed_batch else None)
        if self.channels == 1:
            take_color(graph)
        graph.inputs[0].shape = ["batch", 3, "height", "width"]
        return graph

    def _up_to(self, names: Sequence[str]) -> gs.Graph:
        graph = self.graph.copy()
        tensors = graph.tensors()
        graph.outputs = [tensors[name] for name in dict.fromkeys(names)]
        return graph.cleanup()


class OnnxNetwork(nn.Module):
    """Runs the file's own layers on onnxruntime, as the reference that the export is checked against."""

    def __init__(self, body: gs.Graph, picks: Sequence[Pick]) -> None:
        super().__init__()
        self._session, self._picks = open_graph(body), picks

    def forward(self, x: Tensor) -> list[Tensor]:
        """The picked heads for float32 [B, 3, H, W], one image at a time."""
        names = [pick.head for pick in self._picks]
        rows = [run(self._session, names, {PIXELS: image[None].numpy()}) for image in x]
        maps = (torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True))
        return [pick.take(head) for head, pick in zip(maps, self._picks, strict=True)]

    def follows(self, size: Size, finest_stride: int) -> bool:
        """Whether it runs at `size`, with maps that grow with the input."""
        try:
            heads = self(torch.zeros(1, 3, *size))
        except InputError:
            return False
        finest = tuple(side // finest_stride for side in size)
        return max(head.shape[2:] for head in heads) == finest and all(len(head) == 1 for head in heads)


def with_heads(body: gs.Graph, picks: Sequence[Pick], names: Sequence[str]) -> gs.Graph:
    """A copy of `body` in our opset, whose outputs are `picks`. Part of a convolution becomes one of its own."""
    graph = body.copy()
    heads = {tensor.name: tensor for tensor in graph.outputs}
    for tensor in graph.tensors().values():
        tensor.name += ".given" if tensor.name in names else ""
    graph.outputs = [gs.Variable(name, np.float32) for name in names]
    for pick, output in zip(picks, graph.outputs, strict=True):
        graph.nodes.append(_picking(heads[pick.head], pick.channels, output))
    seen = set()
    for index, node in enumerate(graph.cleanup().toposort().nodes):
        node.name = node.name if node.name and node.name not in seen else f"{node.op}#{index}"
        seen.add(node.name)
    return in_our_opset(graph)


def _picking(head: gs.Tensor, channels: Tensor | None, output: gs.Variable) -> gs.Node:
    maker = head.inputs[0]
    if channels is None:
        return gs.Node("Identity", f"{output.name}/Identity", {}, [head], [output])
    rows = channels.numpy()
    is_whole = maker.op == "Conv" and np.array_equal(rows, np.arange((maker.inputs[1].shape or [0])[0]))
    can_split = maker.op == "Conv" and (is_whole or maker.attrs.get("group", 1) == 1)
    if can_split and all(isinstance(weights, gs.Constant) for weights in maker.inputs[1:]):
        weights = [gs.Constant(f"{output.name}.{n}", w.values[rows]) for n, w in enumerate(maker.inputs[1:])]
        return gs.Node("Conv", f"{output.name}/Conv", maker.attrs, [maker.inputs[0], *weights], [output])
    indices = gs.Constant(f"{output.name}.channels", rows)
    return gs.Node("Gather", f"{output.name}/Gather", {"axis": 1}, [head, indices], [output])
