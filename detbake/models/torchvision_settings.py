"""What torchvision's detectors keep outside their tensors: a pickled model records it, and a state dict does not."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from detbake.core.errors import InputError
from detbake.core.metadata import Assumption
from detbake.models.checkpoint import Checkpoint
from detbake.models.layers import Wired


def recorded_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.module is None:
        return {}
    owners = (checkpoint.module, checkpoint.module.child("transform"), checkpoint.module.child("anchor_generator"))
    return {name: value for owner in owners for name, value in vars(owner.record).items()}


def assumptions(checkpoint: Checkpoint) -> tuple[Assumption, ...]:
    if checkpoint.module or checkpoint.published:
        return ()
    return (Assumption("anchors", "torchvision's default anchors and normalisation", "torch.save(model, path)"),)


def apply_recorded_layers(network: nn.Module, checkpoint: Checkpoint) -> None:
    """Take a pickled model's norm settings, and refuse layers that tensor shapes could not have told us of."""
    layers = {getattr(layer, "source", name): layer for name, layer in network.named_modules()}
    for saved in checkpoint.module.walk() if checkpoint.module else ():
        layer = layers.get(saved.path)
        if not saved.home.startswith(("torch.", "torchvision.")):
            raise InputError(f"unknown layer {saved}")
        for setting in ("eps", "num_groups"):
            if hasattr(layer, setting):
                setattr(layer, setting, saved.setting(setting) or 1e-30)
        if isinstance(layer, nn.Conv2d) and any(
            saved.get(key) != getattr(layer, key) for key in ("stride", "dilation")
        ):
            raise InputError(f"layer {saved} has a stride or dilation that is not the usual one")


def normalising(network: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """torchvision's models take RGB from 0 to 1 and normalise it themselves."""
    shift, scale = (torch.tensor(values).view(3, 1, 1) for values in (mean, std))
    return Wired(lambda m, x: m.model((x - shift.to(x.device)) / scale.to(x.device)), model=network)
