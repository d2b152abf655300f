"""The neck of the PP-YOLO families: a pass from coarse to fine, and perhaps one back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from detbake.models.layers.blocks import doubled


def top_down(features: Sequence[Tensor], stages: nn.ModuleList, routes: nn.ModuleList) -> list[Tensor]:
    """`features` come finest first. The stages, routes and results come coarsest first."""
    results = [stages[0](features[-1])]
    for stage, route, feature in zip(stages[1:], routes, features[-2::-1], strict=False):
        results.append(stage(torch.cat([doubled(route(results[-1])), feature], 1)))
    return results


def both_ways(m: Any, features: Sequence[Tensor]) -> list[Tensor]:
    """Wires the parts `down`, `down_routes`, `up` and `up_routes`."""
    results = top_down(features, m.down, m.down_routes)
    for level in reversed(range(len(m.up))):
        results[level] = m.up[level](torch.cat([m.up_routes[level](results[level + 1]), results[level]], 1))
    return results
