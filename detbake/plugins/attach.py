"""Ending a graph with NMS, in any form, in place of whatever followed its candidates."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.fields import Field
from detbake.core.metadata import Metadata
from detbake.core.settings import MAX_TOP_K, NmsForm, NmsSettings
from detbake.core.tensors import THRESHOLD_NAME, candidate_names, detection_layouts, map_names
from detbake.graph.artifact import to_onnx
from detbake.graph.batching import has_loop, with_loop, without_loop
from detbake.graph.builder import Builder
from detbake.graph.frame import with_frame, without_frame
from detbake.graph.top_k import split_large_top_k
from detbake.plugins.pairs import counted_rows, gather_rows, zero_unused_rows
from detbake.plugins.reference import LAST_PIXEL, rotated_field
from detbake.plugins.suppression import suppress

log = logging.getLogger(__name__)

_RULE_NAMES = {"diou": "DIoU suppression", "matrix": "Matrix NMS"}


def settle_rule(form: NmsForm, settings: NmsSettings) -> NmsSettings:
    """The settings that `form` will really have, after saying how they differ.

    Raises:
        InputError: The boxes are rotated, and the form knows upright ones only.
    """
    _require_rule(form, settings)
    settled = settings.in_form(form)
    if settled != settings and settings.rule in _RULE_NAMES:
        log.warning(
            "the %s form cannot do this model's %s, and drops boxes at a plain IoU of %g instead, so overlapping "
            "objects will differ from upstream's; --nms static reproduces them",
            *(form, _RULE_NAMES[settings.rule], settings.iou),
        )
    return settled


def _require_rule(form: NmsForm, settings: NmsSettings) -> None:
    if settings.rule == "probiou" and form in ("plugin", "onnx"):
        raise InputError(
            f"the {form} form of NMS compares upright boxes, and would drop rotated objects that lie side by side; "
            "leave out --nms, or use --nms static"
        )


def require_room(form: NmsForm, settings: NmsSettings, fixed_shapes: bool) -> None:
    """Refuse more detections or candidates than NMS in passes can carry, before any long work."""
    _require_rule(form, settings)
    if form == "none" or (form == "onnx" and not fixed_shapes):
        return
    most = replace(settings, max_det=MAX_TOP_K, max_candidates=None, rule="iou").candidate_cap()
    if settings.max_det > MAX_TOP_K or settings.candidate_cap() > most:
        way = "--nms none" if settings.rule == "probiou" else "--target cpu --nms onnx"
        raise InputError(
            f"TensorRT and the static form of NMS take at most --max-det {MAX_TOP_K} and --max-candidates {most}; "
            f"for more, export with {way}"
        )


def attach_nms(
    graph: gs.Graph, form: NmsForm, settings: NmsSettings, fields: Sequence[Field] = (), fixed_shapes: bool = True
) -> None:
    """End `graph` with NMS, in place of whatever followed its candidates.

    Args:
        graph: Holds `boxes` [B, K, 4] and `scores` [B, K, C], with C known, and the fields. It is changed in place.
        form: "none" makes the candidates the outputs.
        settings: As `settle_rule` gives them for this form.
        fields: Each is gathered by the survivors' indices into an output of its own. Their image maps pass by.
        fixed_shapes: Whether TensorRT must be able to build it. If not, only the candidates that reach the threshold
            are ranked, and K may vary.

    Raises:
        InputError: The graph has no candidates, or the settings are past the form's limits.
    """
    require_room(form, settings, fixed_shapes)
    tensors = graph.tensors()
    names = [*candidate_names(fields), *map_names(fields)]
    for name in names:
        if name not in tensors or not tensors[name].shape:
            raise InputError(f"the graph has no shaped tensor {name!r}; it was changed after export, so export again")
    graph.outputs = [tensors[name] for name in names]
    graph.functions, graph.import_domains = [], [onnx.helper.make_opsetid("", graph.opset)]
    graph.cleanup()
    if fixed_shapes:
        split_large_top_k(Builder(graph, "decode/rank"))
    if form == "none":
        return

    if THRESHOLD_NAME in tensors:
        tensors[THRESHOLD_NAME].values = np.array([settings.conf], np.float32)
    b, rows, boxes, scores = Builder(graph, "nms"), settings.max_det, tensors["boxes"], tensors["scores"]
    if settings.inclusive:
        boxes = b.op("Add", boxes, LAST_PIXEL[None, None])
    rotated = tensors[rotated_field(fields).name] if settings.rule == "probiou" else None
    count, kept, *columns = suppress(b, boxes, scores, form, settings, fixed_shapes, bool(fields), rotated)
    is_counted = counted_rows(b, count, rows)
    if settings.inclusive:
        kept = zero_unused_rows(b, b.op("Sub", kept, LAST_PIXEL[None, None]), is_counted, 1)
    indices = columns.pop() if fields else None
    for field in fields:
        values = gather_rows(b, tensors[field.name], indices, field.shape)
        columns.append(zero_unused_rows(b, values, is_counted, len(field.shape)))
    if fixed_shapes:
        split_large_top_k(b)
    outputs, layouts = [count, kept, *columns], detection_layouts(scores.shape[0], rows, fields)
    for output, (name, (shape, dtype)) in zip(outputs, layouts.items(), strict=True):
        output.name, output.dtype, output.shape = name, np.dtype(dtype), list(shape)
    graph.outputs = outputs + [tensors[name] for name in map_names(fields)]


def with_nms(
    model: onnx.ModelProto, metadata: Metadata, form: NmsForm, settings: NmsSettings, for_onnxruntime: bool = False
) -> tuple[onnx.ModelProto, Metadata]:
    """The same detector with another NMS.

    With `for_onnxruntime`, the static form compares only the candidates that reach the threshold. That gives the same
    results far sooner there, since onnxruntime would write every step of all the comparisons to memory.
    """
    if has_loop(model):
        return with_loop(*with_nms(*without_loop(model, metadata), form, settings, for_onnxruntime), metadata.batch)
    if metadata.input == "frame":
        return with_frame(*with_nms(*without_frame(model, metadata), form, settings, for_onnxruntime))
    settings = settle_rule(form, settings)
    graph, changed = gs.import_onnx(model), replace(metadata, nms_form=form, nms=settings)
    is_fixed = metadata.traits.builds_engines and not (for_onnxruntime and form == "static")
    attach_nms(graph, form, settings, metadata.fields, fixed_shapes=is_fixed)
    return to_onnx(graph, changed), changed
