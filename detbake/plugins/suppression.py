"""From candidates to outputs in any form: ranking the box-class pairs, and suppressing them in one pass or several."""

import onnx_graphsurgeon as gs

from detbake.core.settings import REJECTED, NmsForm, NmsSettings
from detbake.graph.builder import Builder
from detbake.plugins.onnx_form import onnx_nms
from detbake.plugins.pairs import (
    Pairs,
    all_class_pairs,
    best_class_pairs,
    best_pairs,
    join_pairs,
    live_count,
    slice_pairs,
    write_outputs,
)
from detbake.plugins.plugin_form import DENSE_PATH_BELOW, plugin_nms, plugin_outputs
from detbake.plugins.rotated import rotated_nms
from detbake.plugins.static_form import static_nms

PAIRS_PER_PASS = 5000
"""The most that EfficientNMS and TensorRT's own NMS layer look at."""
_FORMS = {"plugin": plugin_nms, "onnx": onnx_nms, "static": static_nms}


def suppress(
    b: Builder,
    boxes: gs.Tensor,
    scores: gs.Tensor,
    form: NmsForm,
    settings: NmsSettings,
    fixed_shapes: bool,
    indexed: bool,
    rotated: gs.Tensor | None = None,
) -> list[gs.Tensor]:
    """The outputs of NMS for `boxes` [B, K, 4] and `scores` [B, K, C]. The options are those of `attach_nms`.

    They are the count, boxes, scores, classes and, if `indexed`, each survivor's row among the K candidates.
    Each pass after the first takes the survivors so far and the next best pairs, which gives greedy NMS exactly.
    The rule "probiou" compares `rotated` [B, K, 5] in place of the boxes.
    """
    _, cells, classes = scores.shape
    count = settings.candidate_cap()
    if isinstance(cells, int):
        count = min(count, cells * classes if settings.multi_label else cells)
    elif fixed_shapes:  # TensorRT wants a constant K that never exceeds the axis, so the axis is padded instead
        padding = [0, 0, 0, 0, count, 0]
        boxes, scores = b.op("Pad", boxes, padding), b.op("Pad", scores, padding, REJECTED)
        rotated = None if rotated is None else b.op("Pad", rotated, padding)
    has_no_limit = settings.rule in ("matrix", "probiou", "none") or (form == "onnx" and not fixed_shapes)
    in_one_pass = has_no_limit or count <= PAIRS_PER_PASS

    if settings.multi_label:
        cap = count if fixed_shapes else live_count(b, scores, settings.conf, count)
        pairs = all_class_pairs(b, boxes, scores, classes, cap, indexed)
    else:
        known = cells if isinstance(cells, int) else None
        is_fused = fixed_shapes and form == "static" and known is not None
        pairs = best_class_pairs(b, boxes, scores, known, indexed, is_fused)
        needs_order = not in_one_pass or (form == "plugin" and indexed) or settings.rule in ("matrix", "probiou")
        if needs_order or count != cells or not fixed_shapes:
            pairs = best_pairs(b, pairs, count if fixed_shapes else live_count(b, pairs.scores, settings.conf, count))

    if settings.rule == "probiou":
        return write_outputs(b, rotated_nms(b, pairs, rotated, settings, count), settings)
    last = pairs if in_one_pass else _before_last_pass(b, pairs, count, form, settings, classes)
    if form == "plugin" and not indexed and settings.conf >= DENSE_PATH_BELOW:
        return plugin_outputs(b, last, settings, classes)
    return write_outputs(b, _FORMS[form](b, last, settings, classes), settings)


def _before_last_pass(
    b: Builder, ranked: Pairs, count: int, form: NmsForm, settings: NmsSettings, classes: int
) -> Pairs:
    pairs, step = slice_pairs(b, ranked, 0, PAIRS_PER_PASS), PAIRS_PER_PASS - settings.max_det
    for start in range(PAIRS_PER_PASS, count, step):
        survivors = _FORMS[form](b, pairs, settings, classes)
        pairs = join_pairs(b, survivors, slice_pairs(b, ranked, start, start + step))
    return pairs
