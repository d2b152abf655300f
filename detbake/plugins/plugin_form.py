"""NMS as TensorRT's EfficientNMS plugin, backed by a local function for runtimes that lack it."""

import onnx
import onnx_graphsurgeon as gs

from detbake.core.spec import CANDIDATE_NAMES, NmsSettings
from detbake.plugins.builder import Builder
from detbake.plugins.onnx_form import onnx_nms
from detbake.plugins.pairs import Pairs, counted_rows, keep_rows

PLUGIN_NAME = "EfficientNMS_TRT"
PLUGIN_DOMAIN = "TRT"
_DENSE_PATH_BELOW = 0.0071
"""Under 0.007 the plugin sorts every score, and counts rejected rows once the real ones run out."""


def plugin_fields(settings: NmsSettings) -> dict[str, float | int | str]:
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


def plugin_nms(
    b: Builder, boxes: gs.Tensor, scores: gs.Tensor, rows: int | None, settings: NmsSettings
) -> list[gs.Tensor]:
    """Takes boxes [B, rows, 4], and scores [B, rows, C] with one live score a row."""
    fields = plugin_fields(settings)
    node = b.node(PLUGIN_NAME, (boxes, scores), 4, fields)
    node.domain = PLUGIN_DOMAIN
    b.graph.functions = [_stand_in(b.graph.opset, rows, settings, list(fields))]
    b.graph.import_domains = [onnx.helper.make_opsetid("", b.graph.opset), onnx.helper.make_opsetid(PLUGIN_DOMAIN, 1)]
    count, *columns = node.outputs
    if settings.conf >= _DENSE_PATH_BELOW:
        return [count, *columns]
    found = Pairs(columns[0], columns[1], columns[2], settings.max_det)
    is_counted = counted_rows(b, count, settings.max_det)
    return keep_rows(b, found, b.op("And", is_counted, b.op("GreaterOrEqual", found.scores, float(settings.conf))))


def _stand_in(opset: int, rows: int | None, settings: NmsSettings, field_names: list[str]) -> gs.Function:
    boxes, scores = (gs.Variable(name) for name in CANDIDATE_NAMES)
    function = gs.Function(
        PLUGIN_NAME,
        PLUGIN_DOMAIN,
        inputs=[boxes, scores],
        opset=opset,
        import_domains=[onnx.helper.make_opsetid("", opset)],
        attrs=dict.fromkeys(field_names),
    )
    function.outputs = onnx_nms(Builder(function, "body"), boxes, scores, rows, settings)
    return function
