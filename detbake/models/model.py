"""What every family's loader returns."""

from dataclasses import dataclass

from torch import nn

from detbake.core.spec import NmsSettings, Preprocess, Size
from detbake.models.decode import Decoder

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Model:
    network: nn.Module
    """Takes upstream's float32 [B, 3, H, W] input and returns the maps that `decoder.head_names` lists."""
    decoder: Decoder
    classes: int
    preprocess: Preprocess
    nms: NmsSettings
    """The IoU threshold and labels per box of the family's own predictor."""
    size: Size
    """The input size to use when neither the checkpoint nor the user gives one."""
    stride: int
    """Both sides of the input must be multiples of this."""
    assumptions: tuple[str, ...] = ()
    """What the checkpoint could not tell, for the user to see."""
