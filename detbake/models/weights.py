"""Strict loading: every tensor is present, of the right shape, finite, and used."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError

_NOT_NEEDED = "num_batches_tracked"


def shape_of(tensors: Mapping[str, Tensor], name: str, rank: int = 4) -> torch.Size:
    """For tensors whose shapes tell the architecture."""
    if name not in tensors:
        raise InputError(f"tensor {name} is missing")
    if tensors[name].ndim != rank:
        raise InputError(f"tensor {name} has shape {list(tensors[name].shape)}, expected {rank} dimensions")
    return tensors[name].shape


def count_members(tensors: Mapping[str, Tensor], container: str) -> int:
    """The length of the Sequential or ModuleList named `container`."""
    pattern = re.compile(rf"{re.escape(container)}\.(\d{{1,3}})\.")
    return 1 + max((int(match[1]) for name in tensors if (match := pattern.match(name))), default=-1)


def load_strictly(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "") -> None:
    """Give FP32 `tensors` to a module, which may have been built on the meta device. `prefix` is for errors."""
    expected = {name: value for name, value in module.state_dict().items() if not name.endswith(_NOT_NEEDED)}
    missing = [name for name in expected if name not in tensors]
    unused = [name for name in tensors if name not in expected and not name.endswith(_NOT_NEEDED)]
    for names, fault in ((missing, "is missing"), (unused, "belongs to no known layer")):
        if names:
            more = f" (and {len(names) - 1} more)" if len(names) > 1 else ""
            raise InputError(f"tensor {prefix}{names[0]} {fault}{more}")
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
    order = torch.arange(conv.out_channels).view(anchors, -1)[:, start:stop].T.flatten()
    assert conv.bias is not None
    part = nn.Conv2d(conv.in_channels, len(order), conv.kernel_size, padding=conv.padding, device="meta")  # type: ignore[arg-type]
    part.load_state_dict({"weight": conv.weight.detach()[order], "bias": conv.bias.detach()[order]}, assign=True)
    return part
