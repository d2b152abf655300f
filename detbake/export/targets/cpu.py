"""A file that is optimised for onnxruntime on a CPU, and cannot become a TensorRT engine."""

from collections.abc import Callable
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata
from detbake.core.settings import NmsChoice, Precision
from detbake.export.passes import Pass
from detbake.export.passes.copies import convolve_before_upsampling
from detbake.export.passes.mish import vectorise_mish
from detbake.export.passes.shapes import derive_shapes
from detbake.export.passes.sparse import sparse_units
from detbake.export.passes.stem import fold_normalisation
from detbake.export.passes.upsampling import fold_doubling
from detbake.export.precision.half import HalfPlan
from detbake.export.precision.int8.calibration import Scheme
from detbake.export.precision.int8.unsigned import CpuScheme
from detbake.export.targets.base import Target
from detbake.graph.builder import Builder
from detbake.models.heads.grid import GridDecoder
from detbake.models.model import Model


class CpuTarget(Target):
    """Shapes may depend on the data here, so no work is done for padding or for cells that cannot score."""

    nms_form = "onnx"
    pads_minimally = True
    loops_over_batch = True

    def check_request(self, precision: Precision, nms: NmsChoice) -> None:
        """See `Target`."""
        if precision == "fp16":
            raise InputError(
                "--target cpu takes --precision fp32 or int8: onnxruntime has no FP16 convolution for the CPU"
            )
        if nms == "plugin":
            raise InputError("--nms plugin is for TensorRT; with --target cpu, leave it out")

    def passes(self, metadata: Metadata) -> list[Pass]:
        """See `Target`."""
        passes = super().passes(metadata)
        if metadata.precision == "fp32":  # they add a sum before an activation, which would cost INT8 a rounding
            passes += [convolve_before_upsampling, fold_doubling]
        else:
            passes.append(partial(derive_shapes, size=metadata.size, stride=metadata.stride))
        if self.takes_raw_pixels(metadata):
            passes.append(partial(fold_normalisation, rule=metadata.preprocess))
        return passes

    def final_passes(self) -> list[Pass]:
        """See `Target`."""
        return [vectorise_mish]

    def takes_raw_pixels(self, metadata: Metadata) -> bool:
        """See `Target`."""
        return metadata.input == "uint8"

    def selects_by_score(self, model: Model, metadata: Metadata) -> bool:
        """See `Target`."""
        return metadata.nms_form != "none" and isinstance(model.decoder, GridDecoder)

    def to_planes(self, b: Builder, images: gs.Tensor) -> gs.Tensor:
        """See `Target`."""
        return b.cast(b.op("Transpose", images, perm=[0, 3, 1, 2]), np.float32)  # bytes are the cheaper to move

    def int8_scheme(
        self, network: gs.Graph, model: Model, metadata: Metadata, plan_half: Callable[[], HalfPlan]
    ) -> Scheme:
        """See `Target`."""
        units = sparse_units(network, model.grid).values() if self.selects_by_score(model, metadata) else ()
        return CpuScheme(network, {unit.conv.name for unit, _, _ in units})
