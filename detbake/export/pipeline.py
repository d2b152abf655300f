"""`export_onnx`: checkpoint, raw heads, precision, decode, NMS, check, file."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from detbake import __version__
from detbake.core.errors import InputError
from detbake.core.files import PathLike, file_sha256, require_writable, write_together
from detbake.core.metadata import Metadata, Origin
from detbake.core.spec import (
    DEFAULT_MIN_AGREEMENT,
    MAX_BATCH,
    InputType,
    Int8Budget,
    NmsChoice,
    Precision,
    SizeLike,
    parse_size,
    require_choice,
    require_count,
)
from detbake.export.assembly import assemble
from detbake.export.check import check_export
from detbake.export.photos import Photos
from detbake.export.precision import lower_precision
from detbake.export.tracing import trace_decode, trace_network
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
    min_int8: float | None = None,
    nms: NmsChoice = "auto",
    input: InputType = "uint8",
) -> Metadata:
    """Export a checkpoint to one ONNX file that goes from pixels to final boxes, and return its metadata.

    The options are those of `detbake export`; `size`, `iou` and `multi_label` follow the family's own predictor unless
    given. `output` is replaced only after the graph has been checked against the PyTorch model.
    """
    checkpoint, output = Path(checkpoint), Path(output)
    require_choice("nms", nms, NmsChoice)
    budget = Int8Budget(DEFAULT_MIN_AGREEMENT if min_agreement is None else min_agreement, min_int8)
    _check_precision(precision, calib, has_budget=(min_agreement, min_int8) != (None, None))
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
            conf=float(conf),
            iou=model.nms.iou if iou is None else float(iou),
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

    photos = None if calib is None else Photos.find(Path(calib), metadata)
    network, quantization = lower_precision(trace_network(model, metadata), model, metadata, photos, budget)
    metadata = replace(metadata, quantization=quantization)
    exported = assemble(network, trace_decode(model, metadata), metadata)
    # INT8's ranges were fitted to the photos, and need not suit a generated picture.
    probes = np.stack([canvas for canvas, _ in photos.at_most(2).canvases("Reading photos")]) if photos else None
    check_export(exported, model, metadata, probes)
    log.info("Checked the network, decode and NMS against PyTorch")
    write_together({output: exported.SerializeToString()})
    return metadata


def _check_precision(precision: Precision, calib: PathLike | None, has_budget: bool) -> None:
    require_choice("precision", precision, Precision)
    if precision == "int8" and calib is None:
        raise InputError("int8 needs --calib, a folder of some 100 unlabelled photos like those the model will see")
    if precision == "fp32" and calib is not None:
        raise InputError("--calib has no effect on fp32; add --precision int8, or fp16")
    if has_budget and precision != "int8":
        raise InputError("--min-agreement and --min-int8 apply only to --precision int8")
