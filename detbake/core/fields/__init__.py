"""Declared fields: results of a detection besides its box, score and class, and the table of their kinds."""

from detbake.core.errors import InputError
from detbake.core.fields.declaration import Field, ImageMap
from detbake.core.fields.keypoints import KeypointKind
from detbake.core.fields.kind import Canvas, Column, Kind, RawField
from detbake.core.fields.masks import MaskKind, Masks
from detbake.core.fields.rotated_boxes import RotatedBoxKind

__all__ = ["KINDS", "Canvas", "Column", "Field", "ImageMap", "Kind", "Masks", "RawField", "kind_of"]

KINDS: dict[str, Kind] = {
    "values": Kind(),
    "masks": MaskKind(),
    "keypoints": KeypointKind(),
    "rotated_boxes": RotatedBoxKind(),
}


def kind_of(field: Field) -> Kind:
    """The kind that a field declares.

    Raises:
        InputError: This version of detbake has no such kind.
    """
    if field.kind not in KINDS:
        raise InputError(f"field {field.name} has the kind {field.kind!r}, and this detbake knows {', '.join(KINDS)}")
    return KINDS[field.kind]
