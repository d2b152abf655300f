"""`detect_video`: decoding, inference and encoding side by side."""

import atexit
import itertools
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from detbake.core import progress
from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import PathLike
from detbake.core.outputs import check_outputs
from detbake.deploy.detector import Detector
from detbake.deploy.tracking import Tracker
from detbake.video.reading import Frame, Frames
from detbake.video.sources import VIDEO_SUFFIXES, VideoSource, as_video
from detbake.video.writing import ANNOTATED_VIDEO, annotated_video

log = logging.getLogger(__name__)

_unfinished: weakref.WeakKeyDictionary[Generator[Detections, None, None], int] = weakref.WeakKeyDictionary()
"""Each loop that may still be open, with the process that it belongs to."""


def detect_video(
    detector: Detector,
    source: PathLike,
    *,
    save: PathLike | None = None,
    track: bool = False,
    pixels: bool = False,
    max_frames: int | None = None,
    stop: threading.Event | None = None,
    overwrite: bool = False,
) -> Generator[Detections, None, None]:
    """Detect in a video file, a camera or a stream.

    Args:
        detector: Runs on each frame.
        source: A path, `camera:0` or an address. A finished video gives every frame, and a live source the newest.
        save: An annotated MP4 to write. If the loop is left early or interrupted, it holds the frames so far, and is
            written when the generator is closed or dropped, or else when Python exits.
        track: Follow the objects, and give each result `track_ids`. It needs the extra `track`.
        pixels: Give each result its frame as `pixels`. Results that are kept then hold their frames in memory.
        max_frames: Stop after this many frames.
        stop: Stop once this is set.
        overwrite: Replace `save` even if it is not an earlier annotated video.

    Returns:
        A generator of each frame's detections, with their `frame` and `timestamp`.

    Raises:
        InputError: The source cannot be opened or `save` is refused; or, after its good frames, the video is damaged.
    """
    if (video := as_video(os.fspath(source))) is None:
        raise InputError(f"{source} is no camera, stream or video file ({' '.join(sorted(VIDEO_SUFFIXES))})")
    output = None if save is None else Path(save)
    check_outputs([(output, ANNOTATED_VIDEO)], [video.file, *detector.files], overwrite)
    results = _detect(detector, Tracker(detector) if track else None, video, output, pixels, max_frames, stop)
    _unfinished[results] = os.getpid()
    return results


@atexit.register
def _finish_all() -> None:
    """Python would close a loop that a variable still holds only after it has frozen the threads that it needs."""
    for results, process in list(_unfinished.items()):
        if process == os.getpid() and not results.gi_running:  # type: ignore[attr-defined]
            try:
                results.close()
            except DetbakeError as error:
                log.error("%s", error)


def _detect(
    detector: Detector,
    tracker: Tracker | None,
    video: VideoSource,
    save: Path | None,
    keeps_pixels: bool,
    max_frames: int | None,
    stop: threading.Event | None,
) -> Generator[Detections, None, None]:
    under_way: deque[Frame] = deque()

    def taken(frames: Frames) -> Iterator[np.ndarray]:
        for frame in itertools.islice(frames, max_frames):
            under_way.append(frame)
            yield frame.pixels

    with ExitStack() as stack:
        frames, add = stack.enter_context(Frames(video, stop)), None
        conf = tracker.conf if tracker else None
        if frames.is_live:  # one at a time, since a frame that waits for a batch is stale
            results = (detector(pixels, "rgb", conf=conf) for pixels in taken(frames))
        else:
            results = stack.enter_context(closing(detector.stream(taken(frames), "rgb", at_rest=True, conf=conf)))
        try:
            for found in progress.track(results, "Detecting", frames.count):
                frame = under_way.popleft()
                if tracker:
                    found = tracker.update(found)
                if keeps_pixels:  # the caller may draw on them while the encoder still reads the frame
                    found = replace(found, pixels=frame.pixels if save is None else frame.pixels.copy())
                if save is not None:
                    add = add or stack.enter_context(annotated_video(save, frames.rate))
                    add(frame, found)
                yield replace(found, source=video.name, frame=frame.number, timestamp=frame.timestamp)
        except (GeneratorExit, KeyboardInterrupt, SystemExit):
            stack.close()  # as after the last frame, so that the video so far is kept
            raise
    if frames.is_live:
        log.info("%s: dropped %d stale frames, reconnected %d times", video.name, frames.dropped, frames.reconnections)
    if frames.damage:
        raise InputError(f"{video.name} cannot be read whole: {frames.damage}; its good frames are done")
