"""Field codings: how a cell's raw values become a declared field."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from detbake.core.fields import Field
from detbake.models.heads.decoder import Candidates


class FieldCoding(Protocol):
    """One further map on each level of a grid."""

    @property
    def field(self) -> Field:
        """What it adds to the results."""

    @property
    def values(self) -> int:
        """How many raw values a cell has."""

    def __call__(self, raw: Tensor, boxes: Tensor, point: Tensor, unit: Tensor, anchor: Tensor) -> Candidates:
        """The field [B, K, *shape] under its name, and new `boxes` if it changes them.

        `raw` is [B, K, values], and `boxes` the same cells' corners. The rest are as for a `BoxCoding`.
        """


@dataclass(frozen=True)
class Values:
    """A field of plain numbers for each detection, such as a depth, attributes or an embedding.

    Args:
        name: Its key in `Detections.fields`, in JSON Lines and on Triton. The ONNX output is `det_NAME`.
        count: How many numbers one detection has. The field is [N, count].
        activation: Applied to the raw values [B, K, count], such as `torch.sigmoid`.
    """

    name: str
    count: int = 1
    activation: Callable[[Tensor], Tensor] | None = None

    @property
    def field(self) -> Field:
        """What it adds to the results."""
        return Field(self.name, (self.count,))

    @property
    def values(self) -> int:
        """How many raw values a cell has."""
        return self.count

    def __call__(self, raw: Tensor, boxes: Tensor, point: Tensor, unit: Tensor, anchor: Tensor) -> Candidates:
        """See `FieldCoding`."""
        return {self.name: self.activation(raw) if self.activation else raw}
