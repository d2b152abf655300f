"""Reading a PyTorch file without its training repository and without running its code.

torch's restricted unpickler does the reading. Every class or function that the file names is answered by an inert
stand-in that only keeps the attributes it is handed.
"""

import pickle
import re
import sys
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from detbake.core.errors import InputError
from detbake.core.files import open_input
from detbake.models.formats.saved import ARGUMENTS, TRUST_ADVICE

_ZIP_START = b"PK\x03\x04"
_LEGACY_START = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)[2:-1]

# What honest files call in order to rebuild plain data. None of these is really called either.
_DATA_PACKAGES = {"argparse", "collections", "copyreg", "datetime", "decimal", "fractions", "pathlib", "types", "uuid"}
_DATA_CALLS = {
    *(f"builtins.{name}" for name in ("bytes", "frozenset", "getattr", "range", "slice")),
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    "numpy.dtype",
    "functools.partial",
    "logging.getLogger",
    *(f"dill._dill.{name}" for name in ("_create_array", "_create_dtypemeta")),
}
_DILL_TYPE = "dill._dill._load_type"
"""dill does not name a built-in type, but calls this with the type's name."""
_DILL_CONSTANT = "dill._dill._eval_repr"
_CONSTANTS = re.compile(r"range\([-\d, ]+\)|Ellipsis|NotImplemented")
"""dill writes these as source text, which is never evaluated here."""
_DILL_DATA_TYPES = ("bytes", "frozenset", "range", "slice", "MethodType", "PartialType", "SliceType")
_MAPPINGS = {"defaultdict", "EasyDict", "AttributeDict"}
_SYSTEM_MODULES = {"os", "posix", "nt", "sys", "commands"}  # pickle writes subprocess under its Python 2 name


class _CarriesCode(Exception):
    pass


def unpickle(path: Path) -> Any:
    """The file's contents, with an inert stand-in for each object of a class that it names.

    Raises:
        InputError: It is not a PyTorch checkpoint, is damaged, or would call a function.
    """
    with open_input(path) as file:
        start = file.read(32)
    is_archive = start.startswith(_ZIP_START)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights; fetch them with git lfs pull")
    if not is_archive and _LEGACY_START not in start:
        raise InputError(f"{path} is {'not a PyTorch checkpoint' if start else 'empty'}")
    if is_archive and not zipfile.is_zipfile(path):
        raise InputError(f"{path} is truncated or damaged; copy or download it again")
    if is_archive:
        _refuse_torchscript(path)
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
        stand_ins: list[Any] = [(_stand_in(name), name) for name in names if name != _DILL_TYPE]
        if _DILL_TYPE in names:
            stand_ins += _dill_types()
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(path, map_location="cpu", weights_only=True)
    except _CarriesCode as error:
        raise InputError(
            f"{path} carries code (a call to {error}) and was refused; nothing in it was run. Save the weights alone; "
            f"or, {TRUST_ADVICE}"
        ) from None
    except Exception as error:  # damaged bytes surface as nearly any exception
        # torch wraps the cause in advice to turn its protection off.
        reason = str(error.__context__ or error).split(". ")[0].strip()
        raise InputError(f"{path} cannot be read safely as a PyTorch checkpoint: {reason}") from error


def unpickle_trusted(path: Path) -> Any:
    """Imports whatever the file names, and runs whatever it calls."""
    with open_input(path) as file:
        try:
            return torch.load(file, map_location="cpu", weights_only=False)
        except ImportError as error:
            raise InputError(
                f"{path} needs its training library: {error}. Install it, or put its folder on PYTHONPATH"
            ) from error
        except Exception as error:  # the file's own code may raise anything
            raise InputError(f"{path} cannot be read as a PyTorch checkpoint: {error}") from error


def _refuse_torchscript(path: Path) -> None:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise InputError(f"{path} is a TorchScript program; export the checkpoint that it was made from")


def _dill_types() -> list[tuple[Any, str]]:
    """A stand-in for dill's look-up of types, and those that it can answer with."""
    types = {name: _stand_in(f"builtins.{name}", is_data=True) for name in _DILL_DATA_TYPES}
    other = _stand_in(_DILL_TYPE)

    def load_type(name: str) -> Any:
        return set if name == "set" else types.get(name, other)

    return [(load_type, _DILL_TYPE), *((kind, f"dill.{name}") for name, kind in (types | {"other": other}).items())]


def _stand_in(qualified_name: str, is_data: bool = False) -> Any:
    module, _, name = qualified_name.rpartition(".")
    package = module.partition(".")[0]
    if package in _SYSTEM_MODULES:
        raise _CarriesCode(qualified_name)
    if name in _MAPPINGS:  # the unpickler stores items only in a real dict
        return type(name, (), {"__new__": lambda cls, *arguments: OrderedDict()})
    is_foreign_class = package not in sys.stdlib_module_names and name[:1].isupper()
    rebuilds_data = is_data or is_foreign_class or package in _DATA_PACKAGES or qualified_name in _DATA_CALLS

    def on_call(self: object, *arguments: object) -> None:
        is_constant = qualified_name == _DILL_CONSTANT and _CONSTANTS.fullmatch(str(arguments[0]))
        if not (rebuilds_data or is_constant):
            raise _CarriesCode(qualified_name)
        vars(self)[ARGUMENTS] = arguments

    def keep_state(self: object, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)

    return type(name, (), {"__module__": module, "__init__": on_call, "__setstate__": keep_state})
