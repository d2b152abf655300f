"""Turning the network, and the decode after it, into two separate graphs.

Kept apart, precision can be lowered in the first without any rule for telling where the second starts.
"""

import copy
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxslim
import torch
from torch import Tensor, nn

from detbake.core.errors import DetbakeError, InputError
from detbake.core.metadata import Metadata
from detbake.core.tensors import PIXELS, THRESHOLD_NAME, candidate_layouts, candidate_names
from detbake.export.checks.frozen import require_free_decode, require_nothing_frozen
from detbake.export.passes import rewrite
from detbake.export.targets import target_named
from detbake.graph.artifact import IR_VERSION, to_onnx
from detbake.models.heads.decoder import Decoder
from detbake.models.heads.function import FunctionDecoder
from detbake.models.layers.blocks import Wired
from detbake.models.layers.deformable import StandardDeformableConvs
from detbake.models.layers.traceable import traceable_transformers
from detbake.models.model import Model

BATCH, HEIGHT, WIDTH = "batch", "height", "width"


def _opset(metadata: Metadata) -> int:
    return target_named(metadata.target).opset(metadata.precision)


def trace_network(model: Model, metadata: Metadata) -> gs.Graph:
    """`pixels` to raw heads. It takes a single image whatever the batch, so that it can be measured cheaply."""
    network = _plain_network(model, metadata)
    if model.reference != "rebuild":
        require_nothing_frozen(network, model, metadata)
    return rewrite(network, target_named(metadata.target).passes(metadata))


def _plain_network(model: Model, metadata: Metadata) -> gs.Graph:
    axes = ({} if metadata.batch == 1 else {0: BATCH}) | ({2: HEIGHT, 3: WIDTH} if metadata.dynamic_size else {})
    example = torch.zeros(1, 3, *metadata.size)
    if model.graph is not None:
        graph = model.graph.copy()
        graph.opset, graph.import_domains = _opset(metadata), None  # 19 changes nothing that a network uses
        graph.inputs[0].shape = [axes.get(axis, extent) for axis, extent in enumerate(example.shape)]
        return gs.import_onnx(onnxslim.slim(to_onnx(graph)))
    # The tracer names a node after the first name that its module has, so layers get their checkpoint's names first.
    sourced = (layer for layer in model.network.modules() if hasattr(layer, "source"))
    aliases = {f"@{layer.source}".replace(".", ":"): layer for layer in sourced}
    network = Wired(lambda m, x: m.whole(x), **aliases, whole=model.network) if aliases else model.network
    if model.reference != "rebuild":
        network = _standardised(network)
    graph = trace(network, {PIXELS: example}, model.decoder.head_names, {PIXELS: axes}, _opset(metadata))
    names = {node.name for node in graph.nodes}
    for node in graph.nodes:
        if (short := "/" + node.name.rpartition("@")[2].replace(":", ".")) not in names and "@" in node.name:
            names.add(short)
            node.name = short
    return graph


def trace_decode(model: Model, metadata: Metadata) -> gs.Graph:
    """Raw heads, and for a dynamic size `pixels`, to the candidates: `boxes`, `scores` and the fields."""
    pixels = torch.zeros(1, 3, *metadata.size)
    examples = {PIXELS: pixels, **dict(zip(model.decoder.head_names, model.network(pixels), strict=True))}
    batch = None if metadata.any_batch else metadata.batch
    examples = {name: value.expand(batch or 1, *value.shape[1:]) for name, value in examples.items()}
    axes = {
        name: ({} if batch else {0: BATCH})
        | ({axis: f"{name}_{axis}" for axis in _size_axes(value)} if metadata.dynamic_size else {})
        for name, value in examples.items()
    }
    module = _Decode(model.decoder, metadata)
    graph = trace(module, examples, candidate_names(metadata.fields), axes, _opset(metadata))
    for output, example in zip(graph.outputs, module(*examples.values()), strict=True):
        grows = metadata.dynamic_size and metadata.nms_form == "none"
        output.shape = [metadata.batch or BATCH, "cells" if grows else example.shape[1], *example.shape[2:]]
    if metadata.batch is None and isinstance(model.decoder, FunctionDecoder):
        require_free_decode(graph, model, metadata)
    return graph


