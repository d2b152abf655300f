"""Fitting every layer's INT8 form. Which layers then use theirs is decided afterwards."""

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_graphsurgeon as gs
from torch import Tensor

from detbake.core.progress import track
from detbake.export.int8.errors import LayerErrors
from detbake.export.int8.influence import observe
from detbake.export.int8.layout import Layer, find_layers
from detbake.export.int8.rounding import RoundedWeights, round_weights
from detbake.export.int8.scales import Scaling, choose_scalings
from detbake.export.int8.statistics import Statistics
from detbake.export.photos import Photos
from detbake.export.simulator import Simulator
from detbake.models.decode import Decoder

_PHOTOS_FOR_ERRORS = 64
"""Means settle much sooner than ranges do."""


@dataclass(frozen=True)
class Calibration:
    layers: list[Layer]
    scalings: Mapping[str, Scaling]
    """By tensor. The rest are by layer."""
    weights: Mapping[str, RoundedWeights]
    mean_errors: dict[str, Tensor]
    harms: dict[str, float]
    shares: dict[str, float]
    """Of all multiply-adds."""


def calibrate(network: gs.Graph, decoder: Decoder, photos: Photos) -> Calibration:
    simulator, layers, statistics = Simulator(network), find_layers(network), Statistics()

    def fit(photo_count: int) -> LayerErrors:
        scalings = choose_scalings(network, layers, statistics)
        weights = {
            layer.name: round_weights(layer, statistics.moments[layer.name], scalings[layer.conv.inputs[0].name].gains)
            for layer in track(layers, "Rounding weights")
        }
        return LayerErrors(layers, scalings, weights, photo_count)

    # A layer whose range does not carry over to new photos looks harmless on those that it was fitted to. So a draft
    # is fitted to half of them and tried on the rest, while the rest are being measured.
    first, second = photos.halves()
    observe(simulator, layers, decoder, first.inputs("Measuring ranges"), statistics)
    draft = fit(len(second))
    observe(simulator, layers, decoder, second.inputs("Trying ranges"), statistics, draft)
    sample = photos.at_most(_PHOTOS_FOR_ERRORS)
    final = fit(len(sample))
    observe(simulator, layers, decoder, sample.inputs("Measuring errors"), final)
    total = sum(statistics.multiply_adds.values())
    return Calibration(
        layers,
        final.scalings,
        final.weights,
        mean_errors={layer.name: final.mean_error(layer) for layer in layers},
        harms={layer.name: (draft.harm(layer) + final.harm(layer)) / 2 for layer in layers},
        shares={layer.name: statistics.multiply_adds[layer.name] / total for layer in layers},
    )
