"""What the export asks of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace

import onnx
import onnx_graphsurgeon as gs

from detbake.core.metadata import Metadata
from detbake.core.settings import NmsChoice, NmsForm, Precision, Preprocess
from detbake.export.passes import Pass
from detbake.export.passes.branches import merge_branches
from detbake.export.passes.copies import split_weights
from detbake.export.passes.padding import make_padding_explicit
from detbake.export.passes.stem import fold_focus
from detbake.export.precision.half import HalfPlan
from detbake.export.precision.int8.calibration import Scheme
from detbake.graph.artifact import OPSET
from detbake.graph.builder import Builder
from detbake.models.model import Model


class Target(ABC):
    """How a file is made for one runtime. What that means for running the file is in `core.targets`."""

    nms_form: NmsForm
    """The default for greedy suppression by IoU."""
    pads_minimally = False
    """Whether an image is padded only to a multiple of the stride."""
    loops_over_batch = False
    """Whether the graph is made for one image, and repeated for a batch."""

    def check_request(self, precision: Precision, nms: NmsChoice) -> None:
        """Raise InputError for options that this target cannot serve."""
        return

    def opset(self, precision: Precision) -> int:
        """The ONNX opset of the file."""
        return OPSET

    def passes(self, metadata: Metadata) -> list[Pass]:
        """The rewrites of the float network, in order."""
        return [make_padding_explicit, merge_branches, fold_focus, split_weights]

    def final_passes(self) -> list[Pass]:
        """The rewrites of the whole graph, after precision and decode and before NMS."""
        return []

    def takes_raw_pixels(self, metadata: Metadata) -> bool:
        """Whether normalisation is folded into the network, which then takes RGB from 0 to 255."""
        return False

    def network_input(self, metadata: Metadata) -> Preprocess:
        """The rule by which the network's `pixels` must be made."""
        raw = Preprocess(divisor=1.0)
        fields = {name: getattr(raw, name) for name in ("color", "divisor", "mean", "std")}
        return replace(metadata.preprocess, **fields) if self.takes_raw_pixels(metadata) else metadata.preprocess

    def selects_by_score(self, model: Model, metadata: Metadata) -> bool:
        """Whether the graph takes the cells that reach the threshold, in place of a fixed number of the best."""
        return False

    @abstractmethod
    def to_planes(self, b: Builder, images: gs.Tensor) -> gs.Tensor:
        """float32 [B, 3, H, W] from uint8 [B, H, W, 3]."""

    @abstractmethod
    def int8_scheme(
        self, network: gs.Graph, model: Model, metadata: Metadata, plan_half: Callable[[], HalfPlan]
    ) -> Scheme:
        """Where INT8's scales go. `plan_half` measures the network, for a scheme whose other layers are FP16."""

    def check_graph(self, exported: onnx.ModelProto, model: Model, metadata: Metadata) -> None:
        """Raise CheckError if the finished graph breaks a rule of the runtime."""
        return
