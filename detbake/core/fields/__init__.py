"""Declared fields: results of a detection besides its box, score and class, and the table of their kinds."""

from detbake.core.errors import InputError
from detbake.core.fields.declaration import Field, ImageMap
from detbake.core.fields.kind import Column, Kind, RawField

__all__ = ["KINDS", "Column", "Field", "ImageMap", "Kind", "RawField", "kind_of"]

KINDS: dict[str, Kind] = {"values": Kind()}


def kind_of(field: Field) -> Kind:
    """The kind that a field declares.

    Raises:
        InputError: This version of detbake has no such kind.
    """
    if field.kind not in KINDS:
        raise InputError(f"field {field.name} has the kind {field.kind!r}, and this detbake knows {', '.join(KINDS)}")
    return KINDS[field.kind]
