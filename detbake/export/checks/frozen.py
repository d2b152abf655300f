"""Telling what tracing froze into a user's network: a branch, the batch or the size."""

import numpy as np
import onnx_graphsurgeon as gs
import onnxruntime as ort
import torch

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata
from detbake.core.settings import Size, format_size
from detbake.core.tensors import PIXELS
from detbake.export.checks.selections import reference_heads, with_selections
from detbake.graph.artifact import to_onnx
from detbake.graph.session import cpu_session
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.model import Model


def require_nothing_frozen(network: gs.Graph, model: Model, metadata: Metadata) -> None:
    """Raises InputError unless the traced `network` follows `model` to each shape that the artifact is to take."""
    try:
        session = cpu_session(to_onnx(with_selections(network)).SerializeToString())
    except Exception as error:  # onnxruntime's errors share no base class
        raise InputError(f"the network has an operator that onnxruntime cannot load: {error}") from error
    causes = _causes(model)
    if model.graph is None and (fault := _fault(session, model, 1, metadata.size)):
        raise InputError(
            f"the traced network {fault}. Tracing freezes a branch on a tensor's values, and whatever goes through "
            ".item(), .data or NumPy; write those steps with tensor operations, such as torch.where"
        )
    if metadata.batch != 1 and (fault := _fault(session, model, metadata.batch or 2, metadata.size)):
        raise InputError(
            f"the network's batch is frozen at 1: with a larger batch it {fault}. {causes}; or export with batch 1"
        )
    size = (metadata.size[0] + metadata.stride, metadata.size[1] + 2 * metadata.stride)
    if metadata.dynamic_size and (fault := _fault(session, model, 1, size)):
        raise InputError(
            f"the network's size is frozen at {format_size(metadata.size)}: at {format_size(size)} it {fault}. "
            f"{causes}; or export without a dynamic size"
        )


def require_free_decode(decode: gs.Graph, model: Model, metadata: Metadata) -> None:
    """Raises InputError unless a decode function that was traced for one image gives two their own results."""
    scenes = np.stack([make_scene(metadata.size, seed).pixels for seed in range(2)])
    pixels = normalise(scenes, model.preprocess)
    heads = (head.numpy() for head in model.network(torch.tensor(pixels)))
    given = {PIXELS: pixels, **dict(zip(model.decoder.head_names, heads, strict=True))}
    try:
        session = cpu_session(to_onnx(decode.copy()).SerializeToString())
        names = [tensor.name for tensor in session.get_inputs()]
        both, last = (session.run(None, {name: given[name][start:] for name in names}) for start in (0, 1))
        is_free = all(len(a) == 2 and np.allclose(a[1:], b, atol=1e-3) for a, b in zip(both, last, strict=True))
    except Exception:  # onnxruntime's errors share no base class
        is_free = False
    if not is_free:
        raise InputError(f"the decode's batch is frozen at 1. {_causes(model)}; or export with batch 1")


def _causes(model: Model) -> str:
    if model.graph is not None:
        return "The ONNX file has it built in: export that again with the shape that you need"
    return (
        "Tracing freezes int() or .item() of a shape, a Python loop over one, and a tensor cached for one: avoid them"
    )


def _fault(session: ort.InferenceSession, model: Model, batch: int, size: Size) -> str | None:
    """Two images show a frozen batch as well as more do."""
    scenes = np.stack([make_scene(size, seed).pixels for seed in range(min(batch, 2))])
    pixels = normalise(scenes, model.preprocess)
    try:
        heads = session.run(None, {PIXELS: pixels})
    except Exception as error:  # onnxruntime's errors share no base class
        return f"fails ({' '.join(str(error).split())[-160:]})"
    count = len(model.decoder.head_names)
    for head, expected in zip(heads[:count], reference_heads(model, pixels, heads[count:], 0.01), strict=True):
        if head.shape != expected.shape:
            return f"gives the shape {list(head.shape)} in place of {list(expected.shape)}"
        # Only a gross error is put down to tracing. The export's own check judges smaller ones.
        if not np.linalg.norm(head - expected) <= 0.01 * np.linalg.norm(expected) + 1e-4:
            return "gives other values than the original"
    return None
