"""Finding a decode, and NMS settings, that give an ONNX file's final outputs.

One of our own decodes is preferred, since it selects cells before it decodes them. Failing that, the file's own nodes
are kept as a decode function.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, product

import torch
from torch import Tensor

from detbake.models.families.onnx.readings import Reading
from detbake.models.formats.onnx.file import UnreadableError
from detbake.models.formats.onnx.heads import Pick
from detbake.models.formats.onnx.selection import SEEDS, UNKNOWN_SELECTION, find_selection, run_trials, selects
from detbake.models.formats.onnx.tables import (
    BoxLayout,
    are_same_values,
    by_cell,
    geometry_blocks,
    name_columns,
    nearest_boxes,
)
from detbake.models.formats.onnx.tail import Maps, Tail
from detbake.models.heads.function import FunctionDecoder
from detbake.models.heads.grid import GridDecoder
from detbake.models.model import Model

log = logging.getLogger(__name__)

_MOST_VIEWS = 6


@dataclass(frozen=True)
class Proof:
    """A reading that gives the file's outputs, with the file's NMS settings."""

    reading: Reading
    has_scores: bool = True
    """Whether the file computes final scores, and does not leave objectness and classes for its user to multiply."""
    per_class: int | None = None
    """The most detections of one class that the file gives."""


def prove(tail: Tail, readings: Sequence[Reading]) -> Proof:
    """The first reading, or variation on one, that gives the file's outputs.

    Raises:
        UnreadableError: None does.
    """
    if selects(tail):
        return _prove_detections(tail, readings)
    maps = tail.noise()
    outputs = dict(zip(tail.output_names, tail.run(maps), strict=True))
    # YOLOv5's older exports give the raw maps too, beside the decoded table.
    final = {name: o for name, o in outputs.items() if not any(are_same_values([o], [head]) for head in maps.values())}
    final = final or outputs
    for reading in chain.from_iterable(_variations(tail, reading) for reading in readings):
        if found := _table_contents(tail, reading, maps, list(final.values())):
            return Proof(reading, has_scores=bool(found & {"scores", "best"}))
    faults = []
    for reading in (reading for reading in readings if not reading.model.decoder.fields):
        try:
            return Proof(_with_own_nodes(tail, reading, list(final)))
        except UnreadableError as fault:
            faults.append(fault)
    raise faults[0] if faults else UnreadableError("its third branch is not decoded as masks, keypoints or angles are")


def limited(model: Model, per_class: int | None) -> Model:
    """With the file's limit on the detections of one class. Only a limit of one can be applied before NMS."""
    decoder = model.decoder
    if per_class is None:
        return model
    if per_class > 1:
        log.warning(
            "The file keeps at most %d detections of each class. The export keeps those, and any more up to --max-det",
            per_class,
        )
        return model
    log.info("The file keeps only the best detection of each class, and so does the export")
    if isinstance(decoder, GridDecoder):
        return replace(model, decoder=replace(decoder, pairs_per_class=1))
    if not isinstance(decoder, FunctionDecoder):
        raise UnreadableError(UNKNOWN_SELECTION)

    def best_of_each_class(*heads: Tensor) -> list[Tensor]:
        boxes, scores, *fields = decoder.function(*heads)
        return [boxes, torch.where(scores >= scores.amax(1, keepdim=True), scores, 0.0), *fields]

    return replace(model, decoder=replace(decoder, function=best_of_each_class))


def _variations(tail: Tail, reading: Reading) -> Iterator[Reading]:
    """The reading itself, and then with each root or power that the file may take of its scores."""
    yield reading
    grid = reading.model.grid
    if grid.score_rule.quality and reading.model.classes == 1 and grid.is_anchor_based and not grid.fields:
        yield reading.by_objectness_alone()
    powers = dict.fromkeys([1.0, *([0.5] if tail.nodes("Sqrt") else []), *tail.constants(["Pow"], 1)])
    for power, quality in product(powers, powers if grid.score_rule.quality else [1.0]):
        if min(power, quality) > 0 and (power, quality) != (1, 1):
            rule = replace(grid.score_rule, power=power, quality=(quality / power,) * len(grid.score_rule.quality))
            yield replace(reading, model=replace(reading.model, decoder=replace(grid, score_rule=rule)))


