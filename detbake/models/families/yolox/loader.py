"""YOLOX: no anchors, centre and size, objectness. Its checkpoints hold tensors alone, whose shapes give the model."""

from collections import OrderedDict
from dataclasses import replace

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import NmsSettings, Preprocess
from detbake.models.families.yolox.network import EPS, STRIDES, Head, Neck, Scale
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.origins import require_upstream, unknown_layer
from detbake.models.formats.saved import SavedModule
from detbake.models.heads.codings import CenterSize
from detbake.models.heads.grid import GridDecoder, unit_anchors
from detbake.models.heads.scores import OBJECTNESS
from detbake.models.layers.blocks import Wired, from_grey
from detbake.models.layers.torch_layers import rebuild_torch_layer
from detbake.models.layers.weights import count_members, load_strictly, shape_of
from detbake.models.model import IMAGENET_MEAN, IMAGENET_STD, Model, guessed_size
from detbake.models.norm_statistics import WRONG_SCALE, measure_fit, settle_activation
from detbake.models.overrides import Overrides
from detbake.models.own_code import CUSTOM_ADVICE, best_class_rows, checked_against_own_code

_CURRENT = Preprocess(rounding="down", placement="top_left", restore="nominal", color="bgr", divisor=1.0)
_LEGACY = replace(_CURRENT, color="rgb", divisor=255.0, mean=IMAGENET_MEAN, std=IMAGENET_STD)
_UNIT = replace(_CURRENT, divisor=255.0)
_SCALING_KEYS = ("divisor", "mean", "std")
_CLASSES = {
    r"yolox\.models\.network_blocks": "BaseConv DWConv Bottleneck SPPBottleneck CSPLayer CspLayer Focus",
    r"yolox\.models\.(darknet|losses)": "CSPDarknet CspDarknet IOUloss IouLoss",
    r"yolox\.models\.(yolox|yolo_pafpn|yolo_head)": "YOLOX YOLOPAFPN YOLOXHead YoloxModule YoloPafpn YoloxHead",
}

_CURRENT_GUESSES = (
    Assumption("color", "BGR input", "--set color=rgb"),
    Assumption(
        "family",
        "input from 0 to 255, as since YOLOX 0.1.1",
        "--family yolox-legacy, or --set divisor=N, --set mean=R,G,B and --set std=R,G,B",
    ),
)
_LEGACY_GUESS = Assumption(
    "family", "RGB input with ImageNet's mean and std, whose scale its first batch norm saw", "--family yolox"
)
_UNIT_GUESS = Assumption("divisor", "input from 0 to 1, whose scale its first batch norm saw", "--set divisor=N", "255")


