"""What the pipeline drives: a TensorRT engine, or anything else that can enqueue work on a stream."""

from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

Layout = tuple[tuple[int, ...], np.dtype]
"""A tensor's shape and type."""


class Binding(Protocol):
    """A network at one input shape, with state of its own, so that a CUDA graph of it stays valid."""

    outputs: Mapping[str, Layout]

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        """Put one run on the stream, reading and writing the tensors at these device addresses."""


Network = Callable[[tuple[int, ...]], Binding]
"""Makes a binding for a shape of `images`."""
