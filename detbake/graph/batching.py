"""Taking a batch one image at a time, as a CPU does best: the maps of a true batch leave its cache, and fill memory.

A file for the CPU does so by itself, in a loop. Any other is changed when it is opened there.
"""

from dataclasses import replace

import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.tensors import LOOP_NAME
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder


def with_loop(model: onnx.ModelProto, metadata: Metadata, batch: int | None) -> tuple[onnx.ModelProto, Metadata]:
    """Wrap an artifact for one image so that it takes `batch` of them, or any number for None."""
    body = gs.import_onnx(model)
    graph = gs.Graph(name=body.name, opset=body.opset)
    ends = [
        gs.Variable(end.name, end.dtype, [batch or "batch", *end.shape[1:]]) for end in (*body.inputs, *body.outputs)
    ]
    graph.inputs, graph.outputs = ends[:1], ends[1:]
    for end in (*body.inputs, *body.outputs):  # a body may not reuse the names around it
        end.name = f"{LOOP_NAME}/{end.name}"
    b = Builder(graph, LOOP_NAME)
    loop = b.node("Scan", [b.op("Unsqueeze", ends[0], [1])], len(graph.outputs), {"body": body, "num_scan_inputs": 1})
    loop.name = LOOP_NAME
    for stacked, output in zip(loop.outputs, graph.outputs, strict=True):
        b.node("Squeeze", (stacked, [1]), 0, {}).outputs = [output]
    wrapped = replace(metadata, batch=batch)
    return to_onnx(graph, wrapped), wrapped


def has_loop(model: onnx.ModelProto) -> bool:
    """Whether `with_loop` made it."""
    return any(node.name == LOOP_NAME for node in model.graph.node)


def without_loop(model: onnx.ModelProto, metadata: Metadata) -> tuple[onnx.ModelProto, Metadata]:
    """The inverse of `with_loop`. Any other artifact is returned as it is."""
    if not has_loop(model):
        return model, metadata
    body = next(node.attrs["body"] for node in gs.import_onnx(model).nodes if node.name == LOOP_NAME)
    for end in (*body.inputs, *body.outputs):
        end.name = end.name.removeprefix(f"{LOOP_NAME}/")
    single = replace(metadata, batch=1)
    return to_onnx(body, single), single


def declare_batch(model: onnx.ModelProto, metadata: Metadata, batch: int | None) -> tuple[onnx.ModelProto, Metadata]:
    """Give an artifact whose metadata has `any_batch` another batch, or a dynamic one for None, in place."""
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        for axis in value.type.tensor_type.shape.dim[:1]:
            if axis.dim_value == metadata.batch:
                setattr(axis, "dim_value" if batch else "dim_param", batch or "batch")
    changed = replace(metadata, batch=batch, any_batch=False)
    onnx.helper.set_model_props(model, {METADATA_KEY: changed.to_json()})
    return model, changed
