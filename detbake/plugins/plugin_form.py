"""NMS as TensorRT's EfficientNMS plugin, backed by a local function for runtimes that lack it."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.settings import REJECTED, NmsSettings
from detbake.graph.builder import Builder
from detbake.plugins.onnx_form import onnx_nms
from detbake.plugins.pairs import Pairs, best_class_pairs, counted_rows, take_pairs, write_outputs

PLUGIN_NAME = "EfficientNMS_TRT"
PLUGIN_DOMAIN = "TRT"
DENSE_PATH_BELOW = 0.0071
"""Under a threshold of 0.007 the plugin sorts every score, and counts rejected rows once the real ones run out."""
RANK_THRESHOLD = 0.5
"""The plugin's score threshold where it is given ranks, which count from 1, in place of scores."""


def plugin_fields(settings: NmsSettings) -> dict[str, float | int | str]:
    """The attributes of the plugin's node."""
    return {
        # The creator rejects an integer where it expects a float, and remembers fields that are left out.
        "score_threshold": float(settings.conf),
        "iou_threshold": float(settings.iou),
        "max_output_boxes": settings.max_det,
        "background_class": -1,
        "score_activation": 0,
        "class_agnostic": int(settings.agnostic),
        "box_coding": 0,
        "plugin_version": "1",
        # Without this, the parser quietly builds the function instead of the plugin.
        "plugin_namespace": "",
    }


def plugin_nms(b: Builder, pairs: Pairs, settings: NmsSettings, classes: int) -> Pairs:
    """The best `max_det` survivors of `pairs`, best first. Pairs with indices must come best first."""
    if pairs.indices is not None:
        return _by_rank(b, pairs, settings, classes)
    count, boxes, scores, class_ids = plugin_outputs(b, pairs, settings, classes)
    scores = b.op("Where", counted_rows(b, count, settings.max_det), scores, REJECTED)
    return Pairs(boxes, scores, class_ids, None, settings.max_det)


def _by_rank(b: Builder, ranked: Pairs, settings: NmsSettings, classes: int) -> Pairs:
    """The plugin has no index output, but passes FP32 scores through unchanged. So each pair's rank is its score."""
    assert ranked.count is not None
    is_live = b.op("GreaterOrEqual", ranked.scores, float(settings.conf))
    countdown = b.op("Where", is_live, np.arange(ranked.count, 0, -1, dtype=np.float32)[None], REJECTED)
    ranks = plugin_outputs(b, replace(ranked, scores=countdown), replace(settings, conf=RANK_THRESHOLD), classes)[2]
    rows = b.cast(b.op("Sub", float(ranked.count), b.op("Max", ranks, 1.0)), np.int32)  # unused rows hold 0
    found = take_pairs(b, ranked, rows, settings.max_det)
    return replace(found, scores=b.op("Where", b.op("Greater", ranks, RANK_THRESHOLD), found.scores, REJECTED))


def plugin_outputs(b: Builder, pairs: Pairs, settings: NmsSettings, classes: int) -> list[gs.Tensor]:
    """The node's own count, boxes, scores and classes."""
    # The plugin ranks every class of a box, so all scores but that of the pair's own class are masked out.
    is_own = b.op("Equal", b.op("Unsqueeze", pairs.classes, [2]), np.arange(classes, dtype=np.int32).reshape(1, 1, -1))
    scores = b.op("Where", is_own, b.op("Unsqueeze", pairs.scores, [2]), REJECTED)
    fields = plugin_fields(settings)
    node = b.node(PLUGIN_NAME, (pairs.boxes, scores), 4, fields)
    node.domain = PLUGIN_DOMAIN
    # Where NMS takes several passes, each has these settings and at least `max_det` rows, so one function serves all.
    b.graph.functions = [_stand_in(b.graph.opset, pairs.count, settings, classes, list(fields))]
    b.graph.import_domains = [onnx.helper.make_opsetid("", b.graph.opset), onnx.helper.make_opsetid(PLUGIN_DOMAIN, 1)]
    return list(node.outputs)


def _stand_in(opset: int, rows: int | None, settings: NmsSettings, classes: int, fields: list[str]) -> gs.Function:
    boxes, scores = gs.Variable("boxes"), gs.Variable("scores")
    function = gs.Function(
        PLUGIN_NAME,
        PLUGIN_DOMAIN,
        inputs=[boxes, scores],
        opset=opset,
        import_domains=[onnx.helper.make_opsetid("", opset)],
        attrs=dict.fromkeys(fields),
    )
    b = Builder(function, "body")
    pairs = best_class_pairs(b, boxes, scores, rows, indexed=False)
    function.outputs = write_outputs(b, onnx_nms(b, pairs, settings, classes), settings)
    return function
