"""Finding the weights, and what was recorded about them, among all that a training run saves."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.utils import prune

from detbake.core.errors import InputError
from detbake.core.settings import MAX_SIDE, Size
from detbake.models.formats.saved import SavedModule, effective_tensors, is_module, plain
from detbake.models.overrides import Overrides

# In order of preference: averaged weights are the ones that training validated.
_WEIGHT_ENTRIES = (
    *("ema", "model_ema", "ema_model", "ema_state_dict", "state_dict_ema"),
    *("model", "state_dict", "model_state_dict", "model_state", "module", "net"),
)
_WRAPPERS = ("module", "_orig_mod")
_WRAPPER_PREFIX = re.compile(rf"^(?:(?:{'|'.join(_WRAPPERS)}|model)\.)+(?!\d)")
_NAME_ENTRIES = ("names", "class_names", "classes", "categories")


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's weights, and all that was recorded or given about them."""

    entry: str
    """Where the weights were found, such as "ema"."""
    tensors: dict[str, Tensor]
    module: SavedModule | None = None
    """The module tree, if the whole model was pickled."""
    names: Any = None
    """Class names as recorded: a list, a map from ids, or None."""
    size: Size | None = None
    """The training size, if it is recorded."""
    cfg: Path | None = None
    """The training config, if the user gave it."""
    published: str | None = None
    """torchvision's name for the model, if these are its own weights."""
    overrides: Overrides = field(default_factory=Overrides)

    def has(self, place: str) -> bool:
        """Whether a tensor has this name, or lies below it."""
        return any(f"{name}.".startswith(f"{place}.") for name in self.tensors)


def read_checkpoint(contents: Any) -> Checkpoint:
    """Find the weights, class names and size in the unpickled `contents` of a file.

    Raises:
        InputError: It holds no model and no state dict.
    """
    entry, weights = _find_weights(contents)
    module = _unwrap(SavedModule(weights)) if is_module(weights) else None
    if module and module.is_live:
        _apply_pruning(module)
    state = module.state_dict() if module else effective_tensors(weights)
    # n_averaged is the step counter of torch's own EMA wrapper.
    tensors = {_WRAPPER_PREFIX.sub("", name): value for name, value in state.items() if name != "n_averaged"}
    top = _fields(contents)
    own = _fields(module.record) if module else {}
    names = (record.get(key) for record in (own, top) for key in _NAME_ENTRIES)
    settings = (top, _fields(top.get("train_args")), _fields(top.get("opt")), _fields(own.get("args")))
    return Checkpoint(
        entry=".".join(entry) or "the whole file",
        tensors=tensors,
        module=module,
        names=next((value for value in names if isinstance(value, list | tuple | dict)), None),
        size=next(filter(None, (_read_size(record.get("imgsz")) for record in settings)), None),
    )


def _read_size(recorded: Any) -> Size | None:
    """Training keeps `imgsz` as it was typed: 640, 640.0, "1280", [384, 640] or "384,640". Else it tells nothing."""
    recorded = plain(recorded)
    text = str([plain(side) for side in recorded] if isinstance(recorded, list | tuple) else recorded)
    match = re.fullmatch(r"[\[(' ]*(\d{1,5})(?:\.0)?(?:[x,' ]+(\d{1,5})(?:\.0)?)?[\])', ]*", text)
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    return sides if 0 < min(sides) <= max(sides) <= MAX_SIDE else None


def _apply_pruning(model: SavedModule) -> None:
    for layer in model.walk():
        for hook in list(layer.get("_forward_pre_hooks", {}).values()):
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(layer.record, hook._tensor_name)


def _fields(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _find_weights(value: Any, trail: tuple[str, ...] = ()) -> tuple[tuple[str, ...], Any]:
    fields = _fields(value)
    is_state = bool(fields) and all(isinstance(k, str) and isinstance(v, Tensor) for k, v in fields.items())
    if is_module(value) or is_state:
        return trail, value if is_module(value) else fields
    for key in _WEIGHT_ENTRIES:
        if _fields(fields.get(key)) and len(trail) < 4:
            return _find_weights(fields[key], (*trail, key))
    place = f"entry {'.'.join(trail)!r}" if trail else "it"
    contents = (
        f"its entries are {', '.join(map(str, list(fields)[:8]))}" if fields else f"it is a {type(value).__name__}"
    )
    raise InputError(f"{place} holds no model or state dict ({contents})")


def _unwrap(module: SavedModule) -> SavedModule:
    """See through DataParallel, torch.compile and EMA wrappers. Any other may change what the model computes."""
    children = module.children()
    is_wrapper = module.home.startswith("torch.") or re.search("Ema|EMA", module.kind)
    if is_wrapper and len(children) == 1 and (name := next(iter(children))) in _WRAPPERS:
        return _unwrap(SavedModule(children[name].record))
    return module