def _table_contents(tail: Tail, reading: Reading, maps: Maps, outputs: Sequence[Tensor]) -> set[str] | None:
    """What `outputs` hold for every cell, if they are this reading's boxes, scores and fields and nothing else."""
    decoded, raw = {name: values[0] for name, values in reading.decode(maps).items()}, reading.raw(maps)
    boxes, scores, geometry = decoded["boxes"], decoded["scores"], geometry_blocks(decoded)
    classes, objectness = raw["classes"], [raw["quality"]] if "quality" in raw else []
    tables = [table[0] for output in outputs if (table := by_cell(output, len(boxes))) is not None]
    if len(tables) < len(outputs):
        return None
    rule, (best, labels) = reading.model.grid.score_rule, scores.max(1, keepdim=True)
    known = geometry | {"scores": scores, "classes": classes.sigmoid() ** rule.power, "best": best}
    known |= {"labels": labels.float(), "logits": torch.cat([*objectness, classes], 1)}
    known["ones"] = torch.ones_like(best)  # YOLOv6 gives these where YOLOv5 has objectness
    if objectness:
        known["objectness"] = objectness[0].sigmoid() ** (rule.power * rule.quality[0])
        if not reading.model.grid.is_anchor_based:  # YOLOX leaves its boxes undecoded by default
            known["raw"] = raw["boxes"]
    found = name_columns(torch.cat(tables, 1), known, tail.size) or set()
    if not (found & {"scores", "best", "logits"} or found >= {"objectness", "classes"}):
        return None
    if not found >= geometry.keys() - {"boxes"}:
        return None
    if found & {"boxes", "raw"}:
        return found
    # Outputs of scores alone say nothing of the boxes, which the file must then have computed on the way.
    inner = (by_cell(tensor, len(boxes)) for tensor in tail.inner(maps).values())
    has_boxes = any(t is not None and name_columns(t[0, :, :4], {"boxes": boxes}, tail.size) for t in inner)
    return found if has_boxes else None


def _prove_detections(tail: Tail, readings: Sequence[Reading]) -> Proof:
    for seed, keeps_nodes, reading in product(range(SEEDS), (False, True), _likeliest(tail, readings)):
        fields = reading.model.decoder.fields
        if keeps_nodes and fields:
            continue
        clusters, crowd = run_trials(tail, partial(reading.planted, tail), seed)
        for tried in _inner_readings(tail, reading) if keeps_nodes else _variations(tail, reading):
            power = 1.0 if keeps_nodes else tried.model.grid.score_rule.power
            if selection := find_selection(tail, tried.decode, clusters, crowd, tried.model.nms, power, fields):
                model = replace(tried.model, nms=selection.settings)
                return Proof(replace(tried, model=model), per_class=selection.per_class)
    raise UnreadableError(UNKNOWN_SELECTION)


def _likeliest(tail: Tail, readings: Sequence[Reading]) -> Sequence[Reading]:
    """Trials are slow. Where a field leaves many readings, keep those whose table the file computes on the way."""
    if not any(reading.model.decoder.fields for reading in readings):
        return readings
    maps = tail.noise()
    cells = len(readings[0].raw(maps)["boxes"])
    tables = [t for t in tail.inner(maps).values() if (table := by_cell(t, cells)) is not None and table.shape[2] > 5]
    return [r for r in readings if any(_table_contents(tail, r, maps, [table]) for table in tables)] or readings


