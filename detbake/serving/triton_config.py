"""The `config.pbtxt` of the network, and of the pipeline in front of it."""

import json
from typing import Any, Literal

from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.spec import SERVED_INPUT, SERVED_OUTPUTS

Backend = Literal["tensorrt", "onnxruntime", "python"]
LABELS = "labels.txt"
_USUAL_BATCH = 8
_BATCHING = {"dynamic_batching": {"max_queue_delay_microseconds": 1000}}
_ENUM_FIELDS = ("data_type", "kind")


def most_pictures(metadata: Metadata) -> int:
    """In one run of the network."""
    return metadata.batch or (metadata.engine.profile.max[0] if metadata.engine else _USUAL_BATCH)


def network_config(name: str, metadata: Metadata, backend: Backend) -> str:
    """Triton batches only a model whose batch is dynamic, and then leaves that axis out of every shape."""
    is_batched = metadata.batch is None
    images, *outputs = (
        _tensor(tensor, dtype.replace("float", "FP").upper(), list(shape[is_batched:]))
        for tensor, (shape, dtype) in metadata.layouts().items()
    )
    outputs[-1]["label_filename"] = LABELS
    is_on_cpu = backend == "python" or metadata.target == "cpu"
    return _text(
        {
            "name": name,
            "backend": backend,
            "max_batch_size": most_pictures(metadata) if is_batched else 0,
            "input": [images],
            "output": outputs,
            **(_BATCHING if is_batched else {}),
            "instance_group": {
                "count": 1,
                "kind": "KIND_CPU" if is_on_cpu else "KIND_GPU" if metadata.engine else "KIND_AUTO",
            },
        }
    )


def pipeline_config(name: str, network: str, metadata: Metadata, instances: int) -> str:
    kinds = ("INT32", "FP32", "FP32", "INT32", "STRING", "INT32")
    shapes = ([1], [-1, 4], [-1], [-1], [-1], [2])
    # In ASCII, which every protobuf parser reads alike.
    parameters = {METADATA_KEY: json.dumps(json.loads(metadata.to_json())), "network": network}
    return _text(
        {
            "name": name,
            "backend": "python",
            "max_batch_size": max(_USUAL_BATCH, most_pictures(metadata)),
            "input": [_tensor(SERVED_INPUT, "STRING", [1])],
            "output": [_tensor(*layout) for layout in zip(SERVED_OUTPUTS, kinds, shapes, strict=True)],
            **_BATCHING,
            "instance_group": {"count": instances, "kind": "KIND_CPU"},
            "parameters": [{"key": key, "value": {"string_value": value}} for key, value in parameters.items()],
        }
    )


def _tensor(name: str, kind: str, dims: list[Any]) -> dict[str, Any]:
    return {"name": name, "data_type": f"TYPE_{kind}", "dims": dims}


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
