"""Building layers straight from a state dict, whose names and shapes tell the architecture."""

from collections.abc import Mapping
from copy import copy
from typing import Any, TypeVar

from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.models.layers.blocks import DeformableConv
from detbake.models.layers.weights import count_members, load_strictly, require_none, shape_of

Layer = TypeVar("Layer", bound=nn.Module)


class State:
    """A place in a state dict; `state / "name"` is one below it. It is true if any tensor lies there or below."""

    def __init__(self, tensors: Mapping[str, Tensor], eps: float = 1e-5) -> None:
        """`eps` is that of the batch norms."""
        self.tensors, self.eps, self.path = tensors, eps, ""
        self._unused = {name: None for name in tensors if not name.endswith("num_batches_tracked")}
        self._places = {".".join(name.split(".")[:end]) for name in tensors for end in range(1, name.count(".") + 2)}

    def __truediv__(self, name: str | int) -> "State":
        below = copy(self)
        below.path = f"{self.path}.{name}" if self.path else str(name)
        return below

    def __bool__(self) -> bool:
        return self.path in self._places

    def members(self, step: int = 1) -> list["State"]:
        """Those of a numbered container; at least one, so that a lost container is named when it is read."""
        return [self / index for index in range(0, max(1, count_members(self.tensors, self.path)), step)]

    def shape(self, rank: int = 4) -> tuple[int, ...]:
        """The shape of this layer's weight, which must have `rank` axes."""
        return tuple(shape_of(self.tensors, f"{self.path}.weight", rank))

    def values(self) -> list[float]:
        """Take the tensor that has exactly this name. Raises InputError if there is none."""
        if self.path not in self.tensors:
            raise InputError(f"tensor {self.path} is missing")
        self.discard()
        return self.tensors[self.path].float().flatten().tolist()

    def conv(self, stride: int = 1, bias: bool = False, outputs: int | None = None, square: bool = False) -> nn.Conv2d:
        """Padded to keep its size. A `square` one has as many inputs as outputs, and so may have groups."""
        stored, inputs, kernel, _ = self.shape()
        groups = max(1, stored // inputs) if square else 1
        geometry: Any = (kernel, stride, kernel // 2, 1, groups, bias)
        return self._load(nn.Conv2d(inputs * groups, outputs or stored, *geometry, device="meta"))  # type: ignore[misc]

    def deformable(self, offsets: "State", stride: int = 1, bias: bool = False, square: bool = False) -> nn.Module:
        """A modulated deformable convolution with these weights, and with those of `offsets` for its offsets."""
        conv = self.conv(stride, bias, square=square)
        return DeformableConv(offsets.conv(stride, bias=True, outputs=3 * conv.kernel_size[0] ** 2), conv)

    def upconv(self, depthwise: bool = False) -> nn.Module:
        """A transposed convolution that enlarges by half its kernel."""
        inputs, outputs, kernel, _ = self.shape()
        groups = inputs if depthwise else 1
        geometry: Any = (kernel, kernel // 2, kernel // 4, 0, groups, False)
        return self._load(nn.ConvTranspose2d(inputs, outputs * groups, *geometry, device="meta"))  # type: ignore[misc]

    def norm(self) -> nn.BatchNorm2d:
        """A batch norm with these tensors."""
        # torch refuses an epsilon of zero, which frozen norms may have.
        return self._load(nn.BatchNorm2d(self.shape(1)[0], max(self.eps, 1e-30), device="meta"))

    def group_norm(self) -> nn.Module:
        """A norm of 32 groups with these tensors."""
        return self._load(nn.GroupNorm(32, self.shape(1)[0], device="meta"))

    def discard(self) -> None:
        """Mark all that lies here as serving training only."""
        for name in [name for name in self._unused if f"{name}.".startswith(f"{self.path}.")]:
            del self._unused[name]

    def require_all_used(self) -> None:
        """Raise InputError if the checkpoint holds a tensor that no layer has taken."""
        require_none(list(self._unused), "belongs to no known layer")

    def _load(self, layer: Layer) -> Layer:
        own = [name for name in layer.state_dict() if f"{self.path}.{name}" in self.tensors]
        load_strictly(layer, {name: self.tensors[f"{self.path}.{name}"] for name in own}, f"{self.path}.")
        for name in own:
            self._unused.pop(f"{self.path}.{name}", None)
        layer.source = self.path  # type: ignore[assignment]
        return layer
