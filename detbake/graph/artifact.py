"""An ONNX graph together with its metadata."""

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_graphsurgeon as gs
from google.protobuf.message import DecodeError

from detbake import __version__
from detbake.core.errors import InputError
from detbake.core.files import read_input, refuse_checkpoint
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.settings import NmsForm, NmsSettings
from detbake.plugins.attach import attach_nms, settle_rule

OPSET = 18
IR_VERSION = 9
"""The oldest that has opset 19. Left alone, onnx would stamp its own newest, which older runtimes refuse."""


def to_onnx(graph: gs.Graph, metadata: Metadata | None = None) -> onnx.ModelProto:
    model = gs.export_onnx(graph.cleanup().toposort(mode="nodes"))  # sorting functions too never ends beside an If
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "detbake", __version__
    if metadata is not None:  # graphsurgeon drops metadata, so it goes in last
        onnx.helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
    return model


def parse_onnx(path: Path) -> onnx.ModelProto:
    try:
        model = onnx.load_from_string(read_input(path))
    except DecodeError as error:
        raise InputError(f"{path} is not an ONNX file, or is truncated") from error
    if not model.graph.node or not model.opset_import:
        raise InputError(f"{path} is not an ONNX file, or is truncated")
    return model


def find_metadata(model: onnx.ModelProto) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == METADATA_KEY), None)


def read_artifact(path: Path) -> tuple[onnx.ModelProto, Metadata]:
    refuse_checkpoint(path)
    model = parse_onnx(path)
    if (text := find_metadata(model)) is None:
        raise InputError(f"{path} has no detbake metadata; make the ONNX file with `detbake export CHECKPOINT`")
    if any(map(onnx.external_data_helper.uses_external_data, onnx.external_data_helper._get_all_tensors(model))):
        raise InputError(
            f"{path} keeps data in other files, which no export does and which is not read; export it again"
        )
    return model, Metadata.from_json(text, path)


def with_nms(
    model: onnx.ModelProto, metadata: Metadata, form: NmsForm, settings: NmsSettings, for_onnxruntime: bool = False
) -> tuple[onnx.ModelProto, Metadata]:
    """The same detector with another NMS.

    With `for_onnxruntime`, the static form compares only the candidates that reach the threshold. That gives the same
    results far sooner there, since onnxruntime would write every step of all the comparisons to memory.
    """
    settings = settle_rule(form, settings)
    graph, changed = gs.import_onnx(model), replace(metadata, nms_form=form, nms=settings)
    is_trimmed = metadata.target == "cpu" or (for_onnxruntime and form == "static")
    attach_nms(graph, form, settings, fixed_shapes=not is_trimmed)
    return to_onnx(graph, changed), changed
