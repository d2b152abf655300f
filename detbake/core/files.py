"""Reading inputs with clear errors."""

import hashlib
import os
import shlex
from pathlib import Path
from typing import BinaryIO

from detbake.core.addresses import refuse_address
from detbake.core.errors import InputError

PathLike = str | os.PathLike[str]
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".weights", ".pdparams", ".safetensors")
_CHECKPOINT_STARTS = (b"PK\3\4", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")
"""PyTorch's zip archive, and a pickle."""


def open_input(path: Path) -> BinaryIO:
    """Open a file to read its bytes.

    Raises:
        InputError: It cannot be opened.
    """
    try:
        return path.open("rb")
    except OSError as error:
        refuse_address(path)
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_input(path: Path, most: int | None = None) -> bytes:
    """Read a file's bytes.

    Raises:
        InputError: It cannot be read, or is longer than `most` bytes.
    """
    with open_input(path) as file:
        contents = file.read(-1 if most is None else most + 1)
    if most is not None and len(contents) > most:
        raise InputError(f"{path} is larger than the {most:,} bytes that such a file may have")
    return contents


def read_text(path: Path, most: int | None = None) -> str:
    """Read a UTF-8 file, with or without a byte-order mark.

    Raises:
        InputError: It cannot be read, is not UTF-8, or is longer than `most` bytes.
    """
    try:
        text = read_input(path, most).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from error
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    return text


def refuse_checkpoint(path: Path) -> None:
    """Refuse a checkpoint that was given in place of an exported file, with the command that exports it."""
    if not os.path.isfile(path):  # noqa: PTH113 (a pipe can be read only once, and this never raises)
        return
    with open_input(path) as file:
        is_checkpoint = path.suffix.lower() in _CHECKPOINT_SUFFIXES or file.read(4).startswith(_CHECKPOINT_STARTS)
    if is_checkpoint:
        output = f"{path.stem}{'-exported' if path.suffix.lower() == '.onnx' else ''}.onnx"
        raise InputError(
            f"{path} is a checkpoint, and an exported ONNX file or an engine is needed here. Export it first with: "
            f"{shlex.join(['detbake', 'export', str(path), '-o', output])}"
        )


def file_sha256(path: Path) -> str:
    """The SHA-256 of a file's contents, in hexadecimal. Raises InputError if it cannot be opened."""
    digest = hashlib.sha256()
    with open_input(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
