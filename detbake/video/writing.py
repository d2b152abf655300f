"""An annotated video that browsers play: H.264 in MP4, 4:2:0, with its index first."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError
from detbake.core.output_kinds import ANNOTATED_MARK, OutputKind
from detbake.core.outputs import replacing
from detbake.images.drawing import annotate
from detbake.video.reading import Frame

_TICK = Fraction(1, 90_000)
_BT709 = 1
_BEHIND = 4


def _is_marked(path: Path) -> bool:
    with suppress(av.FFmpegError, ValueError), av.open(f"file:{path}", format="mp4") as container:
        return container.metadata.get("comment") == ANNOTATED_MARK
    return False


ANNOTATED_VIDEO = OutputKind("an annotated video", _is_marked)


@contextmanager
def annotated_video(path: Path, rate: float) -> Iterator[Callable[[Frame, Detections], None]]:
    """Yields a function that takes each frame. Drawing and encoding happen on a thread of their own."""
    pending: deque[Future[None]] = deque()
    try:
        with (
            replacing(path) as scratch,
            av.open(scratch, "w", "mp4", options={"movflags": "+faststart"}) as container,
            ThreadPoolExecutor(1, "detbake-encode") as pool,
        ):
            container.metadata["comment"] = ANNOTATED_MARK
            encoder = _Encoder(container, rate)

            def add(frame: Frame, found: Detections) -> None:
                pending.append(pool.submit(encoder.add, frame, found))
                if len(pending) > _BEHIND:
                    pending.popleft().result()

            yield add
            for task in pending:
                task.result()
            encoder.finish()  # not on the pool, which takes no more work once Python is exiting
    except av.FFmpegError as error:
        raise DetbakeError(f"cannot write {path}: {error.strerror}") from error


class _Encoder:
    def __init__(self, container: OutputContainer, rate: float) -> None:
        self._container, self._tick = container, -1
        self._stream = container.add_stream("libx264", Fraction(rate).limit_denominator(1001), {"preset": "veryfast"})
        codec = self._stream.codec_context
        codec.pix_fmt, codec.colorspace = "yuv420p", _BT709
        self._stream.time_base = codec.time_base = _TICK

    def add(self, frame: Frame, found: Detections) -> None:
        pixels, codec = np.asarray(annotate(frame.pixels, found)), self._stream.codec_context
        if pixels.shape[0] % 2 or pixels.shape[1] % 2:  # 4:2:0 needs even sides
            pixels = np.pad(pixels, [(0, side % 2) for side in pixels.shape[:2]] + [(0, 0)], "edge")
        if self._tick < 0:
            codec.height, codec.width = pixels.shape[:2]
        image = av.VideoFrame.from_ndarray(pixels, "rgb24")
        image = image.reformat(codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG")
        self._tick = max(self._tick + 1, round(frame.timestamp / _TICK))
        image.pts, image.time_base = self._tick, _TICK
        self._container.mux(self._stream.encode(image))

    def finish(self) -> None:
        if self._tick < 0:
            raise DetbakeError("no frame arrived, so no video was written")
        self._container.mux(self._stream.encode(None))
