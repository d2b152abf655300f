"""The first tensor in which an ONNX file departs from a fresh FP32 export of its checkpoint."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from polygraphy.backend.onnxrt import OnnxrtRunner
from polygraphy.comparator import Comparator
from polygraphy.logger import G_LOGGER

from detbake.core.metadata import Metadata
from detbake.core.tensors import INPUT_NAME
from detbake.export.checks.probe import with_outputs
from detbake.export.checks.selections import network_selections
from detbake.export.checks.stages import HEAD_TOLERANCE, rms, spread_of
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
    """In words, the network's first tensor that differs from a fresh FP32 export's on `image`."""
    exported, metadata = without_loop(exported, metadata)
    reference = float_graph(model, replace(metadata, precision="fp32", preprocess=model.preprocess))
    shared = {name for node in reference.graph.node for name in node.output}
    # Past the network, the least change in a score reorders the cells, and tensors can no longer be compared.
    scopes = ("input/", "network/")
    makers = {name: node for node in exported.graph.node if node.name.startswith(scopes) for name in node.output}
    names = [name for name in makers if name.removesuffix(GAINED) in shared]
    selections = set(network_selections(exported))  # queries are reordered likewise
    names = list(itertools.takewhile(lambda name: not selections.intersection(makers[name].output), names))
    canvas = fit(read_image(image), replace(metadata, preprocess=model.preprocess))[0][None]
    feed = {INPUT_NAME: as_input(canvas.repeat(metadata.batch or 1, axis=0), metadata)}
    limit, worst = HEAD_TOLERANCE[metadata.precision], (0.0, "none")
    for start in range(0, len(names), _TENSORS_AT_ONCE):
        chosen = names[start : start + _TENSORS_AT_ONCE]
        plain = [name.removesuffix(GAINED) for name in chosen]
        sides = with_outputs(reference, plain), with_outputs(exported, chosen)
        runners = [OnnxrtRunner(partial(cpu_session, side)) for side in sides]
        with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
            (expected,), (got,) = Comparator.run(runners, data_loader=[feed]).values()
        for name, original in zip(chosen, plain, strict=True):
            if expected[original].dtype.kind != "f":
                continue
            error = _error(expected[original], got[name], has_gains=name != original)
            if not error <= limit:
                place = f"{name}, from the {makers[name].op_type} node {makers[name].name}"
                return f"{place}, is off by {error:.2g} of its spread, and {metadata.precision} allows {limit:g}"
            worst = max(worst, (error, name))
    return f"none of {len(names)} tensors diverges; the most is {worst[0]:.2g} of its spread, in {worst[1]}"


def _error(expected: np.ndarray, got: np.ndarray, has_gains: bool) -> float:
    if got.shape != expected.shape:
        return np.inf
    if has_gains:  # the graph does not keep them, so each channel is brought to the reference's size
        wanted, given = (np.square(side, dtype=float).sum((2, 3), keepdims=True) for side in (expected, got))
        got = got * np.sqrt(wanted / np.maximum(given, 1e-30))
    return rms(got - expected) / spread_of(expected)
