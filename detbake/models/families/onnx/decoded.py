"""An ONNX detector of no known family, whose outputs are decoded boxes and scores: DETRs, SSDs and many others.

Its graph is kept up to its candidates. Any top-k or NMS after them is replaced by settings that give its detections.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess, Size, format_size, parse_size
from detbake.core.tensors import candidate_names
from detbake.images.letterbox import normalise
from detbake.models.families.onnx.proof import limited
from detbake.models.formats.onnx import columns as judging
from detbake.models.formats.onnx.columns import Columns
from detbake.models.formats.onnx.file import UnreadableError
from detbake.models.formats.onnx.heads import ForeignGraph, OnnxNetwork, Pick, with_heads
from detbake.models.formats.onnx.input import infer_input
from detbake.models.formats.onnx.selection import SEEDS, UNKNOWN_SELECTION, Selection, find_selection, run_trials
from detbake.models.formats.onnx.tables import BoxLayout, by_cell
from detbake.models.formats.onnx.tail import Maps
from detbake.models.heads.decoder import Candidates, Decoder
from detbake.models.heads.function import FunctionDecoder
from detbake.models.heads.query import QueryDecoder
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, NMS_FREE, Model
from detbake.models.overrides import Overrides

log = logging.getLogger(__name__)

_MOST_VIEWS = 8
_MOST_QUERIES = 2000
_SMALLEST_PATCH = 14
"""Of a vision transformer's first convolution."""


@dataclass(frozen=True)
class _Table:
    """Tensors of the file that, side by side, have a row for each candidate."""

    names: Sequence[str]
    rows: int

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """[B, rows, columns]"""
        parts = [part for tensor in tensors if (part := by_cell(tensor, self.rows)) is not None]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 2)

    def split(self, table: Tensor, like: Maps) -> Maps:
        """The inverse of `join` for one image, in the shapes of the tensors `like`."""
        maps, start = {}, 0
        for name in self.names:
            places = self.join([torch.arange(like[name].numel()).view(like[name].shape)])
            values = table[..., start : start + places.shape[2]]
            maps[name] = values.flatten()[places.flatten().argsort()].view(like[name].shape)
            start += places.shape[2]
        return maps


def load(foreign: ForeignGraph, overrides: Overrides) -> Model:
    """The model that keeps the file's own decode.

    Raises:
        UnreadableError: Its outputs are not decoded boxes and scores, or its selection is not one that we have.
    """
    if not any(node.op == "Conv" for node in foreign.graph.nodes):
        raise UnreadableError("it has no convolution, as every detector has")
    size = foreign.size or overrides.take("size") or parse_size(foreign.file.recorded("imgsz") or 640, 1)
    preprocess, guesses = _guess_input(foreign, size)
    pixels = normalise(judging.probe_images(size), overrides.applied_to(preprocess))
    samples = [
        _one_image(sample, foreign.batch) for sample in foreign.sample(foreign.regions.decoded(), pixels[:, None])
    ]
    faults = []
    for table in _tables(foreign, samples[0]):
        try:
            columns = _read_columns(foreign, table, samples, size, overrides)
            selection = _selection(foreign, table, columns, samples[0], size)
            break
        except UnreadableError as fault:
            faults.append(fault)
    else:
        no_table = UnreadableError(
            "its outputs are no table of boxes and scores, so code outside the file decodes them"
        )
        raise next((fault for fault in faults if str(fault) == UNKNOWN_SELECTION), (*faults, no_table)[0])

    decoder, heads = _decoder(foreign, table, columns, samples[0], size)
    body, picks = foreign.body(heads), [Pick(name) for name in heads]
    network = OnnxNetwork(body, picks)
    expected = columns.read(table.join([samples[0][name] for name in table.names]))
    if not _are_same(decoder.decode_all(network(torch.from_numpy(pixels[:1])), size), expected):
        raise UnreadableError("its network cannot be cut from its decode, or freed from its batch")

    if columns.layout.unit != (1, 1):  # boxes in fractions of the input are those of a stretched image
        preprocess, guesses = _guess_input(foreign, size, is_stretched=True)
    if len(columns.scoring) > 1 and not foreign.regions.selected:
        flag = "--set scores=class, objectness, background_first or background_last"
        guesses += (Assumption("scores", judging.describe_rule(columns), flag),)
    reason = "that size is built into the ONNX file"
    if not foreign.size:
        reason = "the ONNX file's own decode is kept at one size; choose it with --set size=HEIGHTxWIDTH"
        text = f"an input of {format_size(size)}, as the file takes any"
        guesses += (Assumption("size", text, "--set size=HEIGHTxWIDTH"),)
    if selection.settings.rule == "none":
        log.info("The model takes its best boxes without NMS, and so does the export; --iou adds NMS")
    model = Model(
        network=network,
        decoder=decoder,
        classes=columns.classes,
        preprocess=overrides.take_preprocess(preprocess),
        nms=selection.settings,
        size=size,
        stride=math.gcd(*size, 32),
        assumptions=guesses,
        fixed_size=reason,
        graph=with_heads(body, picks, decoder.head_names),
        reference="onnx_outputs",
    )
    return limited(model, selection.per_class)


