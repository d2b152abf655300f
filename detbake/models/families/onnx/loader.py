"""Existing ONNX exports of YOLOv5, v7, v8, 11, 12, 26 and YOLOX.

The file is the reference. Its network is kept, with any arithmetic on the input. What follows its heads is replaced by
a decode and NMS settings that are shown to give its final outputs.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess, format_size, parse_size
from detbake.labels.names import ordered_names
from detbake.models.families.onnx.proof import Proof, prove
from detbake.models.families.onnx.readings import (
    Levels,
    anchor_counts,
    anchor_reading,
    branch_readings,
    measured_readings,
    strides_of,
)
from detbake.models.formats.onnx.file import OnnxFile, UnreadableError
from detbake.models.formats.onnx.heads import ForeignGraph, OnnxNetwork, with_heads
from detbake.models.formats.onnx.input import infer_input, is_overdriven
from detbake.models.formats.onnx.tables import are_same_values
from detbake.models.formats.onnx.tail import Tail
from detbake.models.heads.function import FunctionDecoder
from detbake.models.heads.grid import GridDecoder
from detbake.models.model import LoadedCheckpoint, Model
from detbake.models.overrides import Overrides

log = logging.getLogger(__name__)

_FAMILIES = {
    1: ("yolov5", "yolov7"),
    2: ("yolov8", "yolo11", "yolo26", "yolov3u", "yolov5u"),
    3: ("yolox", "yolox-legacy"),
}
"""By the number of convolutions in which a level ends."""


@torch.no_grad()
def load(path: Path, family: str | None, overrides: Overrides, images: Sequence[Path] = ()) -> LoadedCheckpoint:
    file = OnnxFile.read(path)
    try:
        return _load(file, family, overrides)
    except UnreadableError as reason:
        raise file.refusal(reason) from reason


def _load(file: OnnxFile, family: str | None, overrides: Overrides) -> LoadedCheckpoint:
    graph, takes_bytes, plugin_settings = file.plain_graph()
    foreign = ForeignGraph(graph)
    if not foreign.heads:
        raise UnreadableError("it does not end in the convolutions of a YOLO head")
    recorded_size = file.recorded("imgsz")
    size = foreign.size or parse_size(recorded_size or 640, 1)
    tail = foreign.tail(size)
    levels = _levels(tail, foreign)
    count, strides, body = len(levels[0]), strides_of(tail, levels), foreign.body()
    if family is not None and family not in _FAMILIES[count]:
        raise InputError(f"it has the head of {' or '.join(_FAMILIES[count])}, not of {family}; leave out --family")
    is_nms_free = file.recorded("end2end") == "True"
    guesses = []
    is_told = family is not None or any(key in overrides for key in ("divisor", "mean", "std"))
    if count == 3 and not is_told and is_overdriven(body, size, Preprocess(divisor=1.0)):
        family, text = "yolox-legacy", "a YOLOX from before 0.1.1, as its first weights are too large for levels to 255"
        guesses.append(Assumption("family", text, "--family yolox"))
    family = family or _usual_family(foreign, count, is_nms_free)

    proof, is_raw = _read_heads(tail, levels, foreign, family, is_nms_free, overrides)
    reading = proof.reading
    if count == 1 and reading.model.classes == 1 and not proof.has_scores:
        reading = reading.by_objectness_alone() if family == "yolov7" else reading
        guesses.append(Assumption("family", "YOLOv5's scores, not those of a one-class YOLOv7", "--family yolov7"))
    if not (foreign.size or recorded_size):
        guesses.append(Assumption("size", f"an input of {format_size(size)}, as the file takes any", "--size"))
    model, network = _limited(reading.model, proof.per_class), OnnxNetwork(body, reading.picks)
    if model.nms.rule == "none" and not is_nms_free:
        log.info("The file takes its best boxes without NMS, and so does the export; --iou adds NMS")
    preprocess, input_guesses = infer_input(body, size, model.preprocess, foreign.channels == 1, takes_bytes)
    other_size = (size[0] + model.stride, size[1] + 2 * model.stride)
    fixed_size = None
    if not isinstance(model.decoder, GridDecoder):
        fixed_size = "the ONNX file's own decode is kept, at the size that it was exported for"
    elif not network.follows(other_size, min(strides)):
        fixed_size = "that size is built into the ONNX file"
    model = replace(
        model,
        network=network,
        graph=with_heads(body, reading.picks, model.decoder.head_names),
        preprocess=preprocess,
        nms=plugin_settings or model.nms,
        assumptions=(*guesses, *input_guesses),
        fixed_size=fixed_size,
        reference="onnx_network" if is_raw else "onnx_outputs",
    )
    names = ordered_names(file.recorded("names"), "its metadata") if file.recorded("names") else ()
    return LoadedCheckpoint(model, family, "an ONNX export", names)


def _levels(tail: Tail, foreign: ForeignGraph) -> Levels:
    """The heads, grouped by the size of their maps, finest first."""
    if any(len(shape) != 4 for shape in tail.shapes.values()):
        raise UnreadableError("it does not end in the convolutions of a YOLO head")
    widths = sorted({shape[3] for shape in tail.shapes.values()}, reverse=True)
    levels = [[name for name, shape in tail.shapes.items() if shape[3] == width] for width in widths]
    if tail.nodes("GridSample", "LayerNormalization", "Gemm") or len(tail.nodes("MatMul")) > len(levels):
        raise UnreadableError("it ends in attention or linear layers, as a DETR or a classifier does")
    ranks = sorted(len(output.shape or ()) for output in tail.graph.outputs)
    if ranks == [3, 4]:
        raise UnreadableError("it gives a map beside its table of boxes, as a segmentation model gives its masks")
    if len(levels[0]) not in _FAMILIES or any(len(level) != len(levels[0]) for level in levels):
        raise _not_yolo(tail, levels)
    if tail.nodes("Sin") and tail.nodes("Cos"):
        raise UnreadableError("it turns its boxes by an angle, as a model of rotated boxes does")
    is_yolox = not foreign.bins and 1 in [tail.shapes[name][1] for name in levels[0]]
    if len(levels[0]) == 3 and not is_yolox:
        raise _not_yolo(tail, levels, ". A third branch predicts keypoints, angles, masks or a box's quality")
    return levels


def _not_yolo(tail: Tail, levels: Levels, hint: str = "") -> UnreadableError:
    ends = "; ".join(
        f"{' + '.join(str(tail.shapes[name][1]) for name in level)} channels at stride {stride}"
        for level, stride in zip(levels, strides_of(tail, levels), strict=True)
    )
    return UnreadableError(
        f"it does not end in the convolutions of a YOLO head that detbake knows, but in {ends}{hint}"
    )


def _read_heads(
    tail: Tail, levels: Levels, foreign: ForeignGraph, family: str, is_nms_free: bool, overrides: Overrides
) -> tuple[Proof, bool]:
    """The reading that gives the file's outputs, and whether those are only its raw heads."""
    orders = [levels, levels[::-1]][: len(levels)]
    if len(levels[0]) > 1:
        readings = [r for order in orders for r in branch_readings(tail, order, foreign.bins, family, is_nms_free)]
        if not readings:
            raise _not_yolo(tail, levels)
        proof = prove(tail, readings)
        return proof, len(levels[0]) == 3 and not tail.nodes("Exp")
    maps = tail.noise()
    if anchor_counts(tail, levels) and are_same_values(tail.run(maps), list(maps.values())):
        return _with_given_anchors(tail, levels, overrides), True
    if readings := [reading for order in orders for reading in measured_readings(tail, order)]:
        return prove(tail, readings), False
    raise _not_yolo(tail, levels, ". No tensor after them holds boxes as YOLOv5 and v7 decode them")


