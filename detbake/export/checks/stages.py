"""The check that every export passes before it is written.

Comparing final detections alone would pass any graph on an image with no objects. So each stage is held to its own
reference on values that always exist: raw heads, decoded candidates, and NMS over a crowd made from them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch

from detbake.core.errors import CheckError, StageError
from detbake.core.metadata import Metadata
from detbake.core.settings import Precision, Size
from detbake.core.tensors import Tensors, detection_layouts
from detbake.export.checks.probe import Probe, Stages
from detbake.export.checks.selections import reference_heads
from detbake.export.targets import target_named
from detbake.graph.artifact import to_onnx
from detbake.graph.session import cpu_session, run_by_name
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.heads.grid import GridDecoder
from detbake.models.model import Model
from detbake.plugins.reference import efficient_nms, rotated_field

HEAD_TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "fp16": 0.05, "int8": 0.5}
"""RMS error over a head's standard deviation. Rounding gives about 1e-6, 2e-3 and 5e-2, and unrelated values over 1.

INT8's accuracy is judged on images elsewhere. Here it only has to be the same network.
"""
_BOX_TOLERANCE = 0.01
"""Pixels, plus 1e-4 of the box's extent: decode is FP32 on both sides, so only exp and sigmoid may differ."""
_SCORE_TOLERANCE = 1e-3
"""onnxruntime's sigmoid is off by up to 1e-7, which a square root raises to 3e-4."""


def probe_images(size: Size, count: int = 2) -> np.ndarray:
    """uint8 RGB [count, H, W, 3], all different."""
    return np.stack([make_scene(size, seed).pixels for seed in range(count)])


def check_export(exported: onnx.ModelProto, model: Model, metadata: Metadata, images: np.ndarray | None = None) -> None:
    """Raise CheckError, naming the stage, unless `exported` computes what `model` does.

    `images` are uint8 RGB [2, H, W, 3] of the network's size, to use in place of generated images.
    """
    try:
        onnx.checker.check_model(exported)
    except onnx.checker.ValidationError as error:
        raise CheckError(f"the exported graph is not valid ONNX: {error}") from error
    target_named(metadata.target).check_graph(exported, model, metadata)
    probe = Probe(exported, model, metadata)
    probes = [probe_images(metadata.size) if images is None else images]
    if metadata.dynamic_size:  # a size that was not traced, with unequal changes so that swapped axes show
        probes.append(np.pad(probes[0], ((0, 0), (0, metadata.stride), (0, 2 * metadata.stride), (0, 0)), "symmetric"))
    for batch in probes:
        rows = np.arange(metadata.batch or 2) % len(batch)
        seen = probe.run(batch[rows])
        pixels = normalise(batch[: len(rows)], metadata.preprocess)
        check_heads(seen.heads, model, pixels, metadata.precision, seen.selections)
        check_candidates(probe, seen)
    if metadata.nms_form != "none":
        check_nms(exported, seen.candidates, metadata)


def check_candidates(probe: Probe, seen: Stages) -> None:
    """The last image's, which is the one that an unrolled or mis-indexed batch gets wrong."""
    heads, size = [head[-1:] for head in seen.heads], seen.images.shape[1:3]
    _check_decode(heads, seen.candidates, probe.model, size)
    if probe.selects_by_score:  # so far every cell was let through; now only a few are
        threshold = float(np.sort(seen.candidates["scores"][-1].max(axis=1))[-20:][0])
        few = probe.run(seen.images, threshold)
        _check_decode(heads, few.candidates, probe.model, size, threshold)


def check_heads(
    heads: list[np.ndarray],
    model: Model,
    pixels: np.ndarray,
    precision: Precision,
    selections: Sequence[np.ndarray] = (),
) -> None:
    """Compare raw heads with PyTorch's for float32 `pixels` [N, 3, H, W]. A longer batch repeats those images."""
    tolerance, kinds = HEAD_TOLERANCE[precision], model.decoder.head_kinds
    references = reference_heads(model, pixels, selections, tolerance)
    # A level may be a single cell whose values hardly vary, so the deviation of all heads of its kind is the floor.
    floors = {
        kind: spread_of(
            np.concatenate([head.ravel() for head, own in zip(references, kinds, strict=True) if own == kind])
        )
        for kind in set(kinds)
    }
    relevance = _relevance(model, references) if precision == "int8" else {}
    for name, kind, head, reference in zip(model.decoder.head_names, kinds, heads, references, strict=True):
        expected = reference[rows := np.arange(len(head)) % len(pixels)]
        if head.shape != expected.shape:
            raise StageError("network", f"{name} has shape {head.shape}, and {expected.shape} in PyTorch")
        error = rms(head - expected)
        if name in relevance:  # another network would be wrong both over the map and at the objects
            error = min(error, rms((head - expected) * relevance[name][rows]))
        error /= max(spread_of(expected), floors[kind])
        if not error <= tolerance:
            raise StageError(
                "network",
                f"{name} differs from PyTorch: its RMS error is {100 * error:.3g}% of its standard deviation, "
                f"and {precision} allows {100 * tolerance:g}%",
            )


