"""From a DETR's queries to candidates. Each query is one box, and the best are kept without suppression."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from detbake.core.fields import Field
from detbake.core.settings import DEFAULT_MAX_DET, NmsSettings
from detbake.models.heads.decoder import Candidates
from detbake.models.heads.selection import best_cells, gather_cells


@dataclass(frozen=True)
class QueryDecoder:
    """A `Decoder` of two heads: boxes [B, Q, 4] as centre and size in fractions of the input, and logits [B, Q, C]."""

    activation: Literal["sigmoid", "softmax"] = "sigmoid"
    """With "sigmoid", all query-class pairs compete. With "softmax", the last logit stands for no object, and each
    query gives only its best class."""
    fields: tuple[Field, ...] = ()

    @property
    def head_names(self) -> list[str]:
        """Boxes, and then logits."""
        return ["query_boxes", "query_classes"]

    @property
    def head_kinds(self) -> list[str]:
        """Each head is of its own kind."""
        return self.head_names

    @property
    def score_heads(self) -> list[str]:
        """None for a softmax, which is the same after a shift of all its logits."""
        return ["query_classes"] if self.activation == "sigmoid" else []

    def selection(self, max_det: int = DEFAULT_MAX_DET) -> NmsSettings:
        """The settings that keep the `max_det` best detections, and suppress none."""
        return NmsSettings(iou=1.0, max_det=max_det, multi_label=self.activation == "sigmoid", rule="none")

    def describe(self) -> dict[str, str]:
        """The score rule."""
        rules = {"sigmoid": "a sigmoid for each class", "softmax": "a softmax over the classes and no object"}
        return {"decode": f"queries, scored by {rules[self.activation]}"}

    def guaranteed_top_k(self, classes: int) -> None:
        """There are no quotas."""

    def decode_all(self, heads: Sequence[Tensor], size: Sequence[int]) -> Candidates:
        """Every query, for an input of `size` (height, width)."""
        boxes, logits = heads
        center, extent = boxes.split([2, 2], 2)
        height, width = (torch.ones(1) * side for side in size)
        corners = torch.cat([center - extent / 2, center + extent / 2], 2) * torch.cat([width, height, width, height])
        scores = logits.sigmoid() if self.activation == "sigmoid" else logits.softmax(2)[..., :-1]
        return {"boxes": corners, "scores": scores}

    def decode_best(self, heads: Sequence[Tensor], size: Sequence[int], count: int, any_size: bool) -> Candidates:
        """The `count` best queries. Their number does not follow the input's size, so no padding is needed."""
        candidates = self.decode_all(heads, size)
        if int(heads[0].shape[1]) <= count:
            return candidates
        queries, _ = best_cells(candidates["scores"].amax(2), count, any_size=False)
        return {name: gather_cells(values, queries) for name, values in candidates.items()}
