"""How a pickled block is described: its forward pass, and the names of all that the pass uses."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class Recipe:
    """A function of the block and its input, with the block's members as lists of names separated by spaces."""

    forward: Callable[[Any, Any], Any]
    parts: str = ""
    optional_parts: str = ""
    settings: str = ""
    defaults: dict[str, Any] = field(default_factory=dict)
    """Settings that older releases did not record."""
    optional_tensors: str = ""
    unused_parts: str = ""
    """Those that only training runs."""


def halves(x: Tensor) -> list[Tensor]:
    """The first and the second half of the channels."""
    return list(x.split([int(x.shape[1]) // 2] * 2, 1))


def residual(block: Any, x: Tensor, y: Tensor) -> Tensor:
    """`y`, plus the input `x` if the block has a shortcut."""
    return x + y if block.add else y


def in_sequence(parts: str) -> Recipe:
    """The recipe of a block that runs its parts one after another."""

    def forward(block: Any, x: Tensor) -> Tensor:
        for name in parts.split():
            x = getattr(block, name)(x)
        return x

    return Recipe(forward, parts)
