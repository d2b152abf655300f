"""Cutting another tool's ONNX export back to its raw heads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime as ort
import onnxslim
import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.spec import PIXELS, Size
from detbake.plugins.artifact import IR_VERSION, OPSET, find_metadata, parse_onnx
from detbake.plugins.session import cpu_session


@dataclass(frozen=True)
class Pick:
    """One of the decoder's maps: these output channels of this convolution."""

    conv: gs.Node
    channels: Tensor


class ForeignGraph:
    def __init__(self, path: Path) -> None:
        model = parse_onnx(path)
        if find_metadata(model):
            raise InputError("it is already a detbake export; export again from the checkpoint")
        self.properties = {entry.key: entry.value for entry in model.metadata_props}
        try:
            onnx.load_external_data_for_model(model, str(path.parent))  # refuses files outside that folder
        except (onnx.checker.ValidationError, OSError) as error:
            raise InputError(f"its external weights cannot be read: {error}") from error
        self.graph = gs.import_onnx(onnxslim.slim(model)).toposort()
        pixels = self.graph.inputs[0]
        if len(self.graph.inputs) > 1 or pixels.dtype != np.float32 or len(pixels.shape) != 4 or pixels.shape[1] != 3:
            raise InputError(f"its input must be one float32 [B, 3, H, W]; got {pixels.dtype} {pixels.shape}")
        if any("Quantize" in node.op or node.op.startswith("QLinear") for node in self.graph.nodes):
            raise InputError("it is already quantized; give the FP32 export, and add --precision int8")
        pixels.name = PIXELS
        self.batch = pixels.shape[0] if isinstance(pixels.shape[0], int) else 1
        self.size: Size | None = tuple(pixels.shape[2:]) if all(isinstance(n, int) for n in pixels.shape[2:]) else None
        self.bins: tuple[float, ...] = ()
        self._after_heads: set[str] = set()
        self.heads = self._find_heads()

    def _find_heads(self) -> list[gs.Node]:
        """The last convolutions before the outputs. One that averages a softmax belongs to the decode."""
        found, waiting = set(), list(self.graph.outputs)
        while waiting:
            tensor = waiting.pop()
            if tensor.name in self._after_heads or not tensor.inputs or tensor.inputs[0].op == "Shape":
                continue
            node = tensor.inputs[0]
            if node.op == "Conv" and not _follows_softmax(node):
                found.add(tensor.name)
                continue
            if node.op == "Conv":
                self.bins = tuple(node.inputs[1].values.ravel().tolist())
            self._after_heads.add(tensor.name)
            waiting += node.inputs
        return [node for node in self.graph.nodes if node.outputs[0].name in found]

    def probe(self, size: Size) -> tuple[list[Tensor], list[Tensor]]:
        """For a picture of noise: each head's map [1, C, h, w], and each 3-D tensor that the file makes of them."""
        graph = self.graph.copy()
        tensors = graph.tensors()
        later = [t for name, t in tensors.items() if name in self._after_heads and t.dtype == np.float32]
        graph.outputs = [*(tensors[head.outputs[0].name] for head in self.heads), *later]
        pixels = np.random.default_rng(0).random((self.batch, 3, *size), np.float32)
        results = [torch.from_numpy(result) for result in _open(graph).run(None, {PIXELS: pixels})]
        count = len(self.heads)
        return [head[:1] for head in results[:count]], [result[:1] for result in results[count:] if result.ndim == 3]

    def body(self) -> gs.Graph:
        """Up to the heads, and no longer tied to a batch or, as far as its constants allow, a size."""
        graph = self.graph.copy()
        tensors = graph.tensors()
        graph.outputs = [tensors[head.outputs[0].name] for head in self.heads]
        for node in graph.cleanup().nodes:
            shape = node.inputs[1] if node.op == "Reshape" else None
            if isinstance(shape, gs.Constant) and shape.values[0] == self.batch:
                node.inputs[1] = gs.Constant(f"{node.outputs[0].name}.shape", np.array([0, *shape.values[1:]]))
                node.attrs.pop("allowzero", None)
        for tensor in graph.tensors().values():
            if isinstance(tensor, gs.Variable):
                tensor.shape = None
        graph.inputs[0].shape = ["batch", 3, "height", "width"]
        return graph


class OnnxNetwork(nn.Module):
    """Runs the file's own convolutions on onnxruntime, as the reference that the export is checked against."""

    def __init__(self, body: gs.Graph, picks: Sequence[Pick]) -> None:
        super().__init__()
        self._session, self._picks = _open(body), picks

    def forward(self, x: Tensor) -> list[Tensor]:
        names = [pick.conv.outputs[0].name for pick in self._picks]
        rows = [self._session.run(names, {PIXELS: picture[None].numpy()}) for picture in x]
        maps = (torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True))
        return [head[:, pick.channels] for head, pick in zip(maps, self._picks, strict=True)]

    def accepts(self, size: Size) -> bool:
        try:
            self(torch.zeros(1, 3, *size))
        except Exception:  # onnxruntime's errors share no base class
            return False
        return True


def with_heads(body: gs.Graph, picks: Sequence[Pick], names: Sequence[str]) -> gs.Graph:
    """A copy of `body` in our opset, whose outputs are `picks`, each made by a convolution of its own."""
    graph = body.copy()
    makers = {tensor.name: tensor.inputs[0] for tensor in graph.outputs}
    graph.outputs = [gs.Variable(name, np.float32, [None] * 4) for name in names]
    for pick, output in zip(picks, graph.outputs, strict=True):
        conv, rows = makers[pick.conv.outputs[0].name], pick.channels.numpy()
        weights = [gs.Constant(f"{output.name}.{n}", w.values[rows]) for n, w in enumerate(conv.inputs[1:])]
        graph.nodes.append(gs.Node("Conv", f"{output.name}/Conv", conv.attrs, [conv.inputs[0], *weights], [output]))
    seen = set()
    for index, node in enumerate(graph.cleanup().toposort().nodes):
        node.name = node.name if node.name and node.name not in seen else f"{node.op}#{index}"
        seen.add(node.name)
    try:
        return gs.import_onnx(onnx.version_converter.convert_version(gs.export_onnx(graph), OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"its opset {graph.opset} cannot be converted; export it with opset {OPSET}: {error}"
        ) from error


def _follows_softmax(node: gs.Node) -> bool:
    while node.inputs[0].inputs and (node := node.i()).op == "Transpose":
        pass
    return node.op == "Softmax"


def _open(graph: gs.Graph) -> ort.InferenceSession:
    model = gs.export_onnx(graph.cleanup())
    model.ir_version = IR_VERSION
    try:
        return cpu_session(model.SerializeToString())
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"onnxruntime cannot load it: {error}") from error
