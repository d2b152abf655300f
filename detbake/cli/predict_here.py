"""`detbake predict` in this process: pictures and videos in the order given, into one output."""

import itertools
import json
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TextIO

from typer import Exit

from detbake.cli.summary import describe_detections
from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.files import replacing, require_distinct
from detbake.core.progress import track
from detbake.deploy.detector import Detector
from detbake.deploy.engine_files import sidecar_of
from detbake.images.gallery import Gallery
from detbake.images.sources import list_pictures
from detbake.video.sources import VideoSource, as_video

log = logging.getLogger(__name__)

_INTERRUPTED = 130


def predict_here(
    artifact: str,
    sources: Sequence[str],
    jsonl: Path | None,
    save: Path | None,
    max_frames: int | None,
    options: dict[str, Any],
) -> None:
    videos = {source: video for source in sources if (video := as_video(source))}
    listed = {source: list_pictures(Path(source)) for source in sources if source not in videos}
    pictures = [path for source in sources for path in listed.get(source, ())]
    gallery = Gallery(save, list(map(Path, listed)), pictures) if save and pictures else None
    saved = {source: save / f"{video.stem}.mp4" for source, video in videos.items() if save}
    inputs = [Path(artifact), options["metadata"] or sidecar_of(Path(artifact)), *pictures]
    require_distinct([jsonl, *saved.values()], [*inputs, *(Path(v.name) for v in videos.values() if not v.is_live)])
    total, unreadable, stop = len(pictures) + len(videos), list[InputError](), threading.Event()

    def note(error: InputError) -> None:
        unreadable.append(error)
        if total > 1:
            log.error("%s", error)

    def results(detector: Detector) -> Iterator[Detections]:
        for is_video, group in itertools.groupby(sources, videos.__contains__):
            if is_video:
                from detbake.deploy.video import detect_video  # FFmpeg is slow to import

                for source in itertools.takewhile(lambda source: not stop.is_set(), group):
                    try:
                        yield from detect_video(
                            detector, source, save=saved.get(source), max_frames=max_frames, stop=stop
                        )
                    except InputError as error:
                        note(error)
                continue
            paths = [path for source in group for path in listed[source]]
            for found in track(detector.stream(paths, on_error=note), "Detecting", len(paths)):
                if stop.is_set():
                    return
                yield found
                if gallery:
                    gallery.add(found)

    with (
        Detector(artifact, **options) as detector,
        _stopping(stop) if videos else nullcontext(),
        _writer(jsonl, list(videos.values())) as write,
    ):
        log.info("Running on %s", detector.runtime)
        for found in results(detector):
            write(found)
    if unreadable:
        raise _summary(unreadable, total, bool(videos))
    if stop.is_set():
        raise Exit(_INTERRUPTED)


def _summary(unreadable: Sequence[InputError], total: int, has_videos: bool) -> InputError:
    kind = "sources" if has_videos else "pictures"
    if total == 1:
        return unreadable[0]
    if len(unreadable) == total and not has_videos:
        return InputError("none of the pictures could be read")
    return InputError(f"{len(unreadable)} of {total} {kind} could not be read; the rest are done")


@contextmanager
def _stopping(stop: threading.Event) -> Iterator[None]:
    """The first Ctrl-C or SIGTERM lets the outputs be finished. A second one acts as usual."""

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def on_signal(*arguments: object) -> None:
        stop.set()
        restore()

    usual = {number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        restore()


@contextmanager
def _writer(path: Path | None, videos: Sequence[VideoSource]) -> Iterator[Callable[[Detections], None]]:
    """With no result, an earlier file stays. A live source has no end to wait for, so its lines go straight there."""
    is_live = any(video.is_live for video in videos)
    if path is None:
        yield lambda found: print(describe_detections(found), flush=is_live)
        return
    with ExitStack() as stack:
        file: TextIO | None = sys.stdout if str(path) == "-" else None

        def write(found: Detections) -> None:
            nonlocal file
            if file is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                target = path if is_live else stack.enter_context(replacing(path))
                # A file name that is not valid UTF-8 comes out as JSON's own escapes.
                file = stack.enter_context(target.open("w", encoding="utf-8", errors="backslashreplace"))
            print(json.dumps(found.to_dict(), ensure_ascii=file is sys.stdout), file=file, flush=is_live)

        yield write
