"""Reading PaddlePaddle's `.pdparams`, a pickled dict of NumPy arrays, without Paddle and without running its code."""

import codecs
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detbake.core.errors import InputError
from detbake.core.files import open_input

_TORCH_NAMES = {"_mean": "running_mean", "_variance": "running_var"}


class _Type:
    """NumPy's own classes would let a file build arrays of pointers, so these two only keep what they are handed."""

    def __init__(self, code: str, *flags: object) -> None:
        self.code, self.order = code, "<"

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    def __init__(self, *arguments: Any) -> None:
        if len(arguments) == 4:  # pickle protocol 5 gives the contents at once
            data, kind, shape, order = arguments
            self.state = (shape, kind, order == "F", data)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[1:]

    def tensor(self, name: str) -> Tensor:
        shape, kind, is_fortran, data = self.state
        if kind.code not in ("f2", "f4", "f8"):
            raise InputError(f"tensor {name} is of type {kind.code}, and only floats are read")
        raw = data.encode("latin1") if isinstance(data, str) else data
        values = np.frombuffer(raw, kind.order + kind.code).reshape(shape, order="F" if is_fortran else "C")
        return torch.from_numpy(values.astype(np.float32))


_KNOWN: dict[tuple[str, str], Any] = {
    **{(f"numpy.{core}.multiarray", "_reconstruct"): _Array for core in ("core", "_core")},
    **{(f"numpy.{core}.numeric", "_frombuffer"): _Array for core in ("core", "_core")},
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Type,
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, encoding: codecs.encode(text, "latin1"),
    **{(home, "tuple"): tuple for home in ("builtins", "__builtin__")},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _KNOWN:
            raise InputError(f"it carries code (a call to {module}.{name}) and was refused; nothing in it was run")
        return _KNOWN[module, name]


def read_pdparams(path: Path) -> dict[str, Tensor]:
    """Read the tensors, with the statistics of batch norms under torch's names.

    Raises:
        InputError: The file is not a pickled dict of arrays.
    """
    with open_input(path) as file:
        try:
            tensors = {}
            for name, value in _Unpickler(file, encoding="latin1").load().items():
                array = value[-1] if isinstance(value, tuple) else value  # some releases store a name beside each
                if isinstance(array, _Array):
                    layer, _, member = name.rpartition(".")
                    tensors[f"{layer}.{_TORCH_NAMES[member]}" if member in _TORCH_NAMES else name] = array.tensor(name)
            return tensors
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        except Exception as error:  # damaged bytes surface as nearly any exception
            raise InputError(f"{path} is not a .pdparams file, or is truncated: {error}") from error
