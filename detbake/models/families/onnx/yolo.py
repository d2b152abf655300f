"""ONNX exports with the head of YOLOv5, v7, YOLOX or one of Ultralytics' models, with any masks, keypoints or angles.

What follows the heads is replaced by a decode and NMS settings that are shown to give the file's final outputs.
"""

import logging
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.fields import ImageMap
from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess, Size, format_size, parse_size
from detbake.models.families.onnx.proof import Proof, limited, prove
from detbake.models.families.onnx.readings import (
    Levels,
    anchor_counts,
    anchor_reading,
    branch_readings,
    measured_readings,
    strides_of,
)
from detbake.models.families.yolox import loader as yolox
from detbake.models.formats.onnx.file import UnreadableError
from detbake.models.formats.onnx.heads import ForeignGraph, OnnxNetwork, Pick, with_heads
from detbake.models.formats.onnx.input import infer_input, is_overdriven
from detbake.models.formats.onnx.regions import is_learned
from detbake.models.formats.onnx.tables import are_same_values
from detbake.models.formats.onnx.tail import Tail
from detbake.models.heads.grid import GridDecoder
from detbake.models.model import Model
from detbake.models.overrides import Overrides

log = logging.getLogger(__name__)

_ANCHORS, _YOLOX = ("yolov5", "yolov7"), ("yolox", "yolox-legacy")
_ULTRALYTICS = ("yolov8", "yolo11", "yolo26", "yolov3u", "yolov5u")
_ACTIVATIONS = ("Mul", "Sigmoid", "Relu", "LeakyRelu", "HardSwish", "HardSigmoid")


class NotYoloError(UnreadableError):
    """The file does not end as a YOLO does, which says nothing of what else it may be."""

    def __init__(self) -> None:
        super().__init__("it does not end in the convolutions of a YOLO head")


def load(foreign: ForeignGraph, family: str | None, overrides: Overrides) -> tuple[Model, str]:
    """The model and its family.

    Raises:
        UnreadableError: No decode of a known head gives the file's outputs.
        InputError: It has the head of another family than the one that was asked for.
    """
    file, prototypes = foreign.file, _find_prototypes(foreign.graph)
    outputs = [name for name in foreign.output_names if name != prototypes]
    if _has_auxiliary_head(foreign, outputs):
        log.info("The file has YOLOv9's auxiliary head too. The export keeps the main one, %s", outputs[1])
        outputs = outputs[1:]
    heads, bins = _find_heads(foreign, outputs)
    recorded_size = file.recorded("imgsz")
    size = foreign.size or parse_size(recorded_size or 640, 1)
    tail = foreign.tail(heads, size, outputs)
    levels, is_nms_free = _levels(tail), file.recorded("end2end") == "True"
    image_map = _image_map(foreign, prototypes, size) if prototypes else None
    proof, is_raw = _read_heads(tail, levels, bins, image_map, is_nms_free, overrides)
    reading, maps = proof.reading, [Pick(prototypes)] if prototypes else []
    strides, body = strides_of(tail, levels), foreign.body([*heads, *(pick.head for pick in maps)])

    is_yolox = len(levels[0]) == 3 and not reading.model.decoder.fields
    families = _YOLOX if is_yolox else _ANCHORS if len(levels[0]) == 1 else _ULTRALYTICS
    if family is not None and family not in families:
        raise InputError(f"it has the head of {' or '.join(families)}, not of {family}; leave out --family")
    guesses = []
    is_told = family is not None or any(key in overrides for key in ("divisor", "mean", "std"))
    if is_yolox and not is_told and is_overdriven(body, size, Preprocess(divisor=1.0)):
        family, text = "yolox-legacy", "a YOLOX from before 0.1.1, as its first weights are too large for levels to 255"
        guesses.append(Assumption("family", text, "--family yolox"))
    family = family or (_ultralytics_family(foreign, bins, is_nms_free) if families == _ULTRALYTICS else families[0])
    if families == _ANCHORS and reading.model.classes == 1 and not (proof.has_scores or reading.model.decoder.fields):
        reading = reading.by_objectness_alone() if family == "yolov7" else reading
        guesses.append(Assumption("family", "YOLOv5's scores, not those of a one-class YOLOv7", "--family yolov7"))
    if not (foreign.size or recorded_size):
        guesses.append(Assumption("size", f"an input of {format_size(size)}, as the file takes any", "--size"))
    model, picks = limited(reading.model, proof.per_class), [*reading.picks, *maps]
    network = OnnxNetwork(body, picks)
    if family == "yolox-legacy":
        model = replace(model, preprocess=yolox.describe(network, strides, model.classes, legacy=True).preprocess)
    if model.nms.rule == "none" and not is_nms_free:
        log.info("The file takes its best boxes without NMS, and so does the export; --iou adds NMS")
    preprocess, input_guesses = infer_input(body, size, model.preprocess, foreign.channels == 1, foreign.takes_bytes)
    other_size = (size[0] + model.stride, size[1] + 2 * model.stride)
    fixed_size = None
    if not isinstance(model.decoder, GridDecoder):
        fixed_size = "the ONNX file's own decode is kept, at the size that it was exported for"
    elif not network.follows(other_size, image_map.stride if image_map else min(strides)):
        fixed_size = "that size is built into the ONNX file"
    model = replace(
        model,
        network=network,
        graph=with_heads(body, picks, model.decoder.head_names),
        preprocess=preprocess,
        assumptions=(*guesses, *input_guesses),
        fixed_size=fixed_size,
        reference="onnx_network" if is_raw else "onnx_outputs",
    )
    return model, family


