"""Results that are written as they come, so that an interrupted run can go on with every image exactly once."""

import json
import re
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from detbake.core import output_kinds
from detbake.core.addresses import may_hold_credentials
from detbake.core.errors import InputError
from detbake.core.fields import Field, kind_of
from detbake.core.output_kinds import OutputKind
from detbake.core.outputs import check_outputs, is_stream, write_errors, write_together
from detbake.core.settings import Layout

Record = dict[str, Any]
"""What `Detections.to_dict` gives."""

_SCHEMA = pa.schema(
    {
        "source": pa.string(),
        "width": pa.int32(),
        "height": pa.int32(),
        "boxes": pa.list_(pa.list_(pa.float64())),
        "scores": pa.list_(pa.float64()),
        "class_ids": pa.list_(pa.int32()),
        "class_names": pa.list_(pa.string()),
        "truncated": pa.bool_(),
    }
)
_ROWS_A_PART = 2048
_PART = re.compile(r"part-[0-9a-f]{16}\.parquet")
_UNREADABLE = output_kinds.starting_with("a list of unreadable images", rb"cannot (read|decode) ")
_LINES = output_kinds.starting_with(output_kinds.DETECTIONS.name, rb'\{"source": ')
"""A kill may have cut even the first line short."""


def locate(place: str) -> tuple[fs.FileSystem, str]:
    """A local path, or an address such as s3://bucket/photos."""
    if re.match(r"(\w+://|(?!\w+://))[^/]*:.*@", place) and may_hold_credentials(
        place
    ):  # it would be written into every result
        raise InputError("an address may not hold a password; give credentials through the environment")
    try:
        return fs.FileSystem.from_uri(place) if "://" in place else (fs.LocalFileSystem(), str(Path(place).absolute()))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot open {place}: {error}") from error


def _column_type(layout: Layout | dict[str, Layout]) -> pa.DataType:
    """The type of one detection's value, given its kind's `json_layout`."""
    if isinstance(layout, dict):
        return pa.struct({key: _column_type(inner) for key, inner in layout.items()})
    shape, dtype = layout
    if shape:
        return pa.list_(_column_type((shape[1:], dtype)))
    return pa.float64() if dtype == "float32" else pa.type_for_alias(dtype)  # JSON's rounded numbers are doubles


class Ledger(ABC):
    """Where a run's results go, beside its settings and its list of unreadable images."""

    def __init__(self, place: str, notes: str, overwrite: bool) -> None:
        """The files about the run have names that start with `place` and `notes`."""
        self.place, self.unreadable = place, f"{place.rstrip('/')}{notes}unreadable.txt"
        self._files, self._path = locate(place)
        self._notes, self._overwrite = self._path.rstrip("/") + notes, overwrite
        self._fields: Sequence[Field] = ()
        self._is_local = isinstance(self._files, fs.LocalFileSystem)

    def check(self, inputs: Sequence[Path]) -> None:
        """Apply the rule for outputs, before `resume` writes anything."""
        if self._is_local:
            check_outputs(self._outputs(), inputs, self._overwrite)

    def resume(self, settings: dict[str, Any], fields: Sequence[Field] = ()) -> set[str]:
        """Start a run, or go on with an earlier one.

        Args:
            settings: Results of other settings are never added to; with `overwrite` they are removed.
            fields: The model's further fields, which each record will hold.

        Returns:
            The images that are done.

        Raises:
            InputError: The place holds something else.
        """
        self._fields = fields
        manifest = f"{self._notes}run.json"
        with write_errors(self.place):
            if self._holds_anything():
                try:
                    self._require_settings(manifest, settings)
                    return self._sources()
                except InputError as error:
                    if not self._overwrite:
                        raise InputError(f"{error}; choose another name, or start afresh with --overwrite") from error
                self._clear()
            self._files.create_dir(manifest.rpartition("/")[0])
        self._write(manifest, json.dumps(settings).encode())
        return set()

    def list_unreadable(self, problems: Sequence[str]) -> None:
        """Write the list of unreadable images, with a line for each problem."""
        self._write(f"{self._notes}unreadable.txt", "".join(f"{line}\n" for line in problems).encode(errors="replace"))

    @abstractmethod
    def add(self, records: Sequence[Record]) -> None:
        """Take the results of some images."""

    @abstractmethod
    def flush(self) -> None:
        """Write every result that was added."""

    @abstractmethod
    def _holds_anything(self) -> bool: ...

    @abstractmethod
    def _sources(self) -> set[str]: ...

    @abstractmethod
    def _clear(self) -> None: ...

    def _outputs(self) -> list[tuple[Path, OutputKind]]:
        return [
            (Path(f"{self._notes}run.json"), output_kinds.RAY_SETTINGS),
            (Path(f"{self._notes}unreadable.txt"), _UNREADABLE),
        ]

    def _require_settings(self, manifest: str, settings: dict[str, Any]) -> None:
        if not self._files.get_file_info(manifest).is_file:
            raise InputError(f"{self.place} exists, and is not from an earlier --ray run")
        with self._files.open_input_stream(manifest) as file:
            try:
                earlier = json.loads(file.read())
            except (ValueError, RecursionError) as error:
                raise InputError(f"{manifest} is damaged: {error}") from error
        if earlier != settings:
            raise InputError(f"{self.place} holds results of another model or other options")

    def _write(self, path: str, contents: bytes) -> None:
        """Whole or not at all. Readers of Parquet pass over names that start with a dot."""
        if self._is_local:
            write_together({Path(path): contents})
            return
        folder, _, name = path.rpartition("/")
        with write_errors(path):
            with self._files.open_output_stream(f"{folder}/.{name}.partial") as file:
                file.write(contents)
            self._files.move(f"{folder}/.{name}.partial", path)


