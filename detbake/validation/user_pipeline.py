"""An artifact against the user's own pipeline. This tests what the export assumed, which no rebuild can."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detbake.core.detections import Detections
from detbake.core.metadata import Metadata
from detbake.deploy.artifact_files import is_engine
from detbake.evaluation.metrics.fidelity import FLOOR, match, measure_fidelity
from detbake.labels.dataset import Dataset
from detbake.models.model import Model
from detbake.validation.alternatives import alternatives
from detbake.validation.comparison import PIPELINE_TOLERANCE, Comparison, compare
from detbake.validation.expected import Expected, ExpectedFile, align
from detbake.validation.reference import run_reference
from detbake.validation.results import Fault, Link

_IMAGES_FOR_TRIALS = 3
_MOST_MEDIAN_MOVE = 0.75
"""In input pixels. The ways to undo a letterbox differ by up to half a pixel."""


@dataclass(frozen=True)
class Subject:
    """An artifact that has run, and the means to run it and its reference again."""

    link: Link
    """Its comparison with the reference."""
    model: Model
    reference: Sequence[Detections]
    """The reference's detections in every image, down to the lowest scores."""
    detect: Callable[[float], list[Detections]]
    """Runs an ONNX file at a lower threshold."""
    reload: Callable[[Mapping[str, str]], Model]
    """Loads the checkpoint with further `--set` values."""


def check_pipeline(subject: Subject, file: ExpectedFile, images: Sequence[Path], dataset: Dataset | None) -> Link:
    """Compare an artifact with the file of `--expected`.

    INT8 moves every box, and so does other padding. Tolerances wide enough for those would let wrong preprocessing
    pass. So there the reference is held to the file, as the artifact was held to the reference.

    Returns:
        The link from the file to the artifact.

    Raises:
        InputError: The file does not fit the images or the model's classes.
    """
    source, metadata = subject.link, subject.link.metadata
    expected = align(file, [image.above(0.01) for image in subject.reference], metadata.class_names, dataset)
    floor = max(expected.conf - 2 * PIPELINE_TOLERANCE.score, FLOOR)
    if is_engine(source.artifact):
        floor = max(floor, metadata.nms.conf)
    found = subject.detect(floor) if floor < metadata.nms.conf else source.found
    judge = _Judge(expected, metadata, floor, [images[index] for index in expected.indices])
    found, reference = ([side[index] for index in expected.indices] for side in (found, subject.reference))

    link = Link(source.artifact, metadata, file.results.source.name, runtime=source.runtime, is_pipeline=True)
    link.expected, link.found = expected.detections, [image.above(max(floor, expected.conf)) for image in found]
    link.comparison = judge.compare(found)
    link.comparison = replace(
        link.comparison, fidelity=measure_fidelity(link.expected, found, max(floor, expected.conf))
    )
    threshold = math.floor(max(floor, expected.conf) * 1000) / 1000
    link.notes = [
        f"Compared with {link.reference} in {len(found)} images, from score {threshold:g} up",
        *expected.notes,
    ]

    if problem := judge.problem(found):
        if not judge.problem(reference):
            link.notes.append(f"{link.reference} matches the reference, so the artifact is judged against that")
        elif note := judge.other_padding(subject.model, reference):
            link.notes.append(note)
        else:
            problem = judge.problem(reference) if metadata.precision == "int8" else problem
            advice = judge.explain(subject, file, reference)
            link.fault = Fault(None, f"It does not find what {link.reference} holds: {problem}", advice)
        link.fault = link.fault or source.fault
    link.state = "failed" if link.fault else "passed"
    return link


