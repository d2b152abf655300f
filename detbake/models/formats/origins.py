"""Whether a pickled layer is upstream's. Its class's name does not show that; the module that defined it does."""

import re
from collections.abc import Iterable

from detbake.core.errors import InputError
from detbake.models.formats.saved import TRUST_ADVICE, SavedModule, recorded_arguments

TORCH_LAYERS = r"torch\.nn\.modules\.\w+"

# The repositories of YOLOv5 and v7 have a top-level `models`, which their PyPI packages put under their own names.
_REPOSITORY = r"(yolov[357]\.)?models\."
_SHARED_CONVS = "Conv DWConv Focus GhostConv Concat"
_SHARED_BLOCKS = "Bottleneck BottleneckCSP C3 C3x C3Ghost C3TR GhostBottleneck SPP SPPF Proto"
_TRANSFORMER = "TransformerBlock TransformerLayer"
_FORK_BLOCKS = "conv_bn_relu_maxpool Shuffle_Block DWConvblock ADD StemBlock ShuffleV2Block BlazeBlock DoubleBlazeBlock"
"""Of YOLOv5-Lite and YOLOv5-face."""
YOLO_CLASSES = {
    _REPOSITORY + "common": f"{_SHARED_CONVS} {_SHARED_BLOCKS} {_TRANSFORMER} {_FORK_BLOCKS} C3SPP CrossConv "
    "MP SP DownC ReOrg RepConv SPPCSPC Shortcut ImplicitA ImplicitM",
    _REPOSITORY + "experimental": "CrossConv GhostConv GhostBottleneck",
    _REPOSITORY + "yolo": "Model DetectionModel SegmentationModel Detect IDetect IAuxDetect IKeypoint Segment",
    # Until May 2023, `ultralytics.nn.modules` was one file.
    r"ultralytics\.nn\.modules(\.conv)?": f"{_SHARED_CONVS} ConvTranspose RepConv "
    "CBAM ChannelAttention SpatialAttention",
    r"ultralytics\.nn\.modules(\.transformer)?": _TRANSFORMER,
    r"ultralytics\.nn\.modules(\.block)?": f"{_SHARED_BLOCKS} C1 C2 C2f DFL",
    r"ultralytics\.nn\.modules(\.head)?": "Detect Segment Pose",
    r"ultralytics\.nn\.modules\.head": "OBB Segment26 Pose26 OBB26 v10Detect "
    "WorldDetect YOLOEDetect YOLOESegment YOLOESegment26",
    r"ultralytics\.nn\.modules\.block": "C3f C3k C3k2 C2PSA C2fPSA PSA PSABlock Attention A2C2f ABlock AAttn "
    "RepNCSPELAN4 ELAN1 RepCSP RepBottleneck AConv ADown SPPELAN CBLinear CBFuse Silence "
    "SCDown C2fCIB CIB RepVGGDW Proto26 RealNVP "
    "C2fAttn MaxSigmoidAttnBlock BNContrastiveHead Residual SwiGLUFFN SAVPE",
    r"ultralytics\.nn\.tasks": "DetectionModel SegmentationModel PoseModel OBBModel YOLOv10DetectionModel "
    "WorldModel YOLOEModel YOLOESegModel",
    r"ultralytics\.nn\.(modules\.(block|conv|head|transformer)|tasks)": "RTDETRDetectionModel RTDETRDecoder "
    "HGStem HGBlock LightConv RepC3 ResNetLayer ResNetBlock AIFI MLP MSDeformAttn "
    "DeformableTransformerDecoder DeformableTransformerDecoderLayer",
}
"""For each pattern of module names, the classes there whose forward passes detbake knows."""

_UPSTREAM_FORWARDS = {"forward_fuse", "fuseforward", "forward_split"}
"""Upstream's own fusing and exporting put these methods in the place of a layer's `forward`."""


def unknown_layer(saved: SavedModule, advice: str = TRUST_ADVICE) -> InputError:
    """The error for a layer whose forward pass detbake does not know."""
    return InputError(f"unknown layer {saved}; {advice}")


def is_upstream(layer: SavedModule, classes: dict[str, str]) -> bool:
    """Whether it is torch's own, or one of `classes`, in which no names stand for any class of that module."""
    return any(
        re.fullmatch(home, layer.home) and (not names or layer.kind in names.split())
        for home, names in {TORCH_LAYERS: "", **classes}.items()
    )


def require_upstream(layers: Iterable[SavedModule], classes: dict[str, str], advice: str = TRUST_ADVICE) -> None:
    """Refuse layers that may compute something other than upstream's layer of the same name.

    Args:
        layers: Those that inference runs.
        classes: Upstream's class names, by a pattern for the module that defines them.
        advice: The way forward, for the error.

    Raises:
        InputError: A class is not upstream's, or a layer has a hook or a `forward` of its own.
    """
    for layer in layers:
        if not is_upstream(layer, classes):
            is_namesake = any(layer.kind in names.split() for names in classes.values())
            cause = f"upstream's {layer.kind} is defined elsewhere, so this one may compute something else"
            raise unknown_layer(layer, f"{cause}; {advice}" if is_namesake else advice)
        hooks = [*layer.get("_forward_pre_hooks", {}).values(), *layer.get("_forward_hooks", {}).values()]
        if not all(type(hook).__module__ == "torch.nn.utils.prune" for hook in hooks):
            raise InputError(f"layer {layer} has a forward hook, which may change what it computes; {advice}")
        if layer.get("forward") is not None and replaced_forward(layer) not in _UPSTREAM_FORWARDS:
            raise InputError(f"layer {layer} has had its forward method replaced; {advice}")


def require_research_code(model: SavedModule | None, homes: str) -> None:
    """For families that are built from their tensors alone: a pickled model must record nothing that they ignore."""
    advice = (
        "if it computes what upstream's does, save its state_dict(); otherwise describe it with detbake.CustomModel"
    )
    layers = list(model.walk()) if model else []
    require_upstream(layers, {homes: ""}, advice)
    for layer in layers:
        is_other_activation = layer.home == "torch.nn.modules.activation" and layer.kind != "ReLU"
        if is_other_activation or layer.get("eps", 1e-5) != 1e-5 or layer.get("dilation", 1) not in (1, (1, 1)):
            raise InputError(f"layer {layer} is not as upstream builds it; {advice}")


def replaced_forward(layer: SavedModule) -> str | None:
    """The name of the method of its own that this one layer runs in place of its class's `forward`."""
    method = layer.get("forward")
    if layer.is_live:
        return getattr(method, "__name__", None)
    # pickle writes a bound method as getattr(layer, name), and dill as MethodType(function, layer).
    arguments = recorded_arguments(method)
    if len(arguments) == 2 and arguments[0] is type(layer.record):  # a static method
        return str(arguments[1])
    if len(arguments) != 2 or not any(argument is layer.record for argument in arguments):
        return None
    if arguments[0] is layer.record:
        return arguments[1] if isinstance(arguments[1], str) else None
    owner, name = recorded_arguments(arguments[0]) or (None, None)
    return name if getattr(owner, "__module__", None) == layer.home else None
