"""The settings of the NMS or top-k in an ONNX file: proposed from its constants, and proved on its final outputs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from detbake.core.settings import MAX_DETECTIONS, NmsSettings, Size
from detbake.models.formats.onnx.tables import name_columns
from detbake.models.formats.onnx.tail import Maps, Tail
from detbake.models.model import NMS_FREE
from detbake.plugins.reference import efficient_nms

_NMS = "NonMaxSuppression"
_FLOOR = 0.015
"""Rows that score less are padding or empty cells. No planted object does."""
CLUSTERS = (2, 3, 4, 6, 9, 16, 30, 80)
"""The cells in each trial: few show the threshold before any limit on the count binds, and many the rule of overlap."""
GAINS = tuple(0.6**step for step in range(1, 13))
"""On the score of a lone object, in further trials that tell one threshold from another."""
CROWD = 1200

Decode = Callable[[Maps], tuple[Tensor, Tensor]]
"""Corners [1, N, 4] in input pixels and scores [1, N, classes]."""


@dataclass(frozen=True)
class Trial:
    maps: Maps
    rows: Tensor
    """[rows, columns]: the file's outputs side by side, padding included."""

    @classmethod
    def run(cls, tail: Tail, maps: Maps) -> "Trial":
        outputs = tail.run(maps)
        widest = max(outputs, key=lambda output: (output.ndim > 1 and output.shape[-1] >= 4, output.numel()))
        count = widest.shape[:-1].numel()
        if not count:
            return cls(maps, torch.empty(0, 0))
        # A count of each image's detections has fewer values than there are rows, unless each image has one row.
        return cls(maps, torch.cat([o.reshape(count, -1) for o in outputs if o.numel() % count == 0 < o.numel()], 1))


@dataclass(frozen=True)
class Selection:
    settings: NmsSettings
    per_class: int | None = None
    """The most detections of one class, where that limit binds before `settings.max_det` does."""


def selects(tail: Tail) -> bool:
    return bool(tail.nodes(_NMS, "TopK", "NonZero"))


def find_selection(
    tail: Tail, decode: Decode, clusters: Sequence[Trial], crowd: Trial, usual: NmsSettings, power: float
) -> Selection | None:
    """The settings with which `decode` gives the file's detections in every trial, if there are any.

    Args:
        tail: The file's own decode and selection.
        decode: Our reading of its decode.
        clusters: Trials with boxes that overlap.
        crowd: A trial with many boxes that do not.
        usual: The family's settings, for what the file leaves open.
        power: What `decode` raises its scores to. The file's threshold may apply before that.
    """
    per_class = int(min([*tail.constants([_NMS], 2), MAX_DETECTIONS]))
    candidates, crowded = [_live(*decode(trial.maps)) for trial in clusters], _live(*decode(crowd.maps))
    for settings in _proposals(tail, usual, power):
        # Every trial must end at the same count, or else with all that there is.
        limit = MAX_DETECTIONS
        counts: list[int] = []
        for trial, (boxes, scores) in zip([*clusters, crowd], [*candidates, crowded], strict=True):
            ours = _detections(boxes, scores, settings, per_class)
            count = _shared_rows(trial.rows, ours, tail.size)
            if count is None or (count < len(ours) and (not count or limit not in (count, MAX_DETECTIONS))):
                break
            limit, counts = count if count < len(ours) else limit, [*counts, count]
        else:
            if 0 < max(counts) <= limit:
                classes, is_bound = scores.shape[2], int(ours[:, 5].long().bincount().max()) == per_class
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


def _proposals(tail: Tail, usual: NmsSettings, power: float) -> Iterator[NmsSettings]:
    thresholds = [*tail.constants(["Greater", "GreaterOrEqual", "Less"], 1), *tail.constants([_NMS], 4)]
    confs = dict.fromkeys(round(conf**p, 6) for p in (1, power) for conf in sorted(thresholds)[::-1] if 0 < conf < 1)
    rules = [replace(usual, rule="iou", iou=iou) for iou in tail.constants([_NMS], 3) if 0 < iou <= 1]
    caps = [int(count) for count in tail.constants(["TopK"], 1) if rules and 0 < count <= MAX_DETECTIONS]
    for rule, cap, conf in product(rules or [NMS_FREE], [None, *caps], [*confs, 0.0]):
        for multi_label, agnostic in product(
            (rule.multi_label, not rule.multi_label), (False, True)[: 1 + bool(rules)]
        ):
            yield replace(rule, conf=conf, multi_label=multi_label, agnostic=agnostic, max_candidates=cap)


def _live(boxes: Tensor, scores: Tensor) -> tuple[np.ndarray, np.ndarray]:
    live = scores[0].amax(1) >= min(_FLOOR, float(scores.max()))
    return boxes[:, live].numpy(), scores[:, live].numpy()


def _detections(boxes: np.ndarray, scores: np.ndarray, settings: NmsSettings, per_class: int) -> Tensor:
    """[rows, 6], best first: corners, score and class."""
    cap = settings.max_candidates or MAX_DETECTIONS
    every = replace(settings, conf=max(settings.conf, _FLOOR), max_det=MAX_DETECTIONS, max_candidates=cap)
    outputs = efficient_nms({"boxes": boxes, "scores": scores}, every)
    table = np.column_stack([outputs[name][0] for name in ("det_boxes", "det_scores", "det_classes")])
    rows = torch.tensor(table[: outputs["num_dets"].item()], dtype=torch.float32)
    ranks = (rows[:, 5:] == rows[:, 5]).tril().sum(1)
    return rows[ranks <= per_class]


def _shared_rows(theirs: Tensor, ours: Tensor, size: Size) -> int | None:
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
        known = {
            "boxes": best[:, :4],
            "clipped boxes": best[:, :4].clamp(torch.zeros(4), torch.tensor(size[::-1] * 2)),
            "score": best[:, 4:5],
            "class": best[:, 5:],
            "image": torch.zeros(len(rows), 1),
            "count": torch.full((1, 1), 1.0),
        }
        found = name_columns(rows, known, size) or set()
        if "score" in found and found & {"boxes", "clipped boxes"}:
            counts.append(len(rows))
    return max(counts, default=None)  # a column of class ids, taken for the scores, passes over class 0
