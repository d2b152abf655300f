"""NMS graphs on their own, and the plugin's behaviour as its CUDA source describes it."""

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.fields import Field
from detbake.core.tensors import candidate_layouts
from detbake.graph.artifact import to_onnx
from detbake.graph.session import cpu_session
from detbake.plugins.attach import attach_nms


def nms_graph(form, settings, cells, classes, fields=(), **options):
    layouts = candidate_layouts("batch", cells, classes, fields)
    graph = gs.Graph(inputs=[gs.Variable(name, np.float32, shape) for name, (shape, _) in layouts.items()], opset=18)
    attach_nms(graph, form, settings, fields, **options)
    return graph


def run_graph(graph, **feed):
    return [output.copy() for output in cpu_session(to_onnx(graph).SerializeToString()).run(None, feed)]


def run_form(form, settings, boxes, scores, cells=None, indexed=False, **options):
    """With `indexed`, a field that holds each candidate's row comes out as a fifth output."""
    feed, fields = {"boxes": boxes, "scores": scores}, [Field("row")] if indexed else []
    if indexed:
        feed["row"] = np.indices(scores.shape[:2], np.float32)[1]
    graph = nms_graph(
        form.replace("kernel", "plugin"), settings, cells or scores.shape[1], scores.shape[2], fields, **options
    )
    return (run_with_kernel if form == "kernel" else run_graph)(graph, **feed)


def run_with_kernel(graph, **feed):
    """Run the nodes around each plugin node on onnxruntime, and `kernel` in its place, ignoring the local function."""
    for node in [node for node in graph.cleanup().toposort().nodes if node.op == "EfficientNMS_TRT"]:
        inputs = _compute(graph, [tensor.name for tensor in node.inputs], feed)
        feed |= zip((tensor.name for tensor in node.outputs), kernel(*inputs, **node.attrs), strict=True)
    return _compute(graph, [tensor.name for tensor in graph.outputs], feed)


def _compute(graph, names, feed):
    part = graph.copy()
    tensors = part.tensors()
    part.inputs = [tensors[name].to_variable(value.dtype, value.shape) for name, value in feed.items()]
    for tensor in part.inputs:
        tensor.inputs.clear()
    part.outputs = [gs.Variable(f"result{n}", tensors[name].dtype or np.float32) for n, name in enumerate(names)]
    part.nodes += [
        gs.Node("Identity", inputs=[tensors[name]], outputs=[output])
        for name, output in zip(names, part.outputs, strict=True)
    ]
    return run_graph(part, **feed)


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
        cells, classes = np.divmod(np.array(order[:5000], int), scores.shape[2])
        kept = []
        for place, (box, class_id) in enumerate(zip(boxes[image, cells], classes, strict=True)):
            rivals = cells[kept] if class_agnostic else cells[kept][classes[kept] == class_id]
            if len(kept) < rows[1] and (_iou(box, boxes[image, rivals]) < np.float32(iou_threshold)).all():
                kept.append(place)
        outputs[0][image] = len(kept)
        columns = boxes[image, cells], flat[order[:5000]], classes
        for output, column in zip(outputs[1:], columns, strict=True):
            output[image, : len(kept)] = column[kept]
    return outputs


def _iou(box, others):
    (ax1, ax2), (ay1, ay2) = (np.sort(box[axis::2]) for axis in (0, 1))
    (bx1, bx2), (by1, by2) = (np.sort(others[:, axis::2]).T for axis in (0, 1))
    shared = (np.minimum(ax2, bx2) - np.maximum(ax1, bx1)).clip(0) * (np.minimum(ay2, by2) - np.maximum(ay1, by1)).clip(
        0
    )
    return shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared).clip(1e-30)
