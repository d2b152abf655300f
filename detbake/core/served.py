"""Detections as the tensors of a server's response, and back."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detbake.core.detections import Detections
from detbake.core.fields import kind_of
from detbake.core.metadata import Metadata
from detbake.core.settings import Layout
from detbake.core.tensors import Tensors


def served_layouts(metadata: Metadata) -> dict[str, Layout]:
    """Each tensor of a response, without its batch axis. -1 is the number of detections, and "object" is bytes."""
    rows: dict[str, Layout] = {
        "boxes": ((4,), "float32"),
        "scores": ((), "float32"),
        "class_ids": ((), "int32"),
        "class_names": ((), "object"),
        **{field.name: kind_of(field).served_layout(field) for field in metadata.fields},
    }
    columns = {name: ((-1, *shape), dtype) for name, (shape, dtype) in rows.items()}
    return {"num_dets": ((1,), "int32"), **columns, "image_size": ((2,), "int32")}


def to_served(results: Sequence[Detections], metadata: Metadata) -> dict[str, np.ndarray]:
    """The tensors of `served_layouts` for one or more images, padded to the most detections in one of them."""
    rows, tensors = max(1, *map(len, results)), {}  # Triton cannot send an empty list of strings
    for name, (shape, dtype) in served_layouts(metadata).items():
        filling = b"" if dtype == "object" else 0
        tensors[name] = np.full((len(results), *(rows if n == -1 else n for n in shape)), filling, dtype)
    for index, found in enumerate(results):
        values: dict[str, Any] = {
            "num_dets": [len(found)],
            "boxes": found.boxes,
            "scores": found.scores,
            "class_ids": found.class_ids,
            "class_names": [name.encode() for name in found.class_names],
            **{field.name: kind_of(field).to_served(column) for field, column in found.columns.items()},
            "image_size": [found.height, found.width],
        }
        for name, value in values.items():
            tensors[name][index, : len(value)] = value
    return tensors


def from_served(tensors: Tensors, row: int, metadata: Metadata, source: str | None) -> Detections:
    """The inverse of `to_served`, for the image at `row`."""
    count, (height, width) = int(tensors["num_dets"][row, 0]), tensors["image_size"][row].tolist()
    boxes, scores, class_ids = (tensors[name][row, :count].copy() for name in ("boxes", "scores", "class_ids"))
    columns = {
        field: kind_of(field).from_served(tensors[field.name][row, :count], (height, width))
        for field in metadata.fields
    }
    names = [metadata.class_names[class_id] for class_id in class_ids.tolist()]
    is_full = count == metadata.nms.max_det
    return Detections(boxes, scores, class_ids, names, width, height, source, truncated=is_full, columns=columns)
