"""Fitting every layer's INT8 form. Which layers then use theirs is decided afterwards."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_graphsurgeon as gs
from torch import Tensor

from detbake.core.progress import track
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.export.precision.int8.errors import LayerErrors
from detbake.export.precision.int8.influence import observe
from detbake.export.precision.int8.layout import Layer
from detbake.export.precision.int8.rounding import RoundedWeights, round_weights
from detbake.export.precision.int8.scales import Scaling
from detbake.export.precision.int8.statistics import Statistics
from detbake.export.precision.simulator import Simulator
from detbake.models.heads.decoder import Decoder

_IMAGES_FOR_ERRORS = 64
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
    sizes: dict[str, float]
    """Each output's values, over all multiply-adds."""


class Scheme(Protocol):
    """How one runtime wants its INT8."""

    @property
    def network(self) -> gs.Graph: ...

    @property
    def elsewhere(self) -> Collection[str]:
        """Convolutions that stay in float, and count toward no share."""

    def statistics(self) -> Statistics: ...

    def layers(self) -> list[Layer]: ...

    def in_float(self, calibration: Calibration) -> set[str]:
        """Layers that gain nothing from INT8. By default they stay in float without spending the budget."""

    def scalings(self, layers: Sequence[Layer], statistics: Statistics) -> dict[str, Scaling]: ...

    def rewrite(self, calibration: Calibration, in_float: Collection[str]) -> gs.Graph:
        """A copy of the network, with every layer but those `in_float` in INT8."""


def calibrate(scheme: Scheme, decoder: Decoder, images: CalibrationImages) -> Calibration:
    simulator, layers, statistics = Simulator(scheme.network), scheme.layers(), scheme.statistics()
    counted = [layer for layer in layers if layer.name not in scheme.elsewhere]

    def fit(image_count: int) -> LayerErrors:
        scalings = scheme.scalings(layers, statistics)
        weights = {
            layer.name: round_weights(layer, statistics.moments[layer.name], scalings[layer.conv.inputs[0].name].gains)
            for layer in track(layers, "Rounding weights")
        }
        return LayerErrors(layers, scalings, weights, image_count)

    # A layer whose range does not carry over to new images looks harmless on those that it was fitted to. So a draft
    # is fitted to half of them and tried on the rest, while the rest are being measured.
    first, second = images.halves()
    observe(simulator, layers, decoder, first.inputs("Measuring ranges"), statistics)
    draft = fit(len(second))
    observe(simulator, layers, decoder, second.inputs("Trying ranges"), statistics, draft)
    sample = images.at_most(_IMAGES_FOR_ERRORS)
    final = fit(len(sample))
    observe(simulator, layers, decoder, sample.inputs("Measuring errors"), final)
    total = sum(statistics.multiply_adds[layer.name] for layer in counted)
    shares = {layer.name: statistics.multiply_adds[layer.name] / total for layer in counted}
    return Calibration(
        counted,
        final.scalings,
        final.weights,
        mean_errors={layer.name: final.mean_error(layer) for layer in counted},
        harms={layer.name: (draft.harm(layer) + final.harm(layer)) / 2 for layer in counted},
        shares=shares,
        sizes={layer.name: shares[layer.name] / math.prod(layer.conv.inputs[1].shape[1:]) for layer in counted},
    )
