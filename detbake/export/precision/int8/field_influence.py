"""What an error in each kind of field costs a detection, as a randomly signed sum that `influence` differentiates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from detbake.core.fields import Field

OVERLAP_WEIGHT = 3.0
"""Losing 1% of the overlap, as when a corner moves by 1% of its box, counts as much as a score that moves by 0.03."""
_MASKS = 64
"""How many cells of an image have their masks made."""


@dataclass(frozen=True)
class Cells:
    """The N cells of one image that score at all, and the source of their signs."""

    boxes: Tensor
    """[N, 4] corners in network-input pixels, without a gradient."""
    weights: Tensor
    """[N]: the root of each cell's best score."""
    random: torch.Generator

    def signed_sum(self, errors: Tensor) -> Tensor:
        """Of `errors` [N, ...], each weighed by its cell."""
        return (errors.reshape(len(self.weights), -1) * self.weights[:, None]).flatten() @ signs(
            errors, self.random
        ).flatten()


def signs(like: Tensor, random: torch.Generator) -> Tensor:
    """Random values of 1 and -1, in the shape of `like`."""
    return torch.empty(like.shape).random_(2, generator=random).mul_(2).sub_(1)


def field_term(field: Field, values: Tensor, maps: Sequence[Tensor], cells: Cells) -> Tensor:
    """The sum for one field's `values` [N, *shape] and its image `maps` [channels, h, w]."""
    return _TERMS.get(field.kind, _plain_values)(field, values, maps, cells)


def _plain_values(field: Field, values: Tensor, maps: Sequence[Tensor], cells: Cells) -> Tensor:
    """A change of one standard deviation in all values counts as a score of 1."""
    return cells.signed_sum(values / (values.detach().std(correction=0).clamp(min=1e-6) * field.size**0.5))


def _keypoints(field: Field, values: Tensor, maps: Sequence[Tensor], cells: Cells) -> Tensor:
    """As in OKS, a point's move is measured against the object's size. All points together weigh as a box does."""
    places, confidence = values.split([2, 1], 2)
    size = (cells.boxes[:, 2:] - cells.boxes[:, :2]).clamp(min=4).prod(1).sqrt()[:, None, None]
    visible = confidence.detach()
    shares = (2 * visible / visible.sum(1, keepdim=True).clamp(min=1)).sqrt()
    return cells.signed_sum(torch.cat([OVERLAP_WEIGHT * places / size * shares, confidence / field.shape[0] ** 0.5], 2))


def _rotated_boxes(field: Field, values: Tensor, maps: Sequence[Tensor], cells: Cells) -> Tensor:
    """Moves are measured along the box's own sides, and a turn costs a long box more than a square one."""
    x, y, width, height, angle = values.unbind(1)
    (long, wide), turn = values[:, 2:4].detach().abs().clamp(min=4).unbind(1), angle.detach()
    along, across = x * turn.cos() + y * turn.sin(), y * turn.cos() - x * turn.sin()
    sides = [(along + side * width / 2) / long for side in (-1, 1)]
    sides += [(across + side * height / 2) / wide for side in (-1, 1)]
    return OVERLAP_WEIGHT * cells.signed_sum(torch.stack([*sides, angle * (long / wide + wide / long) / 2], 1))


def _masks(field: Field, values: Tensor, maps: Sequence[Tensor], cells: Cells) -> Tensor:
    """Only logits near zero can flip a pixel, and each flip costs one over the mask's area.

    An error that is alike along the whole outline adds up, hence the factor of the outline's root.
    """
    (prototypes,), stride = maps, field.maps[0].stride
    rows = torch.multinomial(cells.weights.square(), _MASKS, replacement=True, generator=cells.random)
    logits = torch.einsum("nc,chw->nhw", values[rows], prototypes)
    left, top, right, bottom = (cells.boxes[rows] / stride)[..., None, None].unbind(1)
    down, across = torch.arange(logits.shape[1])[:, None] + 0.5, torch.arange(logits.shape[2]) + 0.5
    inside = logits.detach().sigmoid() * ((across > left) & (across < right) & (down > top) & (down < bottom))
    outline = inside * (1 - inside)
    area = inside.sum((1, 2), keepdim=True).clamp(min=4)
    costs = (outline * outline.sum((1, 2), keepdim=True)).sqrt() / area
    sampled = Cells(cells.boxes[rows], (cells.weights.norm() / _MASKS**0.5).expand(_MASKS), cells.random)
    return OVERLAP_WEIGHT * sampled.signed_sum(logits * costs)


_TERMS: dict[str, Callable[[Field, Tensor, Sequence[Tensor], Cells], Tensor]] = {
    "keypoints": _keypoints,
    "rotated_boxes": _rotated_boxes,
    "masks": _masks,
}
