"""Where a model goes wrong at one threshold: which classes it confuses, and in which images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from detbake.core.detections import Detections
from detbake.evaluation.metrics.matching import IOU_THRESHOLDS, Truth, box_overlaps
from detbake.labels.dataset import Dataset

_WORST_IMAGES = 10
_NOTHING = -1


@dataclass(frozen=True)
class Confusion:
    """One cell of the confusion matrix."""

    labelled: str | None
    """None for detections where no object is labelled."""
    detected: str | None
    """None for objects that were missed."""
    count: int


@dataclass(frozen=True)
class WrongImage:
    """An object that is detected as another class counts as both missed and false."""

    path: str
    missed: int
    false: int


@dataclass(frozen=True)
class Mistakes:
    """Of boxes, at IoU 0.5 and the threshold `conf`."""

    conf: float
    confusion: list[Confusion]
    """The cells that are not 0, largest first."""
    worst_images: list[WrongImage]
    """Those with the most mistakes, worst first."""


def find_mistakes(dataset: Dataset, truths: Sequence[Truth], found: Sequence[Detections], conf: float) -> Mistakes:
    """Count the mistakes of each image's detections, whose class ids are in the labels' numbering.

    As in mAP, a class with no label in the whole set has no false detections. It can still be a wrong class.
    """
    labelled = {class_id for truth in truths for class_id in truth.class_ids[~truth.is_crowd].tolist()}
    cells, images = Counter[tuple[str | None, str | None]](), []
    for image, truth, result in zip(dataset.images, truths, found, strict=True):
        missed = false = 0
        for label, class_id, name in _pairs(truth, result.above(conf)):
            if label == _NOTHING and class_id not in labelled:
                continue
            detected = name if class_id == _NOTHING else dataset.names[class_id]
            cells[None if label == _NOTHING else dataset.names[label], detected] += 1
            missed += label not in (class_id, _NOTHING)
            false += class_id != label and class_id in labelled
        if missed or false:
            images.append(WrongImage(str(image.path), missed, false))
    worst = sorted(images, key=lambda image: -image.missed - image.false)[:_WORST_IMAGES]
    return Mistakes(conf, [Confusion(*names, count) for names, count in cells.most_common()], worst)


def _pairs(truth: Truth, found: Detections) -> list[tuple[int, int, str | None]]:
    """A label's class, and the class and name of its detection. A detection of the right class has the first claim."""
    overlaps, is_own = box_overlaps(truth, found), found.class_ids[:, None] == truth.class_ids
    is_near, is_free = overlaps >= IOU_THRESHOLDS[0], ~truth.is_crowd
    label_of, is_excused = np.full(len(found), _NOTHING), (is_near & is_own & truth.is_crowd).any(axis=1)
    for allowed in (is_near & is_own, is_near & ~is_own & ~is_excused[:, None]):
        for row in np.flatnonzero(allowed.any(axis=1) & (label_of == _NOTHING)):
            if (offers := overlaps[row] * (allowed[row] & is_free)).any():
                label_of[row], is_free[offers.argmax()] = truth.class_ids[offers.argmax()], False
    rows = np.flatnonzero((label_of != _NOTHING) | ~is_excused).tolist()
    detections = [(int(label_of[row]), int(found.class_ids[row]), found.class_names[row]) for row in rows]
    return [*detections, *((label, _NOTHING, None) for label in truth.class_ids[is_free].tolist())]
