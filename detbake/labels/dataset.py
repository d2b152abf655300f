"""What every label format is read into."""

import math
import os
import re
import reprlib
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detbake.core.errors import InputError
from detbake.core.settings import Size
from detbake.labels.paths import absolute


class Label(NamedTuple):
    """One labelled object."""

    box: tuple[float, float, float, float]
    """Corners, in pixels or, where the image says so, in fractions of its sides."""
    category: int
    """An index into the data set's names."""
    is_ignored: bool = False
    """A crowd or a difficult object: neither finding it nor missing it counts."""
    area: float | None = None
    """COCO's, which is that of the outline. It decides the size class, and the scale of OKS."""
    segmentation: Any = None
    """As in COCO: polygons, each a list of x and y, or an RLE. `labels.shapes` checks and reads it."""
    keypoints: Any = None
    """As in COCO: a list of x, y and visibility. The same module checks and reads it."""


def polygon_label(points: list[float], category: int) -> Label:
    """The label of one polygon, given as x1, y1, x2, y2 and so on."""
    x, y = points[::2], points[1::2]
    return Label((min(x), min(y), max(x), max(y)), category, segmentation=[points])


@dataclass(frozen=True)
class LabelledImage:
    """An image's file, its id in the labels, and its objects."""

    path: Path
    id: int | str
    labels: Sequence[Label]
    size: Size | None = None
    """As the labels record it."""
    in_fractions: bool = False

    def boxes(self, size: Size) -> np.ndarray:
        """float64 [N, 4] corners in pixels, given the image's real `size`."""
        if self.size not in (None, size):
            raise InputError(
                f"{self.path} is {size[1]} wide and {size[0]} high, but its labels were made for {self.size[1]} by "
                f"{self.size[0]}; it was resized, or labelled without its EXIF rotation"
            )
        boxes = np.array([label.box for label in self.labels], float).reshape(-1, 4)
        return boxes * (size[::-1] * 2) if self.in_fractions else boxes


@dataclass(frozen=True)
class Dataset:
    """Labelled images, in whatever format they were read from."""

    source: Path
    description: str
    """The format, and whatever was assumed about it."""
    names: Sequence[str]
    category_ids: Sequence[int | str]
    """The format's own, one for each name."""
    images: Sequence[LabelledImage]
    label_files: Sequence[Path] = ()
    """Besides `source`."""
    other_box_formats: Sequence[str] = ()
    """For boxes that were read as COCO's x, y, width, height: the other formats that their numbers allow."""
    keypoint_sigmas: Sequence[float] | None = None
    """For OKS, where the labels give their own."""

    @property
    def files(self) -> list[Path]:
        """Every file of the labels, and every image."""
        return [self.source, *self.label_files, *(image.path for image in self.images)]

    def categories_for(self, model_names: Sequence[str]) -> np.ndarray:
        """For each of a model's classes, the category of the same name, or -1. Every labelled one must have a class."""
        keys = [_key(name) for name in self.names]
        used = {label.category for image in self.images for label in image.labels}
        if not used:
            raise InputError(f"{self.source} holds no labelled object")
        if twice := [key for key, count in Counter(keys[index] for index in used).items() if count > 1]:
            raise InputError(f"{self.source} has two categories named {twice[0]!r}")
        # Tools leave unused categories behind, at times under the name of a used one.
        index_of = {keys[index]: index for index in sorted(range(len(keys)), key=used.__contains__)}
        categories = np.array([index_of.get(_key(name), -1) for name in model_names])
        if absent := [self.names[index] for index in sorted(used - set(categories.tolist()))]:
            raise InputError(
                f"{self.source} has labels of {_listed(absent)}, which the model has no class for; its classes are "
                f"{_listed(model_names)}. Classes are matched by name: give the model's, in its order, with --names"
            )
        return categories


def numbers(values: Any, count: int, place: str) -> list[float]:
    """A list of `count` finite numbers, or else an InputError that names `place`."""
    try:
        result = [float(value) for value in values] if isinstance(values, list) else []
        if len(result) == count and all(map(math.isfinite, result)):
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{place}: expected {count} numbers; got {reprlib.repr(values)}")


def image_ids(files: Sequence[Path]) -> Sequence[int | str]:
    """Ids for a format that has none: each file's stem, as a number where it is one, as in COCO.

    If two files would share an id, every id is the file's path from the folder that holds them all.
    """
    stems = [int(file.stem) if file.stem.isdecimal() else file.stem for file in files]
    if len(set(stems)) == len(stems):
        return stems
    paths = [absolute(file) for file in files]
    root = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(root).as_posix() for path in paths]


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).strip()).casefold()


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:6])) + (f" and {len(names) - 6} more" if len(names) > 6 else "")