def _with_given_anchors(tail: Tail, levels: Levels, overrides: Overrides) -> Proof:
    counts = anchor_counts(tail, levels)
    if "anchors" not in overrides:
        raise UnreadableError(
            "it holds no anchors, as its heads are not decoded. For a YOLOv5 or v7, give those of its training with "
            "--set anchors=W,H,W,H,... in pixels, finest level first, or export it again with its decode"
        )
    count = len(overrides.take("anchors")) // len(levels)
    anchors = overrides.take_anchors([count if count in counts else 3 if 3 in counts else counts[0]] * len(levels))
    assert anchors is not None
    reading = anchor_reading(tail, levels, anchors)
    # A table's last axis tells the values of one anchor.
    values = reading.model.classes + 5
    if any(values not in output.shape for output in tail.run(tail.noise()) if output.ndim in (3, 5)):
        raise UnreadableError(f"with {len(anchors[0])} anchors a level each would have {values} values, and has not")
    return Proof(reading, has_scores=False)


def _usual_family(foreign: ForeignGraph, count: int, is_nms_free: bool) -> str:
    if count == 2 and (is_nms_free or not foreign.bins):
        return "yolo26"
    has_attention = any(node.op == "MatMul" for node in foreign.graph.nodes)
    return "yolo11" if count == 2 and has_attention else _FAMILIES[count][0]


def _limited(model: Model, per_class: int | None) -> Model:
    """With the file's limit on the detections of one class. Only a limit of one can be applied before NMS."""
    decoder = model.decoder
    if per_class is None:
        return model
    if per_class > 1:
        log.warning(
            "The file keeps at most %d detections of each class. The export keeps those, and any more up to --max-det",
            per_class,
        )
        return model
    log.info("The file keeps only the best detection of each class, and so does the export")
    if isinstance(decoder, GridDecoder):
        return replace(model, decoder=replace(decoder, pairs_per_class=1))
    assert isinstance(decoder, FunctionDecoder)

    def best_of_each_class(*heads: Tensor) -> tuple[Tensor, Tensor]:
        boxes, scores = decoder.function(*heads)
        return boxes, torch.where(scores >= scores.amax(1, keepdim=True), scores, 0.0)

    return replace(model, decoder=replace(decoder, function=best_of_each_class))
