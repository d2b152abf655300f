"""NMS graphs on their own, and the plugin's behaviour as its CUDA source describes it."""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.plugins.artifact import to_onnx
from detbake.plugins.attach import attach_nms
from detbake.plugins.session import cpu_session


def nms_graph(form, settings, cells, classes):
    inputs = [gs.Variable(name, np.float32, ["batch", cells, n]) for name, n in (("boxes", 4), ("scores", classes))]
    graph = gs.Graph(inputs=inputs, opset=18)
    attach_nms(graph, form, settings)
    return graph


def run_graph(graph, **feed):
    return [output.copy() for output in cpu_session(to_onnx(graph).SerializeToString()).run(None, feed)]


def run_form(form, settings, boxes, scores):
    if form == "kernel":
        return _run_with_kernel(nms_graph("plugin", settings, *scores.shape[1:]), boxes, scores)
    return run_graph(nms_graph(form, settings, *scores.shape[1:]), boxes=boxes, scores=scores)


def _run_with_kernel(graph, boxes, scores):
    """Run the nodes around the plugin on onnxruntime, and `kernel` in its place, ignoring the local function."""
    before, after = graph.copy(), graph.copy()
    first, second = (next(node for node in g.nodes if node.op == "EfficientNMS_TRT") for g in (before, after))
    before.outputs = [gs.Variable(f"in{index}", np.float32) for index in range(2)]
    before.nodes += [
        gs.Node("Identity", inputs=[i], outputs=[o]) for i, o in zip(first.inputs, before.outputs, strict=True)
    ]
    outputs = kernel(*run_graph(before, boxes=boxes, scores=scores), **first.attrs)
    if list(second.outputs) == list(after.outputs):
        return outputs
    after.inputs = [
        tensor.to_variable(value.dtype, value.shape) for tensor, value in zip(second.outputs, outputs, strict=True)
    ]
    second.outputs.clear()
    return run_graph(after, **{tensor.name: value for tensor, value in zip(after.inputs, outputs, strict=True)})


def kernel(boxes, scores, score_threshold, iou_threshold, max_output_boxes, class_agnostic, **_):
    """Every box-class pair competes, and under 0.007 rejected pairs stay in as candidates of score -32768."""
    rows = (len(boxes), max_output_boxes)
    outputs = [
        np.zeros((len(boxes), 1), np.int32),
        *(np.zeros(s, "f") for s in ((*rows, 4), rows)),
        np.zeros(rows, "i"),
    ]
    for image, flat in enumerate(scores.reshape(len(scores), -1)):
        flat = np.where(flat >= np.float32(score_threshold), flat, np.float32(-32768))
        order = [index for index in np.argsort(-flat, kind="stable") if score_threshold < 0.007 or flat[index] > -32768]
        kept = []
        for index in order[:5000]:
            cell, class_id = divmod(index, scores.shape[2])
            rivals = (box for box, _, other in kept if class_agnostic or other == class_id)
            if len(kept) < rows[1] and all(_iou(boxes[image, cell], b) < np.float32(iou_threshold) for b in rivals):
                kept.append((boxes[image, cell], flat[index], class_id))
        outputs[0][image] = len(kept)
        for row, values in enumerate(kept):
            outputs[1][image, row], outputs[2][image, row], outputs[3][image, row] = values
    return outputs


def _iou(a, b):
    (ax1, ax2), (ay1, ay2), (bx1, bx2), (by1, by2) = (sorted(box[axis::2]) for box in (a, b) for axis in (0, 1))
    shared = max(0, min(ax2, bx2) - max(ax1, bx1)) * max(0, min(ay2, by2) - max(ay1, by1))
    return shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared) if shared else 0
