"""`torchvision:NAME` and `hf://OWNER/REPO[/FILE]`, fetched and cached by those libraries' own clients."""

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
_PRETRAINED_FILES = ["config.json", "pr*ocessor_config.json", "model*.safetensors", "model.safetensors.index.json"]
"""All that is taken from a repository of transformers: never code, and never a pickle."""


@dataclass(frozen=True)
class Located:
    """A local file or folder, with what its hub tells about it."""

    path: Path
    published: str | None = None
    """torchvision's name for the model, if these are its own weights."""
    names: tuple[str, ...] | None = None
    title: str | None = None
    """What to call it, where its path has no telling name."""


def locate(source: PathLike) -> Located:
    """Download what a hub address names, unless it is cached. Anything else is a path.

    Raises:
        InputError: The address is malformed, or the hub does not give it.
    """
    text = os.fspath(source)
    if text.startswith("torchvision:"):
        return _from_torchvision(text.partition(":")[2])
    return _from_hugging_face(text) if text.startswith("hf://") else Located(Path(text))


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


def _from_hugging_face(address: str) -> Located:
    from huggingface_hub import hf_hub_download, snapshot_download

    if not (match := re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?(?:/(.+)|/?)", address)):
        raise InputError(
            f"{address} is not of the form hf://OWNER/REPO or hf://OWNER/REPO/FILE, with any @REVISION after REPO"
        )
    repository, revision, file = match.groups()
    try:
        if file:
            return Located(Path(hf_hub_download(repository, file, revision=revision)))
        folder = snapshot_download(repository, revision=revision, allow_patterns=_PRETRAINED_FILES)
        return Located(Path(folder), title=repository)
    except Exception as error:  # the client and its HTTP library raise unrelated types
        raise InputError(f"cannot get {address}: {' '.join(str(error).split())}") from error
