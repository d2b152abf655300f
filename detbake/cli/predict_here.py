"""`detbake predict` in this process: images and videos in the order given, into one output."""

import itertools
import json
import logging
import signal
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from typer import Exit

from detbake.cli.summary import describe_detections
from detbake.core import output_kinds
from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.output_kinds import OutputKind
from detbake.core.outputs import check_outputs, is_stream, write_errors, writing
from detbake.core.progress import track
from detbake.deploy.artifact_files import sidecar_of
from detbake.deploy.batches import warn_of_truncation
from detbake.deploy.detector import Detector
from detbake.images.gallery import ANNOTATED_IMAGE, Gallery
from detbake.images.pages import split_pages
from detbake.images.sources import list_images
from detbake.labels.writing import PseudoLabels
from detbake.video.sources import VideoSource, as_video

log = logging.getLogger(__name__)

_INTERRUPTED = 130


@dataclass(frozen=True)
class Outputs:
    """The options of `predict` that say what to write."""

    jsonl: Path | None
    save: Path | None
    yolo_labels: Path | None
    coco: Path | None
    overwrite: bool


def predict_here(
    artifact: str,
    sources: Sequence[str],
    wanted: Outputs,
    max_frames: int | None,
    is_tracking: bool,
    options: dict[str, Any],
) -> None:
    """Run `predict` without Ray. `options` are those of `Detector`."""
    jsonl, save, overwrite = wanted.jsonl, wanted.save, wanted.overwrite
    videos = {source: video for source in sources if (video := as_video(source))}
    if videos and (wanted.yolo_labels or wanted.coco):
        name = next(iter(videos.values())).name
        raise InputError(f"labels belong to image files, and {name} is a video; save its frames as images first")
    files = {source: _list_images(Path(source), save) for source in sources if source not in videos}
    listed = {source: [image for path in paths for image in split_pages(path)] for source, paths in files.items()}
    images = [image for source in sources for image in listed.get(source, ())]
    if is_tracking and files:
        raise InputError(
            f"--track follows objects through a video, and {next(iter(files))} is not one; for frames that are image "
            "files, use detbake.Tracker in Python"
        )
    labels = None
    if wanted.yolo_labels or wanted.coco:
        labels = PseudoLabels(list(map(Path, listed)), images, wanted.yolo_labels, wanted.coco)
    gallery = Gallery(save, list(map(Path, listed)), images) if save and images else None
    saved = {source: save / f"{video.stem}.mp4" for source, video in videos.items() if save}
    outputs: list[tuple[Path | None, OutputKind]] = [(None if str(jsonl) == "-" else jsonl, output_kinds.DETECTIONS)]
    if labels:
        outputs += labels.outputs
    if gallery:
        outputs += [(path, ANNOTATED_IMAGE) for path in gallery.paths]
    if saved:
        from detbake.video.writing import ANNOTATED_VIDEO  # FFmpeg is slow to import

        outputs += [(path, ANNOTATED_VIDEO) for path in saved.values()]
    inputs = [Path(artifact), options["metadata"] or sidecar_of(Path(artifact)), *(v.file for v in videos.values())]
    check_outputs(outputs, itertools.chain(inputs, *files.values()), overwrite)
    total, unreadable, stop = len(images) + len(videos), list[InputError](), threading.Event()

    def note(error: InputError) -> None:
        unreadable.append(error)
        if total > 1:
            log.error("%s", error)

    def results(detector: Detector) -> Generator[Detections, None, None]:
        for is_video, group in itertools.groupby(sources, videos.__contains__):
            if is_video:
                from detbake.deploy.video import detect_video  # FFmpeg is slow to import

                for source in itertools.takewhile(lambda source: not stop.is_set(), group):
                    try:
                        yield from detect_video(
                            detector,
                            source,
                            save=saved.get(source),
                            track=is_tracking,
                            max_frames=max_frames,
                            stop=stop,
                            overwrite=overwrite,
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
        has_warned = False
        with closing(results(detector)) as all_found:
            for found in all_found:
                write(found)
                if labels:
                    labels.add(found)
                if found.truncated and not has_warned:
                    has_warned = True
                    warn_of_truncation(found.source, detector.metadata.nms.max_det)
        if labels:
            labels.finish(detector.metadata)
    if unreadable:
        raise _summary(unreadable, total, bool(videos))
    if stop.is_set():
        raise Exit(_INTERRUPTED)


def _list_images(source: Path, save: Path | None) -> list[Path]:
    """`--save` may name a folder inside the source, and what an earlier run drew there is no input."""
    images = list_images(source)
    if save is None or source.resolve() not in (folder := save.resolve()).parents:
        return images
    return [path for path in images if not (folder in path.resolve().parents and ANNOTATED_IMAGE.recognises(path))]


def _summary(unreadable: Sequence[InputError], total: int, has_videos: bool) -> InputError:
    kind = "sources" if has_videos else "images"
    if total == 1:
        return unreadable[0]
    if len(unreadable) == total and not has_videos:
        return InputError("none of the images could be read")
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
    if str(path) == "-":
        yield lambda found: print(json.dumps(found.to_dict()), flush=is_live)
        return
    with ExitStack() as stack:
        file: BinaryIO | None = None

        def write(found: Detections) -> None:
            nonlocal file
            if file is None:
                file = stack.enter_context(_following(path) if is_live and not is_stream(path) else writing(path))
            # A file name that is not valid UTF-8 comes out as JSON's own escapes.
            file.write(f"{json.dumps(found.to_dict(), ensure_ascii=False)}\n".encode(errors="backslashreplace"))
            if is_live:
                file.flush()

        yield write
    # These lines have replaced those of a --ray run, which must not go on from them.
    if file and (settings := Path(f"{path}.run.json")).is_file() and output_kinds.RAY_SETTINGS.recognises(settings):
        settings.unlink()


@contextmanager
def _following(path: Path) -> Iterator[BinaryIO]:
    """A file that is written under its own name, so that another program can follow it."""
    with write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            yield file
