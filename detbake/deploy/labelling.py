"""`label_images`: a detector's results as labels to correct or to train on."""

import os
from collections.abc import Sequence
from pathlib import Path

from detbake.core.errors import InputError
from detbake.core.files import PathLike
from detbake.core.outputs import check_outputs
from detbake.core.progress import track
from detbake.deploy.batches import warn_of_truncation
from detbake.deploy.detector import Detector
from detbake.images.pages import split_pages
from detbake.images.sources import list_images
from detbake.labels.writing import PseudoLabels


def label_images(
    detector: Detector,
    sources: PathLike | Sequence[PathLike],
    *,
    yolo_labels: PathLike | None = None,
    coco: PathLike | None = None,
    overwrite: bool = False,
) -> None:
    """Write a detector's results as pseudo-labels, which `evaluate` and training tools read.

    Args:
        detector: Its classes, thresholds and tiling apply.
        sources: One or more images or folders of them.
        yolo_labels: A folder for a text file for each image, and a data.yaml.
        coco: A JSON file of images, annotations and categories.
        overwrite: Also replace label files that detbake did not write, or that have been changed since.

    Raises:
        InputError: An output is refused, or an image cannot be read.
    """
    paths = [Path(source) for source in ([sources] if isinstance(sources, str | os.PathLike) else sources)]
    if not paths or not (yolo_labels or coco):
        raise InputError("label_images needs at least one source, and yolo_labels or coco")
    files = [file for path in paths for file in list_images(path)]
    images = [image for file in files for image in split_pages(file)]
    labels = PseudoLabels(paths, images, Path(yolo_labels) if yolo_labels else None, Path(coco) if coco else None)
    check_outputs(labels.outputs, [*detector.files, *files], overwrite)
    truncated = None
    for found in track(detector.stream(images), "Labelling", len(images)):
        labels.add(found)
        truncated = truncated or (found.source if found.truncated else None)
    labels.finish(detector.metadata)
    if truncated:
        warn_of_truncation(truncated, detector.metadata.nms.max_det)
