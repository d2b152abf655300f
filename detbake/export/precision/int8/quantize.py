"""From an FP32 network and images to an INT8 network that is shown to be good, or to an error."""

import logging
from collections.abc import Collection
from dataclasses import replace

import onnx_graphsurgeon as gs

from detbake.core.errors import CheckError, InputError
from detbake.core.metadata import Quantization
from detbake.core.settings import Int8Budget
from detbake.evaluation.metrics.fidelity import deployed_threshold, measure_fidelity, shortfalls
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.export.precision.int8.calibration import Calibration, Scheme, calibrate
from detbake.export.precision.int8.fallback import choose_float_layers
from detbake.export.precision.int8.judge import Network, confidence_shift, shift_heads
from detbake.export.precision.int8.layout import count_boundaries, scale_groups
from detbake.models.heads.decoder import Decoder

log = logging.getLogger(__name__)

_FEWEST_IMAGES = 8
_IMAGES_FOR_LEVEL = 48


def quantize(
    scheme: Scheme, decoder: Decoder, images: CalibrationImages, budget: Int8Budget
) -> tuple[gs.Graph, Quantization]:
    """Calibrate on most of the images, and keep more layers in float until the others pass the gates.

    Returns:
        The INT8 network, and the report for its metadata.

    Raises:
        InputError: There are too few images, or the model finds nothing in them.
        CheckError: No try within the budget passes the gates.
    """
    network, metadata = scheme.network, images.metadata
    min_agreement = budget.min_agreement
    fitting, held_out = images.split(_FEWEST_IMAGES if min_agreement else 3)
    conf, reference = metadata.nms.conf, Network(network, decoder, metadata)
    expected = reference.detect(held_out, "Detecting in FP32")
    if min_agreement and not any(len(found.above(deployed_threshold(conf))) for found in expected):
        raise InputError(
            f"the model finds nothing that scores {deployed_threshold(conf):g} in the {len(held_out)} calibration "
            "images held out to judge INT8; calibrate on images that show what it detects"
        )
    calibration = calibrate(scheme, decoder, fitting)
    layers, shares = calibration.layers, calibration.shares
    given = scheme.in_float(calibration) if budget.min_int8 is None else set()

    failures: list[tuple[float, Quantization, list[str]]] = []
    for float_share in calibration.float_shares(budget):
        allowed = float_share + sum(shares[name] for name in given)
        in_float = choose_float_layers(layers, calibration.harms, shares, allowed, not failures, given)
        graph = scheme.rewrite(calibration, {*in_float, *scheme.elsewhere})
        shift = confidence_shift(reference, Network(graph, decoder, metadata), fitting.at_most(_IMAGES_FOR_LEVEL))
        shift_heads(graph, decoder.score_heads, shift)
        fidelity = measure_fidelity(
            expected, Network(graph, decoder, metadata).detect(held_out, "Detecting in INT8"), conf
        )
        report = replace(_report(network, calibration, in_float, len(fitting)), fidelity=fidelity)
        if not min_agreement or fidelity is None or not (faults := shortfalls(fidelity, min_agreement)):
            return graph, report
        log.info("INT8 at %s: %s", report.describe(), " and ".join(faults))
        failures.append((fidelity.agreement, report, faults))
    _, report, faults = max(failures, key=lambda failure: failure[0])
    costliest = [name for name in report.sensitivity if name not in report.float_layers][:5]
    raise CheckError(
        f"INT8 is not accurate enough: {' and '.join(faults)}. The best try had {report.describe()}. Its costliest "
        f"INT8 layers were {', '.join(costliest)}. Use more images, a higher precision, or a lower --min-agreement"
    )


def _report(network: gs.Graph, calibration: Calibration, in_float: Collection[str], images: int) -> Quantization:
    harms, layers = calibration.harms, calibration.layers
    ranked, total = sorted(harms, key=lambda name: -harms[name]), sum(harms.values()) or 1
    used = {node.inputs[index].name for layer in layers if layer.name not in in_float for node, index in layer.reads}
    groups = [[calibration.scalings[name] for name in group] for group in scale_groups(network, used)]
    extra_scales = sum(len({scaling.step for scaling in group if scaling.gains is None} or {0}) - 1 for group in groups)
    return Quantization(
        photos=images,
        int8_share=round(calibration.int8_share(in_float), 4),
        boundaries=count_boundaries(layers, in_float),
        rescaled_tensors=extra_scales + sum(calibration.scalings[name].gains is not None for name in used),
        float_layers=tuple(name for name in ranked if name in in_float),
        fits_16_bits=any(layer.sums_pairs for layer in layers),
        sensitivity={name: round(harms[name] / total, 5) for name in ranked},
    )
