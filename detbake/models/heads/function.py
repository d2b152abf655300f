"""A decoder around a function that decodes every candidate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from detbake.core.fields import Field
from detbake.core.tensors import candidate_names, map_names
from detbake.models.heads.decoder import Candidates
from detbake.models.heads.selection import best_cells, gather_cells, reject_padding


@dataclass(frozen=True)
class FunctionDecoder:
    """A `Decoder` whose function decodes every candidate. The best are selected afterwards."""

    function: Callable[..., Sequence[Tensor]]
    """Takes the heads, without the fields' image maps. Returns boxes, scores, and then each of the fields."""
    head_count: int
    """Without the fields' image maps, which the network returns last."""
    fields: tuple[Field, ...] = ()

    @property
    def head_names(self) -> list[str]:
        """See `Decoder`."""
        return [f"head{index}" for index in range(self.head_count)] + map_names(self.fields)

    @property
    def head_kinds(self) -> list[str]:
        """See `Decoder`."""
        return self.head_names

    @property
    def score_heads(self) -> list[str]:
        """See `Decoder`."""
        return []

    def describe(self) -> dict[str, str]:
        """See `Decoder`."""
        return {"decode": "the model's own"}

    def guaranteed_top_k(self, classes: int) -> int | None:
        """See `Decoder`."""
        return None

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        """See `Decoder`."""
        return dict(zip(candidate_names(self.fields), self.function(*heads[: self.head_count]), strict=True))

    def decode_best(self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool) -> Candidates:
        """See `Decoder`."""
        candidates = self.decode_all(heads, size)
        cells, is_cell = best_cells(candidates["scores"].amax(2), count, any_size)
        best = {name: gather_cells(values, cells) for name, values in candidates.items()}
        return best | {"scores": reject_padding(best["scores"], is_cell)}
