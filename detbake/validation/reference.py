"""The start of the chain: PyTorch's network, our decode in PyTorch, and NMS in NumPy with no form's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from detbake.core.detections import Detections
from detbake.core.metadata import Metadata
from detbake.core.progress import track
from detbake.core.settings import MAX_MATRIX_CANDIDATES, NmsForm, NmsSettings
from detbake.evaluation.metrics.fidelity import FLOOR
from detbake.export.checks.reference import reference_candidates, reference_detections
from detbake.images.letterbox import fit, normalise
from detbake.images.reading import read_image
from detbake.models.model import Model
from detbake.plugins.reference import ranked_pairs, static_demand
from detbake.plugins.static_form import DEPTH, ROOM
from detbake.plugins.suppression import PAIRS_PER_PASS

_MOST_PAIRS = 30_000
"""As in YOLOv5's and Ultralytics' own NMS."""


@dataclass(frozen=True)
class Reference:
    """What the checkpoint finds in each image, and what that asks of NMS."""

    found: list[Detections]
    """Down to the lowest scores."""
    candidates: list[int]
    """For each image, the box-class pairs that reach the deployed threshold."""
    static_limits: list[str | None]
    """For each image, the limit of the static form that its overlaps exceed, if any."""

    def limits_exceeded(self, form: NmsForm, metadata: Metadata) -> dict[int, str]:
        """The limit that each image exceeds, by its index."""
        cap, rule = metadata.nms.candidate_cap(), metadata.nms.rule
        capped = (n for n, count in enumerate(self.candidates) if count > cap and rule != "none")
        static = {n: limit for n, limit in enumerate(self.static_limits) if limit and form == "static"}
        return static | dict.fromkeys(capped, f"cap of {cap} candidates")


@torch.no_grad()
def run_reference(model: Model, metadata: Metadata, images: Sequence[Path]) -> Reference:
    """At the size and NMS settings of `metadata`, and with the model's own preprocessing."""
    reference, nms = Reference([], [], []), metadata.nms
    most = MAX_MATRIX_CANDIDATES if nms.rule == "matrix" else max(_MOST_PAIRS, nms.candidate_cap())
    lowest = replace(nms, conf=min(nms.conf, FLOOR), max_candidates=most)
    for image in track(images, "Detecting in PyTorch"):
        canvas, at = fit(read_image(image), replace(metadata, preprocess=model.preprocess))
        heads = model.network(torch.from_numpy(normalise(canvas[None], model.preprocess)))
        candidates = reference_candidates(model.decoder, heads, canvas.shape[:2], max(most, _MOST_PAIRS))
        reference.found.append(reference_detections(candidates, at, metadata, lowest, str(image)).compacted())
        boxes, scores = candidates["boxes"], candidates["scores"]
        reference.candidates.append(len(ranked_pairs(scores[0], nms, np.iinfo(np.int32).max)[0]))
        reference.static_limits.append(_static_limit(boxes[0], scores[0], nms))
    return reference


def _static_limit(boxes: np.ndarray, scores: np.ndarray, nms: NmsSettings) -> str | None:
    if nms.rule not in ("iou", "diou"):
        return None
    rounds, undecided = static_demand(boxes, scores, nms, min(nms.candidate_cap(), PAIRS_PER_PASS), DEPTH + 1)
    if undecided > ROOM:
        return f"room for {ROOM} undecided boxes"
    return f"depth of {DEPTH} overlaps" if rounds > DEPTH else None
