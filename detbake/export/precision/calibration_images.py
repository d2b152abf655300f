"""Calibration images, read one at a time through the preprocessing that inference uses."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from detbake.core.errors import InputError
from detbake.core.geometry import Placement
from detbake.core.metadata import Metadata
from detbake.core.progress import track
from detbake.images.letterbox import fit, normalise
from detbake.images.reading import read_image
from detbake.images.sources import list_images

log = logging.getLogger(__name__)

MOST_IMAGES = 512
"""More only take longer."""


@dataclass(frozen=True)
class CalibrationImages:
    """Image files, with the metadata that says how they become inputs."""

    paths: Sequence[Path]
    metadata: Metadata

    @classmethod
    def find(cls, folder: Path, metadata: Metadata) -> "CalibrationImages":
        """Every image is read once now, so that a bad one is named before the long work starts."""
        images = cls(list_images(folder), metadata)
        if len(images) > MOST_IMAGES:
            log.info("Using %d of the %d images in %s, evenly spaced", MOST_IMAGES, len(images), folder)
            images = images.at_most(MOST_IMAGES)
        for path in track(images.paths, "Reading images"):
            read_image(path)
        return images

    def __len__(self) -> int:
        return len(self.paths)

    def at_most(self, count: int) -> "CalibrationImages":
        """Up to `count` of them, evenly spaced."""
        count = min(count, len(self))
        return replace(self, paths=[self.paths[index * len(self) // count] for index in range(count)])

    def split(self, fewest: int) -> tuple["CalibrationImages", "CalibrationImages"]:
        """Three quarters to fit on, and a quarter, spread over the folder, to judge on."""
        if len(self) < fewest:
            raise InputError(
                f"INT8 needs at least {fewest} calibration images, and 100 or more are better; got {len(self)}"
            )
        fitted = [path for index, path in enumerate(self.paths) if index % 4 != 1]
        return replace(self, paths=fitted), replace(self, paths=self.paths[1::4])

    def halves(self) -> tuple["CalibrationImages", "CalibrationImages"]:
        """The even and the odd ones."""
        return replace(self, paths=self.paths[::2]), replace(self, paths=self.paths[1::2])

    def canvases(self, title: str) -> Iterator[tuple[np.ndarray, Placement]]:
        """uint8 RGB [H, W, 3]"""
        for path in track(self.paths, title):
            yield fit(read_image(path), self.metadata)

    def probes(self, count: int) -> np.ndarray:
        """uint8 RGB [count, H, W, 3], all padded to the full size."""
        images = replace(self.at_most(count), metadata=replace(self.metadata, minimal_padding=False))
        return np.stack([canvas for canvas, _ in images.canvases("Reading images")])

    def inputs(self, title: str) -> Iterator[np.ndarray]:
        """float32 [1, 3, H, W], as the network takes them."""
        return (normalise(canvas[None], self.metadata.preprocess) for canvas, _ in self.canvases(title))
