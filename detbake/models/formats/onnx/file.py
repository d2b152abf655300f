"""Reading another tool's ONNX file into one form: FP32, standard operators, and a float32 [B, C, H, W] input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnx_graphsurgeon as gs
import onnxruntime as ort
import onnxslim
import yaml

from detbake.core.errors import InputError
from detbake.core.settings import MAX_DETECTIONS, NmsSettings, Size
from detbake.core.tensors import PIXELS
from detbake.graph.artifact import IR_VERSION, OPSET, find_metadata, parse_onnx
from detbake.graph.builder import Builder
from detbake.graph.session import cpu_session
from detbake.graph.walking import stored_tensors
from detbake.models.formats.onnx.vocabulary import fold_vocabulary

_HALF, _FLOAT = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
_COPIES = ("Cast", "Concat", "Identity", "Reshape", "Squeeze", "Unsqueeze")


class UnreadableError(Exception):
    """Why a sound ONNX file cannot be imported. The loader makes it a message for the user."""


@dataclass(frozen=True)
class OnnxFile:
    """Another tool's ONNX file, with its external weights."""

    model: onnx.ModelProto
    inputs: tuple[str, ...]
    """Their names, the image first."""
    size: Size | None
    """Of the image, if the file takes only one."""
    outputs: tuple[gs.Variable, ...]
    """With the names and shapes that the file was saved with."""

    @classmethod
    def read(cls, path: Path) -> "OnnxFile":
        """Raises InputError for a file that is damaged, quantized or already an export."""
        model = parse_onnx(path)
        if find_metadata(model):
            raise InputError("it is already a detbake export; export again from the checkpoint")
        try:
            onnx.load_external_data_for_model(model, str(path.parent))  # refuses files outside that folder
        except (onnx.checker.ValidationError, OSError) as error:
            raise InputError(f"its external weights cannot be read: {error}") from error
        if any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in model.graph.node):
            raise InputError("it is already quantized; give the FP32 export, and add --precision int8")
        graph = gs.import_onnx(model)
        inputs = _image_first(graph.inputs)
        shape = list(inputs[0].shape or ()) if inputs else []
        sides = shape[2:] if shape[1:2] in ([1], [3]) else shape[1:3]
        is_fixed = len(sides) == 2 and all(isinstance(side, int) and side > 0 for side in sides)
        size = (sides[0], sides[1]) if is_fixed else None
        return cls(model, tuple(tensor.name for tensor in inputs), size, tuple(graph.outputs))

    def recorded(self, key: str) -> Any:
        """An entry of its metadata. These are written as Python literals, which YAML reads too."""
        text = next((entry.value for entry in self.model.metadata_props if entry.key == key), "")
        try:
            return yaml.load(text, yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise InputError(f"its metadata cannot be parsed: {' '.join(str(error).split())}") from error

    def plain_graph(self) -> tuple[gs.Graph, bool, NmsSettings | None]:
        """The graph, whether its input was uint8, and the settings of an EfficientNMS node that was cut off."""
        _widen(self.model)
        model = onnx.inliner.inline_local_functions(self.model) if self.model.functions else self.model
        graph = gs.import_onnx(model).toposort()
        settings = _cut_plugin(graph)
        if custom := sorted({node.op for node in graph.nodes if not onnx.defs.has(node.op)}):
            raise UnreadableError(f"it uses {', '.join(custom)}, which is not a standard ONNX operator")
        takes_bytes = _plain_input(graph)
        graph = gs.import_onnx(onnxslim.slim(to_model(graph))).toposort()
        fold_vocabulary(graph)
        return graph, takes_bytes, settings


def to_model(graph: gs.Graph) -> onnx.ModelProto:
    """The graph without its unused nodes, in an IR version that every supported onnxruntime reads."""
    model = gs.export_onnx(graph.cleanup().toposort(), do_type_check=False)
    model.ir_version = IR_VERSION
    return model


def open_graph(graph: gs.Graph, also: Sequence[str] = ()) -> ort.InferenceSession:
    """A session that gives the graph's outputs, and `also` these inner tensors."""
    model = to_model(graph)
    present = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in also if name not in present)
    try:
        return cpu_session(model.SerializeToString())
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"onnxruntime cannot load it: {error}") from error


def run(session: ort.InferenceSession, names: Sequence[str], feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    """The tensors with these `names`. Raises InputError if the file fails."""
    try:
        return session.run(list(names), feed)
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"onnxruntime cannot run it: {error}") from error


def in_our_opset(graph: gs.Graph) -> gs.Graph:
    """A converted copy. Raises InputError if an operator has no equal there."""
    try:
        return gs.import_onnx(onnx.version_converter.convert_version(to_model(graph), OPSET))
    except (RuntimeError, onnx.version_converter.ConvertError) as error:
        raise InputError(
            f"its opset {graph.opset} cannot be converted; export it with opset {OPSET}: {error}"
        ) from error


def free_batch(graph: gs.Graph, batch: int | None) -> None:
    """Let each Reshape whose first axis was traced as the `batch`, or as a multiple of it, follow its input.

    Without a `batch`, the graph takes any already, and only the recorded shapes are dropped.
    """
    for node in graph.nodes if batch else ():
        if node.op != "Reshape" or not isinstance(node.inputs[1], gs.Constant) or not node.inputs[1].values.size:
            continue
        first, *rest = node.inputs[1].values.tolist()
        given = (node.inputs[0].shape or [None])[0]
        if first == (given if isinstance(given, int) else batch):
            first = 0
        elif (
            batch and first > 0 and first % batch == 0 and -1 not in rest
        ):  # YOLO12's attention folds areas into the batch
            first = -1
        node.inputs[1] = gs.Constant(f"{node.outputs[0].name}.shape", np.array([first, *rest], np.int64))
        node.attrs.pop("allowzero", None)
    for tensor in graph.tensors().values():
        if isinstance(tensor, gs.Variable):
            tensor.shape = None


