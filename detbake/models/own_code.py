"""With a trusted checkpoint, the model's own forward pass is the reference for detbake's reading of it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from detbake.core.errors import InputError
from detbake.core.settings import Size, round_to_stride
from detbake.core.tensors import map_names
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.heads.field_codings import FieldCoding, Keypoints, RotatedBoxes, upright_boxes
from detbake.models.model import Model

log = logging.getLogger(__name__)

CUSTOM_ADVICE = "describe the model with detbake.CustomModel, which takes a decode function of your own"
_ROWS = 100


def probe_size(model: Model) -> Size:
    """Small, and not square, so that swapped axes show."""
    unit = round_to_stride((64, 64), model.stride)[0]
    return model.size if model.fixed_size else (3 * unit, 4 * unit)


@torch.no_grad()
def checked_against_own_code(
    model: Model, detect: Callable[[Tensor], Tensor | Sequence[Tensor]], is_stock: bool = False
) -> Model:
    """Compare `model` with the checkpoint's own inference on a generated image.

    Args:
        model: The checkpoint's own layers, with detbake's wiring and decode.
        detect: Runs the checkpoint on float32 [1, channels, H, W]. It gives rows [K, 6] of corners in input pixels,
            score and class id. Each field's values are further columns, and its image maps follow the rows.
        is_stock: The wiring and the decode are upstream's classes, so they need not be able to run: an old file often
            lacks an attribute that a newer library reads.

    Returns:
        The model, with its `reference` set to what could be shown.

    Raises:
        InputError: The two disagree.
    """
    size = probe_size(model)
    pixels = torch.from_numpy(normalise(make_scene(size, 0).pixels[None], model.preprocess))[:, : model.channels]
    heads, fields = model.network.eval()(pixels), model.decoder.fields
    candidates = model.decoder.decode_all(heads, size)
    boxes, scores = candidates["boxes"][0], candidates["scores"][0]
    values = torch.cat([boxes[:, :0], *(candidates[field.name][0].reshape(len(boxes), -1) for field in fields)], 1)
    try:
        given = detect(pixels.clone())
        rows, *maps = [given] if isinstance(given, Tensor) else given
        rows = rows[rows[:, 4].argsort(descending=True)]
    except Exception as error:  # the file's own code may raise anything
        if not is_stock:
            raise InputError(f"its own forward pass gives no detections ({error!r}); {CUSTOM_ADVICE}") from error
        log.warning("The model's own head did not run (%r), so only its other layers are the reference", error)
        return replace(model, reference="own_network")
    rows = torch.cat([rows[:_ROWS], rows[:: max(1, len(rows) // _ROWS)]])
    if not len(rows) or not all(_partners(row, boxes, scores).any() for row in rows):
        raise InputError(
            "its own forward pass gives other boxes or scores than its layers do with its family's wiring and decode; "
            + CUSTOM_ADVICE
        )
    own_maps = [head for name, head in zip(model.decoder.head_names, heads, strict=True) if name in map_names(fields)]
    has_same_maps = len(maps) == len(own_maps) and all(map(_is_close, maps, own_maps))
    if not has_same_maps or not all(
        any(_is_close(row[6:], own) for own in values[_partners(row, boxes, scores)]) for row in rows
    ):
        names = " or ".join(field.name for field in fields) or "further values"
        raise InputError(f"its own forward pass gives other {names} than its family's decode does; {CUSTOM_ADVICE}")
    return replace(model, reference="own_code")


def best_class_rows(centered: Tensor, scores: Tensor) -> Tensor:
    """Rows [K, 6] from centres and sizes [K, 4] and scores [K, classes]."""
    center, half = centered[:, :2], centered[:, 2:] / 2
    best, class_ids = scores.max(1, keepdim=True)
    return torch.cat([center - half, center + half, best, class_ids], 1)


def with_field(rows: Tensor, values: Tensor, coding: FieldCoding | None) -> Tensor:
    """`rows` [K, 6] followed by a YOLO's further decoded `values` [K, n], laid out as the field of `coding` is."""
    if isinstance(coding, Keypoints) and not coding.confidence:
        values = functional.pad(values.reshape(len(rows), -1, 2), (0, 1), value=1.0).flatten(1)
    if isinstance(coding, RotatedBoxes):
        low, high = rows[:, :2], rows[:, 2:4]
        values = torch.cat([(low + high) / 2, high - low, values], 1)
        rows = torch.cat([upright_boxes(values[None])[0], rows[:, 4:]], 1)
    return torch.cat([rows, values], 1)


def _is_close(theirs: Tensor, ours: Tensor) -> bool:
    return theirs.shape == ours.shape and torch.allclose(theirs, ours, rtol=1e-4, atol=2e-3)


def _partners(row: Tensor, boxes: Tensor, scores: Tensor) -> Tensor:
    """bool [K]: the candidates that have this row's box and score.

    Both sides are FP32 PyTorch, so only the order of operations differs. Scores may be tiny, hence their ratio.
    """
    same_box = torch.isclose(boxes, row[:4], rtol=0, atol=0.02 + 1e-4 * float(row[:4].abs().max())).all(1)
    return same_box & torch.isclose(scores[:, int(row[5])], row[4], rtol=2e-3, atol=1e-8)
