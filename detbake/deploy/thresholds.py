"""A score threshold for each class. Leaving a class out is giving it a threshold that no score reaches."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.settings import require_score

ClassLike = str | int
"""A class's name or its id."""
ClassConf = Mapping[str, float] | Mapping[int, float] | Mapping[ClassLike, float]
Conf = float | ClassConf
"""One threshold for all classes, or one for each class that is named."""
LEFT_OUT = np.inf


def class_ids(wanted: ClassLike, names: Sequence[str]) -> list[int]:
    """The ids of the classes with this name, or else the id itself.

    Raises:
        InputError: The model has no such class.
    """
    if named := [index for index, name in enumerate(names) if name == wanted]:
        return named
    is_number = isinstance(wanted, Integral) or (isinstance(wanted, str) and wanted.isdecimal() and len(wanted) < 10)
    if is_number and 0 <= int(wanted) < len(names):
        return [int(wanted)]
    close = difflib.get_close_matches(str(wanted).lower(), names, 1)
    known = f"its {len(names)} classes, with ids from 0, are {', '.join(names[:8])}{', ...' if len(names) > 8 else ''}"
    raise InputError(f"the model has no class {wanted!r}; {f'did you mean {close[0]!r}?' if close else known}")


def only_classes(classes: Iterable[ClassLike] | ClassLike | None, names: Sequence[str]) -> np.ndarray:
    """float64 [C] thresholds: 0 for each of `classes`, or for all if that is None, and LEFT_OUT for the rest."""
    if classes is None:
        return np.zeros(len(names))
    listed = classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    if not (ids := [index for wanted in listed for index in class_ids(wanted, names)]):
        raise InputError("classes names no class; leave it out to keep them all")
    return np.where(np.isin(np.arange(len(names)), ids), 0.0, LEFT_OUT)


def with_conf(thresholds: np.ndarray, conf: Conf, names: Sequence[str]) -> np.ndarray:
    """A copy of [C] `thresholds` with those of `conf` in their place. A class that is left out stays so."""
    changed = thresholds.copy()
    if isinstance(conf, Mapping):
        for wanted, value in conf.items():
            require_score(f"the threshold of {wanted!r}", value)
            changed[class_ids(wanted, names)] = value
    else:
        require_score("conf", conf)
        changed[:] = conf
    return np.where(thresholds == LEFT_OUT, LEFT_OUT, changed)


def is_even(thresholds: np.ndarray) -> bool:
    """Whether all classes have the same threshold."""
    return bool(thresholds.min() == thresholds.max())


def apply_thresholds(found: Detections, thresholds: np.ndarray) -> Detections:
    """Those that reach their class's threshold. They stay `truncated` if one that was cut off could have too."""
    limits = thresholds.astype(np.float32)
    is_kept = found.scores >= limits[found.class_ids]
    if is_kept.all():
        return found
    return replace(found[is_kept], truncated=found.truncated and bool(found.scores[-1] >= limits.min()))
