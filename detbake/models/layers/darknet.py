"""Darknet's layers in PyTorch. They are built without memory, so that a cfg is checked before any is spent."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from detbake.models.formats.darknet_cfg import Section
from detbake.models.layers.blocks import Wired

HEADS = ("yolo", "region", "detection")
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": lambda: nn.LeakyReLU(0.1),
    "logistic": nn.Sigmoid,
    "mish": nn.Mish,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "swish": nn.SiLU,
}
_REFUSED_OPTIONS = (
    *("antialiasing", "binary", "cbn", "coordconv", "dontload", "dontloadscales", "extra", "flatten", "flipped"),
    *("maxpool_depth", "numload", "reverse", "rotate", "scale_wh", "share_index", "stretch", "stretch_sway"),
    *("stride_x", "stride_y", "sway", "tree", "weights_type", "xnor", "background", "embedding_layer", "bin_output"),
)
"""Each changes what a layer computes. The others that we pass over concern training."""
_ONLY_VALUES: dict[str, dict[str, tuple[float, ...]]] = {
    "shortcut": {"alpha": (1,), "beta": (1,)},
    "region": {"coords": (4,), "classfix": (0, 1, 2)},
    "detection": {"coords": (4,)},
}
"""For each kind of layer, options that change its result at any value but these."""


@dataclass(frozen=True)
class Shape:
    """The extent of one image's feature map."""

    channels: int
    height: int
    width: int


@dataclass(frozen=True)
class Layer:
    """A section's module, with the earlier layers that feed it."""

    section: Section
    module: nn.Module
    sources: list[int]
    """The layers whose outputs it takes; -1 is the network's input."""
    shape: Shape


def build_layers(sections: list[Section], image: Shape) -> list[Layer]:
    """Build each section for an `image` of that shape. Raises InputError for a layer or option that is not read."""
    layers: list[Layer] = []
    for index, section in enumerate(sections):
        if section.kind not in _BUILDERS:
            raise section.error("this kind of layer is not read")
        for key in _REFUSED_OPTIONS:
            if section.options.get(key, "0") not in ("0", "none") or key == "share_index" in section.options:
                raise section.error(f"the option {key} is not read")
        for key, values in _ONLY_VALUES.get(section.kind, {}).items():
            if section.numbers(key, float, [values[0]])[0] not in values:
                raise section.error(f"the option {key} is read only at {values[0]}")
        link = {"route": "layers", "shortcut": "from", "sam": "from", "scale_channels": "from"}.get(section.kind)
        named = [n + index * (n < 0) for n in section.numbers(link, int)] if link else []
        if not all(0 <= source < index for source in named):
            raise section.error(f"{link} must name earlier layers, and this is layer {index}")
        sources = named if section.kind == "route" else [index - 1, *named]
        with torch.device("meta"):
            module, shape = _BUILDERS[section.kind](section, *(layers[n].shape if n >= 0 else image for n in sources))
        if min(vars(shape).values()) < 1:
            raise section.error("its output is empty; is the size in [net] too small?")
        layers.append(Layer(section, module, sources, shape))
    return layers


def stored_tensors(module: nn.Module) -> Iterator[str]:
    """The names of a layer's tensors, in the file's order."""
    state = module.state_dict()
    for name in ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var", "core.bias", "core.weight"):
        if name in state:
            yield name


