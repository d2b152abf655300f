"""Results that are written as they come, so that an interrupted run can go on with every photo exactly once."""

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

from detbake.core.errors import InputError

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
    }
)
_ROWS_A_PART = 2048


def locate(place: str) -> tuple[fs.FileSystem, str]:
    """A local path, or an address such as s3://bucket/photos."""
    if re.match(r"\w+://[^/]*:.*@", place):  # it would be written into every result
        raise InputError("an address may not hold a password; give credentials through the environment")
    try:
        return fs.FileSystem.from_uri(place) if "://" in place else (fs.LocalFileSystem(), str(Path(place).absolute()))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot open {place}: {error}") from error


class Ledger(ABC):
    def __init__(self, place: str, notes: str) -> None:
        """The files about the run have names that start with `place` and `notes`."""
        self.place, self.unreadable = place, f"{place.rstrip('/')}{notes}unreadable.txt"
        self._files, self._path = locate(place)
        self._notes = self._path.rstrip("/") + notes

    def resume(self, settings: dict[str, Any]) -> set[str]:
        """The photos that are done. Results of other `settings` are never added to."""
        manifest = f"{self._notes}run.json"
        if self._holds_anything():
            if not self._files.get_file_info(manifest).is_file:
                raise InputError(
                    f"{self.place} exists, and is not from an earlier --ray run; remove it or choose another"
                )
            with self._files.open_input_stream(manifest) as file:
                if json.loads(file.read()) != settings:
                    raise InputError(
                        f"{self.place} holds results of another model or other options; choose another name"
                    )
            return self._sources()
        self._files.create_dir(manifest.rpartition("/")[0])
        self._write(manifest, json.dumps(settings).encode())
        return set()

    def list_unreadable(self, problems: Sequence[str]) -> None:
        self._write(f"{self._notes}unreadable.txt", "".join(f"{line}\n" for line in problems).encode(errors="replace"))

    @abstractmethod
    def add(self, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def _holds_anything(self) -> bool: ...

    @abstractmethod
    def _sources(self) -> set[str]: ...

    def _write(self, path: str, contents: bytes) -> None:
        """Whole or not at all. Readers of Parquet pass over names that start with a dot."""
        folder, _, name = path.rpartition("/")
        with self._files.open_output_stream(f"{folder}/.{name}.partial") as file:
            file.write(contents)
        self._files.move(f"{folder}/.{name}.partial", path)


class JsonLines(Ledger):
    def __init__(self, path: Path) -> None:
        super().__init__(str(path), ".")

    def add(self, records: Sequence[Record]) -> None:
        with Path(self._path).open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))

    def flush(self) -> None:
        self.add([])

    def _holds_anything(self) -> bool:
        return bool(self._files.get_file_info(self._path).size)

    def _sources(self) -> set[str]:
        sources, length = set(), 0
        with Path(self._path).open("r+b") as file:
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n"):
                    try:
                        sources.add(json.loads(line)["source"])
                    except (ValueError, KeyError, TypeError) as error:
                        raise InputError(f"{self.place} line {number} is not a result: {error}") from error
                    length += len(line)
            file.truncate(length)  # a kill may have cut the last line short
        return sources


class Parquet(Ledger):
    def __init__(self, folder: str) -> None:
        super().__init__(folder, "/_")
        self._records: list[Record] = []

    def add(self, records: Sequence[Record]) -> None:
        self._records += records
        if len(self._records) >= _ROWS_A_PART:
            self.flush()

    def flush(self) -> None:
        records, self._records = self._records, []  # if this is interrupted, the photos are done again and not twice
        if records:
            pq.write_table(pa.Table.from_pylist(records, _SCHEMA), buffer := pa.BufferOutputStream())
            self._write(f"{self._path}/part-{secrets.token_hex(8)}.parquet", buffer.getvalue().to_pybytes())

    def _parts(self) -> list[str]:
        entries = self._files.get_file_info(fs.FileSelector(self._path, allow_not_found=True))
        return [entry.path for entry in entries if not entry.base_name.startswith((".", "_"))]

    def _holds_anything(self) -> bool:
        return bool(self._parts())

    def _sources(self) -> set[str]:
        tables = (pq.read_table(part, columns=["source"], filesystem=self._files) for part in self._parts())
        return {source for table in tables for source in table["source"].to_pylist()}
