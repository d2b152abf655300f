"""Reading inputs with clear errors, and replacing outputs all at once or not at all."""

import hashlib
import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from detbake.core.addresses import refuse_address
from detbake.core.errors import InputError

PathLike = str | os.PathLike[str]
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".weights", ".pdparams", ".safetensors")
_CHECKPOINT_STARTS = (b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
"""PyTorch's zip archive, and a pickle."""


def open_input(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except OSError as error:
        refuse_address(path)
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_input(path: Path, most: int | None = None) -> bytes:
    """`most` is a limit in bytes."""
    with open_input(path) as file:
        contents = file.read(-1 if most is None else most + 1)
    if most is not None and len(contents) > most:
        raise InputError(f"{path} is larger than the {most:,} bytes that such a file may have")
    return contents


def read_text(path: Path, most: int | None = None) -> str:
    """UTF-8, with or without a byte-order mark."""
    try:
        text = read_input(path, most).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    return text


def refuse_checkpoint(path: Path) -> None:
    """Refuse a checkpoint that was given in place of an exported file, with the command that exports it."""
    with open_input(path) as file:
        is_checkpoint = path.suffix.lower() in _CHECKPOINT_SUFFIXES or file.read(4).startswith(_CHECKPOINT_STARTS)
    if is_checkpoint:
        output = f"{path.stem}{'-exported' if path.suffix.lower() == '.onnx' else ''}.onnx"
        raise InputError(
            f"{path} is a checkpoint, and an exported ONNX file or an engine is needed here. Export it first with: "
            f"{shlex.join(['detbake', 'export', str(path), '-o', output])}"
        )


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with open_input(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def require_writable(output: Path, *inputs: Path) -> None:
    """Refuse, before any long work, an output that cannot be written or that is one of the inputs."""
    if output.is_dir():
        raise InputError(f"the output {output} is a folder; name a file")
    if output.exists() and any(source.exists() and output.samefile(source) for source in inputs):
        raise InputError(f"the output {output} would overwrite an input; choose another name")
    folder = next(parent for parent in output.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"cannot write {output}: {folder} is not a writable folder")


def require_distinct(outputs: Iterable[Path | None], inputs: Sequence[Path | None]) -> None:
    """`require_writable` for several outputs, which must differ too. None stands for one that was not asked for."""
    taken: set[Path] = set()
    for output in filter(None, outputs):
        require_writable(output, *filter(None, inputs))
        if output.resolve() in taken:
            raise InputError(f"two outputs are both named {output}")
        taken.add(output.resolve())


def as_json(value: object, indent: int | None = 2) -> bytes:
    return json.dumps(value, indent=indent).encode()


def replacing(path: Path) -> AbstractContextManager[Path]:
    from detbake.core import outputs

    return outputs.replacing(path)


def write_together(contents: Mapping[Path, bytes]) -> None:
    from detbake.core import outputs

    outputs.write_together(contents)
