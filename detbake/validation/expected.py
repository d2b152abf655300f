"""The user's own detections, put into the terms of an artifact: its images, its class indices and its threshold."""

import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.fields import Column, Field, kind_of
from detbake.evaluation.metrics.fidelity import FLOOR, match
from detbake.labels.box_formats import infer_box_format, to_corners
from detbake.labels.coco import id_text
from detbake.labels.dataset import Dataset
from detbake.labels.pairing import pair_by_name
from detbake.labels.results import ImageResult, Results, read_results

_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_NOISE = 0.05
"""Under this score, which boxes survive NMS is a matter of rounding."""
_LEAST_CAP = 10
"""A pipeline's most crowded image may have met its limit on detections, if it has this many."""
_Numbering = dict[str, int]


@dataclass(frozen=True)
class ExpectedFile:
    """The file of `--expected`, with its entries paired with the images."""

    results: Results
    entries: dict[int, ImageResult]
    """By the index of each image that the file has an entry for."""
    notes: list[str]
    ids_are_guessed: bool
    """Numbers were taken for file names, with no labels to say so."""


@dataclass(frozen=True)
class Expected:
    """That file's detections, ready to be compared."""

    indices: list[int]
    """The images that are compared."""
    detections: list[Detections]
    """One entry for each of them, down to `conf`."""
    conf: float
    rounding: float
    """How far rounding to whole pixels may have moved a corner, in the image's pixels."""
    notes: list[str]


def read_expected(path: Path, images: Sequence[Path], dataset: Dataset | None) -> ExpectedFile:
    """Read the file of `--expected`, and pair its entries with `images`, which are `dataset`'s if there is one.

    Raises:
        InputError: The file is unreadable or ambiguous, or has no detection in any of the images.
    """
    results = read_results(path)
    entries, pairs = results.images, {}
    if dataset and results.is_coco and not any(entry.file_name for entry in entries):
        by_id = {entry.name: index for index, entry in enumerate(entries)}
        pairs = {n: by_id[key] for n, image in enumerate(dataset.images) if (key := id_text(image.id)) in by_id}
    names = [entry.file_name or entry.name for entry in entries]
    ids_are_guessed = results.is_coco and not pairs and names[0].isdecimal()
    pairs = pairs or pair_by_name(names, images, path)
    if not any(len(entries[index].scores) for index in pairs.values()):
        advice = "give the labels that define its ids with --data" if results.is_coco else "give those with --images"
        raise InputError(
            f"{path} has no detection in any of the {len(images)} images, such as {images[0]}. "
            f"It is about images such as {names[0][:200]}; {advice}"
        )
    notes = []
    if unused := sorted(set(range(len(entries))) - set(pairs.values())):
        notes.append(f"Left out, as not among the images: {len(unused)} in {path.name}, such as {names[unused[0]]}")
    if absent := [image for index, image in enumerate(images) if index not in pairs]:
        outcome = "Expected to show nothing" if results.is_coco else "Left out"
        notes.append(f"{outcome}, as not in {path.name}: {len(absent)} of the images, such as {absent[0].name}")
    return ExpectedFile(results, {image: entries[pairs[image]] for image in sorted(pairs)}, notes, ids_are_guessed)


def align(file: ExpectedFile, found: Sequence[Detections], names: Sequence[str], dataset: Dataset | None) -> Expected:
    """Turn the file's entries into detections that can be compared with an artifact's.

    Args:
        file: The user's detections.
        found: The artifact's, for every image. They give the images' sizes, and tell how categories are numbered.
        names: The artifact's classes.
        dataset: Labels that may define the category ids.

    Raises:
        InputError: An image has another size in the file, or the file's classes or boxes cannot be understood.
    """
    corners, rounding = _corners(file, found)
    most = max(len(entry.scores) for entry in file.results.images)
    templates = {
        index: replace(found[index], boxes=corners[index], columns=_columns(entry, found[index], file.results.source))
        for index, entry in file.entries.items()
    }

    def numbered(numbering: _Numbering) -> dict[int, Detections]:
        return {
            index: _detections(entry, _class_ids(entry, numbering, names), templates[index], names, most)
            for index, entry in file.entries.items()
        }

    readings = {words: numbered(numbering) for words, numbering in _numberings(file, names, dataset).items()}
    words = max(readings, key=lambda key: sum((match(d, found[n]) >= 0).sum() for n, d in readings[key].items()))
    notes = [*file.notes, *([f"Its category ids were read as {words}"] if file.results.is_coco else [])]
    for declared in found[0].columns:
        if lacking := sum(len(each.boxes) > 0 and declared not in each.columns for each in templates.values()):
            notes.append(f"{declared.name} were not compared in {lacking} images, for which the file has none")
    lowest = min(entry.scores.min(initial=1) for entry in file.results.images)
    is_noisy = lowest < _NOISE <= max(entry.scores.max(initial=0) for entry in file.entries.values()) / 2
    conf = _NOISE if is_noisy else max(float(lowest), FLOOR)
    indices = list(range(len(found)) if file.results.is_coco else file.entries)
    detections = [readings[words].get(index, found[index].above(np.inf)).above(conf) for index in indices]
    return Expected(indices, detections, conf, rounding, notes)


