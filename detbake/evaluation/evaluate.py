"""`evaluate`: COCO mAP of an artifact, through the `Detector` that users deploy."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.files import PathLike
from detbake.core.metadata import Metadata
from detbake.core.progress import track
from detbake.core.settings import Device, SizeLike
from detbake.deploy.artifact_files import is_engine, read_engine
from detbake.deploy.detector import Detector
from detbake.evaluation.metrics.accuracy import Accuracy, coco_results, measure_accuracy
from detbake.evaluation.metrics.average_precision import COCO_CAP
from detbake.evaluation.metrics.fidelity import FLOOR
from detbake.labels.dataset import Dataset
from detbake.labels.names import read_names
from detbake.labels.reading import read_dataset

FAIR_THRESHOLD = 0.01
"""The highest that any family's authors evaluate at. An engine's own threshold is accepted up to this."""


@dataclass(frozen=True)
class Evaluation:
    """What `evaluate` measured, and the labels and detections that it measured it on."""

    accuracy: Accuracy
    metadata: Metadata
    """With the NMS settings that were used."""
    runtime: str
    dataset: Dataset = field(repr=False)
    found: list[Detections] = field(repr=False)
    categories: np.ndarray = field(repr=False)

    @property
    def protocol(self) -> str:
        """How the boxes were scored, in words."""
        cap = self.accuracy.detection_cap
        counted = f"the {cap} best detections for each class and image"
        if cap is None:
            counted = f"all detections, since an image has over {COCO_CAP} labels of one class"
        return (
            f"COCO AP50-95 of {counted}; {len(self.found)} images, labelled in {self.dataset.description}; "
            f"{self.metadata.precision}, {self.metadata.nms.describe()}"
        )

    def to_dict(self) -> dict[str, Any]:
        """What `eval --json` writes."""
        figures = {name: value for name, value in asdict(self.accuracy).items() if name not in ("curves", "fields")}
        protocol = {"labels": self.dataset.description, "photos": len(self.found), "runtime": self.runtime}
        for title, measured in self.accuracy.measured_fields.items():
            protocol[f"{title}_map"] = measured.protocol
            for name, row in figures["classes"].items():
                row[f"{title}_map"] = measured.classes[name]
        figures |= self.accuracy.field_figures()
        return figures | {"protocol": protocol | {"precision": self.metadata.precision, **asdict(self.metadata.nms)}}

    def coco_results(self) -> list[dict[str, Any]]:
        """The detections in COCO's results format, under the ids of the labels."""
        return list(coco_results(self.dataset, self.found, self.categories))


def evaluate(
    artifact: PathLike,
    data: PathLike | Dataset,
    *,
    images: PathLike | None = None,
    names: PathLike | Sequence[str] | None = None,
    multi_label: bool | None = None,
    fast_decode: bool = False,
    size: SizeLike | None = None,
    batch: int | None = None,
    device: Device = "auto",
    metadata: PathLike | None = None,
) -> Evaluation:
    """Measure an artifact's COCO mAP on labelled images: that of its boxes, and of any masks, keypoints or angles.

    Args:
        artifact: An ONNX file or an engine.
        data: COCO's JSON, YOLO's data.yaml, or a folder of Pascal VOC's XML or DOTA's text files.
        images: The images' folder, if the labels do not lead to it.
        names: The model's classes as the labels name them, or a file of them.
        multi_label: Replaces the exported setting.
        fast_decode: As for `Detector`.
        size: The input size, for a dynamic artifact.
        batch: The batch size, for a dynamic artifact.
        device: Where an ONNX file runs.
        metadata: The JSON or ONNX file of an engine that trtexec built.

    Returns:
        The figures, the protocol and the detections.

    Raises:
        InputError: The labels, an image or the artifact cannot be used as given.
    """
    dataset = data if isinstance(data, Dataset) else read_dataset(Path(data), None if images is None else Path(images))
    conf = FLOOR
    if is_engine(Path(artifact)):
        built = read_engine(Path(artifact), metadata)[1]
        conf = max(FLOOR, built.nms.conf) if built.nms.conf <= FAIR_THRESHOLD else FLOOR
    options: dict[str, Any] = {"size": size, "batch": batch, "device": device, "metadata": metadata}
    with Detector(artifact, conf=conf, multi_label=multi_label, fast_decode=fast_decode, **options) as detector:
        categories = dataset.categories_for(_class_names(detector.metadata, names))
        paths = [image.path for image in dataset.images]
        found = [result.compacted() for result in track(detector.stream(paths), "Detecting", len(paths))]
        accuracy = measure_accuracy(dataset, found, categories, detector.metadata.nms.max_det)
        return Evaluation(accuracy, detector.metadata, detector.runtime, dataset, found, categories)


def _class_names(metadata: Metadata, given: PathLike | Sequence[str] | None) -> Sequence[str]:
    if given is None:
        return metadata.class_names
    names = read_names(Path(given)) if isinstance(given, str | os.PathLike) else given
    if len(names) != len(metadata.class_names):
        raise InputError(f"the model has {len(metadata.class_names)} classes, and --names gives {len(names)}")
    return names
