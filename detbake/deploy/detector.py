"""`Detector`: pictures in, boxes in their own pixels out."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from types import TracebackType

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.files import PathLike
from detbake.core.resources import usable_cores
from detbake.core.spec import Color, Device, SizeLike, require_choice, require_count, require_score
from detbake.deploy.engine_files import is_engine
from detbake.deploy.runner import Prepared, Request, Runner
from detbake.images.reading import Encoded, Picture, is_on_gpu
from detbake.plugins.reference import NmsOutputs

_Item = tuple[str | None, Prepared]
"""A picture's path, if it has one, and the picture."""
_FEW = 3
"""For so few batches, setting up more workers takes longer than it saves."""


class Detector:
    """Runs an exported ONNX file, an engine, or a model that Triton serves at an address. Threads may share one.

    `conf` and `multi_label` replace the exported settings. `size` and `batch` choose among those that a dynamic
    artifact takes. `device` "auto" takes CUDA where it works. `threads` limits the cores for inference.
    `metadata` is the JSON or ONNX file of an engine that trtexec built.
    """

    def __init__(
        self,
        artifact: PathLike,
        *,
        conf: float | None = None,
        multi_label: bool | None = None,
        size: SizeLike | None = None,
        batch: int | None = None,
        device: Device = "auto",
        threads: int | None = None,
        metadata: PathLike | None = None,
    ) -> None:
        require_choice("device", device, Device)
        if conf is not None:
            require_score("conf", conf)
        if threads is not None:
            require_count("threads", threads, 1024)
        request = Request(conf, multi_label, size, batch, threads)
        self._use(_open_runner(os.fspath(artifact), Path(metadata) if metadata else None, device, request), conf)

    @classmethod
    def from_runner(cls, runner: Runner) -> "Detector":
        """For a runtime of your own."""
        detector = cls.__new__(cls)
        detector._use(runner, None)
        return detector

    def _use(self, runner: Runner, conf: float | None) -> None:
        self.runner, self.metadata = runner, runner.metadata
        self.conf = self.metadata.nms.conf if conf is None else conf

    @property
    def runtime(self) -> str:
        """What it runs on, in words."""
        return self.runner.description

    def __call__(self, picture: Picture, color: Color | None = None) -> Detections:
        """Detect in a file, a PIL image or a uint8 [H, W, 3] array, which must state its `color` order.

        An engine also takes an array that is already on the GPU.
        """
        prepared = self.runner.prepare(picture, color)
        return self.collect([(_source_of(picture), prepared)], self.runner.submit([prepared])())[0]

    def stream(
        self,
        pictures: Iterable[Picture],
        color: Color | None = None,
        on_error: Callable[[InputError], None] | None = None,
        at_rest: bool = False,
    ) -> Generator[Detections, None, None]:
        """Detect in many pictures, in order and in bounded memory, while the next files are being decoded.

        An unreadable picture raises after the results before it. With `on_error`, it is reported there and skipped.
        `at_rest` promises that an iterator's frames are not live and keep their memory, so that several can be taken.
        """
        if isinstance(pictures, str | os.PathLike):
            raise InputError(f"stream takes many pictures, such as a list of paths; got the one path {pictures}")
        pictures, is_bulk = _look_ahead(pictures, _FEW * self.runner.batch_size)
        runner = self.runner.streaming() if is_bulk or at_rest else self.runner
        under_way: deque[tuple[list[_Item], Callable[[], NmsOutputs]]] = deque()
        batch: list[_Item] = []

        def advance(leave: int) -> Iterator[Detections]:
            if batch:
                under_way.append((batch.copy(), runner.submit([prepared for _, prepared in batch])))
                batch.clear()
            while len(under_way) > leave:
                started, wait = under_way.popleft()
                yield from self.collect(started, wait())

        with closing(_prepare_ahead(runner, pictures, color, at_rest or isinstance(pictures, Sequence))) as ahead:
            for source, prepared in ahead:
                try:
                    batch.append((source, prepared()))
                except InputError as error:
                    if on_error is None:
                        yield from advance(leave=0)
                        raise
                    on_error(error)
                if len(batch) == runner.batch_size:
                    yield from advance(leave=runner.depth - 1)
        yield from advance(leave=0)

    def close(self) -> None:
        self.runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def collect(self, batch: Sequence[_Item], outputs: NmsOutputs) -> list[Detections]:
        """Turn a runner's outputs into each picture's detections."""
        names = self.metadata.class_names
        if (highest := outputs[3].max()) >= len(names):
            raise InputError(
                f"the model gave class {highest}, but its metadata has only {len(names)}; is it another's?"
            )
        return [
            Detections.from_outputs(outputs, row, prepared.placement, names, source).above(self.conf)
            for row, (source, prepared) in enumerate(batch)
        ]


def _open_runner(artifact: str, metadata: Path | None, device: Device, request: Request) -> Runner:
    """Each runtime is imported only when it is used."""
    if "://" in artifact:
        from detbake.deploy.triton_runner import TritonRunner

        return TritonRunner(artifact, request)
    if is_engine(path := Path(artifact)):
        from detbake.deploy.engine_runner import open_engine

        if device == "cpu":
            raise InputError(f"{path} is an engine, which cannot run on the CPU; use its ONNX file")
        return open_engine(path, metadata, request)
    from detbake.deploy.onnx_runner import OnnxRunner

    if metadata is not None:
        raise InputError(f"--metadata is for engines, whose names end in .engine, .plan or .trt; got {path}")
    return OnnxRunner(path, device, request)


def _look_ahead(pictures: Iterable[Picture], few: int) -> tuple[Iterable[Picture], bool]:
    """The same pictures, and whether they are many and at rest. Frames from an iterator may be live."""
    if isinstance(pictures, Sized):
        return pictures, len(pictures) > few
    rest = iter(pictures)
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest), any(map(_source_of, first))


def _source_of(picture: Picture) -> str | None:
    if isinstance(picture, Encoded):
        return picture.source
    return os.fspath(picture) if isinstance(picture, str | os.PathLike) else None


def _prepare_ahead(
    runner: Runner, pictures: Iterable[Picture], color: Color | None, at_rest: bool
) -> Generator[tuple[str | None, Callable[[], Prepared]], None, None]:
    """Files, and frames that are at rest, are prepared ahead on other threads.

    Any other frame is taken at once: its source may be live, and may reuse its buffer for the next one.
    """
    workers = min(max(usable_cores(), runner.depth // 2), 8)
    waiting: deque[tuple[str | None, Callable[[], Prepared]]] = deque()
    with ThreadPoolExecutor(workers, "detbake-decode") as pool:
        for picture in pictures:
            source, prepare = _source_of(picture), partial(runner.prepare, picture, color)
            # A frame on the GPU is ordered after the work of the calling thread's own stream.
            is_stable = source is not None or (at_rest and not is_on_gpu(picture))
            waiting.append((source, pool.submit(prepare).result if is_stable else prepare))
            while len(waiting) > (workers + runner.batch_size if is_stable else 0):
                yield waiting.popleft()
        yield from waiting
