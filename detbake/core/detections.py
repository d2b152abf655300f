"""What was found in one image."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from detbake.core.errors import DetbakeError, InputError
from detbake.core.fields import Column, Field, Masks, RawField, kind_of
from detbake.core.geometry import Placement, boxes_around
from detbake.core.metadata import Metadata
from detbake.core.tensors import Tensors


@dataclass(frozen=True, eq=False)
class Detections:
    """The objects in one image, best score first. Positions are in pixels of the upright original."""

    boxes: np.ndarray
    """float32 [N, 4]: x1, y1, x2, y2, clipped to the image."""
    scores: np.ndarray
    """float32 [N]"""
    class_ids: np.ndarray
    """int32 [N]"""
    class_names: list[str]
    """One for each box."""
    width: int
    height: int
    source: str | None = None
    """The file's path; None for an image that was given in memory."""
    frame: int | None = None
    """The number, from 0, of a video's frame or of a page in a file that has several."""
    timestamp: float | None = None
    """In a video, the seconds since its first frame."""
    truncated: bool = False
    """True if the image filled `--max-det`, so that it may hold more objects than these."""
    columns: Mapping[Field, Column] = field(default_factory=dict)
    """The model's further fields, by their declarations. `fields` has the same by name."""
    track_ids: np.ndarray | None = None
    """With tracking, int32 [N]: the same number for an object in every frame, or -1 where it has no track yet."""
    pixels: np.ndarray | None = field(default=None, repr=False)
    """From `detect_video` with `pixels=True`: the frame, as uint8 RGB [height, width, 3]."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> "Detections":
        """The detections that a number, a slice, a bool mask or a list of numbers selects, with every field."""
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        return replace(
            self,
            boxes=self.boxes[chosen],
            scores=self.scores[chosen],
            class_ids=self.class_ids[chosen],
            class_names=[self.class_names[row] for row in chosen.tolist()],
            columns={declared: column[chosen] for declared, column in self.columns.items()},
            track_ids=None if self.track_ids is None else self.track_ids[chosen],
        )

    def __iter__(self) -> Iterator["Detections"]:
        """Each detection by itself, as `found[i]` gives it."""
        return (self[row] for row in range(len(self)))

    @property
    def box(self) -> np.ndarray:
        """float32 [4]: the corners of a single detection, such as `found[0]`."""
        return self._only(self.boxes)

    @property
    def score(self) -> float:
        """The score of a single detection."""
        return float(self._only(self.scores))

    @property
    def class_id(self) -> int:
        """The class of a single detection."""
        return int(self._only(self.class_ids))

    @property
    def class_name(self) -> str:
        """The class name of a single detection."""
        return self._only(self.class_names)

    @property
    def track_id(self) -> int | None:
        """The track of a single detection. None without tracking."""
        return None if self.track_ids is None else int(self._only(self.track_ids))

    def _only(self, column: Any) -> Any:
        if len(self) != 1:  # an AttributeError, so that debuggers and `hasattr` pass over these properties
            raise AttributeError(f"these are {len(self)} detections; take one with found[i], or loop over them")
        return column[0]

    @property
    def fields(self) -> dict[str, Column]:
        """The model's further fields by name, each with a row for every box."""
        return {declared.name: column for declared, column in self.columns.items()}

    @property
    def masks(self) -> Masks | None:
        """`masks[i]` is a bool [height, width] array, made on demand. None if the model gives no masks."""
        return self.fields.get("masks")

    @property
    def keypoints(self) -> np.ndarray | None:
        """float32 [N, K, 3]: x, y and confidence, which is 1 where the model has none. None without keypoints."""
        return self.fields.get("keypoints")

    @property
    def rotated_boxes(self) -> np.ndarray | None:
        """float32 [N, 5]: centre, width, height, and radians clockwise on the screen. None without rotated boxes."""
        return self.fields.get("rotated_boxes")

    @property
    def corners(self) -> np.ndarray | None:
        """float64 [N, 4, 2]: the corners of the rotated boxes, clockwise. None if the boxes are upright."""
        outlines = (kind_of(declared).corners(column) for declared, column in self.columns.items())
        return next((corners for corners in outlines if corners is not None), None)

    def above(self, conf: float) -> "Detections":
        """Those that score at least `conf`. As no box suppresses a better one, this equals NMS at that threshold."""
        count = np.count_nonzero(self.scores >= np.float32(conf))
        return self if count == len(self) else replace(self[:count], truncated=False)

    def compacted(self) -> "Detections":
        """The same detections in the least memory, for keeping many. Masks are computed, and held as RLE."""
        size, kinds = (self.height, self.width), {declared: kind_of(declared) for declared in self.columns}
        columns = {each: kind.from_served(kind.to_served(self.columns[each]), size) for each, kind in kinds.items()}
        return replace(self, columns=columns)

    @classmethod
    def from_outputs(
        cls, outputs: Tensors, row: int, at: Placement, metadata: Metadata, source: str | None = None
    ) -> "Detections":
        """Read one image's results from the outputs of NMS, and map them back to the image.

        Args:
            outputs: The tensors that `detection_layouts` and `map_layouts` name.
            row: The image's place in the batch.
            at: Where the image lay in the network's input.
            metadata: Of the model that gave the outputs.
            source: The image's path.

        Raises:
            InputError: The outputs hold a class that the metadata does not have.
        """
        count, names = int(outputs["num_dets"][row, 0]), metadata.class_names
        boxes, class_ids = outputs["det_boxes"][row, :count], outputs["det_classes"][row, :count].copy()
        try:
            class_names = [names[class_id] for class_id in class_ids.tolist()]
        except IndexError:
            problem = f"the model gave class {class_ids.max()}, but its metadata has only {len(names)}"
            raise InputError(f"{problem}; the metadata may belong to another model") from None
        columns = {}
        for declared in metadata.fields:
            maps = [outputs[image_map.name][row] for image_map in declared.maps]
            raw = RawField(declared, outputs[declared.output_name][row, :count], boxes, maps)
            columns[declared] = kind_of(declared).restore(raw, at)
        scores, (height, width) = outputs["det_scores"][row, :count].copy(), at.original
        located = (at.restore(boxes), scores, class_ids, class_names, width, height, source)
        found = cls(*located, truncated=count == metadata.nms.max_det, columns=columns)
        if (corners := found.corners) is not None:
            found.boxes[:] = boxes_around(corners.clip(0, (width, height)))
        return found

    def to_dict(self) -> dict[str, Any]:
        """The record that `predict --jsonl` writes."""
        return {
            "source": self.source,
            **({} if self.frame is None else {"frame": self.frame}),
            **({} if self.timestamp is None else {"timestamp": round(self.timestamp, 6)}),
            "width": self.width,
            "height": self.height,
            "boxes": self.boxes.astype(float).round(3).tolist(),
            "scores": self.scores.astype(float).round(6).tolist(),
            "class_ids": self.class_ids.tolist(),
            "class_names": self.class_names,
            **{declared.name: kind_of(declared).to_json(column) for declared, column in self.columns.items()},
            **({} if self.track_ids is None else {"track_ids": self.track_ids.tolist()}),
            **({"truncated": True} if self.truncated else {}),
        }

    def to_supervision(self) -> Any:
        """Convert to `supervision.Detections`, for its annotators, zones and counters.

        Returns:
            A copy. Masks are whole arrays. Its `data` has `class_name`, the corners of rotated boxes as `xyxyxyxy`,
            and every other field under its own name.

        Raises:
            DetbakeError: supervision is not installed.
        """
        try:
            import supervision
        except ImportError as error:
            raise DetbakeError("to_supervision() needs that library: pip install supervision") from error
        data: dict[str, Any] = {name: column.copy() for name, column in self.fields.items() if name != "masks"}
        data["class_name"] = np.array(self.class_names, str)
        if (corners := self.corners) is not None:
            data["xyxyxyxy"] = corners.astype(np.float32)
        return supervision.Detections(
            xyxy=self.boxes.copy(),
            mask=None if self.masks is None else np.asarray(self.masks),
            confidence=self.scores.copy(),
            class_id=self.class_ids.astype(int),
            tracker_id=None if self.track_ids is None else self.track_ids.astype(int),
            data=data,
        )
