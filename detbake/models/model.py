"""What every family's loader returns."""

from dataclasses import dataclass, field

import onnx_graphsurgeon as gs
from torch import nn

from detbake.core.metadata import Assumption, ReferenceKind
from detbake.core.settings import NmsSettings, Preprocess, Size, format_size
from detbake.models.heads.decoder import Decoder
from detbake.models.heads.grid import GridDecoder

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
NMS_FREE = NmsSettings(iou=1.0, multi_label=True, rule="none")
"""A form that has to suppress does so at an IoU of 1, which only equal boxes reach."""


def guessed_size(size: Size) -> Assumption:
    """Loading replaces this guess with the size that the checkpoint records, if it does."""
    return Assumption("size", f"an input of {format_size(size)}, as the file records no training size", "--size")


@dataclass(frozen=True)
class Model:
    """A network, with all that must happen before and after it."""

    network: nn.Module
    """Takes upstream's float32 [B, 3, H, W] input and returns the maps that `decoder.head_names` lists."""
    decoder: Decoder
    classes: int
    preprocess: Preprocess
    nms: NmsSettings
    """Those that the file records, or else the family's. Each holds unless the user gives its option."""
    size: Size
    """The input size to use when neither the checkpoint nor the user gives one."""
    stride: int
    """Both sides of the input must be multiples of this."""
    assumptions: tuple[Assumption, ...] = ()
    """What the checkpoint could not tell. Loading drops those that the user's options settle."""
    fixed_size: str | None = None
    """Why `size` is the only one that it takes, if it is."""
    graph: gs.Graph | None = None
    """The network in ONNX, where it came that way. `network` then only serves as its reference."""
    reference: ReferenceKind = "rebuild"
    """What `network` and `decoder` are, or were shown to equal."""
    channels: int = 3
    """That `network` takes. Loading puts a conversion to grey before a network that takes one."""
    may_freeze_size: bool = False
    """Tracing may build the size into `network`, so its graph takes other sizes only if the user asks for that."""

    @property
    def grid(self) -> GridDecoder:
        """The decoder of a model that is known to be a grid."""
        assert isinstance(self.decoder, GridDecoder)
        return self.decoder


@dataclass(frozen=True)
class LoadedCheckpoint:
    """A model, and where it came from."""

    model: Model
    family: str
    weights: str
    """The entry that the weights came from, such as "ema"."""
    class_names: tuple[str, ...]
    file: str = ""
    sha256: str = ""
    overrides: dict[str, str] = field(default_factory=dict)
    """The `--set` values that it was loaded with."""
