"""Counting every multiply-add of a network, in layers that can be quantized and in those that cannot."""

import math
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from detbake.export.precision.half import value_nodes
from detbake.export.precision.simulator import Simulator, execute


@torch.no_grad()
def count_multiply_adds(simulator: Simulator, pixels: np.ndarray) -> dict[str, int]:
    """By node, for float32 `pixels` [1, 3, H, W]: those of all convolutions and matrix products, attention's too."""
    counts = dict.fromkeys((node.name for node in value_nodes(simulator.graph)), 0)

    def count(node: gs.Node, operands: list[Any]) -> list[Tensor]:
        results = execute(node, operands)
        if node.name in counts:
            counts[node.name] = _multiply_adds(node, operands, results[0])
        return results

    simulator.run(pixels, count)
    return counts


def _multiply_adds(node: gs.Node, operands: list[Any], result: Tensor) -> int:
    if node.op in ("Conv", "ConvTranspose"):
        return (result if node.op == "Conv" else operands[0]).numel() * math.prod(operands[1].shape[1:])
    if node.op in ("MatMul", "Gemm"):
        return result.numel() * operands[0].shape[0 if node.attrs.get("transA") else -1]
    if node.op == "Einsum" and len(operands) == 2:
        sources, _, target = node.attrs["equation"].replace(" ", "").partition("->")
        before, _, after = sources.split(",")[0].partition("...")
        axes = [*enumerate(before), *enumerate(after, -len(after))]
        return result.numel() * math.prod(operands[0].shape[axis] for axis, label in axes if label not in target)
    return 0
