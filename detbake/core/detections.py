"""What was found in one picture."""

from dataclasses import dataclass
from typing import Any

import numpy as np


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
    """The file's path; None for a picture that was given in memory."""

    def __len__(self) -> int:
        return len(self.scores)

    def to_dict(self) -> dict[str, Any]:
        """The record that `predict --jsonl` writes."""
        return {
            "source": self.source,
            "width": self.width,
            "height": self.height,
            "boxes": self.boxes.astype(float).round(3).tolist(),
            "scores": self.scores.astype(float).round(6).tolist(),
            "class_ids": self.class_ids.tolist(),
            "class_names": self.class_names,
        }
