"""Class names, from a checkpoint or from the user's file."""

from pathlib import Path
from typing import Any

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.core.settings import MAX_CONFIG_BYTES
from detbake.labels.parsing import read_yaml


def read_names(path: Path) -> tuple[str, ...]:
    """A text file with one name a line, or YAML or JSON holding a list or a map, by itself or under `names`."""
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        lines = (line.strip() for line in read_text(path, MAX_CONFIG_BYTES).splitlines())
        return tuple(line for line in lines if line and not line.startswith("#"))
    contents = read_yaml(path)
    return ordered_names(contents.get("names", contents) if isinstance(contents, dict) else contents, path)


def ordered_names(names: Any, source: object) -> tuple[str, ...]:
    """Put a list, or a map from ids 0 to n - 1, in class order."""
    if isinstance(names, dict):
        by_id = {str(key): name for key, name in names.items()}
        if absent := [index for index in range(len(by_id)) if str(index) not in by_id]:
            raise InputError(f"{source} has no name for class {absent[0]}; ids must run from 0 without a gap")
        names = [by_id[str(index)] for index in range(len(by_id))]
    if not isinstance(names, list | tuple) or not all(isinstance(name, str | int | float) for name in names):
        raise InputError(f"the class names in {source} are not a list of text, or a map from ids to text")
    if "" in names:
        raise InputError(f"{source} has an empty name for class {list(names).index('')}")
    return tuple(map(str, names))
