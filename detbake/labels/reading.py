"""Telling the label formats apart."""

from pathlib import Path

from detbake.core.errors import InputError
from detbake.labels.coco import read_coco
from detbake.labels.dataset import Dataset
from detbake.labels.voc import read_voc
from detbake.labels.yolo import read_yolo

_READERS = {".json": read_coco, ".yaml": read_yolo, ".yml": read_yolo}


def read_dataset(source: Path, images: Path | None = None) -> Dataset:
    """`images` is the pictures' folder, where the labels do not lead to it."""
    for path in (source, images):
        if path and not path.exists():
            raise InputError(f"{path} does not exist")
    if (source / "data.yaml").is_file():
        source = source / "data.yaml"
    dataset = _READERS.get(source.suffix.lower(), read_voc)(source, images)
    if absent := [picture.path for picture in dataset.pictures if not picture.path.is_file()]:
        raise InputError(
            f"{len(absent)} of the {len(dataset.pictures)} pictures of {source} are missing, as {absent[0]} is"
        )
    return dataset
