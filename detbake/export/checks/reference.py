"""From raw heads to detections without any graph: the decode in PyTorch, and NMS in NumPy."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from detbake.core.detections import Detections
from detbake.core.geometry import Placement
from detbake.core.metadata import Metadata
from detbake.core.settings import NmsSettings, Size
from detbake.core.tensors import Tensors, map_names
from detbake.models.heads.decoder import Decoder
from detbake.plugins.reference import efficient_nms


@torch.no_grad()
def reference_candidates(decoder: Decoder, heads: Sequence[Tensor], size: Size, count: int) -> Tensors:
    """What a graph without NMS gives for `heads`, but only for the `count` best cells of an input of `size`."""
    by_name = dict(zip(decoder.head_names, heads, strict=True))
    maps = {name: by_name[name] for name in map_names(decoder.fields)}
    return {name: values.numpy() for name, values in (decoder.decode_best(heads, size, count, False) | maps).items()}


def reference_detections(
    candidates: Tensors, at: Placement, metadata: Metadata, settings: NmsSettings, source: str | None = None
) -> Detections:
    """The first image's `candidates`, suppressed with `settings` and mapped back to the image."""
    outputs = efficient_nms(candidates, settings, metadata.fields)
    return Detections.from_outputs(outputs, 0, at, replace(metadata, nms=settings), source)
