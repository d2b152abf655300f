"""DETRs from transformers. The network is the library's own; detbake adds only the pixel mask and the decode."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.core.settings import Preprocess
from detbake.images.letterbox import normalise
from detbake.labels.names import ordered_names
from detbake.models.families.source import Source
from detbake.models.families.transformers.processor import read_preprocess
from detbake.models.formats import pretrained
from detbake.models.heads.query import QueryDecoder
from detbake.models.model import LoadedCheckpoint, Model


@dataclass(frozen=True)
class Architecture:
    """What the library's code, and no config, says about one `model_type`."""

    family: str
    processor: str
    """The class that it is usually saved with."""
    uses_mask: bool = True
    """Whether it attends only to the image inside a padded input, and measures its boxes in that."""
    top_k: int | None = None
    """The detections that its post-processing keeps, if not as many as it has queries."""


ARCHITECTURES = {
    "detr": Architecture("detr", "DetrImageProcessor"),
    "conditional_detr": Architecture("conditional-detr", "ConditionalDetrImageProcessor", top_k=100),
    "deformable_detr": Architecture("deformable-detr", "DeformableDetrImageProcessor", top_k=100),
    "rt_detr": Architecture("rt-detr", "RTDetrImageProcessor", uses_mask=False),
    "rt_detr_v2": Architecture("rt-detr-v2", "RTDetrImageProcessor", uses_mask=False),
    "d_fine": Architecture("d-fine", "RTDetrImageProcessor", uses_mask=False),
    "deimv2": Architecture("deimv2", "RTDetrImageProcessor", uses_mask=False),
    "lw_detr": Architecture("lw-detr", "DeformableDetrImageProcessor", top_k=100),
    "rf_detr": Architecture("rf-detr", "RfDetrImageProcessor"),
}
"""By `model_type`."""
FAMILIES = [architecture.family for architecture in ARCHITECTURES.values()]


def is_pretrained(source: Source) -> bool:
    """Whether it is a folder, or the weights' file inside one."""
    return isinstance(source.given, Path) and (source.given.is_dir() or source.suffix == ".safetensors")


@torch.no_grad()
def load(source: Source) -> LoadedCheckpoint:
    """Load a folder that `save_pretrained` wrote, with the preprocessing, names and score rule of its configs.

    Raises:
        InputError: It holds none of the `ARCHITECTURES`, or transformers is not installed.
    """
    folder = source.given if source.given.is_dir() else source.given.parent
    if folder != source.given and (source.given.name != "model.safetensors" or not (folder / "config.json").is_file()):
        raise InputError("a safetensors file records no architecture; name the folder that save_pretrained wrote")
    architecture = ARCHITECTURES[pretrained.read_model_type(folder, ARCHITECTURES)]
    if source.family not in (None, architecture.family):
        raise InputError(f"it holds a {architecture.family} model, not {source.family}; leave out --family")
    detector = pretrained.read_detector(folder)
    config, stride = detector.config, _input_multiple(detector.config)
    if any(name.endswith("Segmentation") for name in config.architectures or ()):
        raise InputError(f"it is a {config.architectures[0]}; detbake reads only the box detectors of transformers")
    rule, size, guesses = read_preprocess(pretrained.read_processor(folder, architecture.processor), stride)
    if not pretrained.has_processor(folder):
        text = f"the defaults of {architecture.processor}, as the folder has no preprocessor_config.json"
        guesses.append(Assumption("preprocess", text, "--size, --set mean=R,G,B and --set std=R,G,B"))
    rule = source.overrides.take_preprocess(rule)
    is_masked = architecture.uses_mask and rule.placement == "top_left"
    network = _Network(detector, rule if is_masked else None)

    _, queries, logits = network(torch.ones(1, 3, *size))[1].shape
    has_no_object = logits > config.num_labels or not getattr(config, "use_focal_loss", True)
    decoder, classes = QueryDecoder("softmax" if has_no_object else "sigmoid"), logits - has_no_object
    model = Model(
        network=network,
        decoder=decoder,
        classes=classes,
        preprocess=rule,
        nms=decoder.selection(architecture.top_k or queries),
        size=size,
        stride=stride,
        assumptions=tuple(guesses),
        fixed_size="its config sets anchor_image_size" if getattr(config, "anchor_image_size", None) else None,
        reference="own_network",
        may_freeze_size=True,
    )
    names = ordered_names(config.id2label, "its config.json")[:classes] if source.needs_names else ()
    return LoadedCheckpoint(model, architecture.family, "safetensors", names, sha256=pretrained.weights_sha256(folder))


def _input_multiple(config: Any) -> int:
    """A vision transformer cuts its input into windows of whole patches."""
    backbone = config.backbone_config
    if not hasattr(backbone, "num_windows"):
        return 32
    windows = getattr(backbone, "num_windows_side", backbone.num_windows)
    coarsest = round(1 / min([1, *getattr(config, "projector_scale_factors", ())]))
    return int(backbone.patch_size * math.lcm(windows, coarsest))


class _Network(nn.Module):
    """Gives a `QueryDecoder`'s heads.

    An artifact has one input, so the pixel mask is read from the pixels: it ends at the last row and the last column
    that are not wholly of the padding's colour.
    """

    def __init__(self, model: nn.Module, padded_by: Preprocess | None) -> None:
        super().__init__()
        self.model, self.padding = model, None
        if padded_by is not None:
            self.padding = torch.from_numpy(normalise(np.array(padded_by.pad, np.uint8).reshape(1, 1, 1, 3), padded_by))
            self.half_level = 0.5 / (padded_by.divisor * max(padded_by.std))

    def forward(self, pixels: Tensor) -> list[Tensor]:
        if self.padding is None:
            outputs = self.model(pixel_values=pixels, return_dict=True)
            return [outputs.pred_boxes, outputs.logits]
        contrast = (pixels - self.padding).abs().amax(1)
        (rows, height), (columns, width) = (self._image_part(contrast.amax(axis)) for axis in (2, 1))
        mask = (rows[:, :, None] & columns[:, None]).long()
        # The library pads with the mean itself, which lies between two of an image's levels.
        outputs = self.model(pixel_values=pixels * mask[:, None].float(), pixel_mask=mask, return_dict=True)
        return [outputs.pred_boxes * torch.cat([width, height, width, height], 1)[:, None], outputs.logits]

    def _image_part(self, contrast: Tensor) -> tuple[Tensor, Tensor]:
        """From each line's `contrast` [B, N] with the padding: the image's lines [B, N], and their share [B, 1]."""
        counts = torch.arange(1, contrast.shape[1] + 1).float()
        length = ((contrast > self.half_level).float() * counts).amax(1, keepdim=True).clamp(min=1)
        return counts <= length, length / counts[-1:]
