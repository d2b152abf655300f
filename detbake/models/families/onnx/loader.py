"""Another tool's ONNX export: with a YOLO head that we know, or else with its own decode.

The file is the reference. Its network is kept, with any arithmetic on the input, and an import is accepted only if it
gives the file's final outputs.
"""

from dataclasses import replace

import torch

from detbake.core.errors import InputError
from detbake.labels.names import ordered_names
from detbake.models.families.onnx import decoded, yolo
from detbake.models.families.onnx.conventions import try_conventions
from detbake.models.families.source import Source
from detbake.models.formats.onnx.file import OnnxFile, UnreadableError, listed
from detbake.models.formats.onnx.heads import ForeignGraph
from detbake.models.model import LoadedCheckpoint, Model

FAMILY = "onnx"
"""Of a file whose own decode is kept, whatever its architecture."""


@torch.no_grad()
def load(source: Source) -> LoadedCheckpoint:
    """Import the ONNX file that `source` gives.

    Raises:
        InputError: It cannot be shown to be a detector. The message lists its outputs and the way forward.
    """
    file = OnnxFile.read(source.given)
    try:
        foreign = ForeignGraph(file)
        model, family = _read(foreign, source)
    except UnreadableError as reason:
        raise _refusal(source, file, reason) from reason
    if family == FAMILY and source.images:
        model = try_conventions(model, source.images, source.overrides)
    has_names = source.needs_names and file.recorded("names")
    names = ordered_names(file.recorded("names"), "its metadata") if has_names else ()
    return LoadedCheckpoint(replace(model, nms=foreign.plugin_settings or model.nms), family, "an ONNX export", names)


def _read(foreign: ForeignGraph, source: Source) -> tuple[Model, str]:
    if (task := foreign.file.recorded("task")) in ("classify", "semantic", "depth"):
        raise InputError(f"it is a model of task {task!r}, and not a detector")
    if source.family == FAMILY:
        return decoded.load(foreign, source.overrides), FAMILY
    try:
        return yolo.load(foreign, source.family, source.overrides)
    except UnreadableError as fault:
        if source.family is not None:
            raise
        try:
            return decoded.load(foreign, source.overrides), FAMILY
        except UnreadableError as other:
            raise other if isinstance(fault, yolo.NotYoloError) else fault from None


def _refusal(source: Source, file: OnnxFile, reason: UnreadableError) -> InputError:
    count = len(file.outputs)
    arguments = "output" if count == 1 else ", ".join(f"output{n}" for n in range(count)) if count < 4 else "*outputs"
    size = "x".join(str(side) for side in file.size or (640, 640))
    return InputError(
        f"{reason}. Its outputs are {listed(file.outputs)}. If it is a detector, write its decode (docs/custom.md):\n\n"
        "    from detbake import CustomModel, Preprocess, export_onnx\n\n"
        f"    def decode({arguments}):  # torch tensors\n"
        "        return boxes, scores  # corners [B, N, 4] in input pixels, and [B, N, classes] from 0 to 1\n\n"
        f'    model = CustomModel({str(source.given)!r}, "{size}", Preprocess(color="rgb", divisor=255), '
        "decode=decode)\n"
        '    export_onnx(model, "ready.onnx")'
    )
