"""Comparing a quantized network with its FP32 self on photos. onnxruntime runs both, with Q/DQ executed as written."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.core.detections import Detections
from detbake.core.spec import MAX_CANDIDATES, PIXELS
from detbake.export.photos import Photos
from detbake.images.prepare import normalise
from detbake.metrics.fidelity import FLOOR
from detbake.models.decode import Decoder
from detbake.plugins.artifact import to_onnx
from detbake.plugins.reference import efficient_nms
from detbake.plugins.session import open_session

_MOST_SHIFT = 0.5
"""In logits. A larger loss of confidence is damage, which the gates should see."""


class Network:
    def __init__(self, graph: gs.Graph, decoder: Decoder) -> None:
        self._session, _ = open_session(to_onnx(graph).SerializeToString(), "auto")
        self.decoder = decoder

    def heads(self, pixels: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(head) for head in self._session.run(None, {PIXELS: pixels})]

    def detect(self, photos: Photos, title: str) -> list[Detections]:
        """With the export's own NMS, but down to the lowest scores."""
        metadata, results = photos.metadata, []
        for canvas, at in photos.canvases(title):
            heads = self.heads(normalise(canvas[None], metadata.preprocess))
            boxes, scores = self.decoder.decode_best(heads, metadata.size, MAX_CANDIDATES, any_size=False)
            outputs = efficient_nms(boxes.numpy(), scores.numpy(), replace(metadata.nms, conf=FLOOR), MAX_CANDIDATES)
            results.append(Detections.from_outputs(outputs, 0, at, metadata.class_names))
        return results


def confidence_shift(reference: Network, quantized: Network, photos: Photos) -> float:
    """What to add to every score logit so that scores keep their level.

    Rounding noise makes a network a little less sure of everything, which no single layer's mean error shows.
    """
    decoder, size, probe = reference.decoder, photos.metadata.size, 0.1
    lost, regained = 0.0, 1.0
    for pixels in photos.inputs("Levelling scores"):
        heads = quantized.heads(pixels)
        raised = [
            head + probe * (name in decoder.score_heads) for name, head in zip(decoder.head_names, heads, strict=True)
        ]
        expected, got, higher = (decoder.decode_all(h, size)[1] for h in (reference.heads(pixels), heads, raised))
        matters = expected + got > 0.3  # chosen by both sides alike, or regression to the mean would pass for drift
        lost += float((expected[matters] - got[matters]).sum())
        regained += float((higher[matters] - got[matters]).sum()) / probe
    return float(np.clip(lost / regained, -_MOST_SHIFT, _MOST_SHIFT))
