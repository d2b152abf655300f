"""Darknet's `.cfg` text: sections of `key=value` lines."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.core.settings import MAX_CONFIG_BYTES

MOST_SECTIONS = 2000
Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Section:
    """One `[kind]` block of a cfg, with its options as text."""

    kind: str
    place: str
    """The file and line, for errors."""
    options: dict[str, str] = field(default_factory=dict)

    def error(self, problem: str) -> InputError:
        """An error that names this section's file and line."""
        return InputError(f"{self.place}, [{self.kind}]: {problem}")

    def numbers(self, key: str, kind: Callable[[str], Number], default: list[Number] | None = None) -> list[Number]:
        """An option's comma-separated values. Raises InputError if they are not numbers, or are missing."""
        if key not in self.options:
            if default is None:
                raise self.error(f"{key} is missing")
            return default
        try:
            values = [kind(item) for item in self.options[key].rstrip(",").split(",")]
            if all(map(math.isfinite, values)):
                return values
        except (ValueError, OverflowError):
            pass
        raise self.error(f"{key}={self.options[key]} is not {'whole ' * (kind is int)}numbers")

    def whole(self, key: str, default: int | None = None, least: int = 0) -> int:
        """An option's one whole number. Raises InputError if it is missing or under `least`."""
        value, *more = self.numbers(key, int, None if default is None else [default])
        if more or value < least:
            raise self.error(f"{key} must be one number of at least {least}")
        return value


def read_cfg(path: Path) -> list[Section]:
    """Parse a cfg. The first section is [net], and each later one a layer.

    Raises:
        InputError: The file cannot be read, or is not a cfg.
    """
    sections: list[Section] = []
    for number, raw in enumerate(read_text(path, MAX_CONFIG_BYTES).splitlines(), 1):
        line = "".join(re.split("[#;]", raw)[0].split())
        key, equals, value = line.partition("=")
        if header := re.fullmatch(r"\[(\w+)\]", line):
            sections.append(Section(header[1], f"{path} line {number}"))
        elif equals and sections:
            sections[-1].options.setdefault(key, value)  # Darknet takes the first of two
        elif line:
            raise InputError(f"{path} line {number} is neither a [section] nor a key=value in one: {raw[:60]!r}")
        if len(sections) > MOST_SECTIONS:
            raise InputError(f"{path} has more than {MOST_SECTIONS} sections")
    if not sections or sections[0].kind not in ("net", "network"):
        raise InputError(f"{path} is not a Darknet cfg: it does not start with [net]")
    return sections


def find_cfg(weights: Path) -> Path:
    """The cfg beside `weights`. Training names its snapshots NAME_best, NAME_last or NAME_4000, after NAME.cfg.

    Raises:
        InputError: There is none.
    """
    stems = (weights.stem, re.sub(r"_(best|last|final|ema|\d+)$", "", weights.stem))
    for stem in stems:
        if (cfg := weights.with_name(f"{stem}.cfg")).is_file():
            return cfg
    raise InputError(f"{weights} needs its network's cfg, and there is no {stems[1]}.cfg beside it; give it with --cfg")
