"""What a model gives for each detection besides its box, score and class."""

import math
import re
from dataclasses import dataclass
from typing import Any

from detbake.core.errors import InputError

_NAME = re.compile(r"[a-z][a-z0-9_]{0,63}")
_TAKEN = re.compile(
    r"boxes|scores|classes|indices|quality|class_ids|class_names|num_dets|det_.*|head\d.*|images?|image_size|pixels"
    r"|source|frame|timestamp|width|height|truncated|track_ids|image_id|category_id|bbox|score|segmentation|rbox"
)
"""The names of tensors, and of keys in the results, that every model has."""
_NAMED_FOR_THEIR_KIND = ("masks", "keypoints", "rotated_boxes")
"""`Detections` has an attribute for each, so no field of another kind may take the name."""
_MOST_VALUES = 65_536


@dataclass(frozen=True)
class ImageMap:
    """An output with one value for each image, float32 [B, channels, H / stride, W / stride], such as prototypes."""

    name: str
    channels: int
    stride: int


@dataclass(frozen=True)
class Field:
    """One further result of each detection, as the metadata declares it.

    Args:
        name: Its key in the results. The graph's output is `det_NAME`, float32 [B, max_det, *shape].
        shape: Of one detection's values.
        kind: A key of `KINDS`, which says how the values are mapped back to the image, compared, drawn and written.
        maps: The outputs for the whole image that its kind needs.

    Raises:
        InputError: The name is not a free identifier, or the shape is not usable.
    """

    name: str
    shape: tuple[int, ...] = ()
    kind: str = "values"
    maps: tuple[ImageMap, ...] = ()

    def __post_init__(self) -> None:
        for name in (self.name, *(image_map.name for image_map in self.maps)):
            if not isinstance(name, str) or not _NAME.fullmatch(name):
                raise InputError(f"a field's name is made of lower-case letters, digits and '_'; got {name!r}")
            if _TAKEN.fullmatch(name):
                raise InputError(f"a field cannot be named {name!r}, which detbake's own results or tensors use")
        if self.name in _NAMED_FOR_THEIR_KIND and self.kind != self.name:
            raise InputError(f"a field of the kind {self.kind!r} cannot be named {self.name!r}, which is another kind")
        object.__setattr__(self, "shape", tuple(self.shape))
        if not all(isinstance(n, int) and n > 0 for n in self.shape) or self.size > _MOST_VALUES:
            raise InputError(f"field {self.name} needs a shape of 1 to {_MOST_VALUES} values; got {self.shape}")

    @property
    def size(self) -> int:
        """How many values one detection has."""
        return math.prod(self.shape)

    @property
    def output_name(self) -> str:
        """The graph's output that holds it after NMS."""
        return f"det_{self.name}"

    @property
    def coco_key(self) -> str:
        """Its key in COCO results. COCO has none for rotated boxes, so theirs is Ultralytics'."""
        return {"masks": "segmentation", "rotated_boxes": "rbox"}.get(self.name, self.name)

    @classmethod
    def from_dict(cls, entry: dict[str, Any]) -> "Field":
        """Read one entry of the metadata's `fields`."""
        return cls(entry["name"], entry["shape"], entry["kind"], tuple(ImageMap(**each) for each in entry["maps"]))
