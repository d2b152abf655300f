"""`validate`: PyTorch, FP32 ONNX, FP16 or INT8 ONNX, engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, get_args

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError, InputError, Stage, StageError
from detbake.core.files import PathLike
from detbake.core.metadata import Metadata
from detbake.core.progress import track
from detbake.core.settings import DEFAULT_MIN_AGREEMENT, Device, Int8Budget, Precision
from detbake.deploy.artifact_files import is_engine, read_metadata
from detbake.deploy.detector import Detector
from detbake.deploy.runner import input_size
from detbake.evaluation.metrics.accuracy import measure_accuracy
from detbake.evaluation.metrics.fidelity import FLOOR, measure_fidelity
from detbake.graph.artifact import read_artifact
from detbake.images.reading import read_image
from detbake.images.sources import list_images
from detbake.labels.dataset import Dataset
from detbake.labels.reading import read_dataset
from detbake.models.families.custom.loader import CustomModel
from detbake.models.loading import load_checkpoint
from detbake.models.model import LoadedCheckpoint
from detbake.models.norm_statistics import doubts
from detbake.models.overrides import Overrides
from detbake.validation.comparison import TOLERANCES, compare
from detbake.validation.expected import ExpectedFile, read_expected
from detbake.validation.next_steps import OTHER_CHECKPOINT, after_limit, after_stage
from detbake.validation.reference import Reference, run_reference
from detbake.validation.results import REFERENCE_NAMES, Fault, Link, Validation
from detbake.validation.stages import check_graph, check_preprocess
from detbake.validation.user_pipeline import Subject, check_pipeline

_IMAGES_FOR_STAGES = 4


def validate(
    checkpoint: PathLike | CustomModel,
    *artifacts: PathLike,
    images: PathLike | list[Path] | None = None,
    data: PathLike | Dataset | None = None,
    expected: PathLike | None = None,
    layers: bool = False,
    min_agreement: float = DEFAULT_MIN_AGREEMENT,
    set: Mapping[str, Any] | None = None,
    family: str | None = None,
    cfg: PathLike | None = None,
    trust_checkpoint: bool = False,
    device: Device = "auto",
    metadata: PathLike | None = None,
) -> Validation:
    """Compare each artifact with the checkpoint, or an engine with its ONNX file. A failure is in the result.

    Args:
        checkpoint: What the artifacts were exported from.
        artifacts: ONNX files and engines, in any order.
        images: A folder of images, or a list of them.
        data: Labels, as for `evaluate`, which add mAP.
        expected: Detections from your own pipeline, as JSON Lines or COCO results, to compare each artifact with too.
        layers: Find the tensor where each ONNX file diverges.
        min_agreement: The least agreement that INT8 must reach.
        set: As for `export_onnx`. These values replace those that an artifact stores.
        family: As for `export_onnx`.
        cfg: As for `export_onnx`.
        trust_checkpoint: Run the checkpoint's own code.
        device: Where ONNX files run.
        metadata: The JSON or ONNX file of an engine that trtexec built.

    Returns:
        What was compared, and each link's state and figures.

    Raises:
        InputError: A file or an option cannot be used as given.
    """
    if not artifacts or not (images or data):
        raise InputError("validate needs an artifact, and images: a folder with --images, or labels with --data")
    folder = None if images is None or isinstance(images, list) else Path(images)
    dataset = data if data is None or isinstance(data, Dataset) else read_dataset(Path(data), folder)
    if dataset:
        photos = [image.path for image in dataset.images]
    else:
        photos = list(map(Path, images)) if isinstance(images, list) else list_images(Path(images or ""))
    links = sorted((_link(Path(artifact), metadata) for artifact in artifacts), key=_place_in_chain)
    file = None if expected is None else read_expected(Path(expected), photos, dataset)
    given, least = Overrides(set).texts, Int8Budget(min_agreement).min_agreement
    load = partial(_load, checkpoint, family, links[0].metadata, cfg=cfg, trust=trust_checkpoint)

    @cache
    def chain_for(stored: tuple[tuple[str, str], ...]) -> _Chain:
        """Artifacts that were exported with the same `--set` values share their reference."""
        loaded = load(dict(stored), given)
        return _Chain(loaded, partial(load, loaded.overrides), photos, dataset, least, device, metadata)

    chains = [chain_for(tuple(sorted(link.metadata.overrides_to_rebuild().items()))) for link in links]
    for index, (chain, link) in enumerate(zip(chains, links, strict=True)):
        chain.describe(link, given)
        chain.judge(link, links[:index], layers)
    if file:
        links += [chain.judge_pipeline(link, file) for chain, link in zip(chains, links, strict=True) if link.found]
    loaded = chains[0].loaded
    return Validation(
        loaded.file, len(photos), links, loaded.model.reference, None if expected is None else str(expected)
    )


def _link(path: Path, sidecar: PathLike | None) -> Link:
    metadata = read_metadata(path, sidecar)
    return Link(path, replace(metadata, size=input_size(metadata, None)))


def _place_in_chain(link: Link) -> tuple[bool, int]:
    return is_engine(link.artifact), get_args(Precision).index(link.metadata.precision)


def _load(
    checkpoint: Any,
    family: str | None,
    exported: Metadata,
    stored: Mapping[str, str],
    given: Mapping[str, str],
    **options: Any,
) -> LoadedCheckpoint:
    """As it was read for the export, where the file allows that. `given` values of `--set` replace `stored` ones."""
    if family is None:
        with suppress(InputError):
            return load_checkpoint(
                checkpoint, exported.family, exported.class_names, overrides={**stored, **given}, **options
            )
    try:
        return load_checkpoint(checkpoint, family, overrides={**stored, **given}, **options)
    except InputError:
        # Another model's checkpoint may refuse the stored values. That is a failed validation, not a bad option.
        if (
            stored
            and (other := load_checkpoint(checkpoint, family, overrides=given, **options)).sha256
            != exported.origin.sha256
        ):
            return other
        raise


@dataclass
class _Chain:
    loaded: LoadedCheckpoint
    reload: Callable[[Mapping[str, str]], LoadedCheckpoint]
    """With further `--set` values."""
    images: list[Path]
    dataset: Dataset | None
    min_agreement: float
    device: Device
    sidecar: PathLike | None
    _references: dict[object, Reference] = field(default_factory=dict)

    def describe(self, link: Link, given: Mapping[str, str]) -> None:
        """Record what the link is compared with, and what both sides assume."""
        metadata, model = link.metadata, self.loaded.model
        guesses = metadata.assumptions if metadata.reference else model.assumptions  # old artifacts store none
        link.reference, link.overrides = REFERENCE_NAMES[model.reference], {**metadata.overrides, **given}
        link.assumptions = tuple(guess for guess in guesses if guess.key not in given)

    def judge_pipeline(self, link: Link, file: ExpectedFile) -> Link:
        reference, detect = self._reference(link.metadata).found, partial(self._detect, link)
        subject = Subject(link, self.loaded.model, reference, detect, lambda values: self.reload(values).model)
        return check_pipeline(subject, file, self.images, self.dataset)

    def judge(self, link: Link, earlier: Sequence[Link], layers: bool) -> None:
        model, metadata = self.loaded.model, link.metadata
        if metadata.origin.sha256 != self.loaded.sha256:
            link.notes.append(
                f"It was exported from {metadata.origin.checkpoint}, whose SHA-256 is not this checkpoint's"
            )
        fits = metadata.size == model.size if model.fixed_size else not np.remainder(metadata.size, model.stride).any()
        if len(metadata.class_names) != model.classes or metadata.fields != model.decoder.fields or not fits:
            link.state, link.fault = (
                "failed",
                Fault("network", "its fields, its classes or its size are those of another model", OTHER_CHECKPOINT),
            )
            return
        try:
            link.found = self._detect(link)
        except InputError:
            raise
        except DetbakeError as error:
            if link.runtime:
                link.state, link.fault = (
                    "failed",
                    Fault(None, f"It stopped: {error}", "export or build it again on this machine"),
                )
            else:
                link.notes.append(f"It was not executed: {error}")
            return
        exceeded = self._compare(link, earlier)
        assert link.comparison is not None
        worst_first = [self.images[index] for index in np.argsort(-link.comparison.badness, kind="stable")]
        link.fault = self._find_fault(link, worst_first[:_IMAGES_FOR_STAGES], exceeded)
        link.state = "failed" if link.fault else "passed"
        link.notes += self._doubts
        if layers and not is_engine(link.artifact):
            from detbake.validation.layers import first_diverging_layer

            link.first_layer = first_diverging_layer(read_artifact(link.artifact)[0], model, metadata, worst_first[0])

    def _detect(self, link: Link, conf: float | None = None) -> list[Detections]:
        engine = is_engine(link.artifact)
        options: dict[str, Any] = {"metadata": self.sidecar} if engine else {"device": self.device}
        with Detector(link.artifact, conf=conf, **options) as detector:
            is_function = link.metadata.nms_form == "plugin" and not engine
            link.runtime = detector.runtime + "; the NMS node ran as its ONNX function, not as the plugin" * is_function
            results = track(detector.stream(self.images), f"Detecting with {link.artifact.name}", len(self.images))
            return [found.compacted() for found in results]

    @cached_property
    def _doubts(self) -> list[str]:
        """Signs in the batch norms that the network is not run as it was trained."""
        return doubts(self.loaded.model, [read_image(image) for image in self.images[:_IMAGES_FOR_STAGES]])

    def _reference(self, metadata: Metadata) -> Reference:
        if (key := (metadata.size, metadata.minimal_padding, metadata.nms)) not in self._references:
            self._references[key] = run_reference(self.loaded.model, metadata, self.images)
        return self._references[key]

    def _compare(self, link: Link, earlier: Sequence[Link]) -> dict[int, str]:
        """Fill in the link's figures, and return the images that exceed a limit of its NMS."""
        metadata, nms, engine = link.metadata, link.metadata.nms, is_engine(link.artifact)
        reference = self._reference(metadata)
        lowest = reference.found
        if engine and (source := next((other for other in earlier if _is_source(other, link)), None)):
            link.reference, lowest = source.artifact.name, source.found
        link.expected = [found.above(nms.conf) for found in lowest]

        # Agreement and mAP are defined on all scores. At the deployed threshold only sure detections can be judged.
        goes_low = not engine and nms.conf > FLOOR and (metadata.precision == "int8" or self.dataset is not None)
        ours = self._detect(link, FLOOR) if goes_low else link.found
        slack = 0 if goes_low or nms.conf <= FLOOR else TOLERANCES[metadata.precision].score
        fidelity = measure_fidelity([found.above(nms.conf + slack) for found in lowest], ours, nms.conf)
        link.comparison = replace(compare(link.expected, link.found, metadata), fidelity=fidelity)
        if self.dataset and not slack:
            categories = self.dataset.categories_for(metadata.class_names)
            link.accuracy = measure_accuracy(self.dataset, ours, categories, nms.max_det)
            link.notes += link.accuracy.notes
            link.reference_accuracy = measure_accuracy(self.dataset, reference.found, categories)

        exceeded = reference.limits_exceeded(metadata.nms_form, metadata)
        for limit in sorted(set(exceeded.values())):
            images = [self.images[index].name for index in exceeded if exceeded[index] == limit]
            link.notes.append(f"Images past the {metadata.nms_form} form's {limit}: {len(images)}, such as {images[0]}")
        if nms.rule != self.loaded.model.nms.rule:
            link.notes.append(
                f"Both sides suppress by {nms.rule}, where upstream's rule is {self.loaded.model.nms.rule}"
            )
        return exceeded

    def _find_fault(self, link: Link, images: Sequence[Path], exceeded: dict[int, str]) -> Fault | None:
        model, metadata, comparison = self.loaded.model, link.metadata, link.comparison
        assert comparison is not None

        def at_stage(stage: Stage, reason: str) -> Fault:
            return Fault(stage, reason, after_stage(stage, link, self.loaded))

        try:
            if metadata.family != self.loaded.family and metadata.origin.sha256 != self.loaded.sha256:
                raise StageError("network", f"it is a {metadata.family}, and the checkpoint a {self.loaded.family}")
            check_preprocess(model, metadata)
            if not is_engine(link.artifact):
                check_graph(read_artifact(link.artifact)[0], model, metadata, images)
        except StageError as error:
            return at_stage(error.stage, error.reason)
        if not comparison.expected and not comparison.found:
            return Fault(
                None, "Neither side detects anything, which proves nothing", "use images that show its classes"
            )
        if not (problem := comparison.problem(metadata.precision, self.min_agreement)):
            return None
        if metadata.precision == "int8" and comparison.fidelity is None:
            return Fault(None, problem, "use images that show its classes")
        within = [index for index in range(len(self.images)) if index not in exceeded]
        if exceeded and metadata.precision != "int8":
            expected, found = ([side[index] for index in within] for side in (link.expected, link.found))
            if not within or not compare(expected, found, metadata).problem(metadata.precision, 0):
                limit = next(iter(exceeded.values()))
                return Fault("NMS", f"{problem}, on images past the form's {limit}", after_limit(limit))
        if not is_engine(link.artifact):  # the other stages gave what they should of this network's values
            return at_stage("network", problem)
        # An engine cannot be looked into. If all that both sides have is in place, only the choice of boxes differs.
        is_in_place = len(comparison.pairs) > comparison.expected / 2 and not comparison.displaced(link.tolerance)
        return at_stage(
            "NMS" if is_in_place else "network", f"{problem}. The stage is inferred from the engine's outputs"
        )


def _is_source(onnx: Link, engine: Link) -> bool:
    settings = ("origin", "precision", "quantization", "size", "nms")
    return bool(onnx.found) and all(getattr(onnx.metadata, name) == getattr(engine.metadata, name) for name in settings)
