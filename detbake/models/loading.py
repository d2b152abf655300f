"""From a checkpoint's path to a model that is known to run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detbake.core.errors import InputError
from detbake.core.spec import Size
from detbake.models.checkpoint import read_checkpoint
from detbake.models.families import FAMILIES, choose_family
from detbake.models.model import Model
from detbake.models.names import ordered_names
from detbake.models.unpickle import unpickle


@dataclass(frozen=True)
class LoadedCheckpoint:
    model: Model
    family: str
    weights: str
    """The entry that the weights came from, such as "ema"."""
    class_names: tuple[str, ...]


def load_checkpoint(path: Path, family: str | None = None, names: Sequence[str] | None = None) -> LoadedCheckpoint:
    """`names` replaces the checkpoint's class names. With neither, each class is named by its number."""
    contents = unpickle(path)
    try:
        checkpoint = read_checkpoint(contents)
        family = choose_family(checkpoint, family)
        model = FAMILIES[family].load(checkpoint)
        model = replace(model, size=_round_up(checkpoint.size or model.size, model.stride))
        _try_out(model)
        if names is None and checkpoint.names is not None:
            names = ordered_names(checkpoint.names, "the checkpoint")
        if names is not None and len(names) != model.classes:
            raise InputError(
                f"the model has {model.classes} classes but {len(names)} names; give one for each class with --names"
            )
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        # Anything in a pickle may have any type; the checks above name the faults that real files have.
        raise InputError(f"{path} does not describe a usable model: {error}") from error
    return LoadedCheckpoint(model, family, checkpoint.entry, tuple(names or map(str, range(model.classes))))


def _round_up(size: Any, stride: int) -> Size:
    """As training itself rounds the size that it was asked for."""
    sides = [size] if isinstance(size, int) else size
    return -(-int(sides[0]) // stride) * stride, -(-int(sides[-1]) // stride) * stride


@torch.no_grad()
def _try_out(model: Model) -> None:
    """Run a small input, so that layers which do not fit together, or a wrong stride, are named now."""
    network, decoder = model.network.eval().requires_grad_(False), model.decoder
    side = 2 * max(model.stride, *decoder.strides)
    hooks = [
        layer.register_forward_pre_hook(partial(_require_channels, name))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    heads = network(torch.zeros(1, 3, side, side))
    for hook in hooks:
        hook.remove()
    measured = tuple(side // head.shape[2] for head in heads[:: len(decoder.map_kinds)])
    if measured != decoder.strides:
        raise InputError(f"it records strides {list(decoder.strides)}, but its layers give {list(measured)}")


def _require_channels(name: str, layer: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    expected = layer.in_channels if isinstance(layer, nn.Conv2d) else layer.num_features
    if inputs[0].shape[1] != expected:
        raise InputError(f"tensor {name}.weight is shaped for {expected} channels, but receives {inputs[0].shape[1]}")