def _inner_readings(tail: Tail, reading: Reading) -> Iterator[Reading]:
    """With the file's own nodes up to each of the last tensors that could be what it selects from."""
    maps, classes = tail.noise(), reading.model.classes
    cells = reading.decode(maps)["boxes"].shape[1]
    tables = {name: by_cell(tensor, cells) for name, tensor in tail.inner(maps).items()}

    def of_width(*widths: int) -> list[str]:
        return [name for name, table in tables.items() if table is not None and table.shape[2] in widths]

    pairs = product(of_width(4)[:_MOST_VIEWS], of_width(classes)[:2])
    for names in chain(pairs, islice(zip(of_width(4 + classes, 5 + classes)), 2)):
        try:
            yield _with_own_nodes(tail, reading, names)
        except UnreadableError:
            continue


def _with_own_nodes(tail: Tail, reading: Reading, names: Sequence[str]) -> Reading:
    """Decode with the file's nodes up to the tensors with these `names`. `reading` only names their columns."""
    maps = tail.noise()
    decoded, classes = reading.decode(maps), reading.model.classes
    corners, scores = decoded["boxes"][0], decoded["scores"][0]
    cells = len(corners)
    tables = [table[0] for output in tail.run(maps, names) if (table := by_cell(output, cells)) is not None]
    table = torch.cat(tables, 1) if len(tables) == len(names) else torch.empty(cells, 0)
    if (place := nearest_boxes(table, corners, tail.size)) is None:
        raise UnreadableError("its outputs hold no boxes in input pixels, so they are decoded by code outside the file")
    start, layout = place
    rest = table[:, 4:] if start == 0 else table[:, :start]
    if unlike := int((~((rest > -1e-3) & (rest < 1.001)).all(0)).sum()):
        raise UnreadableError(
            f"beside each box it gives {unlike} values that are not scores, and are not decoded as any known "
            "head decodes keypoints or masks"
        )
    if rest.shape[1] not in (classes, classes + bool(reading.model.grid.score_rule.quality)):
        raise UnreadableError(f"its head has {classes} classes, but it gives {rest.shape[1]} scores for each box")
    # Where no class ever scores above objectness, the file has multiplied them already.
    multiplies = rest.shape[1] > classes and bool((rest[:, 1:] > rest[:, :1] + 1e-3).any())
    decode = _OwnDecode(tail, names, cells, start, layout, classes, multiplies)
    boxes, own_scores = decode.columns(table[None])
    if not torch.corrcoef(torch.stack([own_scores[0].amax(1), scores.amax(1)]))[0, 1] > 0.3:
        raise UnreadableError("its scores do not follow its class outputs")
    try:
        ours = decode(*maps.values())
    except (TypeError, ValueError, RuntimeError, LookupError) as error:
        raise UnreadableError(f"its decode cannot be kept for a single image: {error}") from error
    if not name_columns(torch.cat(ours, 2)[0], {"boxes": boxes[0], "scores": own_scores[0]}, tail.size):
        raise UnreadableError("its decode uses a form of an operator that cannot be kept")
    picks = [Pick(name) for name in tail.shapes]
    return Reading(picks, replace(reading.model, decoder=FunctionDecoder(decode, len(picks))))


class _OwnDecode:
    """From whole heads to corners [B, cells, 4] in input pixels and scores [B, cells, classes], by the file's nodes."""

    def __init__(
        self,
        tail: Tail,
        names: Sequence[str],
        cells: int,
        start: int,
        layout: BoxLayout,
        classes: int,
        multiplies: bool,
    ) -> None:
        self._function, self._cells, self._start, self._layout = tail.as_function(names), cells, start, layout
        self._classes, self._multiplies = classes, multiplies

    def __call__(self, *heads: Tensor) -> tuple[Tensor, Tensor]:
        tables = (by_cell(output, self._cells) for output in self._function(*heads))
        return self.columns(torch.cat([table for table in tables if table is not None], 2))

    def columns(self, table: Tensor) -> tuple[Tensor, Tensor]:
        rest = table[..., 4:] if self._start == 0 else table[..., : self._start]
        scores = rest[..., -self._classes :]
        boxes = self._layout.read(table[..., self._start : self._start + 4])
        return boxes, scores * rest[..., :1] if self._multiplies else scores