class JsonLines(Ledger):
    """One local file, with a line for each image."""

    def __init__(self, path: Path, overwrite: bool = False) -> None:
        if is_stream(path) and not path.is_dir():
            raise InputError(f"--ray reads its output back in order to resume, so {path} must be a regular file")
        super().__init__(str(path), ".", overwrite)

    def add(self, records: Sequence[Record]) -> None:
        """Append them at once."""
        with write_errors(self.place), Path(self._path).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))

    def flush(self) -> None:
        """Make the file, if no result has."""
        self.add([])

    def _outputs(self) -> list[tuple[Path, OutputKind]]:
        return [(Path(self.place), _LINES), *super()._outputs()]

    def _clear(self) -> None:
        Path(self._path).write_bytes(b"")

    def _holds_anything(self) -> bool:
        return bool(self._files.get_file_info(self._path).size)

    def _sources(self) -> set[str]:
        if not _LINES.recognises(Path(self._path)):
            raise InputError(f"{self.place} line 1 is not a result")
        sources, length = set(), 0
        with Path(self._path).open("r+b") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    try:
                        sources.add(json.loads(line)["source"])
                    except (ValueError, KeyError, TypeError, RecursionError) as error:
                        raise InputError(f"{self.place} line {number} is not a result: {error}") from error
                    length += len(line)
            file.truncate(length)  # a kill may have cut the last line short
        return sources


class Parquet(Ledger):
    """A folder of parts, with a row for each image and a column for each of its record's keys."""

    def __init__(self, folder: str, overwrite: bool = False) -> None:
        super().__init__(folder, "/_", overwrite)
        self._records: list[Record] = []

    def add(self, records: Sequence[Record]) -> None:
        """Keep them until there are enough for a part."""
        self._records += [{"truncated": False} | record for record in records]
        if len(self._records) >= _ROWS_A_PART:
            self.flush()

    def flush(self) -> None:
        """Write a part."""
        records, self._records = self._records, []  # if this is interrupted, the images are done again and not twice
        if records:
            further = [(each.name, pa.list_(_column_type(kind_of(each).json_layout(each)))) for each in self._fields]
            pq.write_table(
                pa.Table.from_pylist(records, pa.schema([*_SCHEMA, *further])), buffer := pa.BufferOutputStream()
            )
            self._write(f"{self._path}/part-{secrets.token_hex(8)}.parquet", buffer.getvalue().to_pybytes())

    def _entries(self) -> list[fs.FileInfo]:
        entries = self._files.get_file_info(fs.FileSelector(self._path, allow_not_found=True))
        return [entry for entry in entries if not entry.base_name.startswith((".", "_"))]

    def _parts(self) -> list[str]:
        """Only those that a run wrote, and nothing that the user put beside them."""
        return [entry.path for entry in self._entries() if _PART.fullmatch(entry.base_name)]

    def _clear(self) -> None:
        for part in self._parts():
            self._files.delete_file(part)

    def _holds_anything(self) -> bool:
        return bool(self._entries())

    def _sources(self) -> set[str]:
        sources: set[str] = set()
        for part in self._parts():
            try:
                sources.update(pq.read_table(part, columns=["source"], filesystem=self._files)["source"].to_pylist())
            except pa.ArrowInvalid as error:
                raise InputError(f"{part} is damaged: {error}") from error
        return sources
