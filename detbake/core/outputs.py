"""The one rule for outputs: `check_outputs` before the work, and one of the writers after it.

A command replaces its own earlier output. It replaces any other file only if told to, and an input never.
"""

import json
import os
import re
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from detbake.core.addresses import refuse_address
from detbake.core.errors import DetbakeError, InputError
from detbake.core.output_kinds import OutputKind
from detbake.core.signals import exiting_on_sigterm

_MOST_LINKS = 40


def check_outputs(
    outputs: Iterable[tuple[Path | None, OutputKind]], inputs: Iterable[Path | None], overwrite: bool
) -> None:
    """Refuse, before any long work, outputs that cannot be written or that would destroy a file.

    Args:
        outputs: Each path with the kind of file that goes there. None stands for one that was not asked for.
        inputs: The files that the work reads. None and files that do not exist are passed over.
        overwrite: Also replace files that are not earlier outputs of the same kind.

    Raises:
        InputError: An output is a folder, an input, another output or someone else's file, or cannot be written.
    """
    taken: set[str] = set()
    protected: set[tuple[int, int] | None] | None = None
    for path, kind in outputs:
        if path is None:
            continue
        if re.match(r"\w\w+:/", str(path)):  # an option took the address that follows it for its own value
            refuse_address(path)
        with write_errors(path, InputError):
            if path.is_dir():
                raise InputError(f"the output {path} is a folder; name a file")
            if path.is_file():
                if protected is None:
                    protected = {_identity(source) for source in inputs if source}
                if _identity(path) in protected:
                    raise InputError(f"the output {path} would overwrite an input; choose another name")
            if is_stream(path):
                continue
            if (target := os.path.realpath(path)) in taken:
                raise InputError(f"two outputs are both named {path}")
            taken.add(target)
            folder = next(parent for parent in Path(target).parents if parent.exists())
            if not folder.is_dir() or not os.access(folder, os.W_OK):
                raise InputError(f"cannot write {path}: {folder} is not a writable folder")
            # An empty file has nothing to lose, and is what `mktemp` hands to a script.
            if not overwrite and path.exists() and path.stat().st_size and not kind.recognises(path):
                raise foreign_file(path, kind.name)


def foreign_file(path: object, kind: str) -> InputError:
    """The refusal to replace `path`, which is not the `kind` of output that would go there."""
    return InputError(
        f"{path} exists and is not {kind} that detbake wrote; choose another name, or replace it with --overwrite "
        "(in Python, overwrite=True)"
    )


def is_stream(path: Path) -> bool:
    """Whether `path` is a device, a pipe or an open descriptor such as /dev/stdout, which are written in place."""
    return _descriptor(path) is not None or (path.exists() and not path.is_file())


@contextmanager
def write_errors(path: object, error_type: type[DetbakeError] = DetbakeError) -> Iterator[None]:
    """Turn a failure to write, such as a full disk, into an error that names `path`."""
    try:
        yield
    except OSError as error:
        raise error_type(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block ends without an error.

    A device or a pipe receives the bytes as they are written.
    """
    with write_errors(path), ExitStack() as stack:
        if (descriptor := _descriptor(path)) is not None:
            sys.stdout.flush()
            # Opening it by name again would erase a file that the shell opened for appending.
            yield stack.enter_context(os.fdopen(os.dup(descriptor), "wb"))
        else:
            target = path if is_stream(path) else stack.enter_context(replacing(path))
            yield stack.enter_context(target.open("wb"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """`writing`, for a library that needs the name of a regular file: yield the path of a scratch file."""
    with write_errors(path), exiting_on_sigterm():
        if is_stream(path):
            with tempfile.TemporaryDirectory(prefix="detbake-") as folder:
                yield (scratch := Path(folder, "output"))
                with scratch.open("rb") as source, writing(path) as stream:
                    shutil.copyfileobj(source, stream)
            return
        target = Path(os.path.realpath(path))
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = target.with_name(f".detbake-{secrets.token_hex(6)}.partial")
        try:
            scratch.touch(0o600 if target.exists() else 0o666, exist_ok=False)  # a private file's successor is too
            yield scratch
            if target.exists():
                copy_permissions(target, scratch)
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)


def write_together(contents: Mapping[Path, bytes]) -> None:
    """Replace several files, none of them before all are safely on disk."""
    with ExitStack() as stack:
        for path, data in contents.items():
            file = stack.enter_context(writing(path))
            file.write(data)
            file.flush()
            if not is_stream(path):
                os.fsync(file.fileno())


def copy_permissions(old: Path, new: Path) -> None:
    """Give `new` the mode, access control list, group and owner of `old`, as far as this user may."""
    status = old.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(new, owner, group)
    with suppress(OSError):  # some file systems have no permissions
        shutil.copystat(old, new)
        if new.stat().st_gid != status.st_gid:  # what one group was allowed must not pass to another
            new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
    os.utime(new)


def as_json(value: object, indent: int | None = 2) -> bytes:
    """`value` as the bytes of a JSON file."""
    return json.dumps(value, indent=indent).encode()


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name and link of one file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _descriptor(path: Path) -> int | None:
    """The number of this process's open file that `path` stands for, as /dev/stdout stands for 1."""
    for _ in range(_MOST_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if match := re.fullmatch(rf"/(?:dev|proc/{os.getpid()})/fd/(\d+)", str(path)):
            return int(match[1])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None