def _find_prototypes(graph: gs.Graph) -> str | None:
    """The one output that is a convolution's activation, beside others that are not."""

    def is_activation(tensor: gs.Tensor, depth: int = 0) -> bool:
        node = tensor.inputs[0] if tensor.inputs else None
        if node is None or node.op not in _ACTIVATIONS or (depth == 0 and node.op == "Sigmoid"):
            return node is not None and node.op == "Conv" and depth > 0
        return all(is_activation(source, depth + 1) for source in node.inputs)

    found = [output.name for output in graph.outputs if is_activation(output)]
    return found[0] if len(found) == 1 < len(graph.outputs) else None


def _has_auxiliary_head(foreign: ForeignGraph, outputs: list[str]) -> bool:
    """Whether it has two outputs, from convolutions of their own that are alike: each has boxes and classes."""
    tensors, heads = foreign.graph.tensors(), [foreign.regions.frontier([name]) for name in outputs]
    if len(outputs) != 2 or set(heads[0]) & set(heads[1]) or any(len(tensors[n].shape or ()) != 3 for n in outputs):
        return False
    first, second = (sorted(str((tensors[name].shape or ())[1:2]) for name in names) for names in heads)
    return first == second and len(set(first)) == 2


def _image_map(foreign: ForeignGraph, name: str, size: Size) -> ImageMap:
    _, channels, *sides = foreign.sample([name], [np.zeros((1, 3, *size), np.float32)])[0][name].shape
    stride = size[1] // sides[1]
    if tuple(side * stride for side in sides) != size:
        raise NotYoloError
    return ImageMap("prototypes", channels, stride)


def _find_heads(foreign: ForeignGraph, outputs: list[str]) -> tuple[list[str], tuple[float, ...]]:
    """The outputs of the last convolutions, and the bins of any that averages a softmax."""
    heads = foreign.regions.frontier(outputs)
    makers = {node.outputs[0].name: node for node in foreign.graph.nodes if node.op == "Conv"}
    # A file that takes the image's size is PaddleDetection's, whose preprocessing is not that of our families.
    if not heads or not set(heads) <= makers.keys() or len(foreign.file.inputs) > 1:
        raise NotYoloError
    averages = [node.inputs[1] for node in makers.values() if not is_learned(node)]
    return heads, tuple(averages[-1].values.ravel().tolist()) if averages else ()


def _levels(tail: Tail) -> Levels:
    """The heads, grouped by the size of their maps, finest first."""
    if any(len(shape) != 4 for shape in tail.shapes.values()):
        raise NotYoloError
    widths = sorted({shape[3] for shape in tail.shapes.values()}, reverse=True)
    levels = [[name for name, shape in tail.shapes.items() if shape[3] == width] for width in widths]
    if len(levels[0]) > 3 or any(len(level) != len(levels[0]) for level in levels):
        raise NotYoloError
    return levels


def _read_heads(
    tail: Tail,
    levels: Levels,
    bins: tuple[float, ...],
    prototypes: ImageMap | None,
    is_nms_free: bool,
    overrides: Overrides,
) -> tuple[Proof, bool]:
    """The reading that gives the file's outputs, and whether those are only its raw heads."""
    orders = [levels, levels[::-1]][: len(levels)]
    if len(levels[0]) > 1:
        readings = [r for order in orders for r in branch_readings(tail, order, bins, prototypes, is_nms_free)]
        if not readings:
            raise NotYoloError
        proof = prove(tail, readings)
        return proof, len(levels[0]) == 3 and not (proof.reading.model.decoder.fields or tail.nodes("Exp"))
    maps = tail.noise()
    if not prototypes and anchor_counts(tail, levels) and are_same_values(tail.run(maps), list(maps.values())):
        return _with_given_anchors(tail, levels, overrides), True
    if readings := [reading for order in orders for reading in measured_readings(tail, order, prototypes)]:
        return prove(tail, readings), False
    raise NotYoloError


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


def _ultralytics_family(foreign: ForeignGraph, bins: tuple[float, ...], is_nms_free: bool) -> str:
    if is_nms_free or not bins:
        return "yolo26"
    return "yolo11" if any(node.op == "MatMul" for node in foreign.graph.nodes) else "yolov8"
