"""ResNets and feature pyramids under torchvision's names, of any depth, width or grouping."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from detbake.models.layers.blocks import Wired, chain, doubled
from detbake.models.layers.state import State


def residual(steps: Sequence[nn.Module], shortcut: nn.Module | None) -> nn.Module:
    """A residual block. `steps` are normalised convolutions, with a ReLU between each two and after the sum."""
    body = nn.Sequential(*(layer for step in steps for layer in (nn.ReLU(), step)))[1:]
    return Wired(lambda m, x: (m.body(x) + m.shortcut(x)).relu(), body=body, shortcut=shortcut or nn.Identity())


def staged(stem: nn.Module, stages: list[nn.Module]) -> nn.Module:
    """Gives the output of every stage."""
    return Wired(lambda m, x: chain(m.stem(x), m.stages)[1:], stem=stem, stages=stages)


def normalised(state: State, stride: int = 1) -> nn.Module:
    """A Sequential of a convolution and its norm."""
    return nn.Sequential((state / 0).conv(stride), (state / 1).norm())


def block(state: State, stride: int, shortcut: nn.Module | None, strides_first: bool = False) -> nn.Module:
    """A basic block or a bottleneck. Caffe's bottleneck `strides_first`, in its 1x1 convolution."""
    is_bottleneck = bool(state / "conv3" or state / "bn3")
    strided = 2 if is_bottleneck and not strides_first else 1
    steps = []
    for number in range(1, 4 if is_bottleneck else 3):
        conv = conv_or_deformable(state / f"conv{number}", stride if number == strided else 1, square=number == 2)
        steps.append(nn.Sequential(conv, (state / f"bn{number}").norm()))
    return residual(steps, shortcut)


def conv_or_deformable(state: State, stride: int = 1, bias: bool = False, square: bool = False) -> nn.Module:
    """The convolution that `state` holds, which is deformable if it has offsets beside it."""
    if state / "offset":
        return (state / "conv").deformable(state / "offset", stride, bias, square)
    return state.conv(stride, bias, square=square)


def resnet(body: State, stem: State, strides_first: bool = False) -> nn.Module:
    """Gives strides 4, 8, 16 and 32."""
    stages: list[nn.Module] = []
    for number in range(1, 5):
        first, *rest = (body / f"layer{number}").members()
        stride = 1 if number == 1 else 2
        shortcut = normalised(first / "downsample", stride) if first / "downsample" or stride > 1 else None
        blocks = [block(first, stride, shortcut, strides_first), *(block(state, 1, None) for state in rest)]
        stages.append(nn.Sequential(*blocks))
    start = nn.Sequential((stem / "conv1").conv(2), (stem / "bn1").norm(), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    return staged(start, stages)


def pyramid(laterals: Sequence[State], outputs: Sequence[State], extra: State) -> nn.Module:
    """Gives a level for each lateral convolution, up to stride 32, and then strides 64 and 128."""
    return Wired(
        _pyramid,
        laterals=[state.conv(bias=True) for state in laterals],
        outputs=[state.conv(bias=True) for state in outputs],
        p6=(extra / "p6").conv(2, bias=True),
        p7=(extra / "p7").conv(2, bias=True),
    )


def _pyramid(m: Any, features: list[Tensor]) -> list[Tensor]:
    merged = [lateral(feature) for lateral, feature in zip(m.laterals, features[-len(m.laterals) :], strict=True)]
    for level in reversed(range(len(merged) - 1)):
        merged[level] = merged[level] + doubled(merged[level + 1])
    levels = [output(feature) for output, feature in zip(m.outputs, merged, strict=True)]
    p6 = m.p6(levels[-1] if m.p6.in_channels == m.p6.out_channels else features[-1])
    return [*levels, p6, m.p7(p6.relu())]
