"""The tensor in which an ONNX file departs from a fresh FP32 export of its checkpoint."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME
from detbake.export.checks.probe import with_outputs
from detbake.export.checks.selections import network_selections
from detbake.export.checks.stages import HEAD_TOLERANCE, rms, spread_of
from detbake.export.passes.masks import masked_tensors
from detbake.export.pipeline import float_graph
from detbake.export.precision.int8.epilogues import GAINED
from detbake.graph.batching import without_loop
from detbake.graph.session import cpu_session
from detbake.images.letterbox import as_input, fit
from detbake.images.reading import read_image
from detbake.models.model import Model

_TENSORS_AT_ONCE = 100
"""Keeps a large model's activations within memory."""


def first_diverging_layer(exported: onnx.ModelProto, model: Model, metadata: Metadata, image: Path) -> str:
    """In words, where the network departs from a fresh FP32 export on `image`."""
    exported, metadata = without_loop(exported, metadata)
    reference = float_graph(model, replace(metadata, precision="fp32", preprocess=model.preprocess))
    shared = {name for node in reference.graph.node for name in node.output}
    shared -= masked_tensors(gs.import_onnx(reference))  # how far below zero a masked logit lies means nothing
    # Past the network, the least change in a score reorders the cells, and tensors can no longer be compared.
    scopes = ("input/", "network/")
    makers = {name: node for node in exported.graph.node if node.name.startswith(scopes) for name in node.output}
    names = [name for name in makers if name.removesuffix(GAINED) in shared]
    selections = set(network_selections(exported))  # queries are reordered likewise
    names = list(itertools.takewhile(lambda name: not selections.intersection(makers[name].output), names))
    canvas = fit(read_image(image), replace(metadata, preprocess=model.preprocess))[0][None]
    feed = {INPUT_NAME: as_input(canvas.repeat(metadata.batch or 1, axis=0), metadata)}
    limit, errors = HEAD_TOLERANCE[metadata.precision], {}
    for name, error in _errors(reference, exported, names, feed):
        errors[name] = error
        if error > limit:
            # INT8 allows so much that an error passes the limit only some layers after the one that made it.
            source = _steepest_rise(exported, errors)
            place = f"{source}, from the {makers[source].op_type} node {makers[source].name}"
            later = "" if source == name else f", which grows to {error:.2g} in {name}"
            allowed = f"{metadata.precision} allows {limit:g}"
            return f"{place}, is off by {errors[source]:.2g} of its spread{later}, and {allowed}"
    most, where = max(((error, name) for name, error in errors.items()), default=(0, "none"))
    return f"none of {len(names)} tensors diverges; the most is {most:.2g} of its spread, in {where}"


def _errors(
    reference: onnx.ModelProto, exported: onnx.ModelProto, names: Sequence[str], feed: Mapping[str, np.ndarray]
) -> Iterator[tuple[str, float]]:
    """Each of the `exported` model's float tensors among `names`, with its error as a share of its spread."""
    for start in range(0, len(names), _TENSORS_AT_ONCE):
        chosen = names[start : start + _TENSORS_AT_ONCE]
        plain = [name.removesuffix(GAINED) for name in chosen]
        sides = with_outputs(reference, plain), with_outputs(exported, chosen)
        runners = [OnnxrtRunner(partial(cpu_session, side)) for side in sides]
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
            (expected,), (got,) = Comparator.run(runners, data_loader=[feed]).values()
        for name, original in zip(chosen, plain, strict=True):
            if expected[original].dtype.kind == "f":
                error = _error(expected[original], got[name], has_gains=name != original)
                yield name, np.inf if np.isnan(error) else error


def _steepest_rise(exported: onnx.ModelProto, errors: Mapping[str, float]) -> str:
    """Of the tensors in `errors`, the one whose error most exceeds that of the tensors it is computed from."""
    carried: dict[str, float] = {}
    rises: dict[str, float] = {}
    for node in exported.graph.node:
        before = max((carried.get(name, 0) for name in node.input), default=0)
        carried |= {name: errors.get(name, before) for name in node.output}
        rises |= {name: errors[name] - before for name in node.output if name in errors}
    return max(rises, key=rises.__getitem__)


def _error(expected: np.ndarray, got: np.ndarray, has_gains: bool) -> float:
    if got.shape != expected.shape:
        return np.inf
    if has_gains:  # the graph does not keep them, so each channel is brought to the reference's size
        wanted, given = (np.square(side, dtype=float).sum((2, 3), keepdims=True) for side in (expected, got))
        got = got * np.sqrt(wanted / np.maximum(given, 1e-30))
    return rms(got - expected) / spread_of(expected)
