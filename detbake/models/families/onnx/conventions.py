"""Finding an unknown detector's preprocessing, by trying the usual conventions on the user's images.

High scores alone prove nothing, since input that is far too strong can saturate them. So a detection counts for a
convention if the mirrored image gives it too, and against it if not.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detbake.core.geometry import box_iou
from detbake.core.metadata import Assumption
from detbake.core.progress import track
from detbake.core.settings import NmsSettings, Preprocess
from detbake.images.letterbox import letterbox, normalise
from detbake.images.reading import read_image
from detbake.models.formats.onnx.input import describe_scale
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, Model
from detbake.models.overrides import Overrides
from detbake.plugins.reference import efficient_nms

log = logging.getLogger(__name__)

_FEWEST_IMAGES, _MOST_IMAGES = 8, 128
_SCREENING_IMAGES = 24
"""Every convention is tried on these. Only one that leads is compared with the guess on more."""
_LEAST_GAIN = 0.1
"""A winner's lead over the guess, as a share of the guess's evidence."""
_LEAST_ERRORS = 3.0
"""The same lead, in standard errors over the images."""
_BEST = NmsSettings(conf=0.05, iou=0.5, max_det=10, agnostic=True)

_ZERO, _ONE = (0.0,) * 3, (1.0,) * 3
_CAFFE_MEAN = (104.0, 117.0, 123.0)
_CHOICES: dict[str, list[dict[str, Any]]] = {
    "divisor": [
        {"divisor": 255.0, "mean": _ZERO, "std": _ONE},
        {"divisor": 255.0, "mean": IMAGENET_MEAN, "std": IMAGENET_STD},
        {"divisor": 255.0, "mean": (0.5,) * 3, "std": (0.5,) * 3},
        {"divisor": 1.0, "mean": _ZERO, "std": _ONE},
        {"divisor": 1.0, "mean": _CAFFE_MEAN, "std": _ONE},
    ],
    "color": [{"color": "rgb"}, {"color": "bgr"}],
    "placement": [{"placement": "center"}, {"placement": "stretch"}],
}
"""By the key of the assumption that they settle."""


def try_conventions(model: Model, paths: Sequence[Path], overrides: Overrides) -> Model:
    """`model` with each guess at its preprocessing replaced, where another convention clearly finds more."""
    if len(paths) < _FEWEST_IMAGES:
        log.info("Trying other preprocessing needs at least %d images; got %d", _FEWEST_IMAGES, len(paths))
        return model
    order = np.random.default_rng(0).permutation(len(paths))[:_MOST_IMAGES]
    chosen = [paths[index] for index in order]

    @cache
    def measure(path: Path, rule: Preprocess) -> float:
        return _evidence(model, read_image(path), rule)

    def evidence(rule: Preprocess, count: int) -> np.ndarray:
        return np.array([measure(path, rule) for path in track(chosen[:count], "Trying preprocessing")])

    rule, guesses = model.preprocess, list(model.assumptions)
    for key, choices in _CHOICES.items():
        if any(name in overrides for name in choices[0]) or key not in [guess.key for guess in guesses]:
            continue
        if key == "placement" and "pad" in overrides:
            continue
        best = max(choices, key=lambda choice: evidence(replace(rule, **choice), _SCREENING_IMAGES).mean())
        winner = replace(rule, **best)
        if winner == rule:
            continue
        counts = (_SCREENING_IMAGES, _MOST_IMAGES)
        if not any(_clearly_beats(evidence(winner, count), evidence(rule, count)) for count in counts):
            log.info("No other %s clearly finds more in the images; the closest is %s", key, _flags(best))
            continue
        reason = f"as that finds clearly more in the images than {_describe(key, rule)}"
        guesses = [guess for guess in guesses if guess.key != key] + list(_assumptions(key, rule, best, reason))
        rule = winner
    return replace(model, preprocess=rule, assumptions=tuple(guesses))


def _evidence(model: Model, image: np.ndarray, rule: Preprocess) -> float:
    """A sum over the best detections: the square of each score, less twice what the mirrored image falls short by."""
    canvas = letterbox(image, model.size, rule)[0]
    heads = model.network(torch.from_numpy(normalise(np.stack([canvas, canvas[:, ::-1]]), rule)))
    candidates = model.decoder.decode_all(heads, model.size)
    found = efficient_nms({name: candidates[name].nan_to_num(0).numpy() for name in ("boxes", "scores")}, _BEST)
    (boxes, mirrored), scores, classes = found["det_boxes"], found["det_scores"], found["det_classes"]
    mirrored = mirrored[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (model.size[1], 0, model.size[1], 0)
    is_same = (box_iou(boxes, mirrored) > 0.6) & (classes[0, :, None] == classes[1])
    repeated = np.minimum((is_same * scores[1]).max(1), scores[0])
    return float((scores[0] * (2 * repeated - scores[0])).sum())


def _clearly_beats(winner: np.ndarray, rival: np.ndarray) -> bool:
    lead = winner - rival
    return bool(lead.mean() > max(_LEAST_GAIN * abs(rival.mean()), _LEAST_ERRORS * lead.std(ddof=1) / len(lead) ** 0.5))


def _describe(key: str, rule: Preprocess) -> str:
    placement = "a stretched image" if rule.placement == "stretch" else "a letterbox"
    return {"divisor": describe_scale(rule), "color": f"{rule.color.upper()} input", "placement": placement}[key]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ",".join(f"{number:g}" for number in np.ravel(value))


def _flags(values: Mapping[str, Any]) -> str:
    return " ".join(f"--set {name}={_text(value)}" for name, value in values.items())


def _assumptions(key: str, before: Preprocess, values: Mapping[str, Any], reason: str) -> Iterator[Assumption]:
    """Each holds its value, so that a later run without the images repeats the choice."""
    for name, value in values.items():
        if name == key or value != getattr(before, name):
            text = f"{_describe(key, replace(before, **values))}, {reason}" if name == key else f"{name} {_text(value)}"
            yield Assumption(name, text, f"--set {name}=VALUE", _text(value))
