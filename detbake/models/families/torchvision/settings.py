"""What torchvision's detectors keep outside their tensors: a pickled model records it, and a state dict does not."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import MAX_TOP_K, NmsSettings, Size
from detbake.models.formats.checkpoint import Checkpoint
from detbake.models.formats.saved import plain
from detbake.models.heads.grid import GridDecoder
from detbake.models.layers.blocks import Wired
from detbake.models.layers.torchvision_modules import own_modules
from detbake.models.model import Model
from detbake.models.own_code import CUSTOM_ADVICE, checked_against_own_code, probe_size

log = logging.getLogger(__name__)

MAX_GROWTH = 1000 / 16
_STEPS_NOT_COMPARED = {
    "": ("postprocess_detections",),
    "transform": ("forward", "resize", "batch_images", "postprocess"),
}
"""A trusted subclass may change the rest, which a comparison on one image of the network's size would show."""


@dataclass(frozen=True)
class PaddedGrid(GridDecoder):
    """A grid for a network that pads its input, since torchvision spreads the anchors over the padded size."""

    padded: Size = (0, 0)

    def _priors(self, level: int, rows: Tensor, columns: Tensor, grid: Sequence[int], size: Sequence[int]) -> Tensor:
        return super()._priors(level, rows, columns, grid, self.padded)


def pickled_detector(checkpoint: Checkpoint, kind: type, generator: type) -> Any:
    """The pickled model as real modules.

    Raises:
        InputError: It is not that `kind` of detector, or has another anchor `generator`.
    """
    assert checkpoint.module is not None
    own: Any = own_modules(checkpoint.module)
    if not issubclass(type(own), kind):
        raise InputError(
            f"{checkpoint.module} wraps a detector, and may change its input or results; save the detector itself "
            f"with torch.save, or {CUSTOM_ADVICE}"
        )
    if not isinstance(own.anchor_generator, generator):
        raise InputError(f"{checkpoint.module.child('anchor_generator')} is no {generator.__name__}; {CUSTOM_ADVICE}")
    if not checkpoint.module.is_live and not type(own.box_coder).__module__.startswith("torchvision."):
        raise InputError(f"its box coder, {type(own.box_coder).__name__}, is not torchvision's; {CUSTOM_ADVICE}")
    for place, steps in _STEPS_NOT_COMPARED.items():
        for step in steps:
            if not getattr(getattr(own.get_submodule(place), step, None), "__module__", "").startswith("torchvision."):
                raise InputError(f"the {step} method of its {place or 'model'} is not torchvision's; {CUSTOM_ADVICE}")
    return own


def recorded_nms(own: Any, score_thresh: float, detections_per_img: int) -> NmsSettings:
    """A threshold or a cap that is not torchvision's default, given here, was chosen by the user and is kept."""
    nms = NmsSettings(iou=float(plain(own.nms_thresh)), multi_label=True)
    if (conf := float(plain(own.score_thresh))) != score_thresh:
        nms = replace(nms, conf=max(conf, 0.0))
    if (cap := int(plain(own.detections_per_img))) != detections_per_img:
        if cap > MAX_TOP_K:
            log.warning("The model keeps %d detections an image, and an export at most %d", cap, MAX_TOP_K)
        nms = replace(nms, max_det=min(cap, MAX_TOP_K))
    return nms


@torch.no_grad()
def apply_box_coder(coder: Any, convs: Sequence[nn.Conv2d], weights: Sequence[float]) -> float:
    """Rescale box convolutions, grouped by value, from the recorded coder's weights to the decoder's `weights`.

    Returns:
        The most by which the coder lets a box grow over its anchor.
    """
    factors = torch.tensor([ours / plain(theirs) for ours, theirs in zip(weights, coder.weights, strict=True)])
    for conv in convs:
        assert conv.bias is not None
        by_channel = factors.repeat_interleave(conv.out_channels // 4)
        conv.weight *= by_channel.view(-1, 1, 1, 1)
        conv.bias *= by_channel
    return math.exp(min(plain(coder.bbox_xform_clip), 80))  # beyond that, float32 overflows anyway


def recorded_normalisation(own: Any) -> tuple[list[float], list[float]]:
    """The mean and the standard deviation that a pickled model's transform records."""
    mean, std = (
        [float(plain(value)) for value in part] for part in (own.transform.image_mean, own.transform.image_std)
    )
    return mean, std


def guessed_normalisation(
    checkpoint: Checkpoint, mean: Sequence[float], std: Sequence[float], channels: int = 3
) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and standard deviation for a state dict: what the user set, or else the family's defaults.

    Raises:
        InputError: They do not suit the model's number of channels.
    """
    overrides = checkpoint.overrides
    if channels == 1 and not ("mean" in overrides and "std" in overrides):
        raise InputError("it takes one channel, for which torchvision has no default; give --set mean=N --set std=N")
    return overrides.take("mean", mean)[:channels], overrides.take("std", std)[:channels]


def state_dict_guesses(checkpoint: Checkpoint, eps: float | None) -> tuple[Assumption, ...]:
    """What must be assumed for a state dict, unless it is one that torchvision published."""
    if checkpoint.published:
        return ()
    return (
        Assumption("anchors", "torchvision's default anchor sizes", "--set anchors=W,H,W,H,..."),
        Assumption("mean", "torchvision's default image mean", "--set mean=R,G,B"),
        Assumption("std", "torchvision's default image std", "--set std=R,G,B"),
        *([] if eps is None else [Assumption("eps", f"a batch-norm epsilon of {eps:g}", "--set eps=N")]),
        Assumption(
            "model",
            "torchvision's default activations, strides, resizing and box coder",
            "a file from torch.save(model, path), which records all of these",
        ),
    )


def normalising(network: nn.Module, mean: Sequence[float], std: Sequence[float], padding: Size = (0, 0)) -> nn.Module:
    """torchvision's models take RGB from 0 to 1, normalise it themselves, and then add rows and columns of zeros."""
    shift, scale = (torch.tensor(values).view(-1, 1, 1) for values in (mean, std))

    def forward(m: Any, x: Tensor) -> list[Tensor]:
        x = (x - shift.to(x.device)) / scale.to(x.device)
        return m.model(nn.functional.pad(x, (0, padding[1], 0, padding[0])) if any(padding) else x)

    return Wired(forward, model=network)


def checked_if_trusted(model: Model, own: Any, checkpoint: Checkpoint) -> Model:
    """`model`, after comparing it with the `own` forward pass of a trusted checkpoint.

    Raises:
        InputError: The two disagree.
    """
    assert checkpoint.module is not None
    if not checkpoint.module.is_live:
        return model

    def detect(pixels: Tensor) -> Tensor:
        size = probe_size(model)
        own.transform.min_size, own.transform.max_size = (min(size),), max(size)
        own.transform.fixed_size = own.transform.fixed_size and size[::-1]
        own.score_thresh, own.detections_per_img = 0.0, 100
        found = own(list(pixels))[0]
        return torch.cat([found["boxes"], found["scores"][:, None], found["labels"][:, None]], 1)

    return checked_against_own_code(model, detect)
