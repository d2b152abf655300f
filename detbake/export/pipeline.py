"""`export_onnx`: checkpoint, raw heads, precision, decode, NMS, check, file."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import onnx
import torch

from detbake import __version__
from detbake.core import output_kinds
from detbake.core.errors import InputError
from detbake.core.files import PathLike
from detbake.core.metadata import REFERENCES, Metadata, Origin
from detbake.core.outputs import check_outputs, write_together
from detbake.core.settings import (
    DEFAULT_MIN_AGREEMENT,
    MAX_BATCH,
    InputType,
    Int8Budget,
    NmsChoice,
    NmsForm,
    NmsSettings,
    Precision,
    Size,
    SizeLike,
    TargetName,
    format_size,
    parse_size,
    require_choice,
    require_count,
)
from detbake.core.targets import TRAITS
from detbake.export.assembly import assemble
from detbake.export.checks.frame import add_checked_frame
from detbake.export.checks.stages import check_export
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.export.precision.lowering import lower_precision
from detbake.export.targets import target_named
from detbake.export.tracing import trace_network
from detbake.graph.batching import with_loop
from detbake.graph.frame import require_frame_support
from detbake.images.sources import list_images
from detbake.labels.names import read_names
from detbake.models.families.custom.loader import CustomModel
from detbake.models.formats.hubs import locate
from detbake.models.heads.field_codings import overlap_rule
from detbake.models.heads.function import FunctionDecoder
from detbake.models.loading import load_checkpoint
from detbake.models.model import Model
from detbake.models.norm_statistics import doubts
from detbake.plugins.attach import require_room, settle_rule

log = logging.getLogger(__name__)


def export_onnx(
    checkpoint: PathLike | CustomModel,
    output: PathLike,
    *,
    family: str | None = None,
    cfg: PathLike | None = None,
    trust_checkpoint: bool = False,
    set: Mapping[str, Any] | None = None,
    names: PathLike | Sequence[str] | None = None,
    size: SizeLike | None = None,
    dynamic_size: bool = False,
    batch: int | Literal["dynamic"] = 1,
    conf: float | None = None,
    iou: float | None = None,
    max_det: int | None = None,
    multi_label: bool | None = None,
    agnostic: bool | None = None,
    max_candidates: int | None = None,
    precision: Precision = "fp32",
    calib: PathLike | None = None,
    min_agreement: float | None = None,
    min_int8: float | None = None,
    nms: NmsChoice = "auto",
    input: InputType = "uint8",
    target: TargetName = "tensorrt",
    overwrite: bool = False,
) -> Metadata:
    """Export a checkpoint to one ONNX file that goes from pixels to final boxes.

    The keywords are the options of `detbake export`. `size` and the NMS settings follow the checkpoint, or else its
    family's own predictor, unless they are given.

    Args:
        checkpoint: A file, a folder from transformers, a hub address or a `CustomModel`.
        output: The ONNX file. It is replaced only after the graph has been checked.
        set: What the file cannot tell, such as `{"activation": "lrelu", "mean": (0.5, 0.5, 0.5)}`.

    Returns:
        The file's metadata. Its `assumptions` are what was guessed, and its `reference` what it was checked against.

    Raises:
        InputError: The checkpoint or an option cannot be used.
        CheckError: The graph does not compute what its reference does.
    """
    output = Path(output)
    require_choice("nms", nms, NmsChoice)
    budget = Int8Budget(DEFAULT_MIN_AGREEMENT if min_agreement is None else min_agreement, min_int8)
    weights = checkpoint.network if isinstance(checkpoint, CustomModel) else checkpoint
    inputs = [Path(file) for file in (weights, names, cfg) if isinstance(file, str | os.PathLike)]
    _check_precision(precision, calib, inputs, has_budget=(min_agreement, min_int8) != (None, None))
    maker = target_named(target)
    maker.check_request(precision, nms)
    if batch != "dynamic":
        require_count('batch, unless it is "dynamic",', batch, MAX_BATCH)
    check_outputs([(output, output_kinds.ONNX)], inputs, overwrite)
    if isinstance(names, str | os.PathLike):
        names = read_names(locate(names).path)
    if output.suffix.lower() != ".onnx":
        raise InputError(f"the output's name must end in .onnx; got {output}")

    paths = () if calib is None else list_images(Path(calib))
    loaded = load_checkpoint(checkpoint, family, names, cfg, trust_checkpoint, set, paths)
    model = loaded.model
    given: dict[str, Any] = {
        "conf": None if conf is None else float(conf),
        "max_det": max_det,
        "multi_label": multi_label,
        "agnostic": agnostic,
        "max_candidates": max_candidates,
    }
    settings = replace(
        _with_iou(model, iou, bool(agnostic)), **{name: value for name, value in given.items() if value is not None}
    )
    usual: NmsForm = "static" if settings.rule != "iou" else maker.nms_form
    form = usual if nms == "auto" else nms
    require_room(form, settings, fixed_shapes=TRAITS[target].builds_engines)
    takes_any_size = dynamic_size or not (model.fixed_size or model.may_freeze_size)
    is_tight = maker.pads_minimally and takes_any_size and model.preprocess.placement != "stretch"
    images_at_once = None if batch == "dynamic" else batch
    traced_batch = 1 if maker.loops_over_batch else images_at_once
    settled = {"size": size is not None, "padding": is_tight}
    metadata = Metadata(
        family=loaded.family,
        class_names=loaded.class_names,
        size=_input_size(model, size, dynamic_size),
        stride=model.stride,
        dynamic_size=dynamic_size or is_tight,
        batch=traced_batch,
        input="uint8" if input == "frame" else input,  # the wrapper goes around the checked graph
        precision=precision,
        preprocess=model.preprocess,
        nms_form=form,
        nms=settle_rule(form, settings),
        origin=Origin(loaded.file, loaded.sha256, loaded.weights, __version__, str(torch.__version__)),
        target=target,
        minimal_padding=is_tight,
        overrides=loaded.overrides,
        assumptions=tuple(guess for guess in model.assumptions if not settled.get(guess.key)),
        reference=model.reference,
        fields=model.decoder.fields,
        # A user's own decode may well hold only for the batch that was asked for.
        any_batch=traced_batch not in (1, None) and not isinstance(model.decoder, FunctionDecoder),
    )
    if input == "frame":
        require_frame_support(metadata)
    log.info("Loaded %s with %d classes from %s (%s)", loaded.family, model.classes, loaded.file, loaded.weights)
    for assumption in metadata.assumptions:
        log.info("Assuming %s", assumption.describe())

    images = None if calib is None else CalibrationImages.find(Path(calib), metadata)
    for doubt in doubts(model, list(images.probes(4)) if images else ()):
        log.warning("%s", doubt)
    network, quantization = lower_precision(trace_network(model, metadata), model, metadata, images, budget)
    metadata = replace(metadata, quantization=quantization)
    exported = assemble(network, model, metadata)
    # INT8's ranges were fitted to the images, and need not suit a generated image.
    probes = images.probes(2) if images else None
    check_export(exported, model, metadata, probes)
    log.info("Checked the network, decode and NMS against %s", REFERENCES[model.reference])
    if input == "frame":
        exported, metadata = add_checked_frame(exported, metadata)
    if metadata.batch != images_at_once:
        exported, metadata = with_loop(exported, metadata, images_at_once)
    write_together({output: exported.SerializeToString()})
    return metadata


def _input_size(model: Model, requested: SizeLike | None, dynamic: bool) -> Size:
    size = model.size if requested is None else parse_size(requested, model.stride)
    if model.fixed_size and (dynamic or size != model.size):
        raise InputError(f"this model takes only {format_size(model.size)}, because {model.fixed_size}")
    return size


def _with_iou(model: Model, iou: float | None, agnostic: bool) -> NmsSettings:
    """To ask for a threshold is to ask for suppression that has one."""
    own = model.nms
    if iou is not None and own.rule in ("matrix", "none"):
        log.info("With --iou, greedy suppression takes the place of this model's own rule (%s)", own.rule)
        return replace(own, rule=overlap_rule(model.decoder.fields), iou=float(iou))
    if agnostic and own.rule == "none":  # at an IoU of 1, which leaves each box its best class
        return replace(own, rule="iou")
    return own if iou is None else replace(own, iou=float(iou))


def _check_precision(precision: Precision, calib: PathLike | None, inputs: Sequence[Path], has_budget: bool) -> None:
    """An ONNX file among the `inputs` has a use for images at any precision: they show its preprocessing."""
    require_choice("precision", precision, Precision)
    if precision == "int8" and calib is None:
        raise InputError("int8 needs --calib, a folder of some 100 unlabelled images like those the model will see")
    if precision == "fp32" and calib is not None and not any(file.suffix.lower() == ".onnx" for file in inputs):
        raise InputError("--calib has no effect on fp32; add --precision int8, or fp16")
    if has_budget and precision != "int8":
        raise InputError("--min-agreement and --min-int8 apply only to --precision int8")


def float_graph(model: Model, metadata: Metadata) -> onnx.ModelProto:
    """The FP32 artifact, unchecked."""
    return assemble(trace_network(model, metadata), model, metadata)
