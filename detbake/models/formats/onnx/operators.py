"""ONNX operators in torch, where they can be differentiated and traced.

Each covers the attributes that detectors usually have, so a caller must compare its result with onnxruntime's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import torch
from torch import Tensor
from torch.nn import functional


def run_in_torch(node: gs.Node, inputs: Sequence[Any]) -> list[Tensor]:
    """The outputs of a node whose operator is one of OPERATORS. An input that is left out is None."""
    result = OPERATORS[node.op](*inputs, **node.attrs)
    return [result] if isinstance(result, Tensor) else list(result)


def _pad_sides(x: Tensor, pads: Sequence[int], value: float = 0) -> Tensor:
    """ONNX lists every axis's start and then every end; torch lists both for each axis, the last axis first."""
    starts, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return functional.pad(
        x, [side for pair in zip(starts[::-1], ends[::-1], strict=True) for side in pair], value=value
    )


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, pads: Sequence[int] = (0,) * 4, **at: Any) -> Tensor:
    if pads[:2] != pads[2:]:
        x, pads = _pad_sides(x, pads), (0, 0)
    return functional.conv2d(
        x, weight, bias, at.get("strides", 1), pads[:2], at.get("dilations", 1), at.get("group", 1)
    )


def _max_pool(x: Tensor, kernel_shape: list[int], pads: Sequence[int] = (0,) * 4, **at: Any) -> Tensor:
    padded = _pad_sides(x, pads, -math.inf)
    return functional.max_pool2d(
        padded, kernel_shape, at.get("strides", 1), 0, at.get("dilations", 1), bool(at.get("ceil_mode"))
    )


def _resize(x: Tensor, roi: Any, scales: Any, sizes: Tensor | None = None, mode: str = "nearest", **at: Any) -> Tensor:
    size = sizes.tolist() if sizes is not None else [int(n * s) for n, s in zip(x.shape, scales.tolist(), strict=True)]
    corners = None if mode == "nearest" else at.get("coordinate_transformation_mode") == "align_corners"
    return functional.interpolate(x, size[2:], mode=mode if mode == "nearest" else f"bi{mode}", align_corners=corners)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        if steps is not None and steps[n] < 0:
            raise ValueError("torch cannot slice backwards")
        index[n if axes is None else int(axes[n])] = slice(start, end, 1 if steps is None else int(steps[n]))
    return x[tuple(index)]


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(shape.tolist())])


def _unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + len(axes)
    for axis in sorted(axis % rank for axis in axes.tolist()):
        x = x.unsqueeze(axis)
    return x


def _squeeze(x: Tensor, axes: Tensor) -> Tensor:
    for axis in sorted((axis % x.ndim for axis in axes.tolist()), reverse=True):
        x = x.select(axis, 0)
    return x


def _cast(x: Tensor, to: int, **at: Any) -> Tensor:
    return x.to(getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(to).name))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, **at: Any) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=at.get("epsilon", 1e-5))


def _average_pool(x: Tensor, kernel_shape: list[int], pads: Sequence[int] = (0,) * 4, **at: Any) -> Tensor:
    flags = bool(at.get("ceil_mode")), bool(at.get("count_include_pad"))
    return functional.avg_pool2d(x, kernel_shape, at.get("strides", 1), list(pads[:2]), *flags)


def _upconv(x: Tensor, weight: Tensor, bias: Tensor | None = None, pads: Sequence[int] = (0,) * 4, **at: Any) -> Tensor:
    geometry = at.get("strides", 1), pads[:2], at.get("output_padding", 0), at.get("group", 1), at.get("dilations", 1)
    return functional.conv_transpose2d(x, weight, bias, *geometry)


def _gemm(a: Tensor, b: Tensor, c: Tensor | int = 0, alpha: float = 1, beta: float = 1, **at: Any) -> Tensor:
    return alpha * ((a.T if at.get("transA") else a) @ (b.T if at.get("transB") else b)) + beta * c


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, axes: Tensor | None = None, keepdims: int = 1, **at: Any) -> Tensor:
        return reduce(x, dim=list(range(x.ndim)) if axes is None else axes.tolist(), keepdim=bool(keepdims))

    return run


def _scatter(x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(indices.unbind(-1), updates)


def _gather_nd(x: Tensor, indices: Tensor, batch_dims: int = 0) -> Tensor:
    if batch_dims:
        raise ValueError("only GatherND without batch_dims is written in torch")
    return x[indices.unbind(-1)]


def _filled(shape: Tensor, value: gs.Constant | None = None) -> Tensor:
    return torch.tensor(np.full(shape.tolist(), value.values[0] if value else np.float32(0)), device=shape.device)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in ("Abs", "Cos", "Erf", "Exp", "Floor", "Log", "Neg", "Reciprocal", "Sin", "Sqrt")
    },
    "Add": torch.add,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Clip": torch.clamp,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "ConstantOfShape": _filled,
    "Conv": _conv,
    "ConvTranspose": _upconv,
    "CumSum": lambda x, axis: x.cumsum(int(axis), dtype=x.dtype),
    "Div": _divide,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, shape.tolist())),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices,)],
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices % x.shape[axis]),
    "GatherND": _gather_nd,
    "Gelu": functional.gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean((2, 3), keepdim=True),
    "GridSample": lambda x, grid, mode="bilinear", padding_mode="zeros", align_corners=0: functional.grid_sample(
        x, grid, mode, padding_mode, bool(align_corners)
    ),
    "Greater": torch.gt,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": functional.hardswish,
    "Identity": lambda x: x,
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: functional.group_norm(x, x.shape[1], w, b, epsilon),
    "LayerNormalization": lambda x, w, b=None, axis=-1, epsilon=1e-5, **at: functional.layer_norm(
        x, x.shape[axis:], w, b, epsilon
    ),
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "MatMul": torch.matmul,
    "Max": torch.maximum,
    "MaxPool": _max_pool,
    "Min": torch.minimum,
    "Mish": functional.mish,
    "Mul": torch.mul,
    "PRelu": lambda x, slope: torch.where(x < 0, x * slope, x),
    "Pad": lambda x, pads, value=None, mode="constant": _pad_sides(
        x, pads.tolist(), 0 if value is None else value.item()
    ),
    "Pow": torch.pow,
    "Range": lambda start, stop, step: torch.arange(start.item(), stop.item(), step.item()).to(start),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": _reshape,
    "Resize": _resize,
    "ScatterND": _scatter,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], device=x.device),
    "Sigmoid": torch.sigmoid,
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": lambda x, sizes=None, axis=0, num_outputs=0: (
        x.chunk(num_outputs, axis) if num_outputs else x.split(sizes.tolist(), axis)
    ),
    "Squeeze": _squeeze,
    "Sub": torch.sub,
    "Tanh": torch.tanh,
    "Tile": lambda x, repeats: x.repeat(repeats.tolist()),
    "TopK": lambda x, k, axis=-1, largest=1, **at: x.topk(int(k), axis, bool(largest)),
    "Transpose": lambda x, perm: x.permute(perm),
    "Unsqueeze": _unsqueeze,
    "Where": torch.where,
}
