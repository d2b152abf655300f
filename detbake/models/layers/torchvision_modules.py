"""A pickled torchvision detector as real modules, so that every layer computes what its recorded settings say."""

from collections import OrderedDict
from importlib import import_module

import torch
from torch import nn

from detbake.core.errors import InputError
from detbake.models.formats.origins import require_upstream, unknown_layer
from detbake.models.formats.saved import TRUST_ADVICE, SavedModule
from detbake.models.layers.weights import require_none

_CLASSES = {r"torchvision\.(models|ops)(\.\w+)+": ""}
_BOOKKEEPING = set(vars(nn.Module()))


def own_modules(saved: SavedModule) -> nn.Module:
    """The model in FP32. Unless the file is trusted, it must hold nothing but torch's and torchvision's classes."""
    if not saved.is_live:
        require_upstream(saved.walk(), _CLASSES)
    diverged = [name for name, tensor in saved.state_dict().items() if not torch.isfinite(tensor).all()]
    require_none(diverged, "holds NaN or infinity; training may have diverged")
    return (saved.record if saved.is_live else _revive(saved)).float().eval().requires_grad_(False)


def with_plain_norms(module: nn.Module) -> nn.Module:
    """Replace the frozen and synchronised batch norms in `module` by plain ones, which fuse into convolutions."""
    from torchvision.ops import FrozenBatchNorm2d

    for name, child in module.named_children():
        if type(child) in (FrozenBatchNorm2d, nn.SyncBatchNorm):
            # torch refuses an epsilon of zero, which frozen norms may have.
            plain = nn.BatchNorm2d(len(child.running_mean), max(child.eps, 1e-30))  # type: ignore[arg-type,type-var]
            plain.load_state_dict(child.state_dict(), strict=False)
            setattr(module, name, plain.eval())
        else:
            with_plain_norms(child)
    return module


def _revive(saved: SavedModule) -> nn.Module:
    """An instance of the installed class with the recorded attributes. No constructor runs."""
    try:
        kind = getattr(import_module(saved.home), saved.kind)
    except (ImportError, AttributeError):
        kind = None
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise unknown_layer(saved, "the installed torch and torchvision do not have it")
    layer = kind.__new__(kind)
    nn.Module.__init__(layer)
    for name in vars(saved.record).keys() - _BOOKKEEPING:
        if callable(getattr(kind, name, None)) and name != "_compiled_call_impl":
            raise InputError(f"layer {saved} has had its {name} method replaced; {TRUST_ADVICE}")
        vars(layer)[name] = saved.get(name)
    vars(layer).pop("_compiled_call_impl", None)
    tensors = saved.tensors()
    for name in (*saved.get("_parameters", {}), *saved.get("_buffers", {}), *tensors):
        vars(layer).pop(name, None)  # pruning leaves a stale copy of its weight here
        if name not in tensors:
            layer._parameters[name] = None
        elif name in saved.get("_buffers", {}):
            layer._buffers[name] = tensors[name]
        else:
            layer._parameters[name] = nn.Parameter(tensors[name].detach(), requires_grad=False)
    children = {name: _revive(child) for name, child in saved.children().items()}
    vars(layer)["_modules"] = OrderedDict((name, children.get(name)) for name in saved.get("_modules"))
    return layer
