"""Field codings: how a cell's raw values become a declared field."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from detbake.core.fields import Field, ImageMap
from detbake.core.settings import Suppression, require_choice, require_count
from detbake.models.heads.decoder import Candidates

KeypointUnit = Literal["cell", "anchor"]
AngleActivation = Literal["sigmoid", "linear"]


class FieldCoding(Protocol):
    """One further map on each level of a grid."""

    @property
    def field(self) -> Field:
        """What it adds to the results."""

    @property
    def values(self) -> int:
        """How many raw values a cell has."""

    def __call__(self, raw: Tensor, boxes: Tensor, corner: Tensor, step: Tensor, anchor: Tensor) -> Candidates:
        """The field [B, K, *shape] under its name, and new `boxes` if it changes them.

        `raw` is [B, K, values], and `boxes` the same cells' corners. Each cell's top-left `corner`, its size `step`
        and its `anchor` size are x, y pairs [B, K, 2] in network-input pixels.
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

    def __call__(self, raw: Tensor, boxes: Tensor, corner: Tensor, step: Tensor, anchor: Tensor) -> Candidates:
        """See `FieldCoding`."""
        return {self.name: self.activation(raw) if self.activation else raw}


@dataclass(frozen=True)
class Masks:
    """Instance masks, as in YOLACT: a mask is where the sum of the prototypes, weighed by a cell's values, is above 0.

    The network returns the prototypes [B, count, H / stride, W / stride] after its last level.

    Args:
        count: How many prototypes there are, and so how many coefficients a cell has.
        stride: Of the prototypes.
    """

    count: int = 32
    stride: int = 4

    def __post_init__(self) -> None:
        require_count("the count of Masks", self.count, 4096)
        require_count("the stride of Masks", self.stride, 64)

    @property
    def field(self) -> Field:
        """What it adds to the results."""
        return Field("masks", (self.count,), "masks", (ImageMap("prototypes", self.count, self.stride),))

    @property
    def values(self) -> int:
        """How many raw values a cell has."""
        return self.count

    def __call__(self, raw: Tensor, boxes: Tensor, corner: Tensor, step: Tensor, anchor: Tensor) -> Candidates:
        """See `FieldCoding`."""
        return {"masks": raw}


@dataclass(frozen=True)
class Keypoints:
    """Keypoints or landmarks, each at `cell's corner + offset x stride + raw x gain x unit`.

    The defaults are those of YOLOv8 and 11. YOLO26 has `offset=0.5, gain=1`, YOLOv7 has `offset=-0.5`, and YOLOv5-face
    has `confidence=False, gain=1, unit="anchor"`.

    Args:
        count: How many keypoints one detection has. The field is [N, count, 3].
        confidence: Whether a logit follows each x and y. Without it, the confidence is 1.
        offset: Of the point that they are measured from, in cells.
        gain: The factor on the raw x and y.
        unit: What x and y are measured in.
    """

    count: int
    confidence: bool = True
    offset: float = 0.0
    gain: float = 2.0
    unit: KeypointUnit = "cell"

    def __post_init__(self) -> None:
        require_count("the count of Keypoints", self.count, 16_384)
        require_choice("the unit of Keypoints", self.unit, KeypointUnit)

    @property
    def field(self) -> Field:
        """What it adds to the results."""
        return Field("keypoints", (self.count, 3), "keypoints")

    @property
    def values(self) -> int:
        """How many raw values a cell has."""
        return self.count * (3 if self.confidence else 2)

    def __call__(self, raw: Tensor, boxes: Tensor, corner: Tensor, step: Tensor, anchor: Tensor) -> Candidates:
        """See `FieldCoding`."""
        points = raw.reshape(-1, raw.shape[1], self.count, self.values // self.count)
        origin, unit = corner + step * self.offset, (anchor if self.unit == "anchor" else step) * self.gain
        if not self.confidence:
            return {"keypoints": functional.pad(origin[:, :, None] + points * unit[:, :, None], (0, 1), value=1.0)}
        places, logits = points.split([2, 1], 3)
        return {"keypoints": torch.cat([origin[:, :, None] + places * unit[:, :, None], logits.sigmoid()], 3)}


@dataclass(frozen=True)
class RotatedBoxes:
    """One angle that turns the cell's box, clockwise on the screen. `boxes` becomes the upright box around the result.

    The defaults are those of Ultralytics' `OBB` head. Its `OBB26` has `angle="linear"`.

    Args:
        angle: "sigmoid" gives (sigmoid(raw) - 1/4) x pi, and "linear" takes the raw value as radians.
        pivot: The point that the box turns about, in cells from the cell's corner. None is the box's own centre.
    """

    angle: AngleActivation = "sigmoid"
    pivot: float | None = 0.5

    def __post_init__(self) -> None:
        require_choice("the angle of RotatedBoxes", self.angle, AngleActivation)

    @property
    def field(self) -> Field:
        """What it adds to the results."""
        return Field("rotated_boxes", (5,), "rotated_boxes")

    @property
    def values(self) -> int:
        """How many raw values a cell has."""
        return 1

    def __call__(self, raw: Tensor, boxes: Tensor, corner: Tensor, step: Tensor, anchor: Tensor) -> Candidates:
        """See `FieldCoding`."""
        angle = (raw.sigmoid() - 0.25) * math.pi if self.angle == "sigmoid" else raw
        low, high = boxes.split([2, 2], 2)
        center = (low + high) * 0.5
        if self.pivot is not None:
            pivot = corner + step * self.pivot
            (x, y), cos, sin = (center - pivot).split([1, 1], 2), angle.cos(), angle.sin()
            center = pivot + torch.cat([x * cos - y * sin, x * sin + y * cos], 2)
        rotated = torch.cat([center, high - low, angle], 2)
        return {"boxes": upright_boxes(rotated), "rotated_boxes": rotated}


def upright_boxes(rotated: Tensor) -> Tensor:
    """Corners [B, K, 4] of the upright boxes around `rotated` [B, K, 5]: centre, width, height and radians."""
    center, width, height, angle = rotated.split([2, 1, 1, 1], 2)
    cos, sin = angle.cos(), angle.sin()
    half = (torch.cat([width * cos, width * sin], 2).abs() + torch.cat([height * sin, height * cos], 2).abs()) * 0.5
    return torch.cat([center - half, center + half], 2)


def overlap_rule(fields: Iterable[Field]) -> Suppression:
    """The usual rule of NMS for a model with these fields. Upright boxes say little of how rotated ones overlap."""
    return "probiou" if any(field.kind == "rotated_boxes" for field in fields) else "iou"
