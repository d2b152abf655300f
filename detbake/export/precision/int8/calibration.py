"""Fitting every layer's INT8 form. Which layers then use theirs is decided afterwards."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import onnx_graphsurgeon as gs
from torch import Tensor

from detbake.core.progress import track
from detbake.core.settings import Int8Budget
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.export.precision.int8.errors import LayerErrors
from detbake.export.precision.int8.influence import observe
from detbake.export.precision.int8.layout import Layer
from detbake.export.precision.int8.rounding import RoundedWeights, round_weights
from detbake.export.precision.int8.scales import Scaling
from detbake.export.precision.int8.statistics import Statistics
from detbake.export.precision.int8.work import count_multiply_adds
from detbake.export.precision.simulator import Simulator
from detbake.models.heads.decoder import Decoder

log = logging.getLogger(__name__)

_IMAGES_FOR_ERRORS = 64
"""Means settle much sooner than ranges do."""


@dataclass(frozen=True)
class Calibration:
    """Every layer's INT8 form, with what it costs and what it saves."""

    layers: list[Layer]
    scalings: Mapping[str, Scaling]
    """By tensor. The rest are by layer."""
    weights: Mapping[str, RoundedWeights]
    mean_errors: dict[str, Tensor]
    harms: dict[str, float]
    shares: dict[str, float]
    """Of the multiply-adds of `layers`."""
    sizes: dict[str, float]
    """Each output's values, over those multiply-adds."""
    coverage: float
    """The share of `layers` in all of the network's multiply-adds. The rest, such as attention's, stay in float."""

    def int8_share(self, in_float: Collection[str]) -> float:
        """Of all multiply-adds, if the layers `in_float` are left out."""
        return self.coverage * (1 - sum(self.shares[name] for name in in_float))

    def float_shares(self, budget: Int8Budget) -> tuple[float, ...]:
        """The shares of `layers` that may stay in float, to be tried in turn."""
        if budget.min_int8 is None:
            # A little attention is counted against the first budget. A transformer has too much for that.
            first, *later = budget.float_shares
            return (1 - (1 - first) / self.coverage if self.coverage > 1 - first / 2 else first, *later)
        if budget.min_int8 > 100 * self.coverage + 1e-9:
            log.warning(
                "Only %.1f%% of this network's multiply-adds can be INT8, not %g%%; all of those will be",
                *(100 * self.coverage, budget.min_int8),
            )
        return (max(0, 1 - budget.min_int8 / 100 / self.coverage),)


class Scheme(Protocol):
    """How one runtime wants its INT8."""

    @property
    def network(self) -> gs.Graph:
        """The FP32 graph."""

    @property
    def elsewhere(self) -> Collection[str]:
        """Convolutions that stay in float, and count toward no share."""

    def statistics(self) -> Statistics:
        """An empty collector of what its scales are chosen from."""

    def layers(self) -> list[Layer]:
        """Those that it can quantize."""

    def in_float(self, calibration: Calibration) -> set[str]:
        """Layers that gain nothing from INT8. By default they stay in float without spending the budget."""

    def scalings(self, layers: Sequence[Layer], statistics: Statistics) -> dict[str, Scaling]:
        """The scale of each tensor that `layers` read, by name."""

    def rewrite(self, calibration: Calibration, in_float: Collection[str]) -> gs.Graph:
        """A copy of the network, with every layer but those `in_float` in INT8."""


def calibrate(scheme: Scheme, decoder: Decoder, images: CalibrationImages) -> Calibration:
    """Fit scales, weights and biases to `images`, and measure how much each layer harms the detections."""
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
    work = count_multiply_adds(simulator, next(images.at_most(1).inputs("Counting multiply-adds")))
    return Calibration(
        counted,
        final.scalings,
        final.weights,
        mean_errors={layer.name: final.mean_error(layer) for layer in counted},
        harms={layer.name: (draft.harm(layer) + final.harm(layer)) / 2 for layer in counted},
        shares=shares,
        sizes={layer.name: shares[layer.name] / math.prod(layer.as_conv.inputs[1].shape[1:]) for layer in counted},
        coverage=sum(work[name] for name in shares) / sum(work[name] for name in work if name not in scheme.elsewhere),
    )
