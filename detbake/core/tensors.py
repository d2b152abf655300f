"""The names and layouts of the tensors that an artifact takes and gives."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from detbake.core.fields import Field
from detbake.core.settings import Layout

Tensors = Mapping[str, np.ndarray]
"""A batch's tensors by name. Every one has the batch as its first axis."""

INPUT_NAME = "images"
PIXELS = "pixels"
"""The float32 [B, 3, H, W] input of a network by itself."""
LOOP_NAME = "each_image"
"""The node that runs a batch of the CPU target one image at a time."""
THRESHOLD_NAME = "decode/threshold"
"""In a graph that selects cells by their score, and so has a K that varies: the float32 score that they must reach."""
SERVED_INPUT = "image"
"""Of the pipeline on Triton."""


def candidate_layouts(batch: Any, count: Any, classes: int, fields: Iterable[Field]) -> dict[str, Layout]:
    """What goes into NMS: `boxes` as corners in network-input pixels, `scores`, and each field under its own name."""
    shapes = {"boxes": (4,), "scores": (classes,), **{field.name: field.shape for field in fields}}
    return {name: ((batch, count, *shape), "float32") for name, shape in shapes.items()}


def detection_layouts(batch: Any, rows: int, fields: Iterable[Field]) -> dict[str, Layout]:
    """What comes out of NMS, in the order of the graph's outputs."""
    return {
        "num_dets": ((batch, 1), "int32"),
        "det_boxes": ((batch, rows, 4), "float32"),
        "det_scores": ((batch, rows), "float32"),
        "det_classes": ((batch, rows), "int32"),
        **{field.output_name: ((batch, rows, *field.shape), "float32") for field in fields},
    }


def map_layouts(batch: Any, size: tuple[int, int] | None, fields: Iterable[Field]) -> dict[str, Layout]:
    """The fields' maps of the whole image, which pass by NMS. Without a `size`, their sides are -1."""
    return {
        each.name: ((batch, each.channels, *((n // each.stride for n in size) if size else (-1, -1))), "float32")
        for field in fields
        for each in field.maps
    }


def map_names(fields: Iterable[Field]) -> list[str]:
    """The names of `map_layouts`."""
    return list(map_layouts(1, None, fields))


def candidate_names(fields: Iterable[Field]) -> list[str]:
    """The names of `candidate_layouts`."""
    return list(candidate_layouts(1, 1, 1, fields))
