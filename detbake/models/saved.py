"""A read-only view of a pickled module tree, whose errors name the layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from detbake.core.errors import InputError


def is_module(value: object) -> bool:
    return isinstance(getattr(value, "_modules", None), dict)


@dataclass(frozen=True)
class SavedModule:
    record: Any
    path: str = ""

    @property
    def kind(self) -> str:
        return type(self.record).__name__

    @property
    def home(self) -> str:
        """The Python module that defined the class."""
        return type(self.record).__module__

    def __str__(self) -> str:
        return f"{self.path or 'the model'} ({self.home}.{self.kind})"

    def name_of(self, member: str) -> str:
        return f"{self.path}.{member}" if self.path else member

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self.record).get(name, default)

    def setting(self, name: str) -> Any:
        if name not in vars(self.record):
            raise InputError(f"layer {self} has no setting {name!r}")
        return self.get(name)

    def children(self) -> dict[str, "SavedModule"]:
        members = self.get("_modules", {}).items()
        return {name: SavedModule(record, self.name_of(name)) for name, record in members if record is not None}

    def child(self, name: str) -> "SavedModule":
        if name not in (children := self.children()):
            raise InputError(f"layer {self.name_of(name)} is missing")
        return children[name]

    def require_only(self, *known: str) -> None:
        """Refuse parts that our forward pass would leave out: they mean that the class was modified."""
        for name, child in self.children().items():
            if name not in known:
                raise InputError(f"unknown layer {child} inside {self}")
        for name, parameter in self.get("_parameters", {}).items():
            if parameter is not None and name not in known:
                raise InputError(f"unexpected tensor {self.name_of(name)} in {self}")

    def tensors(self) -> dict[str, Tensor]:
        """This layer's own parameters and buffers."""
        members = {**self.get("_parameters", {}), **self.get("_buffers", {})}
        return {name: value for name, value in members.items() if isinstance(value, Tensor)}

    def tensor(self, name: str) -> Tensor:
        if name not in (tensors := self.tensors()):
            raise InputError(f"tensor {self.name_of(name)} is missing")
        return tensors[name].detach().float()

    def walk(self) -> Iterator["SavedModule"]:
        yield self
        for child in self.children().values():
            yield from child.walk()

    def state_dict(self) -> dict[str, Tensor]:
        return {layer.name_of(name): value for layer in self.walk() for name, value in layer.tensors().items()}
