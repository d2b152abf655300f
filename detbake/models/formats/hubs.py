"""`torchvision:NAME` and `hf://OWNER/REPO/FILE`, fetched and cached by those libraries' own clients."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from detbake.core.errors import InputError
from detbake.core.files import PathLike

TORCHVISION_NAMES = (
    *("fcos_resnet50_fpn", "retinanet_resnet50_fpn", "retinanet_resnet50_fpn_v2"),
    *("ssd300_vgg16", "ssdlite320_mobilenet_v3_large"),
)


@dataclass(frozen=True)
class Located:
    path: Path
    published: str | None = None
    """torchvision's name for the model, if these are its own weights."""
    names: tuple[str, ...] | None = None


def locate(source: PathLike) -> Located:
    """Anything else is a path."""
    text = os.fspath(source)
    if text.startswith("torchvision:"):
        return _from_torchvision(text.partition(":")[2])
    return Located(_from_hugging_face(text) if text.startswith("hf://") else Path(text))


def _from_torchvision(name: str) -> Located:
    import torch
    from torchvision.models import get_model_weights

    if name not in TORCHVISION_NAMES:
        raise InputError(f"torchvision:{name} is not a detector that detbake reads: {', '.join(TORCHVISION_NAMES)}")
    weights = get_model_weights(name).DEFAULT
    try:
        weights.get_state_dict(progress=os.isatty(2), check_hash=True, weights_only=True, map_location="cpu")
    except Exception as error:  # urllib, the hash check and torch.load raise unrelated types
        raise InputError(f"cannot get torchvision:{name} from {weights.url}: {error}") from error
    path = Path(torch.hub.get_dir(), "checkpoints", weights.url.rpartition("/")[2])
    return Located(path, name, tuple(weights.meta["categories"]))


def _from_hugging_face(address: str) -> Path:
    from huggingface_hub import hf_hub_download

    if not (match := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)", address)):
        raise InputError(f"{address} is not of the form hf://OWNER/REPO/FILE or hf://OWNER/REPO@REVISION/FILE")
    try:
        return Path(hf_hub_download(match[1], match[3], revision=match[2]))
    except Exception as error:  # the client and its HTTP library raise unrelated types
        raise InputError(f"cannot get {address}: {' '.join(str(error).split())}") from error
