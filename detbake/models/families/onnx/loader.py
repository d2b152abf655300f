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
    count, description = len(file.outputs), _likely_description(file)
    arguments = "output" if count == 1 else ", ".join(f"output{n}" for n in range(count)) if count < 4 else "*outputs"
    decode = [
        f"def decode({arguments}):  # torch tensors, with the batch first",
        "    return boxes, scores  # corners [B, N, 4] in input pixels, and [B, N, classes] from 0 to 1",
    ]
    lines = [
        "import detbake",
        *([] if description else decode),
        'preprocess = detbake.Preprocess(color="rgb", divisor=255)  # as in training',
        f"model = detbake.CustomModel({str(source.given)!r}, {file.size or (640, 640)}, preprocess, "
        f"{description or 'decode=decode'})",
        'detbake.export_onnx(model, "ready.onnx")',
    ]
    advice = "This description fits their shapes; check it against the model" if description else "Write its decode"
    code = "".join(f"\n    {line}" for line in lines)
    return InputError(f"{reason}. Its outputs are {listed(file.outputs)}. {advice} (docs/custom.md):{code}")


def _likely_description(file: OnnxFile) -> str | None:
    """The arguments of a CustomModel, for the commonest raw outputs. Only the model's own code could prove them."""
    shapes = [list(output.shape or ()) for output in file.outputs]
    if len(shapes) < 3 or not all(len(shape) > 2 and all(isinstance(n, int) for n in shape[1:]) for shape in shapes):
        return None
    tables, maps = ({shape[axis] for shape in shapes if len(shape) == rank} for axis, rank in ((2, 3), (1, 4)))
    if len(tables) == 2 and 32 in tables and not maps:  # NanoDet and PicoDet
        return 'boxes=detbake.Distances(bins=range(8)), scores=detbake.ScoreRule("none")'
    count, width = map(int, file.recorded("kpt_shape") or (0, 0))
    if not tables and maps == {64 + len(file.recorded("names") or ()) + count * width}:  # Ultralytics' raw heads
        fields = f", fields=[detbake.Keypoints({count}, confidence={width == 3})]" if count else ""
        return f"boxes=detbake.Distances(bins=range(16)){fields}"
    return None
