"""What a file is exported for. A target owns its opset, passes, default NMS and INT8 scheme."""

from detbake.core.settings import TargetName, require_choice
from detbake.export.targets.base import Target
from detbake.export.targets.cpu import CpuTarget
from detbake.export.targets.tensorrt import TensorRtTarget

__all__ = ["TARGETS", "Target", "target_named"]

TARGETS: dict[TargetName, Target] = {"tensorrt": TensorRtTarget(), "cpu": CpuTarget()}


def target_named(name: TargetName) -> Target:
    """The target that `--target` or the metadata names.

    Raises:
        InputError: There is no such target.
    """
    require_choice("target", name, TargetName)
    return TARGETS[name]
