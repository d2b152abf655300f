"""The values of `--set`: what the user knows about a model, and its file cannot tell."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np
from torch import nn

from detbake.core.errors import InputError
from detbake.core.settings import Color, Interpolation, Preprocess, parse_size
from detbake.models.heads.grid import Anchors, as_anchors

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "relu": nn.ReLU,
    "lrelu": partial(nn.LeakyReLU, 0.1),
    "relu6": nn.ReLU6,
    "hardswish": nn.Hardswish,
    "mish": nn.Mish,
}
ACTIVATION_ALIASES = {"swish": "silu", "hard_swish": "hardswish"} | dict.fromkeys(
    ("leaky", "leakyrelu", "leaky_relu", "leaky-relu"), "lrelu"
)
ScoreColumns = Literal["class", "objectness", "background_first", "background_last"]
"""What an ONNX file's score columns hold: only classes, objectness before them, or a background before or after."""
PREPROCESS_KEYS = ("color", "divisor", "mean", "std", "placement", "pad", "interpolation")


class Overrides:
    """Parsed `--set` values. A loader takes those that it can honour, and any that are left are refused."""

    def __init__(self, given: Mapping[str, Any] | None = None) -> None:
        """Parse every value.

        Args:
            given: Text as on the command line, or numbers and sequences of them.

        Raises:
            InputError: A key is unknown, or a value is not of its key's kind.
        """
        if not isinstance(given, Mapping | None):
            raise InputError(f'set takes a dict, such as {{"color": "bgr"}}; got {given!r}')
        self.texts = {key: _as_text(value) for key, value in (given or {}).items()}
        self._values = {key: _parse(key, text) for key, text in self.texts.items()}
        self._unused = dict.fromkeys(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def take(self, key: str, default: Any = None) -> Any:
        """The value of `key`, which now counts as honoured, or `default` if it was not set."""
        self._unused.pop(key, None)
        return self._values.get(key, default)

    def take_anchors(self, counts: Sequence[int]) -> Anchors | None:
        """The anchors in pixels, if they were set, for levels that have `counts` anchors each."""
        pairs = self.take("anchors")
        if pairs is None:
            return None
        if len(pairs) != sum(counts):
            raise InputError(f"--set anchors has {len(pairs)} anchors, and the model's levels have {list(counts)}")
        return as_anchors([level.tolist() for level in np.split(np.array(pairs), np.cumsum(counts)[:-1])])

    def take_preprocess(self, rule: Preprocess) -> Preprocess:
        """A copy of `rule` with those preprocessing values replaced that nobody has taken yet."""
        changes = {key: self.take(key) for key in PREPROCESS_KEYS if key in self._unused}
        if changes.get("placement", rule.placement) != rule.placement:
            changes["restore"] = "exact"
        rule = replace(rule, **changes)
        if "pad" in changes and rule.placement == "stretch":
            raise InputError("--set pad has no effect on a model whose images are stretched")
        return rule

    def applied_to(self, rule: Preprocess) -> Preprocess:
        """A copy of `rule` with the preprocessing values that were set, none of which counts as honoured by this."""
        return replace(rule, **{key: self._values[key] for key in PREPROCESS_KEYS if key in self})

    def require_all_taken(self, family: str) -> None:
        """Raises InputError for a value that no loader has honoured."""
        if "size" in self._unused:
            raise InputError(
                "--set size is for an SSD's state dict, or an ONNX file whose own decode is kept; give --size instead"
            )
        for key in self._unused:
            raise InputError(
                f"--set {key} has no effect on this {family} model, which either records it or has none; leave it out"
            )


def _as_text(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(map(_as_text, value))
    return _as_text(value.tolist()) if hasattr(value, "tolist") else str(value).strip()


def _numbers(text: str) -> list[float]:
    """Any of the usual separators and brackets may lie between them, so that a config's own text can be pasted."""
    numbers = [float(word) for word in re.split(r"[\s,;x()\[\]]+", text) if word]
    if not numbers or not all(map(math.isfinite, numbers)):
        raise ValueError(text)
    return numbers


def _positive(text: str) -> float:
    (number,) = _numbers(text)
    if number <= 0:
        raise ValueError(text)
    return number


def _epsilon(text: str) -> float:
    """torch refuses an epsilon of zero, which frozen norms may have."""
    return 1e-30 if float(text) == 0 else _positive(text)


def _per_channel(text: str, is_valid: Callable[[float], bool] = math.isfinite) -> tuple[float, ...]:
    numbers = _numbers(text)
    if len(numbers) not in (1, 3) or not all(map(is_valid, numbers)):
        raise ValueError(text)
    return tuple(numbers * (3 // len(numbers)))


def _pad(text: str) -> tuple[int, ...]:
    return tuple(map(int, _per_channel(text, lambda level: level in range(256))))


def _pairs(text: str) -> tuple[tuple[float, float], ...]:
    numbers = _numbers(text)
    if min(numbers) <= 0:
        raise ValueError(text)
    return tuple(zip(numbers[::2], numbers[1::2], strict=True))


def _choice(*choices: str, aliases: Mapping[str, str] | None = None) -> tuple[Callable[[str], str], str]:
    names = {choice: choice for choice in choices} | dict(aliases or {})
    return lambda text: names[text.lower()], f"one of {', '.join(choices)}"


_KEYS: dict[str, tuple[Callable[[str], Any], str]] = {
    "activation": _choice(*ACTIVATIONS, aliases=ACTIVATION_ALIASES),
    "anchors": (_pairs, "a width and a height in pixels for each anchor, finest level first, such as 10,13,16,30"),
    "color": _choice(*get_args(Color)),
    "divisor": (_positive, "a number above 0, such as 255 or 1"),
    "eps": (_epsilon, "a number such as 1e-5, or 0"),
    "head": _choice("one2one", "one2many"),
    "interpolation": _choice(*get_args(Interpolation)),
    "landmarks": _choice("before_classes", "after_classes"),
    "mean": (_per_channel, "one number, or three such as 0.485,0.456,0.406"),
    "pad": (_pad, "one whole number from 0 to 255, or three for red, green and blue"),
    "placement": _choice("center", "top_left", "stretch", aliases={"top-left": "top_left", "centre": "center"}),
    "scores": _choice(*get_args(ScoreColumns)),
    "size": (lambda text: parse_size(text.replace(",", "x"), 1), "one number or HEIGHTxWIDTH"),
    "std": (partial(_per_channel, is_valid=lambda std: std > 0), "one number above 0, or three"),
}
"""Each key's parser, and what it takes."""


def _parse(key: str, text: str) -> Any:
    if key not in _KEYS:
        raise InputError(f"--set has no key {key!r}; choose from {', '.join(_KEYS)}")
    parser, expected = _KEYS[key]
    try:
        return parser(text)
    except (KeyError, ValueError, InputError):
        raise InputError(f"--set {key} takes {expected}; got {text!r}") from None
