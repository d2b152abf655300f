"""The settings of the NMS or top-k in an ONNX file: proposed from its constants, and proved on its final outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from detbake.core.fields import Field
from detbake.core.settings import MAX_DETECTIONS, NmsSettings, Size, Suppression
from detbake.core.tensors import Tensors
from detbake.models.formats.onnx.tables import geometry_blocks, name_columns
from detbake.models.formats.onnx.tail import Maps, Tail
from detbake.models.heads.decoder import Candidates
from detbake.models.heads.field_codings import overlap_rule
from detbake.models.model import NMS_FREE
from detbake.plugins.reference import efficient_nms

_NMS = "NonMaxSuppression"
_FLOOR = 0.015
"""Rows that score less are padding or empty cells. No planted object does."""
_CLUSTERS = (2, 3, 4, 6, 9, 16, 30, 80)
"""The cells in each trial: few show the threshold before any limit on the count binds, and many the rule of overlap."""
_GAINS = tuple(0.6**step for step in range(1, 13))
"""On the score of a lone object, in further trials that tell one threshold from another."""
_CROWD = 1200
SEEDS = 2
"""An overlap that happens to lie on the IoU threshold may round either way, and spoil one set of trials."""
UNKNOWN_SELECTION = (
    "its final detections are not what greedy NMS or top-k makes of its boxes and scores, or have further columns of "
    "an unknown kind. Export it again without NMS"
)

Planter = Callable[[int, bool, int, float], Maps]
"""Heads with a count of objects that overlap or not, from a seed, with scores spread up to a gain."""
Decode = Callable[[Maps], Candidates]
"""Every candidate of one image."""


@dataclass(frozen=True)
class Trial:
    """Heads with planted objects, and what the file finds in them."""

    maps: Maps
    rows: Tensor
    """[rows, columns]: the file's outputs side by side, padding included."""

    @classmethod
    def run(cls, tail: Tail, maps: Maps) -> "Trial":
        """Run the file's `tail` on `maps`."""
        outputs = tail.run(maps)
        widest = max(outputs, key=lambda output: (output.ndim > 1 and output.shape[-1] >= 4, output.numel()))
        count = widest.shape[:-1].numel()
        if not count:
            return cls(maps, torch.empty(0, 0))
        # A count of each image's detections has fewer values than there are rows, unless each image has one row.
        return cls(maps, torch.cat([o.reshape(count, -1) for o in outputs if o.numel() % count == 0 < o.numel()], 1))


@dataclass(frozen=True)
class Selection:
    """How a file chooses its detections."""

    settings: NmsSettings
    per_class: int | None = None
    """The most detections of one class, where that limit binds before `settings.max_det` does."""


def selects(tail: Tail) -> bool:
    """Whether the file gives detections, and not a row for every candidate."""
    return bool(tail.nodes(_NMS, "TopK", "NonZero"))


def run_trials(tail: Tail, plant: Planter, seed: int) -> tuple[list[Trial], Trial]:
    """The clusters and the crowd that `find_selection` takes."""
    clusters = [Trial.run(tail, plant(count, True, seed, 1.0)) for count in _CLUSTERS]
    clusters += [Trial.run(tail, plant(1, True, seed, gain)) for gain in _GAINS]
    return clusters, Trial.run(tail, plant(_CROWD, False, seed, 1.0))


def planted_scores(
    count: int, classes: int, overlapping: bool, gain: float, random: torch.Generator
) -> list[tuple[Tensor, Tensor]]:
    """Class ids [count] with their scores [count]: once for objects that lie apart, and twice if they overlap."""
    # Scores lie apart, so that no rounding can change their order.
    choices = min(classes, 3) if overlapping else classes
    scores = gain * torch.linspace(0.05 if overlapping else 0.95, 0.999, 2 * count + 2)[1:-1]
    scores = scores[torch.randperm(len(scores), generator=random)].view(2, -1)[: 1 + overlapping]
    return [(classes - 1 - torch.randint(choices, (count,), generator=random), values) for values in scores]


def find_selection(
    tail: Tail,
    decode: Decode,
    clusters: Sequence[Trial],
    crowd: Trial,
    usual: NmsSettings,
    power: float = 1.0,
    fields: Sequence[Field] = (),
) -> Selection | None:
    """The settings with which `decode` gives the file's detections in every trial, if there are any.

    Args:
        tail: The file's own decode and selection.
        decode: Our reading of its decode.
        clusters: Trials with boxes that overlap.
        crowd: A trial with many boxes that do not.
        usual: The family's settings, for what the file leaves open.
        power: What `decode` raises its scores to. The file's threshold may apply before that.
        fields: Those that `decode` gives. The file's detections must have them too.
    """
    per_class = int(min([*tail.constants([_NMS], 2), MAX_DETECTIONS]))
    trials, fields = [*clusters, crowd], [replace(field, maps=()) for field in fields]
    candidates = [_live(decode(trial.maps)) for trial in trials]
    for settings in _proposals(tail, usual, power, overlap_rule(fields)):
        # Every trial must end at the same count, or else with all that there is.
        limit = MAX_DETECTIONS
        counts: list[int] = []
        for trial, given in zip(trials, candidates, strict=True):
            ours, geometry = _detections(given, settings, per_class, fields)
            count = _shared_rows(trial.rows, ours, geometry, tail.size)
            if count is None or (count < len(ours) and (not count or limit not in (count, MAX_DETECTIONS))):
                break
            limit, counts = count if count < len(ours) else limit, [*counts, count]
        else:
            if 0 < max(counts) <= limit:
                classes, is_bound = given["scores"].shape[2], int(ours[:, 1].long().bincount().max()) == per_class
                most = limit if limit < MAX_DETECTIONS else _unreached_limit(tail, crowd, per_class * classes, usual)
                settings = replace(settings, max_det=most, conf=settings.conf or usual.conf)
                if not tail.nodes(_NMS, "TopK"):  # a threshold alone leaves NMS to the file's user
                    settings = replace(usual, conf=settings.conf, multi_label=settings.multi_label)
                return Selection(settings, per_class if is_bound and per_class < most else None)
    return None


