"""Comparing a quantized network with its FP32 self on images. onnxruntime runs both.

For TensorRT it executes Q/DQ as written, and for the CPU with the integer kernels that will be deployed.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.core.detections import Detections
from detbake.core.metadata import Metadata
from detbake.core.tensors import PIXELS
from detbake.evaluation.metrics.fidelity import FLOOR
from detbake.export.checks.reference import reference_candidates, reference_detections
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.graph.artifact import to_onnx
from detbake.graph.builder import Builder
from detbake.graph.session import open_session
from detbake.images.letterbox import normalise
from detbake.models.heads.decoder import Decoder

_MOST_SHIFT = 0.5
"""In logits. A larger loss of confidence is damage, which the gates should see."""


class Network:
    """A network's graph on onnxruntime, with the decode in PyTorch and NMS in NumPy."""

    def __init__(self, graph: gs.Graph, decoder: Decoder, metadata: Metadata) -> None:
        self._session, _ = open_session(to_onnx(graph, metadata).SerializeToString(), "auto")
        self.decoder = decoder

    def heads(self, pixels: np.ndarray) -> list[Tensor]:
        """The raw heads for float32 `pixels` [1, 3, H, W]."""
        return [torch.from_numpy(head) for head in self._session.run(None, {PIXELS: pixels})]

    def detect(self, images: CalibrationImages, title: str) -> list[Detections]:
        """With the export's own NMS, but down to the lowest scores."""
        metadata, results = images.metadata, []
        for canvas, at in images.canvases(title):
            heads = self.heads(normalise(canvas[None], metadata.preprocess))
            candidates = reference_candidates(self.decoder, heads, canvas.shape[:2], metadata.nms.candidate_cap())
            results.append(reference_detections(candidates, at, metadata, replace(metadata.nms, conf=FLOOR)))
        return results


def confidence_shift(reference: Network, quantized: Network, images: CalibrationImages) -> float:
    """What to add to every score logit so that scores keep their level.

    Rounding noise makes a network a little less sure of everything, which no single layer's mean error shows.
    """
    decoder, probe = reference.decoder, 0.1
    lost, regained = 0.0, 1.0
    for pixels in images.inputs("Levelling scores"):
        heads, size = quantized.heads(pixels), pixels.shape[2:]
        raised = [
            head + probe * (name in decoder.score_heads) for name, head in zip(decoder.head_names, heads, strict=True)
        ]
        expected, got, higher = (
            decoder.decode_all(h, size)["scores"] for h in (reference.heads(pixels), heads, raised)
        )
        matters = expected + got > 0.3  # chosen by both sides alike, or regression to the mean would pass for drift
        lost += float((expected[matters] - got[matters]).sum())
        regained += float((higher[matters] - got[matters]).sum()) / probe
    return float(np.clip(lost / regained, -_MOST_SHIFT, _MOST_SHIFT))


def shift_heads(graph: gs.Graph, names: Collection[str], shift: float) -> None:
    """Add `shift` to the named outputs, through the bias of the convolution that makes each where there is one."""
    b = Builder(graph, "level")
    for index, head in enumerate(graph.outputs):
        if head.name not in names:
            continue
        maker = head.inputs[0]
        maker = maker.inputs[0].inputs[0] if maker.op == "Cast" else maker
        if maker.op == "Conv" and len(maker.inputs) > 2 and isinstance(maker.inputs[2], gs.Constant):
            maker.inputs[2] = gs.Constant(f"{head.name}.levelled_bias", maker.inputs[2].values + shift)
        else:
            graph.outputs[index] = shifted = b.op("Add", head, shift)
            shifted.name, shifted.dtype, head.name = head.name, head.dtype, f"{head.name}.unlevelled"
