"""The `config.pbtxt` and the model file of the network, and the config of the pipeline in front of it."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import ModelProto, helper, numpy_helper, shape_inference

from detbake.core.errors import InputError
from detbake.core.files import read_input
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.served import served_layouts
from detbake.core.settings import Layout
from detbake.core.tensors import INPUT_NAME, SERVED_INPUT
from detbake.graph.artifact import parse_onnx
from detbake.graph.batching import declare_batch, without_loop
from detbake.plugins.attach import with_nms

log = logging.getLogger(__name__)

Backend = Literal["tensorrt", "onnxruntime", "python"]
LABELS = "labels.txt"
_USUAL_BATCH = 8
_BATCHING = {"dynamic_batching": {"max_queue_delay_microseconds": 1000}}
# onnxruntime's CUDA provider would otherwise quietly cut FP32 to ten bits of mantissa.
_CUDA_WITHOUT_TF32 = {"name": "cuda", "parameters": {"key": "use_tf32", "value": "0"}}
_ENUM_FIELDS = ("data_type", "kind")


def largest_batch(metadata: Metadata, backend: Backend) -> int:
    """The most images in one run of the network."""
    if metadata.batch:
        return metadata.batch
    if metadata.engine:
        return metadata.engine.profile.max[0]
    # Triton refuses an engine whose profile is below max_batch_size, and trtexec's default profile is one image.
    return 1 if backend == "tensorrt" else _USUAL_BATCH


def _as_served(metadata: Metadata, backend: Backend) -> Metadata:
    """An ONNX file's fixed batch becomes an upper limit where it can, or a lone request would pay for all of it."""
    return replace(metadata, batch=None, any_batch=False) if metadata.any_batch and backend != "tensorrt" else metadata


def network_file(artifact: Path, metadata: Metadata, backend: Backend) -> bytes:
    """Return the model file for a backend, which must compute what `Detector` computes.

    Triton's onnxruntime backend cannot be given the session options of `graph.session`.

    Raises:
        InputError: For INT8 that needs one of them.
    """
    if backend == "tensorrt" and not (metadata.batch or metadata.engine):
        log.warning(
            "the profile of %s is unknown, so Triton will run one image at a time. For larger batches, give the JSON "
            "that `detbake build --print-command` wrote with --metadata",
            artifact,
        )
    if backend == "tensorrt":
        return read_input(artifact)
    if backend == "onnxruntime" and metadata.precision == "int8" and not metadata.fits_16_bits:
        raise InputError(
            f"{artifact} is INT8, which Triton's onnxruntime backend can compute wrongly: its integer kernels overflow "
            "on some CPUs, and it has no setting against that. Use --backend python, or package an engine"
        )
    model = parse_onnx(artifact)
    if metadata.batch == 1:
        model, _ = without_loop(model, metadata)
    if metadata.compares_all_candidates:
        model, _ = with_nms(model, metadata, "static", metadata.nms, for_onnxruntime=True)
    if metadata.any_batch:
        model, _ = declare_batch(model, metadata, None)
    if backend == "onnxruntime":
        _keep_padding_from_fusing(model)
    return model.SerializeToString()


def _keep_padding_from_fusing(model: ModelProto) -> None:
    """Before 1.32, onnxruntime moves zero padding into a MaxPool, where padding means minus infinity.

    It does so only if every bit of the value is clear, so padding with -0.0 computes the same and is left alone.
    """
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    pooled = {node.input[0] for node in graph.node if node.op_type == "MaxPool"}
    pads = [node for node in graph.node if node.op_type == "Pad" and node.output[0] in pooled]
    if not pads:
        return
    types = {
        value.name: value.type.tensor_type.elem_type for value in shape_inference.infer_shapes(model).graph.value_info
    }
    for pad in pads:
        value = pad.input[2] if len(pad.input) > 2 else ""
        if not value or (value in constants and not numpy_helper.to_array(constants[value]).any()):
            zero = np.array(-0.0, helper.tensor_dtype_to_np_dtype(types[pad.output[0]]))
            graph.initializer.append(numpy_helper.from_array(zero, name := f"{pad.output[0]}.negative_zero"))
            pad.input[:] = [*pad.input[:2], name, *pad.input[3:]]


def network_config(name: str, metadata: Metadata, backend: Backend) -> str:
    """Triton batches only a model whose batch is dynamic, and then leaves that axis out of every shape."""
    largest, metadata = largest_batch(metadata, backend), _as_served(metadata, backend)
    is_batched = metadata.batch is None
    tensors = {
        tensor: _tensor(tensor, (shape[is_batched:], dtype)) for tensor, (shape, dtype) in metadata.layouts().items()
    }
    tensors["scores" if metadata.nms_form == "none" else "det_classes"]["label_filename"] = LABELS
    is_on_cpu = backend == "python" or metadata.traits.prefers_cpu
    accelerators = {"execution_accelerators": {"gpu_execution_accelerator": _CUDA_WITHOUT_TF32}}
    return _text(
        {
            "name": name,
            "backend": backend,
            "max_batch_size": largest if is_batched else 0,
            "input": [tensors.pop(INPUT_NAME)],
            "output": list(tensors.values()),
            **(_BATCHING if is_batched else {}),
            **({"optimization": accelerators} if backend == "onnxruntime" and not is_on_cpu else {}),
            "instance_group": {
                "count": 1,
                "kind": "KIND_CPU" if is_on_cpu else "KIND_GPU" if backend == "tensorrt" else "KIND_AUTO",
            },
        }
    )


def pipeline_config(name: str, network: str, metadata: Metadata, instances: int, backend: Backend) -> str:
    """The config of the model that takes encoded images, and calls the model named `network`."""
    # In ASCII, which every protobuf parser reads alike.
    parameters = {METADATA_KEY: json.dumps(json.loads(_as_served(metadata, backend).to_json())), "network": network}
    parameters["network_batch"] = str(batch := largest_batch(metadata, backend))
    return _text(
        {
            "name": name,
            "backend": "python",
            "max_batch_size": max(_USUAL_BATCH, batch),
            "input": [_tensor(SERVED_INPUT, ((1,), "object"))],
            "output": [_tensor(*entry) for entry in served_layouts(metadata).items()],
            **_BATCHING,
            "instance_group": {"count": instances, "kind": "KIND_CPU"},
            "parameters": [{"key": key, "value": {"string_value": value}} for key, value in parameters.items()],
        }
    )


def _tensor(name: str, layout: Layout) -> dict[str, Any]:
    shape, dtype = layout
    kind = "STRING" if dtype == "object" else dtype.replace("float", "FP").upper()
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": list(shape)}


def _text(message: dict[str, Any], indent: str = "") -> str:
    """Protobuf's text format, whose numbers, ASCII strings and lists of them are JSON's."""
    lines = []
    for field, value in message.items():
        members = value if isinstance(value, list) else [value]
        if isinstance(members[0], dict):
            lines += [f"{indent}{field} {{\n{_text(member, indent + '  ')}{indent}}}\n" for member in members]
        else:
            lines.append(f"{indent}{field}: {value if field in _ENUM_FIELDS else json.dumps(value)}\n")
    return "".join(lines)
