"""The start of the chain: PyTorch's network, our decode in PyTorch, and NMS in NumPy with no form's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from detbake.core.detections import Detections
from detbake.core.metadata import Metadata
from detbake.core.progress import track
from detbake.core.spec import NmsForm
from detbake.images.prepare import fit, normalise
from detbake.images.reading import read_picture
from detbake.metrics.fidelity import FLOOR
from detbake.models.model import Model
from detbake.plugins.reference import efficient_nms, ranked_pairs, rounds_needed
from detbake.plugins.static_form import DEPTH

_MOST_PAIRS = 30_000
"""As in YOLOv5's and Ultralytics' own NMS."""


@dataclass(frozen=True)
class Reference:
    found: list[Detections]
    """Down to the lowest scores."""
    candidates: list[int]
    """For each photo, the box-class pairs that reach the deployed threshold."""
    is_deep: list[bool]
    """Whether they form a chain that the static form cannot settle."""

    def limits_exceeded(self, form: NmsForm, metadata: Metadata) -> dict[int, str]:
        """By photo."""
        cap, rule = metadata.nms.candidate_cap(form), metadata.nms.rule
        capped = (n for n, count in enumerate(self.candidates) if count > cap and rule != "none")
        deep = (n for n, is_deep in enumerate(self.is_deep) if is_deep and form == "static")
        return dict.fromkeys(deep, f"depth of {DEPTH} overlaps") | dict.fromkeys(capped, f"cap of {cap} candidates")


@torch.no_grad()
def run_reference(model: Model, metadata: Metadata, photos: Sequence[Path]) -> Reference:
    """At the size and NMS settings of `metadata`, and with the model's own preprocessing."""
    reference, nms = Reference([], [], []), metadata.nms
    lowest = replace(nms, conf=min(nms.conf, FLOOR))
    for photo in track(photos, "Detecting in PyTorch"):
        canvas, at = fit(read_picture(photo), replace(metadata, preprocess=model.preprocess))
        heads = model.network(torch.from_numpy(normalise(canvas[None], model.preprocess)))
        boxes, scores = (v.numpy() for v in model.decoder.decode_best(heads, canvas.shape[:2], _MOST_PAIRS, False))
        cap = nms.candidate_cap("static")
        outputs = efficient_nms(boxes, scores, lowest, _MOST_PAIRS if nms.rule != "matrix" else 2 * cap)
        reference.found.append(Detections.from_outputs(outputs, 0, at, metadata.class_names, str(photo)))
        reference.candidates.append(count := len(ranked_pairs(scores[0], nms, np.iinfo(np.int32).max)[0]))
        may_chain = nms.rule in ("iou", "diou") and count > DEPTH
        reference.is_deep.append(may_chain and rounds_needed(boxes[0], scores[0], nms, cap, DEPTH + 1) > DEPTH)
    return reference