@dataclass(frozen=True)
class _Judge:
    """Holds detections, one entry for each of `images`, to the expected ones."""

    expected: Expected
    metadata: Metadata
    floor: float
    """Our side is taken down to this score, so that a detection at the user's threshold finds its partner."""
    images: list[Path]

    def compare(self, found: Sequence[Detections]) -> Comparison:
        conf = max(self.floor, self.expected.conf - PIPELINE_TOLERANCE.score)
        metadata = replace(self.metadata, nms=replace(self.metadata.nms, conf=conf))
        wanted, given = ([image.above(self.floor) for image in side] for side in (self.expected.detections, found))
        return compare(wanted, given, metadata, PIPELINE_TOLERANCE, self.expected.rounding, self.expected.conf)

    def problem(self, found: Sequence[Detections]) -> str | None:
        comparison = self.compare(found)
        if excess := comparison.excess(PIPELINE_TOLERANCE):
            return excess
        if not len(comparison.pairs):
            return "no detection has a partner, which proves nothing"
        if (move := np.median(comparison.pairs[:, 2])) > _MOST_MEDIAN_MOVE:
            return f"half of the boxes are off by {move:.1f} px or more"
        return None

    def only(self, rows: Sequence[int]) -> "_Judge":
        expected = replace(self.expected, detections=[self.expected.detections[row] for row in rows])
        return replace(self, expected=expected, images=[self.images[row] for row in rows])

    def worst(self, found: Sequence[Detections]) -> "_Judge":
        """For the few images that differ most, among those in which something is expected."""
        order = np.argsort(-self.compare(found).badness, kind="stable").tolist()
        return self.only([row for row in order if len(self.expected.detections[row])][:_IMAGES_FOR_TRIALS])

    def accepts(self, model: Model, metadata: Metadata) -> bool:
        judge = replace(self, metadata=metadata)
        lowest = replace(metadata, nms=replace(metadata.nms, conf=max(self.floor, metadata.nms.conf)))
        return not judge.problem(run_reference(model, lowest, self.images).found)

    def other_padding(self, model: Model, reference: Sequence[Detections]) -> str | None:
        """Ultralytics and others pad only to the stride in PyTorch, and to the full size once exported."""
        if (other := _with_other_padding(model, self.metadata)) is None:
            return None
        if not (self.worst(reference).accepts(model, other) and self.accepts(model, other)):
            return None
        ways = {True: "only to a multiple of the stride", False: "to the full input size"}
        return (
            f"Your pipeline pads images {ways[other.minimal_padding]}, and the artifact "
            f"{ways[self.metadata.minimal_padding]}, which moves scores a little. With your padding the reference "
            "matches your detections, so the artifact is judged against the reference"
        )

    def explain(self, subject: Subject, file: ExpectedFile, reference: Sequence[Detections]) -> str:
        """The next step, for a file that the reference does not match."""
        if advice := self._explain_by_pattern(file, reference):
            return advice
        trial = self.worst(reference)
        for flags, model, metadata in alternatives(subject.model, self.metadata, subject.reload):
            paddings = filter(None, (metadata, _with_other_padding(model, metadata)))
            if any(trial.accepts(model, padding) for padding in paddings):
                return f"export again with {flags}, which gives your detections in the images that differ most"
        guesses = ", ".join(guess.flag for guess in subject.link.assumptions)
        return (
            (f"check the export's guesses ({guesses}), and " if guesses else "check ")
            + "that your pipeline has the weights, size, preprocessing and NMS settings that `detbake inspect` shows; "
            "--report draws both sets of boxes"
            + ". If the image ids are not the file names, give their labels with --data"
            * file.ids_are_guessed
        )

    def _explain_by_pattern(self, file: ExpectedFile, reference: Sequence[Detections]) -> str | None:
        expected, name = self.expected.detections, file.results.source.name
        if self.metadata.fields and not self.problem([replace(image, columns={}) for image in reference]):
            fields = " and ".join(declared.name for declared in self.metadata.fields)
            return (
                f"the boxes and scores agree, and the {fields} do not; check that your pipeline decodes them as the "
                "model's own code does, and writes them as `predict --jsonl` does"
            )
        listed = [row for row, index in enumerate(self.expected.indices) if index in file.entries]
        if not self.only(listed).problem([reference[row] for row in listed]):
            return (
                f"the images that {name} lists agree, and COCO results cannot tell an image with no detections from "
                "one that was not run; give only the images that your pipeline ran on, or use JSON Lines"
            )
        classless = replace(self, expected=replace(self.expected, detections=list(map(_classless, expected))))
        if not classless.problem(list(map(_classless, reference))):
            return "the boxes agree and their classes do not; check the order of --names, and the class ids in the file"
        known = np.concatenate([image.class_ids for image in expected])
        if not self.problem([_of_classes(image, known) for image in reference]):
            return f"the classes that {name} holds agree; run your pipeline without its class filter"
        moves = []
        for theirs, ours in zip(expected, reference, strict=True):
            has = (partners := match(theirs, ours)) >= 0
            is_same = np.abs(theirs.scores[has] - ours.scores[partners[has]]) <= PIPELINE_TOLERANCE.score / 2
            moves.append((theirs.boxes[has] - ours.boxes[partners[has]])[is_same])
        same = np.concatenate(moves)
        if len(same) > 0.7 * len(known) and np.median(np.abs(same).max(axis=1)) > self.expected.rounding + 0.5:
            offsets = ", ".join(f"{offset:+.1f}" for offset in np.median(same, axis=0))
            return (
                f"the scores agree, and your boxes are off by a median of {offsets} px in x1, y1, x2, y2; check the "
                "anchors, and how your pipeline maps boxes back to the image"
            )
        return None


def _with_other_padding(model: Model, metadata: Metadata) -> Metadata | None:
    if model.fixed_size or model.preprocess.placement == "stretch":
        return None
    return replace(metadata, minimal_padding=not metadata.minimal_padding)


def _classless(found: Detections) -> Detections:
    return replace(found, class_ids=np.zeros_like(found.class_ids))


def _of_classes(found: Detections, class_ids: np.ndarray) -> Detections:
    return found[np.isin(found.class_ids, class_ids)]