def _unreached_limit(tail: Tail, crowd: Trial, most: int, usual: NmsSettings) -> int:
    """The rows of a padded output, or else as many as are usual."""
    shape = max((output.shape or () for output in tail.graph.outputs), key=len)
    is_padded = bool(shape) and all(isinstance(extent, int) for extent in shape[1:]) and len(shape) == 3
    return min(len(crowd.rows) // tail.batch if is_padded else usual.max_det, most, MAX_DETECTIONS)


def _proposals(tail: Tail, usual: NmsSettings, power: float, overlap: Suppression) -> Iterator[NmsSettings]:
    thresholds = [*tail.constants(["Greater", "GreaterOrEqual", "Less"], 1), *tail.constants([_NMS], 4)]
    confs = dict.fromkeys(round(conf**p, 6) for p in (1, power) for conf in sorted(thresholds)[::-1] if 0 < conf < 1)
    rules = [replace(usual, rule="iou", iou=iou) for iou in tail.constants([_NMS], 3) if 0 < iou <= 1]
    if overlap != "iou":  # ONNX has no operator for it, so the file compares a matrix of overlaps with a threshold
        rules += [replace(usual, rule=overlap, iou=iou) for iou in thresholds if 0 < iou <= 1]
    caps = [int(count) for count in tail.constants(["TopK"], 1) if rules and 0 < count <= MAX_DETECTIONS]
    for rule, cap, conf in product(rules or [NMS_FREE], [None, *caps], [*confs, 0.0]):
        for multi_label, agnostic in product(
            (rule.multi_label, not rule.multi_label), (False, True)[: 1 + bool(rules)]
        ):
            yield replace(rule, conf=conf, multi_label=multi_label, agnostic=agnostic, max_candidates=cap)


def _live(candidates: Candidates) -> Tensors:
    best = candidates["scores"][0].amax(1)
    return {name: values[:, best >= min(_FLOOR, float(best.max()))].numpy() for name, values in candidates.items()}


def _detections(
    candidates: Tensors, settings: NmsSettings, per_class: int, fields: Sequence[Field]
) -> tuple[Tensor, dict[str, Tensor]]:
    """Best first: scores beside classes [rows, 2], and the `geometry_blocks`."""
    cap = settings.max_candidates or MAX_DETECTIONS
    most = min(MAX_DETECTIONS, candidates["scores"].size)
    every = replace(settings, conf=max(settings.conf, _FLOOR), max_det=most, max_candidates=cap)
    outputs = efficient_nms(candidates, every, fields)
    count = outputs.pop("num_dets").item()
    found = {name.removeprefix("det_"): torch.tensor(values[0, :count]).float() for name, values in outputs.items()}
    rows = torch.stack([found.pop("scores"), found.pop("classes")], 1)
    is_kept = (rows[:, 1:] == rows[:, 1]).tril().sum(1) <= per_class
    return rows[is_kept], geometry_blocks({name: values[is_kept] for name, values in found.items()})


def _shared_rows(theirs: Tensor, ours: Tensor, geometry: dict[str, Tensor], size: Size) -> int | None:
    """How many detections the file gave, if they are the best of `ours`; None if they are not."""
    if not theirs.numel():
        return 0
    counts = []
    for column in range(theirs.shape[1]):
        rows = theirs[theirs[:, column] >= _FLOOR]
        if len(rows) > len(ours) or not bool((theirs[:, column] <= 1).all()):
            continue
        if not len(rows):
            if not len(ours):
                counts.append(0)
            continue
        rows, best = rows[rows[:, column].argsort(descending=True, stable=True)], ours[: len(rows)]
        known = {name: block[: len(rows)] for name, block in geometry.items()}
        known |= {
            "clipped boxes": known["boxes"].clamp(torch.zeros(4), torch.tensor(size[::-1] * 2)),
            "score": best[:, :1],
            "class": best[:, 1:],
            "class after a background": best[:, 1:] + 1,
            "image": torch.zeros(len(rows), 1),
            "count": torch.full((1, 1), 1.0),
        }
        found = {name.removeprefix("clipped ") for name in name_columns(rows, known, size) or ()}
        if found >= {"score", *geometry}:
            counts.append(len(rows))
    return max(counts, default=None)  # a column of class ids, taken for the scores, passes over class 0