def _one_image(sample: Mapping[str, np.ndarray], batch: int) -> dict[str, Tensor]:
    """The float tensors alone, without the further images of the file's batch."""
    floats = {name: values for name, values in sample.items() if getattr(values, "dtype", None) == np.float32}
    return {
        name: torch.tensor(values[:1] if values.shape[:1] == (batch,) else values) for name, values in floats.items()
    }


def _ends_in_linear_layers(foreign: ForeignGraph) -> bool:
    return all(node.op != "Conv" for node in foreign.regions.last_layers())


def _has_queries(foreign: ForeignGraph, table: _Table) -> bool:
    return _ends_in_linear_layers(foreign) and table.rows <= _MOST_QUERIES


def _guess_input(
    foreign: ForeignGraph, size: Size, is_stretched: bool = False
) -> tuple[Preprocess, tuple[Assumption, ...]]:
    """DETRs stretch the image. Those on a vision transformer, DETR itself and Paddle's detectors normalise it too."""
    first = next(node for node in foreign.graph.nodes if node.op == "Conv")
    further, has_queries = " ".join(foreign.file.inputs[1:]), _ends_in_linear_layers(foreign)
    is_normalised = (
        min(first.attrs.get("strides", [1])) >= _SMALLEST_PATCH
        or "mask" in further
        or ("scale" in further and not has_queries)
        or (has_queries and not any(node.op == "GridSample" for node in foreign.graph.nodes))
    )
    usual = Preprocess(placement="stretch" if is_stretched or has_queries or further else "center")
    if has_queries and foreign.file.recorded("author") != "Ultralytics" and "scale" not in further:
        usual = replace(usual, interpolation="antialiased")  # their repositories resize with Pillow
    if is_normalised and foreign.channels == 3:
        usual = replace(usual, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    stem = foreign.body([first.outputs[0].name])
    return infer_input(stem, size, usual, foreign.channels == 1, foreign.takes_bytes, "as is usual for such a model")


def _tables(foreign: ForeignGraph, sample: Maps) -> Iterator[_Table]:
    """The file's outputs or, where it selects, each set of tensors from which it does so. Boxes come first."""
    outputs = foreign.output_names
    if not foreign.regions.selected:
        if set(outputs) <= sample.keys():
            for rows in sorted({n for n in sample[outputs[0]].shape if n > 1}, reverse=True):
                widths = _widths({name: sample[name] for name in outputs}, rows)
                firsts = [name for name, width in widths.items() if width == 4] or outputs[:1]
                for first in firsts if len(widths) == len(outputs) else ():
                    yield _Table([first, *(name for name in outputs if name != first)], rows)
        return
    batched = {name: tensor for name, tensor in sample.items() if tensor.ndim and 1 in (len(tensor), foreign.batch)}
    shapes = [[n for n in tensor.shape if n > 1] for tensor in batched.values()]
    for rows in dict.fromkeys(max(shape) for shape in shapes if len(shape) == 2):
        widths = _widths(batched, rows)
        boxes, single, others = (
            [name for name, width in widths.items() if fits(width)][: _MOST_VIEWS * 2]
            for fits in (lambda n: n == 4, lambda n: n == 1, lambda n: n > 1)
        )
        sets = chain(product(boxes, others + single), zip(others), product(boxes, single, others))
        for names in sets:
            if foreign.regions.is_cut(names):
                yield _Table(names, rows)


def _widths(tensors: Maps, rows: int) -> dict[str, int]:
    tables = {name: by_cell(tensor, rows) for name, tensor in tensors.items()}
    return {name: table.shape[2] for name, table in tables.items() if table is not None and len(table) == 1}


def _read_columns(
    foreign: ForeignGraph, table: _Table, samples: Sequence[Maps], size: Size, overrides: Overrides
) -> Columns:
    tables = torch.cat([table.join([sample[name] for name in table.names]) for sample in samples])
    count, has_queries = tables.shape[2], _has_queries(foreign, table)
    if count < 5:
        raise UnreadableError("its outputs do not hold both boxes and scores")
    starts = [0, count - 4] if len(table.names) == 1 and not has_queries else [0]
    # Every DETR predicts centres and sizes, which take a subtraction to become corners.
    decode = set(foreign.regions.decoded())
    differences = (node for node in foreign.graph.nodes if node.op == "Sub" and node.outputs[0].name in decode)
    subtracts = any({tensor.name for tensor in node.inputs} <= decode for node in differences)
    start, layout = judging.find_boxes(tables, starts, size, has_queries, subtracts or not has_queries)
    keypoints = judging.find_keypoints(tables[0], start, layout)
    scoring = tuple(sorted(set(range(count)).difference(range(start, start + 4), *keypoints)))
    values = tables[..., scoring].flatten(0, 1)
    are_logits = not judging.are_probabilities(values)
    if not scoring or (are_logits and not (has_queries and len(table.names) == 2)):
        raise UnreadableError("beside each box it gives values that are neither scores from 0 to 1 nor keypoints")
    widths = [_channels(node) for node in foreign.regions.last_layers()]
    named = len(foreign.file.recorded("names") or ())
    rule = overrides.take("scores") or judging.guess_rule(values, widths, named, count)
    if rule != "class" and len(scoring) == 1:
        raise InputError(f"--set scores={rule} needs two scores for each box, and the file gives one")
    return Columns(start, layout, scoring, rule, are_logits, keypoints)


def _channels(layer: gs.Node) -> int:
    shape = layer.inputs[1].shape or [0]
    return shape[-1] if layer.op == "MatMul" else shape[0]


def _selection(foreign: ForeignGraph, table: _Table, columns: Columns, sample: Maps, size: Size) -> Selection:
    usual = NmsSettings()
    if _has_queries(foreign, table):
        # Ultralytics' RT-DETR, which gives one table, keeps each query's best class, and so does a softmax.
        usual = replace(NMS_FREE, multi_label=columns.rule == "class" and len(table.names) > 1)
    if not foreign.regions.selected:
        return Selection(usual)
    tail, shape = foreign.tail(table.names, size), table.join([sample[name] for name in table.names]).shape[1:]

    def plant(count: int, overlapping: bool, seed: int, gain: float) -> Maps:
        return table.split(columns.planted(shape, size, count, overlapping, seed, gain), sample)

    def decode(maps: Maps) -> Candidates:
        return dict(zip(candidate_names(columns.fields), columns.read(table.join(list(maps.values()))), strict=True))

    for seed in range(SEEDS):
        if selection := find_selection(tail, decode, *run_trials(tail, plant, seed), usual, fields=columns.fields):
            return selection
    raise UnreadableError(UNKNOWN_SELECTION)


def _decoder(
    foreign: ForeignGraph, table: _Table, columns: Columns, sample: Maps, size: Size
) -> tuple[Decoder, Sequence[str]]:
    """A decoder and the names of its heads. These lie as early as they can, since only a decoder stays in FP32."""
    expected = columns.read(table.join([sample[name] for name in table.names]))
    if _has_queries(foreign, table) and not columns.fields:
        queries = {name: tensor for name, tensor in sample.items() if tensor.shape[:-1] == (1, table.rows)}
        fractions = BoxLayout("center", False, (size[1], size[0])).write(expected[0])
        boxes = [name for name, t in queries.items() if t.shape == fractions.shape and t.allclose(fractions, atol=1e-5)]
        for decoder, name in product((QueryDecoder("sigmoid"), QueryDecoder("softmax")), queries):
            scores = decoder.decode_all([fractions, queries[name]], size)["scores"]
            if boxes and scores.shape == expected[1].shape and scores.allclose(expected[1], atol=1e-5):
                return decoder, [boxes[0], name]
    heads = foreign.regions.frontier(table.names)
    if all(name in sample and sample[name].shape[:1] == (1,) for name in heads):
        try:
            function = foreign.tail(heads, size, table.names).as_function(table.names)
            own = FunctionDecoder(lambda *x: columns.read(table.join(function(*x))), len(heads), columns.fields)
            if _are_same(own.decode_all([sample[name] for name in heads], size), expected):
                return own, heads
        except (UnreadableError, TypeError, ValueError, RuntimeError, LookupError) as error:
            log.debug("The file's decode stays in its network: %s", error)
    if any(len(sample[name]) != 1 for name in table.names):
        raise UnreadableError("its outputs have no batch axis")
    return FunctionDecoder(lambda *x: columns.read(table.join(x)), len(table.names), columns.fields), table.names


def _are_same(found: Candidates, expected: Sequence[Tensor]) -> bool:
    """In any order of the rows, since rounding may reorder a top-k inside the network."""
    return all(
        a.shape == b.shape and a.sort(1).values.allclose(b.sort(1).values, 1e-3, 1e-3 if name == "scores" else 0.05)
        for (name, a), b in zip(found.items(), expected, strict=True)
    )
