"""The default target: a file that TensorRT builds and onnxruntime runs."""

from collections.abc import Callable

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.settings import Precision
from detbake.export.passes import Pass
from detbake.export.passes.fusing import join_pools_at_once, keep_small_convolutions, standardise_attention
from detbake.export.passes.masks import narrow_masks
from detbake.export.passes.siblings import merge_heads, merge_siblings
from detbake.export.precision.half import HalfPlan
from detbake.export.precision.int8.calibration import Scheme
from detbake.export.precision.int8.rules import check_quantization
from detbake.export.precision.int8.symmetric import TensorRtScheme
from detbake.export.targets.base import Target
from detbake.graph.artifact import OPSET
from detbake.graph.builder import Builder
from detbake.models.model import Model


class TensorRtTarget(Target):
    """Normalisation stays a step of its own: TensorRT fuses it, and FP16 would lose weights divided by 255."""

    nms_form = "plugin"

    def opset(self, precision: Precision) -> int:
        """The lowest that has all that the precision needs."""
        # Q/DQ on FP16 needs 19. The others stay on 18, as onnxruntime's CUDA provider has lacked kernels for 19.
        return 19 if precision == "int8" else OPSET

    def passes(self, metadata: Metadata) -> list[Pass]:
        """FP32 is left plain: onnxruntime runs it on CPUs too, and on a GPU arithmetic bounds it, not launches."""
        passes = super().passes(metadata)
        if metadata.precision == "fp32":
            return passes
        if metadata.precision == "fp16":  # in INT8, merged layers would have to share their scales and their precision
            passes += [merge_heads, merge_siblings, keep_small_convolutions] if metadata.batch == 1 else [merge_heads]
        return [*passes, narrow_masks, standardise_attention, join_pools_at_once]

    def to_planes(self, b: Builder, images: gs.Tensor) -> gs.Tensor:
        """A cast, and then a transpose."""
        # TensorRT accepts no other operator on uint8, so the cast comes first.
        return b.op("Transpose", b.cast(images, np.float32), perm=[0, 3, 1, 2])

    def int8_scheme(
        self, network: gs.Graph, model: Model, metadata: Metadata, plan_half: Callable[[], HalfPlan]
    ) -> Scheme:
        """Symmetric Q/DQ in an FP16 network."""
        return TensorRtScheme(network, plan_half(), metadata.preprocess)

    def check_graph(self, exported: onnx.ModelProto, model: Model, metadata: Metadata) -> None:
        """Hold INT8 to TensorRT's rules."""
        if metadata.precision == "int8":
            check_quantization(gs.import_onnx(exported), model.decoder.head_names)
