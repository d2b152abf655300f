"""Choosing the layers that stay in float."""

from collections.abc import Collection, Mapping, Sequence

from detbake.export.precision.int8.layout import Layer, count_boundaries

_BOUNDARY_COST = 0.003
"""A conversion between precisions is charged like this share of the multiply-adds, which favours whole blocks."""
_LEAST_RETURN = 2.0
"""Giving up 1% of the multiply-adds must remove this many percent of the remaining error."""


def choose_float_layers(
    layers: Sequence[Layer],
    harms: Mapping[str, float],
    shares: Mapping[str, float],
    budget: float,
    thrifty: bool,
    already: Collection[str] = (),
) -> set[str]:
    """Greedily, by harm removed for speed lost, until `budget` (a share of the multiply-adds) is spent.

    If `thrifty`, stop sooner, once no layer is worth its cost.
    """
    chosen = set(already)
    neighbours = {layer.name: _neighbourhood(layer, layers) for layer in layers}
    groups = {layer.name: layer.tied | {layer.name} for layer in layers}

    def cost(name: str) -> float:
        return sum(shares[member] for member in groups[name] - chosen)

    def value(name: str) -> float:
        near = neighbours[name]
        added = count_boundaries(near, chosen | groups[name]) - count_boundaries(near, chosen)
        removed = sum(harms[member] for member in groups[name] - chosen)
        return removed / max(cost(name) + _BOUNDARY_COST * added, _BOUNDARY_COST / 2)

    while True:
        spare = budget - sum(shares[name] for name in chosen)
        best = max((name for name in shares if name not in chosen and cost(name) <= spare), key=value, default=None)
        remaining = sum(harm for name, harm in harms.items() if name not in chosen)
        if best is None or value(best) <= (_LEAST_RETURN * remaining if thrifty else 0):
            return chosen
        chosen |= groups[best]


def _neighbourhood(layer: Layer, layers: Sequence[Layer]) -> list[Layer]:
    """All that decide whether this layer, or one that feeds it, is a boundary."""
    concerned = layer.feeders | {layer.name}
    return [other for other in layers if other is layer or other.feeders & concerned]
