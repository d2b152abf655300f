"""Looking inside an artifact: what goes into its network, its decode and its NMS."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from detbake.core.errors import StageError
from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME, THRESHOLD_NAME, Tensors, candidate_names
from detbake.export.checks.selections import network_selections
from detbake.graph.session import cpu_session, run_by_name
from detbake.images.letterbox import as_input
from detbake.models.model import Model


@dataclass(frozen=True)
class Stages:
    """What one run of an artifact held at each stage."""

    images: np.ndarray
    """uint8 RGB [B, H, W, 3]"""
    pixels: np.ndarray
    heads: list[np.ndarray]
    """Whole maps; none if the run had a threshold."""
    candidates: Tensors
    selections: list[np.ndarray]
    """The indices of each top-k inside the network."""


class Probe:
    """An artifact that is cut off before NMS and gives its inner tensors as outputs."""

    def __init__(self, exported: onnx.ModelProto, model: Model, metadata: Metadata) -> None:
        self.model, self.metadata = model, metadata
        self.selects_by_score = any(tensor.name == THRESHOLD_NAME for tensor in exported.graph.initializer)
        self._input, self._candidates = _network_input(exported), candidate_names(model.decoder.fields)
        self._selections = network_selections(exported)
        self._names = [self._input, *model.decoder.head_names, *self._candidates, *self._selections]
        tensors = {INPUT_NAME, *(name for node in exported.graph.node for name in node.output)}
        if absent := [name for name in self._names if name not in tensors]:
            raise StageError(
                "network", f"the graph has no tensor {absent[0]}; it is of another model, or was rewritten"
            )
        probed = _without_nms(exported, self._candidates)
        if self.selects_by_score:  # as an input, it can be overridden
            probed.graph.input.append(onnx.helper.make_tensor_value_info(THRESHOLD_NAME, onnx.TensorProto.FLOAT, [1]))
        try:
            self._session = cpu_session(with_outputs(probed, self._names))
        except Exception as error:  # onnxruntime's errors share no base class
            raise _failure("onnxruntime cannot load the graph", error) from error

    def run(self, images: np.ndarray, threshold: float | None = None) -> Stages:
        """A graph that selects by score takes every cell, unless there is a `threshold`."""
        feed = {INPUT_NAME: as_input(images, self.metadata)}
        if self.selects_by_score:
            feed[THRESHOLD_NAME] = np.array([-1 if threshold is None else threshold], np.float32)
        try:
            seen = run_by_name(self._session, feed)
        except Exception as error:  # onnxruntime's errors share no base class
            raise _failure(f"the graph fails on an input of shape {list(images.shape)}", error) from error
        if self.selects_by_score and threshold is None:  # rows for every position are the map
            for level in self.model.grid.by_level(self.model.decoder.head_names):
                grid = next(seen[name].shape[2:] for name in level.values() if seen[name].ndim == 4)
                seen |= {name: seen[name].T.reshape(1, -1, *grid) for name in level.values() if seen[name].ndim == 2}
        heads = [seen[name] for name in self.model.decoder.head_names] if threshold is None else []
        # Where the pixels are the input itself, onnxruntime 1.23 gives a view that outlives the feed.
        pixels, candidates = seen[self._input].copy(), {name: seen[name] for name in self._candidates}
        return Stages(images, pixels, heads, candidates, [seen[name] for name in self._selections])


def _without_nms(exported: onnx.ModelProto, candidates: Sequence[str]) -> onnx.ModelProto:
    """A copy with no outputs that ends at the candidates. onnxruntime runs every node, and NMS can be the costliest."""
    probed, selected = onnx.ModelProto(), set(candidates)
    probed.CopyFrom(exported)
    nodes = probed.graph.node
    later, needed = set(), set(candidates)
    for node in reversed(nodes):  # one candidate tensor may be made from another, as boxes are from rotated boxes
        needed.update(node.input if needed.intersection(node.output) else ())
    for index, node in enumerate(nodes):
        if node.name.startswith("nms/") or (selected.intersection(node.input) and needed.isdisjoint(node.output)):
            selected.update(node.output)
            later.add(index)
    for index in sorted(later, reverse=True):
        del nodes[index]
    probed.graph.ClearField("output")
    probed.ClearField("functions")
    return probed


def _failure(what: str, error: Exception) -> StageError:
    hint = "Tracing may have frozen the batch or the size, as int() of a shape or a fixed grid does"
    return StageError("decode" if "decode/" in str(error) else "network", f"{what}: {str(error).strip()}. {hint}")


def with_outputs(exported: onnx.ModelProto, names: Sequence[str]) -> bytes:
    """Protobuf merges concatenated messages, so the weights need no second copy."""
    present = {output.name for output in exported.graph.output}
    extra = onnx.ModelProto()
    extra.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in present)
    return exported.SerializeToString() + extra.SerializeToString()


def _network_input(exported: onnx.ModelProto) -> str:
    nodes = exported.graph.node
    inside = [node for node in nodes if node.name.startswith("network/")]
    outside = {name for node in nodes if not node.name.startswith(("network/", "sparse/")) for name in node.output}
    return next((name for node in inside for name in node.input if name in outside), INPUT_NAME)
