"""`export_onnx`: checkpoint, raw heads, precision, decode, NMS, check, file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from detbake import __version__
from detbake.core.errors import InputError
from detbake.core.files import PathLike, file_sha256, require_writable, write_together
from detbake.core.metadata import Metadata, Origin
from detbake.core.spec import (
    MAX_BATCH,
    InputType,
    NmsChoice,
    Precision,
    SizeLike,
    parse_size,
    require_choice,
    require_count,
)
from detbake.export.assembly import assemble
from detbake.export.check import check_export, probe_pictures
from detbake.export.half import find_fragile_nodes, to_half
from detbake.export.tracing import trace_decode, trace_network
from detbake.images.prepare import normalise
from detbake.models.loading import load_checkpoint
from detbake.models.names import read_names

log = logging.getLogger(__name__)


def export_onnx(
    checkpoint: PathLike,
    output: PathLike,
    *,
    family: str | None = None,
    names: PathLike | Sequence[str] | None = None,
    size: SizeLike | None = None,
    dynamic_size: bool = False,
    batch: int | Literal["dynamic"] = 1,
    conf: float = 0.25,
    iou: float | None = None,
    max_det: int = 300,
    multi_label: bool | None = None,
    agnostic: bool = False,
    max_candidates: int | None = None,
    precision: Precision = "fp32",
    calib: PathLike | None = None,
    min_agreement: float | None = None,
    nms: NmsChoice = "auto",
    input: InputType = "uint8",
) -> Metadata:
    """Export a checkpoint to one ONNX file that goes from pixels to final boxes, and return its metadata.

    The options are those of `detbake export`; `size`, `iou` and `multi_label` follow the family's own predictor unless
    given. `output` is replaced only after the graph has been checked against the PyTorch model.
    """
    checkpoint, output = Path(checkpoint), Path(output)
    require_choice("nms", nms, NmsChoice)
    if batch != "dynamic":
        require_count('batch, unless it is "dynamic",', batch, MAX_BATCH)
    if isinstance(names, str | os.PathLike):
        require_writable(output, Path(names))
        names = read_names(Path(names))
    require_writable(output, checkpoint)
    if output.suffix.lower() != ".onnx":
        raise InputError(f"the output's name must end in .onnx; got {output}")

    loaded = load_checkpoint(checkpoint, family, names)
    model = loaded.model
    metadata = Metadata(
        family=loaded.family,
        class_names=loaded.class_names,
        size=model.size if size is None else parse_size(size, model.stride),
        stride=model.stride,
        dynamic_size=dynamic_size,
        batch=None if batch == "dynamic" else batch,
        input=input,
        precision=precision,
        preprocess=model.preprocess,
        nms_form="plugin" if nms == "auto" else nms,
        nms=replace(
            model.nms,
            conf=conf,
            iou=model.nms.iou if iou is None else iou,
            max_det=max_det,
            multi_label=model.nms.multi_label if multi_label is None else multi_label,
            agnostic=agnostic,
            max_candidates=max_candidates,
        ),
        origin=Origin(checkpoint.name, file_sha256(checkpoint), loaded.weights, __version__, str(torch.__version__)),
    )
    log.info("Loaded %s with %d classes from %s (%s)", loaded.family, model.classes, checkpoint, loaded.weights)
    for assumption in model.assumptions:
        log.info("Assuming %s", assumption)

    network, decode = trace_network(model, metadata), trace_decode(model, metadata)
    if precision == "fp16":
        inputs = normalise(probe_pictures(metadata.size), metadata.preprocess)[:, None]
        network = to_half(network, find_fragile_nodes(network, inputs))
    exported = assemble(network, decode, metadata)
    check_export(exported, model, metadata)
    log.info("Checked the network, decode and NMS against PyTorch")
    write_together({output: exported.SerializeToString()})
    return metadata
