"""`Detector`: pictures in, boxes in their own pixels out."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from types import TracebackType

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import PathLike
from detbake.core.resources import usable_cores
from detbake.core.spec import Color, Device, SizeLike, require_choice, require_score
from detbake.deploy.engine_files import is_engine
from detbake.deploy.runner import Prepared, Runner
from detbake.images.reading import Picture
from detbake.plugins.reference import NmsOutputs

_Item = tuple[str | None, Prepared]
"""A picture's path, if it has one, and the picture."""


class Detector:
    """Runs an exported ONNX file. Threads may share one.

    `conf` replaces the exported score threshold. `size` chooses the input size of a file exported with a dynamic one.
    `device` "auto" takes CUDA where it works, and `runtime` says what was taken.
    """

    def __init__(
        self, artifact: PathLike, *, conf: float | None = None, size: SizeLike | None = None, device: Device = "auto"
    ) -> None:
        require_choice("device", device, Device)
        if conf is not None:
            require_score("conf", conf)
        self._runner: Runner | None = _open_runner(Path(artifact), device, conf, size)
        self.metadata, self.runtime = self._runner.metadata, self._runner.description
        self.conf = self.metadata.nms.conf if conf is None else conf

    def __call__(self, picture: Picture, color: Color | None = None) -> Detections:
        """Detect in a file, a PIL image or a uint8 [H, W, 3] array. An array must state its `color` order."""
        runner = self._open()
        batch = [(_source_of(picture), runner.prepare(picture, color))]
        return self._collect(batch, runner.submit([batch[0][1]]))[0]

    def stream(
        self,
        pictures: Iterable[Picture],
        color: Color | None = None,
        on_error: Callable[[InputError], None] | None = None,
    ) -> Iterator[Detections]:
        """Detect in many pictures, in order and in bounded memory, while the next files are being decoded.

        An unreadable picture raises after the results before it. With `on_error`, it is reported there and skipped.
        """
        if isinstance(pictures, str | os.PathLike):
            raise InputError(f"stream takes many pictures, such as a list of paths; got the one path {pictures}")
        runner = self._open()
        under_way: deque[tuple[list[_Item], Callable[[], NmsOutputs]]] = deque()
        batch: list[_Item] = []

        def advance(leave: int) -> Iterator[Detections]:
            if batch:
                under_way.append((batch.copy(), self._open().submit([prepared for _, prepared in batch])))
                batch.clear()
            while len(under_way) > leave:
                yield from self._collect(*under_way.popleft())

        with closing(_prepare_ahead(runner, pictures, color)) as ahead:
            for source, future in ahead:
                try:
                    batch.append((source, future.result()))
                except InputError as error:
                    if on_error is None:
                        yield from advance(leave=0)
                        raise
                    on_error(error)
                if len(batch) == runner.batch_size:
                    yield from advance(leave=runner.depth - 1)
        yield from advance(leave=0)

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner is not None:
            runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _open(self) -> Runner:
        if self._runner is None:
            raise DetbakeError("this Detector is closed")
        return self._runner

    def _collect(self, batch: Sequence[_Item], wait: Callable[[], NmsOutputs]) -> list[Detections]:
        outputs, names = wait(), self.metadata.class_names
        return [
            Detections.from_outputs(outputs, row, prepared.placement, names, source).above(self.conf)
            for row, (source, prepared) in enumerate(batch)
        ]


def _open_runner(path: Path, device: Device, conf: float | None, size: SizeLike | None) -> Runner:
    if is_engine(path):
        raise InputError(f"{path} is an engine; detbake predicts from the ONNX file that it was built from")
    from detbake.deploy.onnx_runner import OnnxRunner

    return OnnxRunner(path, device, conf, size)


def _source_of(picture: Picture) -> str | None:
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else None


def _prepare_ahead(
    runner: Runner, pictures: Iterable[Picture], color: Color | None
) -> Generator[tuple[str | None, Future[Prepared]], None, None]:
    """Files are read ahead on other threads. A frame in memory is taken at once: its source may be live, and may
    reuse its buffer for the next one."""
    workers = min(usable_cores(), 8)
    waiting: deque[tuple[str | None, Future[Prepared]]] = deque()
    with ThreadPoolExecutor(workers, "detbake-decode") as pool:
        for picture in pictures:
            source = _source_of(picture)
            waiting.append((source, pool.submit(runner.prepare, picture, color)))
            while len(waiting) > (0 if source is None else workers + runner.batch_size):
                yield waiting.popleft()
        yield from waiting