def trace_selection(model: Model, metadata: Metadata) -> tuple[gs.Graph, gs.Graph]:
    """The two halves of a decode that selects by score: from gates to masks, and from rows to candidates."""
    decoder, pixels, opset = model.grid, torch.zeros(1, 3, *metadata.size), _opset(metadata)
    heads = decoder.by_level(zip(decoder.head_names, model.network(pixels), strict=True))
    maps, layouts = (
        dict(head for level in heads for head in level.values()),
        candidate_layouts(1, "cells", model.classes, decoder.fields),
    )
    gates, levels = {name: maps[name] for name in decoder.gate_heads}, range(len(decoder.strides))
    rows = {name: head[0, :, :1, 0].T.repeat(2, 1) for name, head in maps.items() if name not in gates}
    positions = {f"positions{level}": torch.zeros(2, dtype=torch.int64) for level in levels}
    axes = {name: {0: f"{name}_0"} for name in (*rows, *positions)}
    if metadata.dynamic_size:
        axes |= {name: {2: f"{name}_2", 3: f"{name}_3"} for name in (PIXELS, *gates)}

    def decode(module: nn.Module, pixels: Tensor, *values: Tensor) -> list[Tensor]:
        size = pixels.shape[2:] if metadata.dynamic_size else metadata.size
        candidates = decoder.decode_at(values[: len(maps)], values[len(maps) :], size)
        return [candidates[name] for name in layouts]

    gating = Wired(lambda module, threshold, *heads: decoder.gate(heads, threshold))
    masks = trace(gating, {THRESHOLD_NAME: torch.zeros(1), **gates}, [f"mask{n}" for n in levels], axes, opset)
    graph = trace(Wired(decode), {PIXELS: pixels, **maps, **rows, **positions}, list(layouts), axes, opset)
    for output in graph.outputs:
        output.shape = list(layouts[output.name][0])
    return masks, graph


def _size_axes(head: Tensor) -> range:
    """Those that may follow the input's size. Only a map's channels are known not to."""
    return range(2 if head.ndim == 4 else 1, head.ndim)


def _standardised(network: nn.Module) -> nn.Module:
    """A user's network under its own layer names, with operators that ONNX lacks written in those that it has."""

    def forward(x: Tensor) -> list[Tensor]:
        with StandardDeformableConvs(), traceable_transformers():
            return network.forward(x)

    twin = copy.copy(network)
    twin.forward = forward
    return twin


class _Decode(nn.Module):
    def __init__(self, decoder: Decoder, metadata: Metadata) -> None:
        super().__init__()
        self.decoder, self.metadata = decoder, metadata

    def forward(self, pixels: Tensor, *heads: Tensor) -> list[Tensor]:
        metadata = self.metadata
        size = pixels.shape[2:] if metadata.dynamic_size else metadata.size
        if metadata.nms_form == "none":
            candidates = self.decoder.decode_all(heads, size)
        else:
            candidates = self.decoder.decode_best(heads, size, metadata.nms.candidate_cap(), metadata.dynamic_size)
        return [candidates[name] for name in candidate_names(metadata.fields)]


def trace(
    module: nn.Module,
    examples: dict[str, Tensor],
    outputs: Sequence[str],
    axes: dict[str, dict[int, str]],
    opset: int,
) -> gs.Graph:
    """Export `module` for named `examples`, with the free `axes` of each, and simplify the graph.

    Raises:
        InputError: The exporter cannot write one of its operators.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings(), _naming_the_cause():
        # The tracer warns of its own deprecation, and of each channel count that it takes as constant.
        warnings.simplefilter("ignore")
        # The TorchScript exporter is several times faster than torch.export, and writes the opset that it is asked for.
        torch.onnx.export(
            module.eval(),
            tuple(examples.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(examples),
            output_names=list(outputs),
            dynamic_axes={name: free for name, free in axes.items() if name in examples},
            opset_version=opset,
            dynamo=False,
        )
        traced = onnx.load_from_string(buffer.getvalue())
        traced.ir_version = IR_VERSION
        return _without_float64(gs.import_onnx(onnxslim.slim(traced)))


def _without_float64(graph: gs.Graph) -> gs.Graph:
    """TensorRT has no float64, to which the exporter promotes some arithmetic on shapes."""
    for tensor in graph.tensors().values():
        if tensor.dtype == np.float64 and isinstance(tensor, gs.Constant):
            tensor.values = tensor.values.astype(np.float32)
        elif tensor.dtype == np.float64:
            tensor.dtype = np.dtype(np.float32)
    for node in graph.nodes:
        if node.op == "Cast" and node.attrs["to"] == onnx.TensorProto.DOUBLE:
            node.attrs["to"] = onnx.TensorProto.FLOAT
    return graph


@contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except DetbakeError:
        raise
    except Exception as error:  # the exporter's errors share no base class
        reason = " ".join(str(error).split("[Caused by")[0].split("Please feel free")[0].split())[:400]
        raise InputError(
            f"the model cannot be exported to ONNX: {reason.rstrip('.')}. Write that step with other operators"
        ) from error
