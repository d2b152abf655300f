"""An ONNX graph together with its metadata."""

from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from detbake import __version__
from detbake.core.errors import InputError
from detbake.core.files import read_input, refuse_checkpoint
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.graph.walking import stored_tensors

OPSET = 18
IR_VERSION = 9
"""The oldest that has opset 19. Left alone, onnx would stamp its own newest, which older runtimes refuse."""


def to_onnx(graph: gs.Graph, metadata: Metadata | None = None) -> onnx.ModelProto:
    """Clean up and sort `graph` in place, and return it as a model that holds `metadata`."""
    model = gs.export_onnx(graph.cleanup().toposort(mode="nodes"))  # sorting functions too never ends beside an If
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "detbake", __version__
    if metadata is not None:  # graphsurgeon drops metadata, so it goes in last
        onnx.helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    return model


def parse_onnx(path: Path, contents: bytes | None = None) -> onnx.ModelProto:
    """Any ONNX file, from its `contents` if those have been read already.

    Raises:
        InputError: It cannot be read, or is not ONNX.
    """
    try:
        model = onnx.load_from_string(read_input(path) if contents is None else contents)
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX file, or is truncated") from error
    if not model.graph.node or not model.opset_import:
        raise InputError(f"{path} is not an ONNX file, or is truncated")
    return model


def find_metadata(model: onnx.ModelProto) -> str | None:
    """The JSON text of detbake's metadata, or None for another tool's file."""
    return next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)


def read_artifact(path: Path) -> tuple[onnx.ModelProto, Metadata]:
    """An exported ONNX file and its metadata.

    Raises:
        InputError: It cannot be read, or detbake did not export it.
    """
    refuse_checkpoint(path)
    return parse_artifact(read_input(path), path)


def parse_artifact(contents: bytes, path: Path) -> tuple[onnx.ModelProto, Metadata]:
    """`read_artifact` for `contents` that have been read from `path`."""
    model = parse_onnx(path, contents)
    if (text := find_metadata(model)) is None:
        raise InputError(f"{path} has no detbake metadata; make the ONNX file with `detbake export CHECKPOINT`")
    if any(map(onnx.external_data_helper.uses_external_data, stored_tensors(model))):
        raise InputError(
            f"{path} keeps data in other files, which no export does and which is not read; export it again"
        )
    return model, Metadata.from_json(text, path)