def _corners(file: ExpectedFile, found: Sequence[Detections]) -> tuple[dict[int, np.ndarray], float]:
    """Each image's [N, 4] corners in its pixels, clipped to it as ours are, and their rounding error."""
    source, entries = file.results.source, file.entries
    for index, entry in entries.items():
        if entry.size and entry.size != (found[index].height, found[index].width):
            raise InputError(
                f"{found[index].source} is {found[index].width} wide and {found[index].height} high, but {source} has "
                f"{entry.size[1]} by {entry.size[0]}; your pipeline read a resized copy, or ignored its EXIF rotation"
            )
    counts = [len(entry.scores) for entry in entries.values()]
    boxes = np.concatenate([entry.boxes for entry in entries.values()])
    sides = np.repeat([(found[index].width, found[index].height) for index in entries], counts, axis=0).astype(float)
    if np.abs(boxes).max() <= 1.5:
        raise InputError(f"the boxes in {source} are fractions of the image; write them in the image's pixels")
    # Cutting off the fraction moves a corner by up to a pixel, and a bbox's far corner is the sum of two numbers.
    rounding = (2.0 if file.results.is_coco else 1.0) if (boxes % 1 == 0).all() else 0.0
    if file.results.is_coco:
        boxes = to_corners(boxes, infer_box_format(boxes, np.zeros(len(boxes)), sides, source).order)
    parts = np.split(boxes.clip(0, np.tile(sides, 2)).astype(np.float32), np.cumsum(counts)[:-1])
    return dict(zip(entries, parts, strict=True)), rounding


def _numberings(file: ExpectedFile, names: Sequence[str], dataset: Dataset | None) -> dict[str, _Numbering]:
    """The ways to number the classes that cover every id in the file, the likeliest first."""
    count, options = len(names), {}
    if dataset and file.results.is_coco:
        categories = enumerate(dataset.categories_for(names).tolist())
        options[f"those of {dataset.source.name}"] = {
            id_text(dataset.category_ids[c]): n for n, c in categories if c >= 0
        }
    options["class indices from 0"] = {str(index): index for index in range(count)}
    if file.results.is_coco:
        if count == len(_COCO_IDS):
            options["COCO's, from 1 to 90"] = {str(number): index for index, number in enumerate(_COCO_IDS)}
        options["class indices from 1"] = {str(index + 1): index for index in range(count)}
        options["class names"] = {name: index for index, name in enumerate(names)}
    used = {key for entry in file.entries.values() if not _has_names(entry, names) for key in entry.classes}
    if possible := {words: numbering for words, numbering in options.items() if used <= numbering.keys()}:
        return possible
    unknown = sorted(used - options["class indices from 0"].keys())
    advice = "give the labels that define them with --data" if file.results.is_coco else "write class indices"
    raise InputError(
        f"{file.results.source} has the classes {reprlib.repr(unknown)}, and the model's are 0 to {count - 1}; {advice}"
    )


def _has_names(entry: ImageResult, names: Sequence[str]) -> bool:
    return entry.class_names is not None and all(name in names for name in set(entry.class_names))


def _class_ids(entry: ImageResult, numbering: _Numbering, names: Sequence[str]) -> list[int]:
    """Names go before numbers, so that an artifact whose names are in another order fails."""
    if not _has_names(entry, names):
        return [numbering[key] for key in entry.classes]
    rows = zip(entry.classes, entry.class_names or (), strict=True)
    return [numbering[k] if k in numbering and names[numbering[k]] == name else names.index(name) for k, name in rows]


def _columns(entry: ImageResult, like: Detections, source: Path) -> dict[Field, Column]:
    """Those of the model's further fields that an entry has, in the file's order."""
    columns = {}
    for declared in like.columns:
        if (values := entry.further.get(declared.name, entry.further.get(declared.coco_key))) is None:
            continue
        try:
            if not isinstance(values, list) or len(values) != len(entry.scores):
                raise ValueError("there must be a value for each box")
            columns[declared] = kind_of(declared).from_json(declared, values, (like.height, like.width))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"cannot read the {declared.name} of {entry.name} in {source}: {error}") from error
    return columns


def _detections(
    entry: ImageResult, class_ids: list[int], template: Detections, names: Sequence[str], most: int
) -> Detections:
    """`template` has the entry's image, boxes and further fields."""
    unordered = replace(
        template,
        scores=entry.scores.astype(np.float32),
        class_ids=np.array(class_ids, np.int32),
        class_names=[names[class_id] for class_id in class_ids],
        truncated=len(class_ids) == most >= _LEAST_CAP,
    )
    return unordered[np.argsort(-entry.scores, kind="stable")]