def _relevance(model: Model, references: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """For a grid's box and field maps, by name: weights [N, 1, h, w] with an RMS of 1, which follow the scores.

    Where nothing scores, those maps are never read, and INT8 spends no precision on them.
    """
    decoder, weights = model.decoder, dict[str, np.ndarray]()
    if not isinstance(decoder, GridDecoder):
        return {}
    for level in decoder.by_level(zip(decoder.head_names, references, strict=True)):
        maps = dict(level.values())
        if logits := [maps[name].max(1, keepdims=True).astype(float) for name in maps if name in decoder.score_heads]:
            scores = np.prod([1 / (1 + np.exp(-values.clip(min=-100))) for values in logits], axis=0)
            weights |= {
                name: scores / rms(scores) for kind, (name, _) in level.items() if kind not in decoder.scoring_kinds
            }
    return weights


def rms(values: np.ndarray) -> float:
    """The root mean square, summed in float64."""
    return float(np.sqrt(np.mean(np.square(values, dtype=np.float64))))


def spread_of(values: np.ndarray) -> float:
    """The floors are for heads that are all but constant."""
    return max(float(values.std()), 0.02 * float(np.abs(values).mean()), 1e-3)


def _check_decode(
    heads: list[np.ndarray], candidates: Tensors, model: Model, size: Size, least: float | None = None
) -> None:
    """The last image's candidates against PyTorch's decode of every cell of the same heads."""
    decoded = model.decoder.decode_all(list(map(torch.from_numpy, heads)), size)
    given, expected = {n: v[-1] for n, v in candidates.items()}, {n: v[0].numpy() for n, v in decoded.items()}
    boxes, scores, all_boxes, all_scores = (side[name] for side in (given, expected) for name in ("boxes", "scores"))
    best, all_best = scores.max(axis=1), all_scores.max(axis=1)
    live = np.flatnonzero(~(best < 0))
    due = len(best) if least is None else max(1, int((all_best > least + _SCORE_TOLERANCE).sum()))
    count = min(len(all_best), due, model.decoder.guaranteed_top_k(model.classes) or due)
    if count > len(best) or not np.allclose(
        np.sort(best)[-count:], np.sort(all_best)[-count:], rtol=0, atol=_SCORE_TOLERANCE
    ):
        raise StageError("decode", "the selected cells do not have PyTorch's best scores")
    for row in live[np.linspace(0, len(live) - 1, 64).astype(int)]:
        slack = _BOX_TOLERANCE + 1e-4 * np.abs(boxes[row]).max()
        same_box = np.isclose(all_boxes, boxes[row], rtol=0, atol=slack).all(axis=1)
        same_scores = (np.abs(all_scores[same_box] - scores[row]) <= _SCORE_TOLERANCE) | (scores[row] < 0)
        if not same_scores.all(axis=1).any():
            raise StageError(
                "decode", f"no cell in PyTorch has the box {boxes[row].astype(float).round(1).tolist()} and its scores"
            )
        for field in model.decoder.fields:
            partners = expected[field.name][same_box][same_scores.all(axis=1)].reshape(-1, field.size)
            if not np.isclose(partners, given[field.name][row].ravel(), rtol=1e-4, atol=slack).all(axis=1).any():
                raise StageError("decode", f"a cell has PyTorch's box and scores, but not its {field.name}")


def check_nms(exported: onnx.ModelProto, candidates: Tensors, metadata: Metadata) -> None:
    """Run the file's own NMS nodes on a crowd with scores around the threshold, in the shapes of `candidates`.

    Raises:
        StageError: An output is not the reference's.
    """
    graph, fields = gs.import_onnx(exported), [replace(field, maps=()) for field in metadata.fields]
    tensors = graph.tensors()
    batch = min(len(candidates["boxes"]), 2)  # NMS treats every image alike, and the static form takes 0.3 GB for each
    graph.inputs = [tensors[name] for name in candidates]
    graph.outputs = [tensors[name] for name in detection_layouts(batch, metadata.nms.max_det, fields)]
    for tensor in (*graph.inputs, *graph.outputs):
        tensor.shape = [batch, *tensor.shape[1:]]
    for tensor in graph.inputs:
        tensor.inputs.clear()
    crowd = _crowd({name: values[:batch].shape for name, values in candidates.items()}, metadata)
    outputs = run_by_name(cpu_session(to_onnx(graph).SerializeToString()), crowd)
    for name, expected in efficient_nms(crowd, metadata.nms, fields).items():
        if not np.array_equal(outputs[name], expected):
            raise StageError("NMS", f"{name} differs from the reference")


def _crowd(shapes: dict[str, tuple[int, ...]], metadata: Metadata) -> Tensors:
    """Ten clusters of twelve boxes, apart from one another, so that no chain is deeper than the static form allows."""
    rng = np.random.default_rng(0)
    batch, cells, classes = shapes["scores"]
    count = min(cells, 120)
    boxes, scores = np.zeros(shapes["boxes"], np.float32), np.zeros(shapes["scores"], np.float32) - 1
    corners = np.arange(count)[:, None] % 10 * 400 + np.array([0, 0, 100, 100])
    jitter = rng.uniform(-45, 45, (batch, count, 4)) * rng.uniform(0, 1, (batch, count, 1))
    boxes[:, :count] = corners + np.round(jitter * 8) / 8  # eighths of a pixel stay exact when classes are moved apart
    labels = min(classes, 2)
    scores[:, :count, -labels:] = rng.uniform(metadata.nms.conf - 0.2, 1.1, (batch, count, labels)).clip(max=1)
    crowd = {field.name: rng.random(shapes[field.name], np.float32) for field in metadata.fields}
    if metadata.nms.rule == "probiou":  # narrowed, so that their random angles matter
        low, high = boxes[..., :2], boxes[..., 2:]
        crowd[rotated_field(metadata.fields).name][..., :4] = np.dstack([(low + high) / 2, (high - low) * [1, 0.5]])
    return {"boxes": boxes, "scores": scores} | crowd
