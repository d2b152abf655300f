"""What was found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from detbake.core.geometry import Placement


@dataclass(frozen=True, eq=False)
class Detections:
    """Best score first."""

    boxes: np.ndarray
    """float32 [N, 4]: x1, y1, x2, y2 in pixels of the upright original, clipped to it."""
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

    def __len__(self) -> int:
        return len(self.scores)

    def above(self, conf: float) -> "Detections":
        """Those that score at least `conf`. As no box suppresses a better one, this equals NMS at that threshold."""
        count = np.count_nonzero(self.scores >= np.float32(conf))
        if count == len(self):
            return self
        columns = {name: getattr(self, name)[:count] for name in ("boxes", "scores", "class_ids", "class_names")}
        return replace(self, **columns, truncated=False)

    @classmethod
    def from_outputs(
        cls,
        outputs: Sequence[np.ndarray],
        row: int,
        at: Placement,
        names: Sequence[str],
        source: str | None = None,
        max_det: int | None = None,
    ) -> "Detections":
        """One image's row of a graph's four outputs, moved into the image's own pixels."""
        counts, boxes, scores, classes = (output[row] for output in outputs)
        count, (height, width) = counts[0], at.original
        class_ids = classes[:count].copy()
        class_names = [names[class_id] for class_id in class_ids.tolist()]
        columns = (at.restore(boxes[:count]), scores[:count].copy(), class_ids, class_names)
        return cls(*columns, width, height, source, truncated=bool(count == max_det))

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
            **({"truncated": True} if self.truncated else {}),
        }
