"""How well one model repeats another's detections. Needs no labels."""

from collections.abc import Sequence

import numpy as np

from detbake.core.detections import Detections
from detbake.core.geometry import box_iou
from detbake.core.metadata import Fidelity
from detbake.metrics.average_precision import average_precision

FLOOR = 0.001
"""The score threshold at which both models must have been run."""
USUAL_THRESHOLD = 0.25
_FOLDS = 8


def deployed_threshold(conf: float) -> float:
    """A threshold near zero is for measuring mAP; nobody acts on what is found there."""
    return conf if conf >= 0.05 else USUAL_THRESHOLD


def measure_fidelity(reference: Sequence[Detections], found: Sequence[Detections], conf: float) -> Fidelity | None:
    """None if the reference finds nothing at the threshold, since then nothing can be shown."""
    conf = deployed_threshold(conf)
    labels = [picture.above(min(conf, USUAL_THRESHOLD)) for picture in reference]
    pairs = np.concatenate([_paired_scores(r.above(conf), f) for r, f in zip(reference, found, strict=True)])
    if not len(pairs):
        return None
    matched = pairs[pairs[:, 1] > 0]
    return Fidelity(
        photos=len(reference),
        detections=len(pairs),
        agreement=round(100 * average_precision(labels, found), 2),
        agreement_error=round(100 * _standard_error(labels, found), 2),
        score_drift=round(float(np.diff(matched).mean()), 4) if len(matched) else -1.0,
        recall=round(float((pairs[:, 1] >= conf).mean()), 4),
    )


def match(reference: Detections, found: Detections, min_iou: float = 0.5) -> np.ndarray:
    """For each of the reference's detections, best first, the free one of its class that overlaps it most, or -1."""
    overlaps = box_iou(reference.boxes, found.boxes) * (reference.class_ids[:, None] == found.class_ids)
    partners = np.full(len(reference), -1)
    for index, row in enumerate(overlaps):
        if row.size and row.max() >= min_iou:
            partners[index] = row.argmax()
            overlaps[:, partners[index]] = 0
    return partners


def _paired_scores(reference: Detections, found: Detections) -> np.ndarray:
    """[N, 2]: each reference score and its partner's, which is 0 where there is none."""
    return np.stack([reference.scores, np.append(found.scores, 0)[match(reference, found)]], axis=1)


def _standard_error(labels: Sequence[Detections], found: Sequence[Detections]) -> float:
    """By the jackknife: leave out one fold of the photos at a time."""
    folds = min(_FOLDS, len(labels))
    kept = ([index for index in range(len(labels)) if index % folds != fold] for fold in range(folds))
    values = [average_precision([labels[i] for i in indices], [found[i] for i in indices]) for indices in kept]
    return float(np.sqrt((folds - 1) * np.var(values)))
