"""JSON and YAML from users' files, with every failure turned into an InputError."""

import json
from pathlib import Path
from typing import Any

import yaml

from detbake.core.errors import InputError
from detbake.core.files import read_text
from detbake.core.settings import MAX_CONFIG_BYTES


def parse_json(text: str, place: object) -> Any:
    """`place` names the text in errors."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise _parse_error(place, error) from error


def read_yaml(path: Path, loader: Any = yaml.BaseLoader) -> Any:
    """Or JSON. By default YAML's values all stay text, so that a class named "no" or "010" stays that."""
    text = read_text(path, MAX_CONFIG_BYTES)
    if path.suffix.lower() == ".json":
        return parse_json(text, path)
    try:
        parser = loader(text)
        if (root := parser.get_single_node()) is None:
            return None
        if _expanded_size(root, {}) > 2 * MAX_CONFIG_BYTES:
            raise InputError(f"{path} has aliases that expand to over {2 * MAX_CONFIG_BYTES:,} characters")
        return parser.construct_document(root)
    except (yaml.YAMLError, ValueError, OverflowError, RecursionError) as error:
        raise _parse_error(path, error) from error


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    """About the length that `node` would have with its aliases written out. Each node is visited once."""
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in known:
        children = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
        known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]


def _parse_error(place: object, error: Exception) -> InputError:
    reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
    if isinstance(error, RecursionError):
        reason = "it is nested too deeply"
    elif "set_int_max_str_digits" in reason:  # Python's own advice is for programmers
        reason = "it holds a number with thousands of digits"
    return InputError(f"cannot parse {place}: {reason}")
