"""The keypoints of YOLOv5's and v7's forks, which keep upstream's class names and lay out their values in two ways."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.models.families.yolo.network import output_conv
from detbake.models.formats.saved import SavedModule
from detbake.models.heads.field_codings import Keypoints
from detbake.models.layers.blocks import Wired
from detbake.models.layers.yolo_blocks import rebuild
from detbake.models.overrides import Overrides
from detbake.models.own_code import CUSTOM_ADVICE

_FACE_LAYERS = {"StemBlock", "ShuffleV2Block", "BlazeBlock", "DoubleBlazeBlock"}


@dataclass(frozen=True)
class Landmarks:
    """How a head's keypoints are coded, and where they lie among each anchor's values."""

    coding: Keypoints
    before_classes: bool
    assumptions: tuple[Assumption, ...] = ()


def find_landmarks(saved: SavedModule, head: SavedModule, extra: int, overrides: Overrides) -> Landmarks:
    """The layout of a head that has `extra` values besides each anchor's box, objectness and classes.

    Raises:
        InputError: The file does not tell what they are, and neither does `--set landmarks`.
    """
    if "m_kpt" in head.children() and extra == 3 * head.get("nkpt", 0):  # YOLO-Pose, YOLOv7-pose and YOLOv7-face
        return Landmarks(Keypoints(extra // 3, offset=-0.5), before_classes=False)
    was_trained_on_them = "landmark" in (saved.get("hyp") or {})
    is_face_fork = was_trained_on_them or any(layer.kind in _FACE_LAYERS for layer in saved.walk())
    if extra % 2 or not (is_face_fork or "landmarks" in overrides):
        flag = "If they are YOLOv5-face's x, y pairs, add --set landmarks=before_classes or after_classes. Otherwise "
        raise InputError(
            f"layer {head} predicts {extra} more values for each box than a detector does, and the file does not tell "
            f"whether they are landmarks, angles or something else. {'Please ' if extra % 2 else flag}{CUSTOM_ADVICE}"
        )
    guess = Assumption(
        "landmarks",
        f"{extra // 2} landmarks between the objectness and the classes, measured in anchors, as in YOLOv5-face",
        "--set landmarks=after_classes",
    )
    coding = Keypoints(extra // 2, confidence=False, gain=1.0, unit="anchor")
    return Landmarks(coding, overrides.take("landmarks", "before_classes") == "before_classes", (guess,))


@torch.no_grad()
def join_keypoint_branch(conv: nn.Conv2d, branch: SavedModule, channels: int) -> tuple[nn.Module, nn.Conv2d]:
    """A trunk and one convolution after it that give `conv`'s outputs and then the `channels` of `branch`.

    These heads join the two first and group the channels by anchor afterwards, so either may hold any kind of value.
    """
    *steps, last = branch.children().values() if branch.kind == "Sequential" else [branch]
    other = output_conv(last, channels)
    if conv.kernel_size != (1, 1) or other.kernel_size != (1, 1):
        raise InputError(f"layer {last} and the head's other convolutions should be 1x1; {CUSTOM_ADVICE}")
    assert conv.bias is not None and other.bias is not None
    matrices = [conv.weight.flatten(1), other.weight.flatten(1)]
    weight = torch.block_diag(*matrices) if steps else torch.cat(matrices)
    joined = nn.Conv2d(weight.shape[1], weight.shape[0], 1)
    joined.weight, joined.bias = nn.Parameter(weight[..., None, None]), nn.Parameter(torch.cat([conv.bias, other.bias]))
    trunk = Wired(_beside_input, steps=nn.Sequential(*map(rebuild, steps))) if steps else nn.Identity()
    return trunk, joined


def _beside_input(block: Wired, x: Tensor) -> Tensor:
    return torch.cat([x, block.get_submodule("steps")(x)], 1)