def listed(tensors: Sequence[gs.Tensor]) -> str:
    """Their names and shapes, for a message."""
    shapes = (", ".join(str(n) if isinstance(n, int) else "?" for n in tensor.shape or ()) for tensor in tensors)
    return ", ".join(f"{tensor.name} [{shape}]" for tensor, shape in zip(tensors, shapes, strict=True))


def _widen(model: onnx.ModelProto) -> None:
    """Make every FP16 tensor FP32, which holds each of its values exactly."""
    for tensor in stored_tensors(model):
        if tensor.data_type == _HALF:
            wide = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(wide, tensor.name))
    graphs = [model.graph]
    for graph in graphs:
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == _HALF:
                value.type.tensor_type.elem_type = _FLOAT
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            if attribute.name in ("to", "dtype") and attribute.i == _HALF:
                attribute.i = _FLOAT
            elif attribute.HasField("g"):
                graphs.append(attribute.g)


def _image_first(inputs: Sequence[gs.Variable]) -> list[gs.Variable]:
    return sorted(inputs, key=lambda tensor: len(tensor.shape or ()) != 4)


def _plain_input(graph: gs.Graph) -> bool:
    """Give the graph a float32 [B, C, H, W] input. Returns whether it took uint8."""
    if not graph.inputs:
        raise UnreadableError("it has no input")
    given, *others = _image_first(graph.inputs)
    shape, takes_bytes = list(given.shape or ()), given.dtype == np.uint8
    if len(shape) != 4 or not {shape[1], shape[3]} & {1, 3} or not (takes_bytes or given.dtype == np.float32):
        raise UnreadableError(f"its input must be a batch of images with 1 or 3 channels; got {listed([given])}")
    if takes_bytes:  # the copies before its first Cast now move floats
        for tensor in graph.tensors().values():
            if isinstance(tensor, gs.Variable) and tensor.dtype == np.uint8:
                tensor.dtype = None
    order = [0, 1, 2, 3] if shape[1] in (1, 3) else [0, 2, 3, 1]
    graph.inputs = [gs.Variable(PIXELS, np.float32, [shape[order.index(axis)] for axis in range(4)])]
    given.name, given.dtype = f"{given.name}.given", np.dtype(np.float32)
    is_planar = order[1] == 1
    operator, attributes = ("Identity", {}) if is_planar else ("Transpose", {"perm": order})
    graph.nodes.append(gs.Node(operator, "input_layout", attributes, list(graph.inputs), [given]))
    for other in others:
        _supply(graph, other)
    return takes_bytes


def _supply(graph: gs.Graph, tensor: gs.Variable) -> None:
    """Compute a further input as it is for an image of the network's own size, so that boxes stay in input pixels."""
    name, shape, b = tensor.name.lower(), list(tensor.shape or ()), Builder(graph, f"supplied/{tensor.name}")
    extents = b.op("Shape", graph.inputs[0])
    is_pair = len(shape) == 2 and shape[1] == 2
    if is_pair and ("size" in name or "shape" in name):
        # RT-DETR and its descendants take the width first, and everyone else the height.
        value = b.op("Gather", extents, [3, 2] if name.startswith("orig_") else [2, 3])
    elif (is_pair and "scale" in name) or (len(shape) == 3 and "mask" in name):
        value = [1, 1] if is_pair else [1]
    else:
        raise UnreadableError(
            f"it takes {listed([tensor])} beside the image, and only an image's size, scale factor or pixel mask can "
            "be supplied. Export it again with that input fixed"
        )
    due = b.op("Concat", b.op("Gather", extents, [0]), [2], axis=0) if is_pair else b.op("Gather", extents, [0, 2, 3])
    to = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype))
    graph.nodes.append(gs.Node("Cast", f"supplied/{tensor.name}", {"to": to}, [b.op("Expand", value, due)], [tensor]))


def _cut_plugin(graph: gs.Graph) -> NmsSettings | None:
    """onnxruntime cannot run TensorRT's plugin, so its inputs become the outputs, and its settings are returned."""
    node = next((node for node in graph.nodes if node.op == "EfficientNMS_TRT"), None)
    if node is None:
        return None
    later = [reader for tensor in node.outputs for reader in tensor.outputs]
    for reader in later:
        if reader.op not in _COPIES:
            raise UnreadableError(f"it changes the results of its EfficientNMS_TRT node with {reader.op}")
        later += reader.outputs[0].outputs

    def setting(name: str, default: float) -> float:
        return round(float(np.ravel(node.attrs.get(name, default))[0]), 6)

    if len(node.inputs) != 2 or setting("background_class", -1) >= 0:
        raise UnreadableError("its EfficientNMS_TRT node decodes anchors or has a background class, as no YOLO's does")
    boxes, scores = node.inputs
    if setting("score_activation", 0):
        scores = graph.layer(op="Sigmoid", inputs=[scores], outputs=["plugin_scores"])[0]
    graph.outputs = [boxes, scores]
    boxes.dtype = scores.dtype = np.dtype(np.float32)
    graph.cleanup()
    return NmsSettings(
        conf=max(0.0, setting("score_threshold", 0)),
        iou=setting("iou_threshold", 0.5),
        max_det=min(int(setting("max_output_boxes", 100)), MAX_DETECTIONS),
        multi_label=True,
        agnostic=bool(setting("class_agnostic", 0)),
    )
