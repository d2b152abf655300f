"""Computing a head's branches only at the positions whose score can reach the threshold, for a batch of one.

A level's *gate* maps stay whole, and give a mask. Going back from the other heads, each convolution is needed at that
mask widened by the kernels after it. There it becomes a matrix product of gathered patches, with a row for each
position. No position is computed twice, so the work never exceeds that of the whole map.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from detbake.export.passes.units import (
    Unit,
    find_units,
    geometry_of,
    is_depthwise,
    keeps_centered,
    maker_of,
    weights_of,
)
from detbake.graph.builder import Builder
from detbake.models.heads.grid import GridDecoder


def sparse_units(network: gs.Graph, decoder: GridDecoder) -> dict[str, tuple[Unit, int, int]]:
    """By the name of its output: each unit that only serves ungated heads, its level, and how far it is needed."""
    levels, found = enumerate(decoder.by_level(decoder.head_names)), {}
    needs = {name: (level, 0) for level, names in levels for name in names.values() if name not in decoder.gate_heads}
    whole = set(decoder.head_names) - set(needs)
    claims: dict[str, tuple[int, int]] = {}
    for unit in reversed(find_units(network)):
        name, geometry, kernel = unit.output.name, geometry_of(unit.conv), unit.conv.inputs[1].shape[2]
        wants = [claims.get(reader.name) for reader in unit.output.outputs] + ([needs[name]] if name in needs else [])
        is_simple = geometry["group"] == 1 or is_depthwise(unit.conv)
        fits = keeps_centered(unit.conv) and geometry["strides"] == [1, 1] and is_simple
        if fits and name not in whole and wants and None not in wants:
            own, reaches = zip(*filter(None, wants), strict=True)
            if len(set(own)) == 1:
                found[name] = unit, own[0], max(reaches)
                claims[unit.conv.name] = own[0], max(reaches) + kernel // 2
    return dict(reversed(found.items()))


def compute_sparsely(
    graph: gs.Graph,
    units: dict[str, tuple[Unit, int, int]],
    masks: Sequence[gs.Tensor],
    heads: Sequence[Sequence[gs.Tensor]],
) -> list[tuple[gs.Tensor, list[gs.Tensor]]]:
    """For each level: int64 [n], the flat positions of its float mask [1, 1, H, W], and its `heads` as rows [n, C]."""
    b, weights = Builder(graph, "sparse"), _Weights()
    levels = [_Level(b, mask) for mask in masks]
    for name, (unit, index, reach) in units.items():
        level, (kernels, bias) = levels[index], weights.of(unit.conv)
        patches = level.patches(unit.conv.inputs[0], reach, unit.conv.inputs[1].shape[2])
        if geometry_of(unit.conv)["group"] > 1:
            summed = b.op("ReduceSum", b.op("Mul", patches, kernels), [1], keepdims=0)
            node = b.node("Add", (summed, bias), 1, {})
        else:
            node = b.node("Gemm", (b.op("Flatten", patches), kernels, bias), 1, {})
        level.rows[name] = unit.activate(graph, node, ".rows").outputs[0], reach, len(bias.values)
    return [
        (level.positions(0), [b.op("Flatten", level.patches(head, 0, 1)) for head in level_heads])
        for level, level_heads in zip(levels, heads, strict=True)
    ]


class _Weights:
    """Laid out for patches [taps, channels]. Levels that share weights go on sharing them."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, ...], tuple[gs.Constant, gs.Constant]] = {}

    def of(self, conv: gs.Node) -> tuple[gs.Constant, gs.Constant]:
        if (key := tuple(tensor.name for tensor in conv.inputs[1:])) not in self._made:
            weights, bias = weights_of(conv)
            matrix = np.ascontiguousarray(weights.transpose(2, 3, 1, 0)).reshape(-1, len(bias))
            self._made[key] = gs.Constant(f"{conv.name}.matrix", matrix), gs.Constant(f"{conv.name}.row", bias)
        return self._made[key]


@dataclass
class _Level:
    b: Builder
    mask: gs.Tensor
    rows: dict[str, tuple[gs.Tensor, int, int]] = field(default_factory=dict)
    """For each map that exists only as rows: those, how far around the mask they reach, and their channels."""
    _made: dict[tuple[object, ...], gs.Tensor] = field(default_factory=dict)

    def positions(self, reach: int) -> gs.Tensor:
        if (key := ("positions", reach)) not in self._made:
            self._made[key] = self.b.op("Squeeze", self.b.op("NonZero", self._flat_mask(reach)), [0])
        return self._made[key]

    def patches(self, source: gs.Tensor, reach: int, kernel: int) -> gs.Tensor:
        """[n, kernel * kernel, C] around each position within `reach`; [n, C] where that needs no gathering."""
        b, half = self.b, kernel // 2
        if source.name not in self.rows:
            return self._from_map(source, self._taps(reach, kernel), half)
        rows, own_reach, channels = self.rows[source.name]
        if own_reach == reach:
            return rows
        mask = self._flat_mask(own_reach)
        # Each position's row, counted from 1. The row of zeros before them is the convolution's padding.
        slots = b.op("Reshape", b.op("Mul", b.op("CumSum", mask, 0), mask), b.op("Shape", self.mask, start=2))
        slots = b.op("Reshape", b.op("Pad", b.cast(slots, np.int32), [half] * 4), [-1])
        table = b.op("Concat", np.zeros((1, channels), np.float32), rows, axis=0)
        return b.op("Gather", table, b.op("Gather", slots, self._taps(reach, kernel)))

    def _from_map(self, source: gs.Tensor, taps: gs.Tensor, half: int) -> gs.Tensor:
        """An INT8 map is gathered as it is, and only its patches are dequantized."""
        b, dequantize = self.b, maker_of(source, "DequantizeLinear")
        stored, *scaling = dequantize.inputs if dequantize is not None else [source]
        if (key := ("table", source.name, half)) not in self._made:
            table = b.op("Transpose", stored, perm=[0, 2, 3, 1])
            table = b.op("Pad", table, [0, half, half, 0] * 2, *scaling[1:]) if half else table
            self._made[key] = b.op("Flatten", table, axis=3)
        patches = b.op("Gather", self._made[key], taps)
        return b.op("DequantizeLinear", patches, *scaling) if scaling else patches

    def _flat_mask(self, reach: int) -> gs.Tensor:
        if (key := ("mask", reach)) not in self._made:
            window = {"kernel_shape": [2 * reach + 1] * 2, "pads": [reach] * 4}
            self._made[key] = self.b.op(
                "Reshape", self.b.op("MaxPool", self.mask, **window) if reach else self.mask, [-1]
            )
        return self._made[key]

    def _taps(self, reach: int, kernel: int) -> gs.Tensor:
        """int64 [n, kernel * kernel]: flat indices into a map that is padded by half the kernel."""
        if (key := ("taps", reach, kernel)) not in self._made:
            b, corners = self.b, self.b.op("Unsqueeze", self.positions(reach), [1])
            if kernel > 1:
                width, (down, right) = b.op("Shape", self.mask, start=3), np.divmod(np.arange(kernel * kernel), kernel)
                corners = b.op("Add", corners, b.op("Mul", b.op("Div", corners, width), kernel - 1))
                corners = b.op("Add", corners, b.op("Add", b.op("Mul", width, down), down * (kernel - 1) + right))
            self._made[key] = corners
        return self._made[key]
