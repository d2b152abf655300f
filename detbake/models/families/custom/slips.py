"""Refusing a CustomModel whose network or decode does not return what its description says.

Outputs on an image cannot show a leftover sigmoid, since honest logits may lie between 0 and 1 too. So the network is
also run with each convolution's result replaced by values of our own, which shows what comes after the last one.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from detbake.core.errors import InputError
from detbake.core.settings import Size
from detbake.images.letterbox import normalise
from detbake.images.scenes import make_scene
from detbake.models.heads.codings import AnchorBoxes, Distances
from detbake.models.heads.decoder import Candidates
from detbake.models.heads.field_codings import FieldCoding, Keypoints, RotatedBoxes
from detbake.models.heads.grid import GridDecoder
from detbake.models.layers.deformable import is_torchvision_operator
from detbake.models.model import Model

_LAYERS = {"conv1d", "conv2d", "conv_transpose2d", "linear"}
_SIGMOID_OF_ONE = 0.7311
_RAW = "Return the last convolution's output as it is"

Replacing = Callable[[Callable[[Tensor], Tensor]], list[Tensor]]
"""Gives the heads, with the result of each layer replaced by a function of it."""


class _Replacing(TorchFunctionMode):
    def __init__(self, values: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._values = values

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_layer = getattr(func, "__name__", None) in _LAYERS or is_torchvision_operator(func)
        return self._values(result) if is_layer else result


def refuse_slips(model: Model, has_anchors: bool, replacing: Replacing | None = None) -> None:
    """Refuse a model that would export and then find the wrong objects.

    Args:
        model: As the CustomModel describes it.
        has_anchors: Whether the description gives anchors.
        replacing: For a network that does not run in torch.

    Raises:
        InputError: With the likely mistake.
    """
    network, random = model.network, torch.Generator().manual_seed(0)
    pixels = torch.from_numpy(normalise(make_scene(model.size, 0).pixels[None], model.preprocess))
    heads = network(pixels.clone())
    _require_inference(network, heads, network(pixels.clone()))

    _require_one_division(network, pixels)

    def replaced(values: Callable[[Tensor], Tensor]) -> list[Tensor]:
        if replacing:
            return replacing(values)
        with _Replacing(values):
            return network(pixels.clone())

    # Two runs of opposite sign leave no head all positive by chance, however few values it has.
    state = random.get_state()
    try:
        noise = replaced(lambda result: 10 * torch.randn(result.shape, generator=random))
        random.set_state(state)
        opposite = replaced(lambda result: -10 * torch.randn(result.shape, generator=random))
        ones, twos = replaced(torch.ones_like), replaced(lambda result: torch.full_like(result, 2))
    except InputError:  # a network may rightly reject such values, and then only its real ones can be judged
        noise = opposite = heads
        ones = twos = [torch.zeros_like(head) for head in heads]
    if not isinstance(model.decoder, GridDecoder):
        real, wild, flat = (model.decoder.decode_all(maps, model.size) for maps in (heads, noise, ones))
        _check_decoded_scores(real["scores"], wild["scores"])
        _check_decoded_boxes(real["boxes"][0], wild["boxes"][0], flat["boxes"][0], model.size)
        _check_decoded_fields(real, wild, flat)
        return
    decoder, kinds = model.decoder, len(model.decoder.map_kinds)
    wild_maps = [torch.cat(pair) for pair in zip(noise, opposite, strict=True)]
    for level, anchors in enumerate(decoder.anchors):
        maps = decoder.by_level(wild_maps)[level]
        boxes, scoring = maps["boxes"], [maps[kind] for kind in ("classes", "quality") if kind in maps]
        for kind, values in zip(("class", "quality"), scoring, strict=False):
            if decoder.score_rule.activation != "none":
                may_be_logs = kind == "class" and decoder.score_rule.activation == "softmax"
                _check_logits(f"level {level}'s {kind} values", values, may_be_logs)
        for coding in decoder.field_codings:
            _check_raw_field(f"level {level}'s", maps[coding.field.name], coding, len(anchors))
        _check_raw_boxes(f"level {level}'s box values", boxes, ones[level * kinds], decoder, len(anchors))
    if decoder.coding == Distances(getattr(decoder.coding, "offset", 0)) and not has_anchors:
        pairs = list(zip(ones[::kinds], twos[::kinds], strict=True))[: len(decoder.strides)]
        _check_units([(b - a).mean() for a, b in pairs], decoder.strides)


def _require_inference(network: nn.Module, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
    if not all(head.isfinite().all() for head in first):
        broken = [name for name, tensor in network.state_dict().items() if not tensor.isfinite().all()]
        cause = f"its tensor {broken[0].removeprefix('model.')} holds them" if broken else "check it and `preprocess`"
        raise InputError(f"the network returns NaN or infinite values for an ordinary image; {cause}")
    kinds = (nn.modules.batchnorm._BatchNorm, nn.modules.dropout._DropoutNd)
    if training := [name for name, layer in network.named_modules() if isinstance(layer, kinds) and layer.training]:
        raise InputError(
            f"the network's {training[0].removeprefix('model.')} stays in training mode after eval(); "
            "see that an overridden train() passes its mode on"
        )
    if not all(a.shape == b.shape and a.allclose(b, atol=1e-4) for a, b in zip(first, second, strict=True)):
        raise InputError(
            "the network gives other results each time for the same image, as in training mode. Look for random "
            "numbers, state kept between calls, or functional.dropout without training=self.training"
        )


def _require_one_division(network: nn.Module, pixels: Tensor) -> None:
    """Unless the network was trained on such faint input, as its first batch norm would show."""
    peaks: list[float] = []
    convs = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer.out_channels > 1]
    hooks = [conv.register_forward_pre_hook(lambda _, x: peaks.append(float(x[0].abs().max()))) for conv in convs]
    network(pixels.clone())
    for hook in hooks:
        hook.remove()
    variances = [tensor for name, tensor in network.named_buffers() if name.endswith("running_var")]
    is_faint = bool(peaks) and abs(peaks[0] * 255 / float(pixels.abs().max()) - 1) < 0.2 and peaks[0] < 0.02
    if is_faint and not (variances and variances[0].mean() < 1e-4):
        raise InputError("the network divides its input by 255, and so does `preprocess`; give Preprocess(divisor=1)")


def _extent(values: Tensor) -> tuple[float, float]:
    finite = values[~values.isnan()]
    return (float(finite.min()), float(finite.max())) if finite.numel() else (0.0, 0.0)


def _is_squashed(values: Tensor) -> bool:
    low, high = _extent(values)
    return low >= 0 and low + 0.5 < high <= 1


def _check_logits(name: str, values: Tensor, may_be_logs: bool) -> None:
    low, high = _extent(values)
    if _is_squashed(values):
        raise InputError(
            f"{name} always lie between 0 and 1, so a sigmoid or softmax was left in the head, and the score rule "
            f"would apply another. {_RAW}, or give scores=ScoreRule('none')"
        )
    if -0.5 <= low < 0.01 and high > 5:
        raise InputError(f"{name} are never much below 0, so an activation such as ReLU was left in the head. {_RAW}")
    if -0.01 < high <= 0 and low < -5 and not may_be_logs:
        raise InputError(f"{name} are never above 0, so a log-sigmoid or log-softmax was left in the head. {_RAW}")


def _check_raw_boxes(name: str, wild: Tensor, flat: Tensor, decoder: GridDecoder, anchors: int) -> None:
    coding = decoder.coding
    if any(flat.shape[axis] > 1 and (flat.diff(dim=axis) > 1e-4).flatten(2).all(2).any() for axis in (2, 3)):
        raise InputError(
            f"{name} grow with the cell's position, so they are already decoded, and `boxes` would decode them again. "
            f"{_RAW}, or give `decode` in place of `boxes`"
        )
    sizes = wild if isinstance(coding, Distances) else wild[:, 2 * anchors :]
    is_squashed_again = isinstance(coding, AnchorBoxes) and _is_squashed(wild[:, : 2 * anchors])
    if is_squashed_again or (isinstance(coding, Distances) and coding.bins and _is_squashed(wild)):
        raise InputError(
            f"{name} always lie between 0 and 1, so a sigmoid or softmax was left in the head, and "
            f"{type(coding).__name__} would apply another. {_RAW}"
        )
    low, high = _extent(sizes)
    if getattr(coding, "size", None) == "exp" and 0 < low < 1e-3 and high > 1e3:
        raise InputError(f"{name} have been through exp, and {type(coding).__name__} would apply it again. {_RAW}")


def _check_raw_field(level: str, wild: Tensor, coding: FieldCoding, anchors: int) -> None:
    if isinstance(coding, Keypoints) and coding.confidence:
        logits = wild.unflatten(1, (coding.count, 3, anchors))[:, :, 2]
    elif isinstance(coding, RotatedBoxes) and coding.angle == "sigmoid":
        logits = wild
    else:
        return
    low, high = _extent(logits)
    if _is_squashed(logits) or (isinstance(coding, RotatedBoxes) and -math.pi <= low < low + 0.5 < high <= math.pi):
        name = "keypoint confidences" if isinstance(coding, Keypoints) else "angles"
        raise InputError(
            f"{level} {name} always lie between {low:.2g} and {high:.2g}, so a sigmoid was left in the head, and "
            f"{type(coding).__name__} would apply another. {_RAW}"
        )


def _check_decoded_fields(real: Candidates, wild: Candidates, flat: Candidates) -> None:
    if "keypoints" in real:
        low, high = _extent(torch.cat([real["keypoints"], wild["keypoints"]])[..., 2])
        if low < -1e-3 or high > 1.001:
            raise InputError("decode must return keypoint confidences from 0 to 1; is a sigmoid missing?")
        boxes, points = flat["boxes"][0], flat["keypoints"][0, :, :, :2].mean(1)
        spans = [(places.amax(0) - places.amin(0)).max() for places in ((boxes[:, :2] + boxes[:, 2:]) / 2, points)]
        if spans[1] < 0.3 * spans[0]:
            raise InputError(
                "decode must return keypoints in input pixels, but they do not move with their boxes; "
                "are they normalised, in cells, or still offsets?"
            )
    if "rotated_boxes" in real and real["rotated_boxes"][..., 4].abs().quantile(0.9) > 4 * math.pi:
        raise InputError("decode must return the angles of rotated boxes in radians; are they in degrees?")


def _check_units(gains: Sequence[Tensor], strides: Sequence[int]) -> None:
    """A learned scale stays near 1, far below the stride."""
    ratios = [float(gain) / stride for gain, stride in zip(gains, strides, strict=True)]
    is_exact = max(strides) > 1 and all(abs(ratio - 1) < 1e-3 for ratio in ratios)
    if is_exact or (max(strides) >= 4 * min(strides) and 0.5 < min(ratios) <= max(ratios) < 2 * min(ratios)):
        raise InputError(
            "the head multiplies its distances by the stride, and Distances would do so again. "
            f"For distances in pixels, give anchors=[[(1, 1)]] * {len(strides)}"
        )


def _check_decoded_scores(real: Tensor, wild: Tensor) -> None:
    if not real.isfinite().all():
        raise InputError("decode returns scores that are NaN or infinite for an ordinary image")
    low, high = _extent(wild)
    if real.min() < 0 or real.max() > 1 or low < -1:
        raise InputError("decode must return scores from 0 to 1, and returns logits; is a sigmoid missing?")
    is_narrow = low > 0.2 and low + 0.1 < high < 0.74 and wild.numel() >= 16
    if is_narrow or (abs(high - _SIGMOID_OF_ONE) < 1e-3 and low < 0.6):
        raise InputError(
            f"decode's scores can only lie between {low:.2f} and {high:.2f}, so a sigmoid is applied twice; "
            "is one left in the head?"
        )


def _check_decoded_boxes(real: Tensor, wild: Tensor, flat: Tensor, size: Size) -> None:
    """All are [N, 4]."""
    if real.isnan().any():
        raise InputError("decode returns boxes that are NaN for an ordinary image")
    if all((boxes[:, 2:] < boxes[:, :2] - 1e-3).any(1).float().mean() > 0.3 for boxes in (real, flat)):
        raise InputError(
            "decode must return corners (x1, y1, x2, y2), but many of its boxes end before they start; "
            "are they centres and sizes?"
        )
    centers = (flat[:, :2] + flat[:, 2:]) / 2
    spans = centers.amax(0) - centers.amin(0)
    is_huddled = bool(((spans > 0.3) & (spans < 0.26 * torch.tensor(size[::-1])) & (centers.amin(0) < 3)).all())
    if is_huddled or all(boxes.abs().nanmedian() <= 1 for boxes in (real, wild)):
        raise InputError(
            "decode must return corners in input pixels, but all of its boxes lie in the top left corner; "
            "are they normalised, or in cells?"
        )
