"""`detect_video`: decoding, inference and encoding side by side."""

import itertools
import logging
import os
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.files import PathLike, require_writable
from detbake.core.progress import track
from detbake.deploy.detector import Detector
from detbake.video.reading import Frame, Frames
from detbake.video.sources import VIDEO_SUFFIXES, as_video
from detbake.video.writing import annotated_video

log = logging.getLogger(__name__)


def detect_video(
    detector: Detector,
    source: PathLike,
    *,
    save: PathLike | None = None,
    max_frames: int | None = None,
    stop: threading.Event | None = None,
) -> Iterator[Detections]:
    """Detections, with their `frame` and `timestamp`, for a video file, `camera:0` or a stream's address.

    A file gives every frame; a damaged one gives the good frames and then raises InputError. A live source gives the
    newest frame each time, until `max_frames` or `stop`. `save` names an annotated MP4 to write.
    """
    if (video := as_video(os.fspath(source))) is None:
        raise InputError(f"{source} is no camera, stream or video file ({' '.join(sorted(VIDEO_SUFFIXES))})")
    if save is not None:
        require_writable(Path(save), Path(video.name))
    under_way: deque[Frame] = deque()

    def taken(frames: Frames) -> Iterator[np.ndarray]:
        for frame in itertools.islice(frames, max_frames):
            under_way.append(frame)
            yield frame.pixels

    with ExitStack() as stack:
        frames, add = stack.enter_context(Frames(video, stop)), None
        if video.is_live:  # one at a time, since a frame that waits for a batch is stale
            results = (detector(pixels, "rgb") for pixels in taken(frames))
        else:
            results = stack.enter_context(closing(detector.stream(taken(frames), "rgb", at_rest=True)))
        with suppress(GeneratorExit):  # a caller that leaves its loop still gets the video so far
            for found in track(results, "Detecting", frames.count):
                frame = under_way.popleft()
                if save is not None:
                    add = add or stack.enter_context(annotated_video(Path(save), frames.rate))
                    add(frame, found)
                yield replace(found, source=video.name, frame=frame.number, timestamp=frame.timestamp)
            if video.is_live:
                log.info(
                    "%s: dropped %d stale frames, reconnected %d times",
                    video.name,
                    frames.dropped,
                    frames.reconnections,
                )
            stack.close()
            if frames.damage:
                raise InputError(f"{video.name} cannot be read whole: {frames.damage}; its good frames are done")
