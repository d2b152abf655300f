"""How well one model repeats another's detections. Needs no labels."""

from collections.abc import Sequence

import numpy as np

from detbake.core.detections import Detections
from detbake.core.fields import kind_of
from detbake.core.geometry import box_iou
from detbake.core.metadata import Fidelity
from detbake.evaluation.metrics.average_precision import average_precision, detection_cap
from detbake.evaluation.metrics.matching import IOU_THRESHOLDS, Matches, Truth, match_boxes

FLOOR = 0.001
"""The score threshold at which both models must have been run."""
USUAL_THRESHOLD = 0.25
MOST_DRIFT = 0.03
LEAST_RECALL = 0.85
"""Scores that straddle the threshold cost even a good INT8 model some 5% of its detections, and gain it as many."""
_FOLDS = 8


def deployed_threshold(conf: float) -> float:
    """A threshold near zero is for measuring mAP; nobody acts on what is found there."""
    return conf if conf >= 0.05 else USUAL_THRESHOLD


def measure_fidelity(reference: Sequence[Detections], found: Sequence[Detections], conf: float) -> Fidelity | None:
    """Measure how well `found` repeats `reference`, in boxes, scores and every further field.

    Args:
        reference: One model's detections in each image, down to the score `FLOOR`.
        found: The other model's, in the same images.
        conf: The threshold that the model is deployed with.

    Returns:
        The figures, or None if the reference finds nothing at the threshold, since then nothing can be shown.
    """
    conf = deployed_threshold(conf)
    sure = [image.above(conf) for image in reference]
    partners = [match(*sides) for sides in zip(sure, found, strict=True)]
    pairs = np.concatenate(list(map(_paired_scores, sure, found, partners)))
    if not len(pairs):
        return None
    matched = pairs[pairs[:, 1] > 0]
    truths = [Truth.from_detections(image.above(min(conf, USUAL_THRESHOLD))) for image in reference]
    matches, cap = list(map(match_boxes, truths, found)), detection_cap(truths)
    return Fidelity(
        photos=len(reference),
        detections=len(pairs),
        agreement=round(100 * average_precision(Matches.joined(matches), cap), 2),
        agreement_error=round(100 * _standard_error(matches, cap), 2),
        score_drift=round(float(np.diff(matched).mean()), 4) if len(matched) else -1.0,
        recall=round(float((pairs[:, 1] >= conf).mean()), 4),
        field_agreement=_field_agreement(sure, found, partners),
    )


def shortfalls(fidelity: Fidelity, min_agreement: float, leeway: float = 0) -> list[str]:
    """The gates that `fidelity` fails, in words. Each allows for a small sample.

    Agreement sees only boxes and their ranking, so the scores' level and each further field have gates of their own.
    `leeway` is how far an agreement may fall short of `min_agreement`.
    """
    sample = fidelity.detections**0.5
    faults = {
        f"agreement is under {min_agreement:g}": fidelity.agreement + leeway < min_agreement,
        f"scores drift by over {MOST_DRIFT}": abs(fidelity.score_drift) > MOST_DRIFT + 0.1 / sample,
        f"recall at the threshold is under {LEAST_RECALL:.0%}": fidelity.recall < LEAST_RECALL - 0.5 / sample,
    }
    for name, agreement in fidelity.field_agreement.items():
        faults[f"the agreement of {name} is under {min_agreement:g}"] = agreement + leeway < min_agreement
    return [fault for fault, applies in faults.items() if applies]


def match(reference: Detections, found: Detections, min_iou: float = 0.5) -> np.ndarray:
    """For each of the reference's detections, best first, the free one of its class that overlaps it most, or -1."""
    same_class = reference.class_ids[:, None] == found.class_ids
    # Clipping can leave a box without area, or two alike, so equal boxes overlap fully and scores break ties.
    is_equal = np.abs(reference.boxes[:, None] - found.boxes).max(axis=2) < 0.1
    overlaps = np.maximum(box_iou(reference.boxes, found.boxes), is_equal)
    return _pair_off((overlaps - 1e-3 * np.abs(reference.scores[:, None] - found.scores)) * same_class, min_iou)


def field_distances(expected: Detections, found: Detections) -> dict[str, np.ndarray]:
    """For paired detections and each field that both sides have, [N] distances from 0 to 1 by its kind's measure."""
    shared = (declared for declared in expected.columns if declared in found.columns)
    return {
        declared.name: np.nan_to_num(
            kind_of(declared).distances(expected.columns[declared], found.columns[declared], expected.boxes), nan=1
        ).clip(max=1)
        for declared in shared
    }


def _field_agreement(
    reference: Sequence[Detections], found: Sequence[Detections], partners: Sequence[np.ndarray]
) -> dict[str, float]:
    by_image = [
        field_distances(theirs[rows >= 0], ours[rows[rows >= 0]])
        for theirs, ours, rows in zip(reference, found, partners, strict=True)
        if theirs.columns and (rows >= 0).any()
    ]
    names = dict.fromkeys(name for image in by_image for name in image)
    distances = {name: np.concatenate([image[name] for image in by_image if name in image]) for name in names}
    return {
        name: round(100 * float((1 - each[:, None] >= IOU_THRESHOLDS).mean()), 2) for name, each in distances.items()
    }


def _pair_off(overlaps: np.ndarray, least: float) -> np.ndarray:
    """For each row in turn, the free column where it is highest, or -1 if that is under `least`."""
    partners, free = np.full(len(overlaps), -1), np.ones(overlaps.shape[1], bool)
    for index in np.flatnonzero((overlaps >= least).any(axis=1)):
        row = overlaps[index] * free
        if row[best := row.argmax()] >= least:
            partners[index], free[best] = best, False
    return partners


def _paired_scores(reference: Detections, found: Detections, partners: np.ndarray) -> np.ndarray:
    """[N, 2]: each reference score and its partner's, which is 0 where there is none."""
    return np.stack([reference.scores, np.pad(found.scores, (0, 1))[partners]], axis=1)


def _standard_error(images: Sequence[Matches], cap: int | None) -> float:
    """By the jackknife: leave out one fold of the images at a time."""
    if (folds := min(_FOLDS, len(images))) == 1:
        return 0.0
    kept = ((image for index, image in enumerate(images) if index % folds != fold) for fold in range(folds))
    values = [average_precision(Matches.joined(part), cap) for part in kept]
    return float(np.sqrt((folds - 1) * np.var(values)))