def _activation(section: Section, default: str) -> nn.Module:
    name = section.options.get("activation", default)
    if name not in _ACTIVATIONS:
        raise section.error(f"the activation {name} is not read; only {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]()


def _weighted(section: Section, core: nn.Module, norm: nn.Module | None = None) -> nn.Module:
    parts = {"core": core, "norm": norm or nn.Identity(), "act": _activation(section, "logistic")}
    return Wired(lambda m, x: m.act(m.norm(m.core(x))), **parts)


def _slid(x: Shape, channels: int, window: int, stride: int, padding: int) -> Shape:
    return Shape(channels, *((side + padding - window) // stride + 1 for side in (x.height, x.width)))


def _convolutional(section: Section, x: Shape) -> tuple[nn.Module, Shape]:
    filters, size, stride, groups, dilation = (
        section.whole(key, 1, least=1) for key in ("filters", "size", "stride", "groups", "dilation")
    )
    if x.channels % groups or filters % groups:
        raise section.error(f"{groups} groups do not divide its {x.channels} inputs and {filters} filters")
    dilation = 1 if size == 1 else dilation
    padding = (size // 2 if section.whole("pad", 0) else section.whole("padding", 0)) * dilation
    is_normalised = bool(section.whole("batch_normalize", 0))
    conv = nn.Conv2d(x.channels, filters, size, stride, padding, dilation, groups, bias=not is_normalised)
    shape = _slid(x, filters, dilation * (size - 1) + 1, stride, 2 * padding)
    return _weighted(section, conv, nn.BatchNorm2d(filters) if is_normalised else None), shape


def _connected(section: Section, x: Shape) -> tuple[nn.Module, Shape]:
    if section.whole("batch_normalize", 0):
        raise section.error("the option batch_normalize is not read")
    outputs = section.whole("output", 1, least=1)
    weight, bias = (nn.Parameter(torch.empty(shape)) for shape in ((outputs, math.prod(vars(x).values())), outputs))
    core = Wired(lambda m, x: functional.linear(x.flatten(1), m.weight, m.bias), weight=weight, bias=bias)
    return _weighted(section, core), Shape(outputs, 1, 1)


def _local(section: Section, x: Shape) -> tuple[nn.Module, Shape]:
    """A convolution with weights of its own at every position."""
    filters, size, stride = (section.whole(key, 1, least=1) for key in ("filters", "size", "stride"))
    padding = section.whole("pad", 0)
    y = _slid(x, filters, size, stride, 2 * padding)

    def forward(m: Any, pixels: Tensor) -> Tensor:
        padded = functional.pad(pixels, [padding] * 4)
        rows, columns = ([slice(n, n + stride * count, stride) for n in range(size)] for count in (y.height, y.width))
        patches = torch.stack([padded[:, :, row, column] for row in rows for column in columns], 2)
        by_position = patches.reshape(-1, m.weight.shape[2], y.height * y.width).permute(2, 0, 1)
        return (by_position @ m.weight.transpose(1, 2)).permute(1, 2, 0).reshape(-1, *m.bias.shape) + m.bias

    shapes = ((y.height * y.width, filters, x.channels * size * size), (filters, y.height, y.width))
    weight, bias = (nn.Parameter(torch.empty(shape)) for shape in shapes)
    return _weighted(section, Wired(forward, weight=weight, bias=bias)), y


def _maxpool(section: Section, x: Shape) -> tuple[nn.Module, Shape]:
    stride = section.whole("stride", 1, least=1)
    size = section.whole("size", stride, least=1)
    padding = section.whole("padding", size - 1)
    y, before = _slid(x, x.channels, size, stride, padding), padding // 2
    if before > size // 2:
        raise section.error("its padding is larger than its size")
    pool = nn.MaxPool2d(size, stride, before)
    if y == _slid(x, x.channels, size, stride, 2 * before):
        return pool, y
    # The odd row and column of padding lie below and to the right, where repeating the edge changes no maximum.
    return Wired(lambda m, x: m.pool(_repeat_last(_repeat_last(x, 2), 3)), pool=pool), y


def _repeat_last(x: Tensor, axis: int) -> Tensor:
    return torch.cat([x, x[(slice(None),) * axis + (slice(-1, None),)]], axis)


def _route(section: Section, *inputs: Shape) -> tuple[nn.Module, Shape]:
    groups, group = section.whole("groups", 1, least=1), section.whole("group_id", 0)
    if len({(x.height, x.width) for x in inputs}) > 1:
        raise section.error(f"it joins maps of different sizes: {', '.join(f'{x.height}x{x.width}' for x in inputs)}")
    if group >= groups or any(x.channels % groups for x in inputs):
        raise section.error(f"its inputs have no group {group} of {groups}")
    widths = [x.channels // groups for x in inputs]

    def forward(m: Any, *maps: Tensor) -> Tensor:
        parts = [x[:, group * n : (group + 1) * n] if groups > 1 else x for x, n in zip(maps, widths, strict=True)]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    return Wired(forward), replace(inputs[0], channels=sum(widths))


def _shortcut(section: Section, x: Shape, *others: Shape) -> tuple[nn.Module, Shape]:
    """Maps of unequal depth are added over the channels that both have."""
    if any((other.height, other.width) != (x.height, x.width) for other in others):
        raise section.error("it adds maps of different sizes")

    def forward(m: Any, total: Tensor, *maps: Tensor) -> Tensor:
        for added, shape in zip(maps, others, strict=True):
            if shape.channels < x.channels:
                total = torch.cat([total[:, : shape.channels] + added, total[:, shape.channels :]], 1)
            else:
                total = total + (added if shape == x else added[:, : x.channels])
        return m.act(total)

    return Wired(forward, act=_activation(section, "linear")), x


def _gate(section: Section, gate: Shape, x: Shape) -> tuple[nn.Module, Shape]:
    return Wired(lambda m, gate, x: m.act(gate * x), act=_activation(section, "linear")), x


def _upsample(section: Section, x: Shape) -> tuple[nn.Module, Shape]:
    stride = section.whole("stride", 2, least=1)
    if section.numbers("scale", float, [1.0]) != [1]:
        raise section.error("the option scale is not read")
    return nn.Upsample(scale_factor=stride), Shape(x.channels, x.height * stride, x.width * stride)


def _reorg(section: Section, x: Shape) -> tuple[nn.Module, Shape]:
    """Not space-to-depth: Darknet reads its buffer as if it had fewer, larger maps."""
    n = section.whole("stride", 1, least=1)
    if x.channels % (n * n) or x.height % n or x.width % n:
        raise section.error(f"the stride {n} does not divide its input")

    def forward(m: Any, maps: Tensor) -> Tensor:
        height, width = maps.shape[2:]
        cut = maps.reshape(-1, x.channels // (n * n) * height, n, width, n).permute(0, 2, 4, 1, 3)
        return cut.reshape(-1, x.channels * n * n, height // n, width // n)

    return Wired(forward), Shape(x.channels * n * n, x.height // n, x.width // n)


_BUILDERS: dict[str, Callable[..., tuple[nn.Module, Shape]]] = {
    **dict.fromkeys(("convolutional", "conv"), _convolutional),
    **dict.fromkeys(("connected", "conn"), _connected),
    **dict.fromkeys(("maxpool", "max"), _maxpool),
    **dict.fromkeys(("sam", "scale_channels"), _gate),
    **dict.fromkeys(("dropout", *HEADS), lambda section, x: (nn.Identity(), x)),
    "avgpool": lambda section, x: (nn.AdaptiveAvgPool2d(1), Shape(x.channels, 1, 1)),
    "local": _local,
    "reorg": _reorg,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
}
