"""Decoding on a thread of its own: every frame of a file, or always the newest of a live source."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from types import TracebackType

import av
import numpy as np
from av.container import InputContainer

from detbake.core.errors import InputError
from detbake.video.damage import Damage
from detbake.video.display import Display
from detbake.video.opening import open_container, open_source, pixel_aspect
from detbake.video.sources import VideoSource

log = logging.getLogger(__name__)

FIRST_WAIT, LONGEST_WAIT = 0.5, 8.0
"""Seconds before connecting again. The wait doubles with each failure."""
_AHEAD = 4


@dataclass(frozen=True)
class Frame:
    """One decoded frame of a video."""

    number: int
    """From 0, counting those that were dropped."""
    timestamp: float
    """Seconds since the first frame."""
    pixels: np.ndarray
    """uint8 RGB [H, W, 3], as players show it."""


class Frames:
    """Iterate once, inside `with`. Setting `stop` ends it early. A file's `damage` is known at its end."""

    def __init__(self, source: VideoSource, stop: threading.Event | None = None) -> None:
        self.source, self._stop, self._closed = source, stop or threading.Event(), threading.Event()
        self._files = ExitStack()
        self._container, self.is_live = open_source(source, self._files)
        stream = self._container.streams.best("video")
        self.count = stream.frames or None  # type: ignore[union-attr]
        self.rate = float(stream.guessed_rate or 25)  # type: ignore[union-attr]
        self.dropped = self.reconnections = self._number = 0
        self.damage: str | None = None
        self._latest, self._failure = 0.0, list[BaseException]()
        self._waiting: deque[Frame] = deque()
        self._changed, self._is_done = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="detbake-video", daemon=True)

    def __enter__(self) -> "Frames":
        self._thread.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._closed.set()
        with self._changed:
            self._changed.notify_all()
        self._thread.join(1 if self.is_live else None)  # a silent camera holds its thread until the timeout
        self._files.close()

    def __iter__(self) -> Iterator[Frame]:
        while not self._stop.is_set():
            with self._changed:
                if not self._changed.wait_for(lambda: self._waiting or self._is_done, 0.1):
                    continue
                if not self._waiting:
                    break
                frame = self._waiting.popleft()
                self._changed.notify_all()
            yield frame
        if self._failure:
            raise self._failure[0]

    def _run(self) -> None:
        try:
            if self.is_live:
                self._follow()
            else:
                self.damage = self._decode(self._container)
        except BaseException as error:
            self._failure.append(error)
        finally:
            with self._changed:
                self._is_done = True
                self._changed.notify_all()

    def _follow(self) -> None:
        container, wait, lost = self._container, FIRST_WAIT, time.monotonic()
        offset = 0.0
        while True:
            before, reason = self._number, self._decode(container, offset) or "the stream ended"
            wait, lost = (FIRST_WAIT, time.monotonic()) if self._number > before else (wait, lost)
            while True:
                if not self._closed.is_set():
                    log.warning("lost %s: %s; trying again in %g s", self.source.name, reason, wait)
                if self._closed.wait(wait):
                    return
                wait = min(2 * wait, LONGEST_WAIT)
                try:
                    container = open_container(self.source)
                    break
                except InputError as error:
                    reason = str(error).rpartition(": ")[2]
            self.reconnections += 1
            offset = self._latest + time.monotonic() - lost

    def _decode(self, container: InputContainer, seconds: float = 0.0) -> str | None:
        """Hand over all that can be decoded, timed from `seconds`, and return what is wrong with the rest."""
        stream, start = container.streams.best("video"), None
        assert isinstance(stream, av.VideoStream)
        # Threads that work by frame delay each frame by several.
        stream.codec_context.thread_type = "SLICE" if self.is_live else "AUTO"
        damage, display = Damage(container, stream, self.rate), Display(pixel_aspect(container))
        with container:
            try:
                for packet in container.demux():
                    if self._closed.is_set():
                        return None
                    damage.follow(packet, self._number)
                    if packet.stream is not stream:
                        continue
                    try:
                        decoded = stream.decode(packet)
                    except av.InvalidDataError:
                        damage.note(self._number)
                        continue
                    for frame in decoded:
                        if frame.is_corrupt:
                            damage.note(self._number)
                        if frame.time is not None:  # the first frame over RTSP has none
                            start = frame.time - seconds if start is None else start
                            seconds = frame.time - start
                        self._hand_over(Frame(self._number, seconds, display.show(frame)))
                        seconds += 1 / self.rate
            except av.FFmpegError as error:
                return error.strerror
            return damage.problem if self.is_live else damage.verdict(self.source.file)

    def _hand_over(self, frame: Frame) -> None:
        self._number, self._latest = self._number + 1, frame.timestamp
        with self._changed:
            if self.is_live:
                self.dropped += len(self._waiting)
                self._waiting.clear()
            self._changed.wait_for(lambda: len(self._waiting) < _AHEAD or self._closed.is_set())
            self._waiting.append(frame)
            self._changed.notify_all()
