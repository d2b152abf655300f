"""Two models' detections on the same images, held to the tolerances of a precision."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from detbake.core.detections import Detections
from detbake.core.fields import kind_of
from detbake.core.geometry import place
from detbake.core.metadata import Fidelity, Metadata
from detbake.core.settings import Precision
from detbake.evaluation.metrics.fidelity import match, shortfalls


@dataclass(frozen=True)
class Tolerance:
    pixels: float
    """The most that a corner may move, in input pixels."""
    score: float
    """The most that a score may change. A detection this near a cut-off may fall on either side of it."""
    share: float
    """Of the detections, how many may be missing, extra or further off."""
    reason: str
    field: float = 0.05
    """The largest distance, by its kind's own measure, of a further field from the reference's."""

    def describe(self) -> str:
        limits = f"{1 - self.share:.0%} of detections within {self.pixels:g} px and {self.score:g} of score. "
        return limits * (self.share < 1) + self.reason


TOLERANCES: dict[Precision, Tolerance] = {
    "fp32": Tolerance(
        1, 0.005, 0.01, "Sums in another order move values by a millionth, which at most tips a tie in NMS"
    ),
    "fp16": Tolerance(
        2, 0.02, 0.02, "Each tensor is rounded to three digits, so a neighbouring cell may win an object now and then"
    ),
    "int8": Tolerance(
        math.inf, 0.1, 1, "Every box moves a little, so INT8 is judged as a whole: by agreement, score drift and recall"
    ),
}
PIPELINE_TOLERANCE = Tolerance(2, 0.02, 0.05, "Your pipeline may run in FP16, or decode images with another library")


@dataclass(frozen=True)
class Comparison:
    expected: int
    found: int
    missing: int
    """Of the reference's, with no partner of their class at IoU 0.5, and not near a cut-off."""
    extra: int
    pairs: np.ndarray = field(repr=False)
    """[matched, 4]: the reference's score, the change in it, the largest move of a corner in input pixels, and the
    largest distance of a further field."""
    badness: np.ndarray = field(repr=False)
    """For each image, a measure for choosing the worst."""
    fidelity: Fidelity | None = None

    def figures(self) -> dict[str, Any]:
        def spread(values: np.ndarray) -> dict[str, float] | None:
            ranks = {"median": 50, "p99": 99, "max": 100}
            return {name: float(np.percentile(values, rank)) for name, rank in ranks.items()} if len(values) else None

        return {
            **{name: getattr(self, name) for name in ("expected", "found", "missing", "extra")},
            "matched": len(self.pairs),
            "box_error": spread(self.pairs[:, 2]),
            "score_error": spread(np.abs(self.pairs[:, 1])),
            "agreement": self.fidelity and self.fidelity.agreement,
            "score_drift": self.fidelity and self.fidelity.score_drift,
            "recall": self.fidelity and self.fidelity.recall,
        }

    def displaced(self, tolerance: Tolerance) -> int:
        limits = (tolerance.score, tolerance.pixels, tolerance.field)
        return int((np.abs(self.pairs[:, 1:]) > limits).any(axis=1).sum())

    def problem(self, precision: Precision, min_agreement: float) -> str | None:
        if precision == "int8":
            if self.fidelity is None:
                return "the reference finds nothing sure enough to judge INT8 by"
            faults = shortfalls(self.fidelity, min_agreement, leeway=2 * self.fidelity.agreement_error)
            return f"{' and '.join(faults)} ({self.fidelity.describe('images')})" if faults else None
        return self.excess(TOLERANCES[precision])

    def excess(self, tolerance: Tolerance) -> str | None:
        """How the detections differ, if more do than `tolerance` allows."""
        displaced = self.displaced(tolerance)
        # A small sample may hold more than its share by chance, so two standard deviations are added.
        usual = tolerance.share * self.expected
        allowed = min(int(usual + 2 * usual**0.5), self.expected // 2)
        if max(self.missing, self.extra) + displaced <= allowed:
            return None
        in_fields = ", or in a further field" if (self.pairs[:, 3] > tolerance.field).any() else ""
        return (
            f"of {self.expected} detections {self.missing} are missing, {self.extra} extra, and {displaced} off by "
            f"over {tolerance.pixels:g} px or {tolerance.score:g} of score{in_fields}; at most {allowed} may differ"
        )


def compare(
    expected: Sequence[Detections],
    found: Sequence[Detections],
    metadata: Metadata,
    tolerance: Tolerance | None = None,
    rounding: float = 0,
    expected_conf: float = 0,
) -> Comparison:
    """Pair two sides' detections in each image, and measure how they differ.

    Args:
        expected: The reference's detections.
        found: The artifact's.
        metadata: The size and NMS settings that they were run with.
        tolerance: By default, that of the artifact's precision.
        rounding: How far rounding may have moved an expected corner, in the image's pixels.
        expected_conf: The threshold of `expected`, where that is higher than the metadata's.
    """
    slack, nms = (tolerance or TOLERANCES[metadata.precision]).score, metadata.nms
    pairs, missing, extra, badness = [], 0, 0, []
    for reference, ours in zip(expected, found, strict=True):
        partners = match(reference, ours)
        has = partners >= 0
        full = (side for side in (reference, ours) if side.truncated or len(side) == nms.max_det)
        cutoff = max([nms.conf, *(side.scores[-1] for side in full)]) + slack
        lost = reference.scores[~has & (reference.scores >= cutoff)]
        gained = np.delete(ours.scores, partners[has])
        gained = gained[gained >= max(cutoff, expected_conf + slack)]
        gain = place((reference.height, reference.width), metadata.size, metadata.preprocess).gain * 2
        moves = ((np.abs(ours.boxes[partners[has]] - reference.boxes[has]) - rounding) * gain).max(axis=1, initial=0)
        changes = ours.scores[partners[has]] - reference.scores[has]
        distances = _field_distances(reference[has], ours[partners[has]])
        pairs.append(np.stack([reference.scores[has], changes, moves, distances], axis=1))
        missing, extra = missing + len(lost), extra + len(gained)
        badness.append(lost.sum() + gained.sum() + np.abs(changes).max(initial=0) + moves.max(initial=0) / 100)
    wanted, given = (sum(len(image.above(expected_conf)) for image in side) for side in (expected, found))
    return Comparison(wanted, given, missing, extra, np.concatenate(pairs), np.array(badness))


def _field_distances(expected: Detections, found: Detections) -> np.ndarray:
    """[N]: for paired detections, the largest distance in any field that both sides have."""
    shared = (declared for declared in expected.columns if declared in found.columns)
    distances = (
        kind_of(each).distances(expected.columns[each], found.columns[each], expected.boxes) for each in shared
    )
    return np.max([np.zeros(len(expected)), *distances], axis=0)
