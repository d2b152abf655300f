"""Telling the label formats apart."""

import os
from pathlib import Path

from detbake.core.errors import InputError
from detbake.labels.coco import read_coco
from detbake.labels.dataset import Dataset
from detbake.labels.dota import dota_files, read_dota
from detbake.labels.paths import Finder
from detbake.labels.voc import read_voc
from detbake.labels.yolo import read_yolo

_READERS = {".json": read_coco, ".yaml": read_yolo, ".yml": read_yolo}


def read_dataset(source: Path, images: Path | None = None) -> Dataset:
    """Read labels in any format.

    Args:
        source: COCO's JSON, YOLO's data.yaml or its folder, Pascal VOC's XML files, or DOTA's text files.
        images: The images' folder, where the labels do not lead to it.

    Returns:
        The images and their labels.

    Raises:
        InputError: A file is missing, damaged or ambiguous.
    """
    for path in (source, images):
        if path and not os.path.exists(path):  # noqa: PTH110 (Path raises for an overlong name)
            raise InputError(f"{path} does not exist")
    source = Finder().first(source / "data.yaml", source / "data.yml") or source
    if not source.is_dir() and (reader := _READERS.get(source.suffix.lower())):
        dataset = reader(source, images)
    elif files := dota_files(source):
        dataset = read_dota(source, files, images)
    else:
        dataset = read_voc(source, images)
    if absent := [image.path for image in dataset.images if not os.path.isfile(image.path)]:  # noqa: PTH113
        raise InputError(
            f"{len(absent)} of the {len(dataset.images)} images of {source} are missing, as {absent[0]} is"
        )
    return dataset