def is_yolox(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has YOLOX's backbone."""
    return any(name.startswith("backbone.backbone.dark2.") for name in checkpoint.tensors)


def is_legacy(checkpoint: Checkpoint) -> bool:
    """Whether the first batch norm saw the normalised input that YOLOX took before 0.1.1."""
    is_told = any(key in checkpoint.overrides for key in _SCALING_KEYS)
    return not is_told and _trained_input(checkpoint) == _LEGACY


def load(checkpoint: Checkpoint, legacy: bool) -> Model:
    """Rebuild a YOLOX, with the normalisation from before 0.1.1 if `legacy`. Raises InputError on a misfit."""
    network, scale, classes = _network(checkpoint)
    saved, side = checkpoint.module, 416 if scale.width <= 24 else 640  # nano and tiny
    model = replace(describe(network, STRIDES, classes, legacy), size=(side, side), channels=scale.channels)
    guesses = [guessed_size(model.size), *(model.assumptions or [_LEGACY_GUESS])]
    is_told = any(key in checkpoint.overrides for key in _SCALING_KEYS)
    if not (legacy or is_told) and _trained_input(checkpoint) == _UNIT:
        model = replace(model, preprocess=_UNIT)
        guesses = [guess for guess in guesses if guess.key != "family"] + [_UNIT_GUESS]
    if saved is None:
        eps = checkpoint.overrides.take("eps", EPS)
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eps = eps
        guesses.append(settle_activation(_in_color(network, scale), model.preprocess, checkpoint.overrides))
        guesses.append(Assumption("eps", f"the batch-norm epsilon of YOLOX's experiments, {EPS:g}", "--set eps=N"))
    model = replace(model, assumptions=tuple(guesses))
    if saved is None or not saved.is_live:
        return model

    def detect(pixels: Tensor) -> Tensor:
        saved.record.head.decode_in_inference = True
        table = saved.record(pixels)[0]
        return best_class_rows(table[:, :4], table[:, 4:5] * table[:, 5:])

    return checked_against_own_code(model, detect)


def describe(network: nn.Module, strides: tuple[int, ...], classes: int, legacy: bool) -> Model:
    """A model with YOLOX's decode, preprocessing and NMS around `network`."""
    return Model(
        network=network,
        decoder=GridDecoder(strides, unit_anchors(strides), CenterSize(), OBJECTNESS),
        classes=classes,
        preprocess=_LEGACY if legacy else _CURRENT,
        nms=NmsSettings(iou=0.45),
        size=(640, 640),
        stride=32,
        assumptions=() if legacy else _CURRENT_GUESSES,
    )


def _network(checkpoint: Checkpoint) -> tuple[nn.Module, Scale, int]:
    """The network, its scale and its number of classes. From a state dict, its activations are SiLU."""
    tensors, saved = checkpoint.tensors, checkpoint.module
    width, patch_values = shape_of(tensors, "backbone.backbone.stem.conv.conv.weight")[:2]
    scale = Scale(
        width=width,
        depth=max(1, count_members(tensors, "backbone.backbone.dark2.1.m")),
        separable=any(".dconv." in name for name in tensors),
        channels=1 if patch_values == 4 else 3,
    )
    classes = shape_of(tensors, "head.cls_preds.0.weight")[0]
    if saved and saved.is_live:
        own = saved.record.float().eval()
        head = Wired(Head.forward, **dict(own.head.named_children()))
        return nn.Sequential(OrderedDict(backbone=own.backbone, head=head)), scale, classes
    if saved:
        require_upstream(saved.walk(), _CLASSES)
    with torch.device("meta"):
        network = nn.Sequential(OrderedDict(backbone=Neck(scale), head=Head(scale, classes)))
    load_strictly(network, tensors)
    if saved:
        _take_recorded_layers(network, saved)
    return network, scale, classes


def _take_recorded_layers(network: nn.Module, saved: SavedModule) -> None:
    """A pickled model records each activation, epsilon, stride, pooling and shortcut."""
    if tuple(saved.child("head").setting("strides")) != STRIDES:
        raise InputError(f"its head has the strides {saved.child('head').get('strides')}; {CUSTOM_ADVICE}")
    names = dict(network.named_modules())
    for layer in saved.walk():
        owner, _, name = layer.path.rpartition(".")
        if layer.kind == "Bottleneck":
            names[layer.path].residual = layer.setting("use_add")
        elif layer.kind == "SPPBottleneck":
            names[layer.path].m.pools = nn.ModuleList(map(rebuild_torch_layer, layer.child("m").children().values()))
        elif layer.home.startswith("torch.") and not layer.children() and layer.path in names:
            setattr(names[owner], name, rebuild_torch_layer(layer))
        elif not layer.children() and not layer.kind.endswith(("Loss", "loss")) and layer.kind != "MaxPool2d":
            raise unknown_layer(layer)


def _in_color(network: nn.Module, scale: Scale) -> nn.Module:
    return from_grey(network) if scale.channels == 1 else network


def _trained_input(checkpoint: Checkpoint) -> Preprocess:
    """The scale of input that the batch norms speak for. Where they cannot tell, it is today's."""
    network, scale, _ = _network(checkpoint)
    stem = _in_color(network.get_submodule("backbone.backbone.stem"), scale)
    log_scale = measure_fit(stem, _CURRENT).log_scale
    if log_scale < WRONG_SCALE or scale.channels == 1:
        return _CURRENT
    if checkpoint.module is None:
        settle_activation(network, _CURRENT, Overrides())
    if not measure_fit(network, _CURRENT).is_genuine:
        return _CURRENT
    # Normalising makes 4.1, and a mere division by 255 makes 5.5. Upstream had only the first, so it gets the doubt.
    return _LEGACY if log_scale < 5.0 else _UNIT
