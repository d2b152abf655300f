"""Ending a graph with NMS, in any form, in place of whatever followed its candidates."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.settings import CANDIDATE_NAMES, MAX_TOP_K, THRESHOLD_NAME, NmsForm, NmsSettings, output_layouts
from detbake.graph.builder import Builder
from detbake.graph.top_k import split_large_top_k
from detbake.plugins.pairs import counted_rows
from detbake.plugins.reference import LAST_PIXEL
from detbake.plugins.suppression import suppress

log = logging.getLogger(__name__)

INDICES_NAME = "det_indices"
_RULE_NAMES = {"diou": "DIoU suppression", "matrix": "Matrix NMS"}


def settle_rule(form: NmsForm, settings: NmsSettings) -> NmsSettings:
    """The settings that `form` will really have, after saying how they differ."""
    settled = settings.in_form(form)
    if settled != settings and settings.rule in _RULE_NAMES:
        log.warning(
            "the %s form cannot do this model's %s, and drops boxes at a plain IoU of %g instead, so overlapping "
            "objects will differ from upstream's; --nms static reproduces them",
            *(form, _RULE_NAMES[settings.rule], settings.iou),
        )
    return settled


def require_room(form: NmsForm, settings: NmsSettings, fixed_shapes: bool) -> None:
    """Refuse more detections or candidates than NMS in passes can carry, before any long work."""
    if form == "none" or (form == "onnx" and not fixed_shapes):
        return
    most = replace(settings, max_det=MAX_TOP_K, max_candidates=None, rule="iou").candidate_cap()
    if settings.max_det > MAX_TOP_K or settings.candidate_cap() > most:
        raise InputError(
            f"TensorRT and the static form of NMS take at most --max-det {MAX_TOP_K} and --max-candidates {most}; "
            "for more, export with --target cpu --nms onnx"
        )


def attach_nms(
    graph: gs.Graph, form: NmsForm, settings: NmsSettings, *, fixed_shapes: bool = True, indexed: bool = False
) -> None:
    """End `graph` with NMS, in place of whatever followed its candidates.

    Args:
        graph: Holds `boxes` [B, K, 4] and `scores` [B, K, C], with C known. It is changed in place.
        form: "none" makes the candidates the outputs.
        settings: As `settle_rule` gives them for this form.
        fixed_shapes: Whether TensorRT must be able to build it. If not, only the candidates that reach the threshold
            are ranked, and K may vary.
        indexed: Adds the output `det_indices`, int32 [B, max_det], with each survivor's row among the candidates.

    Raises:
        InputError: The graph has no candidates, or the settings are past the form's limits.
    """
    require_room(form, settings, fixed_shapes)
    tensors = graph.tensors()
    for name in CANDIDATE_NAMES:
        if name not in tensors or not tensors[name].shape:
            raise InputError(f"the graph has no shaped tensor {name!r}; it was changed after export, so export again")
    graph.outputs = boxes, scores = [tensors[name] for name in CANDIDATE_NAMES]
    graph.functions, graph.import_domains = [], [onnx.helper.make_opsetid("", graph.opset)]
    graph.cleanup()
    if fixed_shapes:
        split_large_top_k(Builder(graph, "decode/rank"))
    if form == "none":
        return

    if THRESHOLD_NAME in tensors:
        tensors[THRESHOLD_NAME].values = np.array([settings.conf], np.float32)
    b, rows = Builder(graph, "nms"), settings.max_det
    if settings.inclusive:
        boxes = b.op("Add", boxes, LAST_PIXEL[None, None])
    outputs = suppress(b, boxes, scores, form, settings, fixed_shapes, indexed)
    if settings.inclusive:
        is_counted = b.op("Unsqueeze", counted_rows(b, outputs[0], rows), [2])
        outputs[1] = b.op("Where", is_counted, b.op("Sub", outputs[1], LAST_PIXEL[None, None]), 0.0)
    if fixed_shapes:
        split_large_top_k(b)
    layouts = output_layouts(scores.shape[0], rows) | {INDICES_NAME: ((scores.shape[0], rows), "int32")}
    for output, (name, (shape, dtype)) in zip(outputs, layouts.items(), strict=False):
        output.name, output.dtype, output.shape = name, np.dtype(dtype), list(shape)
    graph.outputs = outputs
