"""Lowering a network graph to the precision that was asked for."""

import itertools
import logging
from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.errors import CheckError
from detbake.core.metadata import Metadata, Quantization
from detbake.core.settings import Int8Budget
from detbake.core.tensors import PIXELS
from detbake.export.checks.selections import with_selections
from detbake.export.checks.stages import check_heads, probe_images
from detbake.export.passes import rewrite
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.export.precision.half import HalfPlan, plan_half, run_rounded, to_half, value_nodes
from detbake.export.precision.int8.linear import gemm_as_matmul
from detbake.export.precision.int8.quantize import quantize
from detbake.export.precision.sensitive import PRODUCTS
from detbake.export.precision.sharing import yielding_threads
from detbake.export.targets import target_named
from detbake.graph.artifact import to_onnx
from detbake.graph.session import cpu_session
from detbake.images.letterbox import normalise
from detbake.models.model import Model

log = logging.getLogger(__name__)

_IMAGES_FOR_RANGES = 32


def lower_precision(
    network: gs.Graph, model: Model, metadata: Metadata, images: CalibrationImages | None, budget: Int8Budget
) -> tuple[gs.Graph, Quantization | None]:
    """The FP32 `network` in the precision of `metadata` and, for INT8, the report of its calibration.

    Raises:
        CheckError: The network does not follow `model`, or is not accurate enough in that precision.
    """
    if metadata.precision == "fp32":
        return network, None
    with yielding_threads():
        return _lowered(network, model, metadata, images, budget)


def _lowered(
    network: gs.Graph, model: Model, metadata: Metadata, images: CalibrationImages | None, budget: Int8Budget
) -> tuple[gs.Graph, Quantization | None]:
    target = target_named(metadata.target)
    probe, rule = probe_images(metadata.size, 1), target.network_input(metadata)
    pixels = normalise(probe, metadata.preprocess)
    # Checked now, while the tolerance is tight: later, a tracing fault could hide in the rounding.
    session = cpu_session(to_onnx(with_selections(network)).SerializeToString())
    count, outputs = len(network.outputs), session.run(None, {PIXELS: normalise(probe, rule)})
    del session
    check_heads(outputs[:count], model, pixels, "fp32", outputs[count:])
    if metadata.precision == "int8":
        network = rewrite(network.copy(), [gemm_as_matmul])

    def checked_half_plan() -> HalfPlan:
        half = measured_half_plan(network, metadata, images)
        rounded = run_rounded(with_selections(network), half.keep_float32, pixels)
        check_heads(rounded[:count], model, pixels, "fp16", rounded[count:])
        return half

    if metadata.precision == "fp16":
        return to_half(network, checked_half_plan()), None
    assert images is not None
    scheme = target.int8_scheme(network, model, metadata, checked_half_plan)
    return quantize(scheme, model.decoder, replace(images, metadata=replace(metadata, preprocess=rule)), budget)


def measured_half_plan(network: gs.Graph, metadata: Metadata, images: CalibrationImages | None) -> HalfPlan:
    """What must stay in FP32, as measured on generated images and on any real ones."""
    scenes = probe_images(metadata.size, 4)[:, None]
    # Full contrast at a fine and a coarse grain drives most filters harder than an image does.
    noise = np.random.default_rng(0).integers(0, 2, scenes.shape[1:], np.uint8) * 255
    blocks = noise[:, ::8, ::8].repeat(8, axis=1).repeat(8, axis=2)[:, : metadata.size[0], : metadata.size[1]]
    generated = (normalise(image, metadata.preprocess) for image in (*scenes, noise, blocks))
    real = images.at_most(_IMAGES_FOR_RANGES).inputs("Looking for overflow") if images else ()
    plan = plan_half(network, itertools.chain(generated, real))
    fragile = plan.fragile
    products = [node.name for node in value_nodes(network) if node.op in PRODUCTS]
    if fragile.issuperset(products):
        raise CheckError("every convolution of this network leaves FP16's range; export in fp32")
    if fragile:
        names = [node.name for node in network.nodes if node.name in fragile]
        log.warning(
            "%d nodes would leave FP16's range and stay in FP32, from %s to %s", len(names), names[0], names[-1]
        )
    return plan
