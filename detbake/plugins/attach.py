"""Ending a graph with NMS, in any form, in place of whatever followed its candidates."""

import logging

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.spec import CANDIDATE_NAMES, THRESHOLD_NAME, NmsForm, NmsSettings, output_layouts
from detbake.plugins.builder import Builder
from detbake.plugins.onnx_form import onnx_nms
from detbake.plugins.pairs import (
    Pairs,
    all_class_pairs,
    best_class_pairs,
    best_pairs,
    counted_rows,
    live_count,
    mask_other_classes,
    spread_scores,
)
from detbake.plugins.plugin_form import plugin_nms
from detbake.plugins.reference import LAST_PIXEL
from detbake.plugins.static_form import static_nms

log = logging.getLogger(__name__)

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


def attach_nms(graph: gs.Graph, form: NmsForm, settings: NmsSettings) -> None:
    """The graph must hold `boxes` [B, K, 4] and `scores` [B, K, C], with C known. K may vary in a batch of one."""
    tensors = graph.tensors()
    for name in CANDIDATE_NAMES:
        if name not in tensors or not tensors[name].shape:
            raise InputError(f"the graph has no shaped tensor {name!r}; it was changed after export, so export again")
    graph.outputs = boxes, scores = [tensors[name] for name in CANDIDATE_NAMES]
    graph.functions, graph.import_domains = [], [onnx.helper.make_opsetid("", graph.opset)]
    graph.cleanup()
    if form == "none":
        return

    if THRESHOLD_NAME in tensors:
        tensors[THRESHOLD_NAME].values = np.array([settings.conf], np.float32)
    b, most = Builder(graph, "nms"), settings.candidate_cap(form)
    batch, cells, classes = scores.shape
    cells = cells if isinstance(cells, int) else None
    if settings.inclusive:
        boxes = b.op("Add", boxes, LAST_PIXEL[None, None])
    suppress = plugin_nms if form == "plugin" else onnx_nms
    if cells and cells <= most and form != "static" and not settings.multi_label:  # nothing to rank
        outputs = suppress(b, boxes, mask_other_classes(b, scores, classes), cells, settings)
    else:
        pairs = _ranked_pairs(b, boxes, scores, cells, settings, most)
        if form == "static":
            outputs = static_nms(b, pairs, settings)
        else:
            outputs = suppress(b, pairs.boxes, spread_scores(b, pairs, classes), pairs.count, settings)

    rows = settings.max_det
    if settings.inclusive:
        is_counted = b.op("Unsqueeze", counted_rows(b, outputs[0], rows), [2])
        outputs[1] = b.op("Where", is_counted, b.op("Sub", outputs[1], LAST_PIXEL[None, None]), 0.0)
    for output, (name, (shape, dtype)) in zip(outputs, output_layouts(batch, rows).items(), strict=True):
        output.name, output.dtype, output.shape = name, np.dtype(dtype), list(shape)
    graph.outputs = outputs


def _ranked_pairs(
    b: Builder, boxes: gs.Tensor, scores: gs.Tensor, cells: int | None, settings: NmsSettings, most: int
) -> Pairs:
    """Where the number of `cells` varies, only the pairs that reach the threshold are taken."""
    if settings.multi_label:
        cap = most if cells else live_count(b, scores, settings, most)
        return all_class_pairs(b, boxes, scores, cells, scores.shape[2], cap)
    pairs = best_class_pairs(b, boxes, scores, cells)
    return best_pairs(b, pairs, most if cells else live_count(b, pairs.scores, settings, most))
