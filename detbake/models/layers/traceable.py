"""Making transformers traceable: attention, and the resizing of position embeddings."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_CAUSAL_POSITION = 5
"""Of `is_causal`, among the arguments of `scaled_dot_product_attention`."""


@contextmanager
def traceable_transformers() -> Iterator[None]:
    """Within it, torch's transformer layers take their plain path, and not the fused kernels that ONNX lacks."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with _PlainCalls():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


class _PlainCalls(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        if func is functional.interpolate and kwargs.get("antialias"):
            return _resize_by_matrices(args[0], kwargs)
        # While tracing, a flag that is computed from a shape is a tensor, which attention refuses.
        if func in (functional.scaled_dot_product_attention, functional.multi_head_attention_forward):
            kwargs |= {flag: bool(kwargs[flag]) for flag in ("is_causal", "enable_gqa") if flag in kwargs}
        if func is functional.scaled_dot_product_attention:
            if len(args) > _CAUSAL_POSITION:
                args[_CAUSAL_POSITION] = bool(args[_CAUSAL_POSITION])
            if isinstance(kwargs.get("scale"), Tensor):
                kwargs["scale"] = float(kwargs["scale"])
        return func(*args, **kwargs)


def _resize_by_matrices(x: Tensor, options: Mapping[str, Any]) -> Tensor:
    """The exporter has no antialiased resize. Along each axis of [B, C, H, W], that is a fixed matrix product."""

    def matrix(before: int, after: int) -> Tensor:
        identity = torch.eye(before)[None, None]
        resizing: dict[str, Any] = {**options, "size": (after, before), "scale_factor": None}
        rows = functional.interpolate(identity, **resizing)
        return torch.from_numpy(rows[0, 0].numpy())  # by way of NumPy, so that the tracer sees a constant

    size = functional.interpolate(x, **options).shape[2:]
    down, across = (matrix(int(before), int(after)) for before, after in zip(x.shape[2:], size, strict=True))
    return down @ x @ across.T
