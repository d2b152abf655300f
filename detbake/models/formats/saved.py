"""A read-only view of a pickled module tree, whose errors name the layer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from detbake.core.errors import InputError

TRUST_ADVICE = "if you trust the file and its library is installed, add --trust-checkpoint"
ARGUMENTS = "__arguments__"
"""Where a stand-in keeps the arguments that it was called with."""
_COUNTERS = ("total_ops", "total_params")


def recorded_arguments(value: object) -> tuple[Any, ...]:
    """What a stand-in was called with; nothing for any other value."""
    return tuple(getattr(value, ARGUMENTS, ()))


def plain(value: Any) -> Any:
    """Python's own number or list for a tensor, a NumPy value or the stand-in of a NumPy number."""
    if type(value).__name__ == "scalar" and len(arguments := recorded_arguments(value)) == 2:
        code = recorded_arguments(arguments[0])[0]
        return np.frombuffer(arguments[1], code).item() if re.fullmatch(r"[iuf]\d", code) else value
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def effective_tensors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """With pruning masks applied, and without the counters that the profiler thop leaves in every layer."""
    kept = {name: value for name, value in tensors.items() if name.rpartition(".")[2] not in _COUNTERS}
    for name in [name.removesuffix("_orig") for name in kept if name.endswith("_orig")]:
        if f"{name}_mask" in kept:
            kept[name] = kept.pop(f"{name}_orig").detach() * kept.pop(f"{name}_mask")
    return kept


def is_module(value: object) -> bool:
    """Whether it is a torch module, or the stand-in of one."""
    return isinstance(getattr(value, "_modules", None), dict)


@dataclass(frozen=True)
class SavedModule:
    """One pickled layer, live or a stand-in, with its dotted `path` in the model."""

    record: Any
    path: str = ""

    @property
    def kind(self) -> str:
        """The name of its class."""
        return type(self.record).__name__

    @property
    def home(self) -> str:
        """The Python module that defined the class."""
        return type(self.record).__module__

    @property
    def is_live(self) -> bool:
        """Whether it comes from a trusted checkpoint, and so has its own forward pass."""
        return isinstance(self.record, nn.Module)

    def __str__(self) -> str:
        return f"{self.path or 'the model'} ({self.home}.{self.kind})"

    def name_of(self, member: str) -> str:
        """The dotted path of one of its members."""
        return f"{self.path}.{member}" if self.path else member

    def get(self, name: str, default: Any = None) -> Any:
        """A recorded attribute, or `default`."""
        return vars(self.record).get(name, default)

    def setting(self, name: str) -> Any:
        """A recorded attribute. Raises InputError if there is none."""
        if name not in vars(self.record):
            raise InputError(f"layer {self} has no setting {name!r}")
        return self.get(name)

    def children(self) -> dict[str, "SavedModule"]:
        """Its own layers by name, in their order."""
        members = self.get("_modules", {}).items()
        return {name: SavedModule(record, self.name_of(name)) for name, record in members if record is not None}

    def child(self, name: str) -> "SavedModule":
        """One of its own layers. Raises InputError if that is missing."""
        if name not in (children := self.children()):
            raise InputError(f"layer {self.name_of(name)} is missing")
        return children[name]

    def require_only(self, *known: str) -> None:
        """Refuse parts that our forward pass would leave out: they mean that the class was modified."""
        if self.is_live:  # its own forward pass is run, or compared with
            return
        for name, child in self.children().items():
            if name not in known:
                raise InputError(f"unknown layer {child} inside {self}; {TRUST_ADVICE}")
        for name in self.tensors():
            if name not in known:
                raise InputError(f"unexpected tensor {self.name_of(name)} in {self}; {TRUST_ADVICE}")

    def tensors(self) -> dict[str, Tensor]:
        """This layer's own parameters and buffers."""
        members = {**self.get("_parameters", {}), **self.get("_buffers", {})}
        return effective_tensors({name: value for name, value in members.items() if isinstance(value, Tensor)})

    def tensor(self, name: str) -> Tensor:
        """One of its own tensors, in FP32. Raises InputError if that is missing."""
        if name not in (tensors := self.tensors()):
            raise InputError(f"tensor {self.name_of(name)} is missing")
        return tensors[name].detach().float()

    def walk(self) -> Iterator["SavedModule"]:
        """This layer and all below it, parents first."""
        yield self
        for child in self.children().values():
            yield from child.walk()

    def state_dict(self) -> dict[str, Tensor]:
        """Every tensor of this layer and those below it, by dotted path."""
        return {layer.name_of(name): value for layer in self.walk() for name, value in layer.tensors().items()}
