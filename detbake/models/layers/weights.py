"""Strict loading: every tensor is present, of the right shape, finite, and used."""

import copy
import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.models.heads.grid import by_value

_NOT_NEEDED = "num_batches_tracked"
YOLO_PARTS = ((0, 4), (5, None), (4, 5))
"""Where the box, the classes and the objectness lie among each anchor's values in a YOLO head."""


def shape_of(tensors: Mapping[str, Tensor], name: str, rank: int = 4) -> torch.Size:
    """The shape of a tensor that tells the architecture.

    Raises:
        InputError: It is missing, or has another rank.
    """
    if name not in tensors:
        raise InputError(f"tensor {name} is missing")
    if tensors[name].ndim != rank:
        raise InputError(f"tensor {name} has shape {list(tensors[name].shape)}, expected {rank} dimensions")
    return tensors[name].shape


def count_members(tensors: Mapping[str, Tensor], container: str) -> int:
    """The length of the Sequential or ModuleList named `container`."""
    pattern = re.compile(rf"{re.escape(container)}\.(\d{{1,3}})\.")
    return 1 + max((int(match[1]) for name in tensors if (match := pattern.match(name))), default=-1)


def require_none(names: Sequence[str], fault: str) -> None:
    """Raise InputError, naming the first of the tensors and their `fault`, if there are any `names`."""
    if names:
        more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
        raise InputError(f"tensor {names[0]} {fault}{more}")


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
    """Give FP32 `tensors` to a module, which may have been built on the meta device.

    Raises:
        InputError: A tensor is missing, left over, misshapen or not finite. Its name follows `prefix`.
    """
    expected = {name: value for name, value in module.state_dict().items() if not name.endswith(_NOT_NEEDED)}
    missing = [name for name in expected if name not in tensors]
    unused = [name for name in tensors if name not in expected and not name.endswith(_NOT_NEEDED)]
    require_none([prefix + name for name in missing], "is missing")
    require_none([prefix + name for name in unused], "belongs to no known layer")
    for name, slot in expected.items():
        if tensors[name].shape != slot.shape:
            shapes = f"{list(tensors[name].shape)}, expected {list(slot.shape)}"
            raise InputError(f"tensor {prefix}{name} has shape {shapes}")
        if not torch.isfinite(tensors[name]).all():
            raise InputError(f"tensor {prefix}{name} holds NaN or infinity; training may have diverged")
    counters = {name: torch.tensor(0) for name in module.state_dict() if name not in expected}
    loaded = {name: tensors[name].detach().float().contiguous() for name in expected}
    module.load_state_dict(loaded | counters, assign=True)


def take_channels(conv: nn.Conv2d, anchors: int, start: int = 0, stop: int | None = None) -> nn.Conv2d:
    """From a convolution whose outputs are grouped by anchor, make one for values `start:stop` of every anchor.

    Its outputs are grouped by value, as `decode` takes them, so the graph needs no slice and no transpose.
    """
    return select_channels(conv, by_value(conv.out_channels, anchors, start, stop))


def split_yolo_head(conv: nn.Conv2d, anchors: int) -> list[nn.Conv2d]:
    """Separate convolutions for the boxes, classes and objectness of a YOLO head."""
    return [take_channels(conv, anchors, *part) for part in YOLO_PARTS]


def select_channels(conv: nn.Conv2d, order: Tensor) -> nn.Conv2d:
    """A copy of `conv` that gives only the output channels in `order`."""
    assert conv.bias is not None
    part = copy.deepcopy(conv)
    part.weight, part.bias = (nn.Parameter(values.detach()[order]) for values in (conv.weight, conv.bias))
    part.out_channels = len(order)
    return part
