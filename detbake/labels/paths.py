"""Finding the files that labels name. Data sets made on Windows and macOS often differ from them in case."""

import os
import unicodedata
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from detbake.core.errors import InputError


def as_path(text: str) -> Path:
    """A path written with either kind of slash."""
    return Path(text.replace("\\", "/"))


def absolute(path: Path) -> Path:
    """`path` from the root, without `..`. Links stay, since two of them may lead to one file."""
    return Path(os.path.normpath(path.absolute()))


def folded(name: str) -> str:
    """The same text for names that differ only in case, or in how their accents are encoded."""
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Looks paths up in any case, listing each folder at most once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, path: Path) -> Path | None:
        """`path` if it exists, or else the one path that differs from it only in case, or else None.

        Raises:
            InputError: Several paths differ from it only in case.
        """
        if os.path.lexists(path):
            return path
        found = Path()
        for part in path.parts:
            if not os.path.lexists(found / part):
                if not (names := self.listing(found).get(folded(part))):
                    return None
                if len(names) > 1:
                    raise InputError(f"{path} may be {found / names[0]} or {found / names[1]}; rename or remove one")
                part = names[0]
            found /= part
        return found

    def first(self, *paths: Path) -> Path | None:
        """The first of `paths` that is found."""
        return next(filter(None, map(self.find, paths)), None)

    def spelling(self, path: Path) -> Path:
        """`path` as it is spelled on disk, or unchanged if it is missing."""
        return self.find(path) or path

    def listing(self, folder: Path) -> dict[str, list[str]]:
        """A folder's entries by their folded names. It is empty for anything but a readable folder."""
        if folder not in self._listings:
            self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for name in sorted(entry.name for entry in folder.iterdir()):
                    self._listings[folder][folded(name)].append(name)
        return self._listings[folder]
