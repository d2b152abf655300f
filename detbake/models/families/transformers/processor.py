"""What one of transformers' image processors does, as an input size and a `Preprocess`."""

import math
from dataclasses import replace
from typing import Any

from PIL.Image import Resampling

from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess, Size, format_size, round_to_stride

_USUAL_ASPECT = 4 / 3


def read_preprocess(processor: Any, stride: int) -> tuple[Preprocess, Size, list[Assumption]]:
    """The rule and the input size that come nearest to `processor`, and the guesses where they cannot equal it."""
    size, is_stretched, guesses = _read_size(processor, stride)
    rule = Preprocess(
        rounding="down",
        placement="stretch" if is_stretched else "top_left",
        divisor=round(1 / processor.rescale_factor, 6) if processor.do_rescale else 1.0,
        # RF-DETR's is the only one that resizes without antialiasing.
        interpolation="linear" if type(processor).__name__.startswith("RfDetr") else "antialiased",
    )
    if processor.do_normalize:
        rule = replace(rule, mean=_per_channel(processor.image_mean), std=_per_channel(processor.image_std))
    if processor.resample != Resampling.BILINEAR:
        rule = replace(rule, interpolation="cubic") if processor.resample == Resampling.BICUBIC else rule
        text = f"{rule.interpolation} resizing in place of Pillow's {Resampling(processor.resample).name.lower()}"
        guesses.append(Assumption("interpolation", text, "--set interpolation=NAME"))
    # The library pads with zeros after normalising.
    red, green, blue = (min(255, max(0, round(mean * rule.divisor))) for mean in rule.mean)
    return replace(rule, pad=(red, green, blue)), size, guesses


def _read_size(processor: Any, stride: int) -> tuple[Size, bool, list[Assumption]]:
    sides, padded = processor.size, processor.pad_size if processor.do_pad else None
    is_stretched = bool(processor.do_resize and sides.height)
    if sides.height or sides.max_height:
        own = (sides.height or sides.max_height, sides.width or sides.max_width)
        size = round_to_stride(own, stride)
        is_exact = own == size and (padded is None or (padded.height, padded.width) == size)
        reason = "" if is_exact else "the nearest that one fixed input comes to its processor's sizes"
    else:
        side = min(sides.longest_edge or math.inf, (sides.shortest_edge or math.inf) * _USUAL_ASPECT)
        size = (max(1, round(side / stride)) * stride,) * 2
        reason = "in which a 4:3 image has about the scale that its processor gives it"
    if not processor.do_resize:
        reason = "although its processor resizes nothing"
    guesses = [Assumption("size", f"an input of {format_size(size)}, {reason}", "--size")] if reason else []
    return size, is_stretched, guesses


def _per_channel(values: Any) -> tuple[float, float, float]:
    red, green, blue = map(float, values if isinstance(values, list | tuple) else [values] * 3)
    return red, green, blue
