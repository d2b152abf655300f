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
from detbake.evaluation.metrics.fidelity import field_distances, match, shortfalls


@dataclass(frozen=True)
class Tolerance:
    """How far an artifact's detections may be from its reference's."""

    pixels: float
    """The most that a corner or a confident keypoint may move, in input pixels."""
    score: float
    """The most that a score may change. A detection this near a cut-off may fall on either side of it."""
    share: float
    """Of the detections, how many may be missing, extra or further off."""
    reason: str
    field: float = 0.05
    """The largest distance, by its kind's own measure, of a further field from the reference's."""

    def describe(self) -> str:
        """The limits and their reason, in words."""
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
PIPELINE_TOLERANCE = Tolerance(
    2, 0.02, 0.05, "Your pipeline may run in FP16, or decode images with another library", field=0.15
)
"""A pipeline may threshold its masks at the input's resolution and scale them afterwards, which moves their edges."""


@dataclass(frozen=True)
class Comparison:
    """How the detections that were found differ from the expected ones, over all images."""

    expected: int
    found: int
    missing: int
    """Of the reference's, with no partner of their class at IoU 0.5, and not near a cut-off."""
    extra: int
    pairs: np.ndarray = field(repr=False)
    """[matched, 3]: the reference's score, the change in it, and the largest move of a corner in input pixels."""
    badness: np.ndarray = field(repr=False)
    """For each image, a measure for choosing the worst."""
    fidelity: Fidelity | None = None
    field_errors: dict[str, np.ndarray] = field(default_factory=dict, repr=False)
    """[matched, 2] for each further field: its kind's distance, and the largest move of one of its points in input
    pixels. NaN where a side lacks the field, or the kind has no points."""

    def figures(self) -> dict[str, Any]:
        """The counts, and the median, 99th percentile and maximum of each error."""

        def spread(values: np.ndarray) -> dict[str, float] | None:
            values = values[~np.isnan(values)]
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
            "fields": {
                name: {
                    "distance": spread(errors[:, 0]),
                    "point_error": spread(errors[:, 1]),
                    "agreement": self.fidelity and self.fidelity.field_agreement.get(name),
                }
                for name, errors in self.field_errors.items()
            },
        }

    def displaced(self, tolerance: Tolerance) -> int:
        """How many pairs differ by more than `tolerance` allows, in score, box or any further field."""
        is_off = (np.abs(self.pairs[:, 1:]) > (tolerance.score, tolerance.pixels)).any(axis=1)
        return int(np.any([is_off, *self._fields_off(tolerance).values()], axis=0).sum())

    def _fields_off(self, tolerance: Tolerance) -> dict[str, np.ndarray]:
        limits = (tolerance.field, tolerance.pixels)
        return {name: (errors > limits).max(axis=1) for name, errors in self.field_errors.items()}

    def problem(self, precision: Precision, min_agreement: float) -> str | None:
        """How the detections differ, if they do by more than `precision` allows."""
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
        counts = {name: is_off.sum() for name, is_off in self._fields_off(tolerance).items()}
        in_fields = "".join(f", or in their {name} ({count})" for name, count in counts.items() if count)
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
    field_errors: dict[str, list[np.ndarray]] = {declared.name: [] for declared in metadata.fields}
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
        pairs.append(np.stack([reference.scores[has], changes, moves], axis=1))
        errors = _field_errors(reference[has], ours[partners[has]], gain[:2], rounding) if field_errors else {}
        for name, parts in field_errors.items():
            parts.append(errors.get(name, np.full((len(moves), 2), np.nan)))
        missing, extra = missing + len(lost), extra + len(gained)
        largest = np.abs(changes).max(initial=0) + moves.max(initial=0) / 100
        largest += sum(each[:, 0].max(initial=0) for each in errors.values())
        badness.append(lost.sum() + gained.sum() + largest)
    wanted, given = (sum(len(image.above(expected_conf)) for image in side) for side in (expected, found))
    joined = {name: np.concatenate(parts) for name, parts in field_errors.items()}
    return Comparison(wanted, given, missing, extra, np.concatenate(pairs), np.array(badness), field_errors=joined)


def _field_errors(
    expected: Detections, found: Detections, gain: Sequence[float], rounding: float
) -> dict[str, np.ndarray]:
    """One image's part of `Comparison.field_errors`, for paired detections and the fields that both sides have."""
    distances, errors = field_distances(expected, found), {}
    for declared, column in expected.columns.items():
        if declared in found.columns:
            moves = (kind_of(declared).moves(column, found.columns[declared]) - rounding).clip(min=0) * gain
            largest = moves.max(axis=(1, 2)) if moves.shape[1] else np.full(len(moves), np.nan)
            errors[declared.name] = np.stack([distances[declared.name], largest], axis=1)
    return errors
