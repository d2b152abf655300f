"""What every decoder does: turn a network's raw heads into candidates."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from detbake.core.fields import Field

Candidates = dict[str, Tensor]
"""`boxes` [B, K, 4] as corners in network-input pixels, `scores` [B, K, C], and each field [B, K, *shape] by name."""


class Decoder(Protocol):
    """A grid, a set of queries, or a user's own function. Nothing outside `models` needs to know which."""

    @property
    def fields(self) -> tuple[Field, ...]:
        """What each candidate has besides a box and scores."""

    @property
    def head_names(self) -> list[str]:
        """One for each tensor that the network returns, in that order. A field's image map has its own name."""

    @property
    def head_kinds(self) -> list[str]:
        """What each head holds. Heads of one kind, such as the box maps of all levels, have values of one scale."""

    @property
    def score_heads(self) -> list[str]:
        """The heads of logits that raise a score when they rise."""

    def describe(self) -> dict[str, str]:
        """The lines that `inspect` shows for it."""

    def guaranteed_top_k(self, classes: int) -> int | None:
        """If quotas may pass over good candidates, how many of the best are selected all the same."""

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        """Every candidate, for an input of `size` (height, width)."""

    def decode_best(self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool) -> Candidates:
        """The `count` best candidates, or each level's best.

        A score below zero marks a pair that must not reach NMS. With `any_size`, K stays fixed however few cells the
        input has.
        """
