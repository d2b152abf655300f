"""torchvision's ResNet and feature pyramid, sized from a state dict: any depth, width or grouping."""

from collections import OrderedDict
from collections.abc import Mapping

from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from detbake.core.errors import InputError
from detbake.models.weights import count_members, shape_of

_BODY = "backbone.body"


def build_backbone(tensors: Mapping[str, Tensor]) -> BackboneWithFPN:
    """Gives one level for each lateral convolution, up to stride 32, and then strides 64 and 128."""
    widths = [shape_of(tensors, f"{_BODY}.bn1.weight", rank=1)[0]]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv1=nn.Conv2d(3, widths[0], 7, 2, 3, bias=False),
        bn1=nn.BatchNorm2d(widths[0]),
        relu=nn.ReLU(),
        maxpool=nn.MaxPool2d(3, 2, 1),
    )
    for stage in range(1, 5):
        layers[f"layer{stage}"], width = _stage(tensors, f"{_BODY}.layer{stage}", widths[-1], 1 if stage == 1 else 2)
        widths.append(width)
    laterals = count_members(tensors, "backbone.fpn.inner_blocks")
    if laterals not in (3, 4):
        raise InputError(f"backbone.fpn.inner_blocks has {laterals} levels, expected 3 or 4")
    channels, p6_inputs = shape_of(tensors, "backbone.fpn.extra_blocks.p6.weight")[:2]
    taps = {f"layer{stage}": str(level) for level, stage in enumerate(range(5 - laterals, 5))}
    extra = LastLevelP6P7(channels if p6_inputs == channels else widths[-1], channels)
    return BackboneWithFPN(nn.Sequential(layers), taps, widths[-laterals:], channels, extra)


def _stage(tensors: Mapping[str, Tensor], name: str, inputs: int, stride: int) -> tuple[nn.Module, int]:
    """The stage and its output channels. Its first block sets the shapes that the others must have."""
    is_bottleneck = any(key.startswith(f"{name}.0.bn3.") for key in tensors)
    outputs = shape_of(tensors, f"{name}.0.bn{3 if is_bottleneck else 2}.weight", rank=1)[0]
    blocks = []
    for _ in range(count_members(tensors, name)):
        shortcut = None
        if stride != 1 or inputs != outputs:
            shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
        if is_bottleneck:
            inner = shape_of(tensors, f"{name}.0.bn2.weight", rank=1)[0]
            per_group = shape_of(tensors, f"{name}.0.conv2.weight")[1]
            groups, planes = max(1, inner // per_group), outputs // Bottleneck.expansion
            blocks.append(Bottleneck(inputs, planes, stride, shortcut, groups, 64 * inner / groups / planes))
        else:
            blocks.append(BasicBlock(inputs, outputs, stride, shortcut))
        inputs, stride = outputs, 1
    return nn.Sequential(*blocks), outputs
