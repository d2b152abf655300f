"""From a checkpoint's path to a model that is known to run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from detbake.core.errors import InputError
from detbake.core.files import PathLike, file_sha256
from detbake.core.metadata import Assumption
from detbake.core.settings import MAX_CLASSES, require_count
from detbake.models.families.custom.loader import CustomModel
from detbake.models.families.source import Source
from detbake.models.families.table import family_names, load_source
from detbake.models.formats.hubs import locate
from detbake.models.heads.grid import GridDecoder
from detbake.models.layers.blocks import from_grey
from detbake.models.model import LoadedCheckpoint, Model
from detbake.models.overrides import Overrides


def load_checkpoint(
    source: PathLike | CustomModel,
    family: str | None = None,
    names: Sequence[str] | None = None,
    cfg: PathLike | None = None,
    trust: bool = False,
    overrides: Mapping[str, Any] | None = None,
    images: Sequence[Path] = (),
) -> LoadedCheckpoint:
    """Load any source that detbake reads.

    Args:
        source: A path, a hub address or a `CustomModel`.
        family: Only where the file cannot tell.
        names: They replace the checkpoint's class names. With neither, each class is named by its number.
        cfg: Darknet's cfg or Paddle's config.
        trust: Whether the checkpoint's own code may run.
        overrides: The values of `--set`.
        images: Images like those that the model will see, on which a loader may try its guesses.

    Raises:
        InputError: The source holds no usable model, or an option does not apply to it.
    """
    request = Source(source, family, None, trust, Overrides(overrides), needs_names=names is None, images=images)
    if isinstance(source, CustomModel):
        return _named(_settled(load_source(request), request.overrides, family), names)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            f"a checkpoint is a path or a detbake.CustomModel; got a {type(source).__name__}. Save a model of a known "
            "family with torch.save(model, path), or describe the heads of any other with detbake.CustomModel"
        )
    if family not in (None, *family_names()):
        raise InputError(f"unknown family {family!r}; choose from {', '.join(family_names())}")
    located = locate(source)
    path = located.path
    with _blaming(path):
        cfg = None if cfg is None else locate(cfg).path
        loaded = load_source(replace(request, given=path, cfg=cfg, published=located.published))
        loaded = _settled(loaded, request.overrides, family)
        if loaded.model.graph is None:  # an ONNX import has run already
            _try_out(loaded.model)
        loaded = replace(
            loaded, file=located.title or path.name or path.resolve().name, sha256=loaded.sha256 or file_sha256(path)
        )
        return _named(loaded, located.names if names is None else names)


def _settled(loaded: LoadedCheckpoint, overrides: Overrides, family: str | None) -> LoadedCheckpoint:
    """Apply the overrides that every family takes, and drop the guesses that the user has answered."""
    model = loaded.model
    model = replace(model, preprocess=overrides.take_preprocess(model.preprocess))
    overrides.require_all_taken(loaded.family)
    if model.channels == 1:
        model = _taking_color(model, overrides)

    def is_answered(guess: Assumption) -> bool:
        by_set = any(key == guess.key or f"--set {key}=" in guess.flag for key in overrides.texts)
        return by_set or (guess.key == "family" and family is not None)

    guesses = tuple(guess for guess in model.assumptions if not is_answered(guess))
    return replace(loaded, model=replace(model, assumptions=guesses), overrides=overrides.texts)


def _taking_color(model: Model, overrides: Overrides) -> Model:
    """Every artifact takes three channels, so a one-channel network gets a conversion to grey before it."""
    rule = model.preprocess
    if "color" in overrides or len(set(rule.mean)) > 1 or len(set(rule.std)) > 1:
        raise InputError("it takes one channel, so it has no colour order, and one mean and one std")
    network = from_grey(model.network)
    guesses = tuple(guess for guess in model.assumptions if guess.key != "color")
    return replace(model, network=network, preprocess=replace(rule, color="rgb"), channels=3, assumptions=guesses)


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"{path}: {error}") from error
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        # Anything in a pickle may have any type; the loaders' own checks name the faults that real files have.
        raise InputError(f"{path} does not describe a usable model: {error}") from error


def _named(loaded: LoadedCheckpoint, given: Sequence[str] | None) -> LoadedCheckpoint:
    model = loaded.model
    require_count("the number of classes", model.classes, MAX_CLASSES)
    names = tuple((loaded.class_names or map(str, range(model.classes))) if given is None else given)
    if isinstance(model.decoder, GridDecoder) and model.decoder.score_rule.background:
        names = ("background", *names) if len(names) == model.classes - 1 else names
    if len(names) != model.classes:
        raise InputError(
            f"the model has {model.classes} classes but {len(names)} names; give one for each class with --names"
        )
    return replace(loaded, class_names=names)


@torch.no_grad()
def _try_out(model: Model) -> None:
    """Run a small input, so that layers which do not fit together, or a wrong stride, are named now."""
    network, decoder = model.network.eval().requires_grad_(False), model.decoder
    strides = decoder.strides if isinstance(decoder, GridDecoder) else ()
    side = 2 * max([model.stride, *strides])
    hooks = [
        layer.register_forward_pre_hook(partial(_require_channels, getattr(layer, "source", name)))
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d)
    ]
    # Only a grid is known to take so small an input: a query detector may have more queries than it has cells.
    heads = network(torch.zeros(1, 3, *((side, side) if strides and not model.fixed_size else model.size)))
    for hook in hooks:
        hook.remove()
    if isinstance(decoder, GridDecoder) and not model.fixed_size:
        measured = tuple(side // level["boxes"].shape[2] for level in decoder.by_level(heads))
        if measured != strides:
            raise InputError(f"it records strides {list(strides)}, but its layers give {list(measured)}")


def _require_channels(name: str, layer: nn.Module, inputs: tuple[torch.Tensor]) -> None:
    expected = layer.in_channels if isinstance(layer, nn.Conv2d) else layer.num_features
    if inputs[0].shape[1] != expected:
        raise InputError(f"tensor {name}.weight is shaped for {expected} channels, but receives {inputs[0].shape[1]}")
