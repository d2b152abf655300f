"""`Detector`: images in, boxes in their own pixels out."""

import ctypes
import itertools
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import TracebackType
from typing import Protocol, runtime_checkable

from PIL import Image

from detbake.core.addresses import refuse_address
from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import PathLike
from detbake.core.metadata import Metadata
from detbake.core.resources import usable_cores
from detbake.core.served import from_served
from detbake.core.settings import Color, Device, SizeLike, require_choice, require_count, require_score
from detbake.core.tensors import Tensors
from detbake.deploy.artifact_files import is_engine, sidecar_of
from detbake.deploy.runner import Prepared, Request, Runner
from detbake.images.pages import Page
from detbake.images.reading import Encoded, ImageLike, is_on_gpu

log = logging.getLogger(__name__)

_Origin = str | Page | None
"""The file or page that an image came from, if any."""
_Item = tuple[_Origin, Prepared]
_FEW = 3
"""For so few batches, setting up more workers takes longer than it saves."""


@runtime_checkable
class _Reopenable(Protocol):
    """A runner that can be opened afresh, for a forked child or a lower threshold. An engine cannot."""

    @property
    def survives_fork(self) -> bool: ...

    def reopened(self, conf: float) -> Runner: ...


class Detector:
    """Runs an exported ONNX file, an engine, or a model that Triton serves at an address. Threads may share one.

    `conf` and `multi_label` replace the exported settings. `size` and `batch` choose among those that a dynamic
    artifact takes. `device` "auto" takes CUDA where it works. `threads` limits the cores for inference.
    `metadata` is the JSON or ONNX file of an engine that trtexec built.
    """

    files: list[Path]
    """What it was opened from, which no output may replace."""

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
        self.files = [Path(artifact), Path(metadata) if metadata else sidecar_of(Path(artifact))]

    @classmethod
    def from_runner(cls, runner: Runner) -> "Detector":
        """For a runtime of your own."""
        detector = cls.__new__(cls)
        detector._use(runner, None)
        return detector

    def _use(self, runner: Runner, conf: float | None) -> None:
        self._runner, self._conf = runner, runner.metadata.nms.conf if conf is None else conf
        self._process, self._is_closed, self._lock = os.getpid(), False, threading.RLock()
        self.files = []
        _in_use.add(self)

    @property
    def runner(self) -> Runner:
        if self._process != os.getpid():
            self._adopt()
        return self._runner

    @property
    def metadata(self) -> Metadata:
        return self._runner.metadata

    @property
    def conf(self) -> float:
        """The lowest score to keep. It can always rise, and for an ONNX file also fall below the exported one."""
        return self._conf

    @conf.setter
    def conf(self, conf: float) -> None:
        require_score("conf", conf)
        with self._lock:
            if conf < (built_in := self.metadata.nms.conf):
                if not isinstance(runner := self._live_runner(), _Reopenable):
                    raise InputError(
                        f"{self.runtime} runs with the threshold {built_in:g}, and cannot go down to {conf:g}; "
                        f"build or export the model with --conf {conf:g}"
                    )
                self._runner = runner.reopened(conf)  # other threads may still be using the old one
            self._conf = conf

    @property
    def runtime(self) -> str:
        """What it runs on, in words."""
        return self._runner.description

    def __call__(self, picture: ImageLike, color: Color | None = None) -> Detections:
        """Detect in a file, a PIL image or a uint8 [H, W, 3] array, which must state its `color` order.

        An engine also takes an array that is already on the GPU.
        """
        runner = self._live_runner()
        prepared = runner.prepare(picture, color)
        return self.collect([(_origin_of(picture), prepared)], runner.submit([prepared])())[0]

    def stream(
        self,
        pictures: Iterable[ImageLike],
        color: Color | None = None,
        on_error: Callable[[InputError], None] | None = None,
        at_rest: bool = False,
    ) -> Generator[Detections, None, None]:
        """Detect in many images, in order and in bounded memory, while the next files are being decoded.

        An unreadable image raises after the results before it. With `on_error`, it is reported there and skipped.
        `at_rest` promises that an iterator's frames are not live and keep their memory, so that several can be taken.
        """
        _require_many(pictures)
        pictures, is_bulk = _look_ahead(pictures, _FEW * self._live_runner().batch_size)

        def current() -> Runner:
            """Looked up for each batch, since assigning a lower `conf` replaces it."""
            runner = self._live_runner()
            return runner.streaming() if is_bulk or at_rest else runner

        runner = current()
        under_way: deque[tuple[list[_Item], Callable[[], Tensors]]] = deque()
        batch: list[_Item] = []

        def advance(leave: int) -> Iterator[Detections]:
            if batch:
                under_way.append((batch.copy(), current().submit([prepared for _, prepared in batch])))
                batch.clear()
            while len(under_way) > leave:
                started, wait = under_way.popleft()
                yield from self.collect(started, wait())

        with closing(_prepare_ahead(runner, pictures, color, at_rest or isinstance(pictures, Sequence))) as ahead:
            for origin, prepared in ahead:
                try:
                    batch.append((origin, prepared()))
                except InputError as error:
                    if on_error is None:
                        yield from advance(leave=0)
                        raise
                    on_error(error)
                if len(batch) == runner.batch_size:
                    yield from advance(leave=runner.depth - 1)
        yield from advance(leave=0)

    def close(self) -> None:
        self._is_closed = True
        if self._process == os.getpid():
            self._runner.close()

    def __enter__(self) -> "Detector":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def _live_runner(self) -> Runner:
        if self._is_closed:
            raise DetbakeError("this Detector is closed")
        return self.runner

    def _adopt(self) -> None:
        """In a forked child, which has the parent's sessions and pools but none of their threads."""
        inherited = self._runner
        if not (isinstance(inherited, _Reopenable) and inherited.survives_fork):
            raise DetbakeError(
                f"a Detector on {self.runtime} cannot be used in a forked child; create it in the child, and start "
                'that with multiprocessing\'s "spawn" method'
            )
        self._runner, self._lock, self._process = inherited.reopened(self._conf), threading.RLock(), os.getpid()

    def collect(self, batch: Sequence[_Item], outputs: Tensors) -> list[Detections]:
        """Turn a runner's outputs into each image's detections."""
        results, metadata = [], self.metadata
        for row, (origin, prepared) in enumerate(batch):
            source = str(origin.path) if isinstance(origin, Page) else origin
            if prepared.placement is None:
                found = from_served(outputs, row, metadata, source)
            else:
                found = Detections.from_outputs(outputs, row, prepared.placement, metadata, source)
            found = found.above(self._conf)
            results.append(replace(found, frame=origin.number) if isinstance(origin, Page) else found)
        return results


_in_use: weakref.WeakSet[Detector] = weakref.WeakSet()


def _keep_inherited_runners() -> None:
    """Freeing a session joins its threads, which a forked child would wait for in vain, so it never frees one."""
    for detector in _in_use:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(detector._runner))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_runners)


def warn_of_truncation(source: str | None, max_det: int) -> None:
    """For the first result of a run that is `truncated`."""
    log.warning(
        "%s filled the limit of %d detections, so objects may be missing from it and from any other result marked "
        '"truncated"; export the model with a larger --max-det',
        source,
        max_det,
    )


def _open_runner(artifact: str, metadata: Path | None, device: Device, request: Request) -> Runner:
    """Each runtime is imported only when it is used."""
    if artifact.startswith("hf://"):
        raise InputError(f"{artifact} is a checkpoint. Export it first with: detbake export {artifact} -o model.onnx")
    if "://" in artifact:
        from detbake.deploy.backends.triton.runner import TritonRunner

        return TritonRunner(artifact, request)
    refuse_address(artifact)
    if is_engine(path := Path(artifact)):
        from detbake.deploy.backends.tensorrt.runner import open_engine

        if device == "cpu":
            raise InputError(f"{path} is an engine, which cannot run on the CPU; use its ONNX file")
        return open_engine(path, metadata, request)
    from detbake.deploy.backends.onnxruntime.runner import OnnxRunner

    if metadata is not None:
        raise InputError(f"--metadata is for engines, whose names end in .engine, .plan or .trt; got {path}")
    return OnnxRunner(path, device, request)


def _look_ahead(images: Iterable[ImageLike], few: int) -> tuple[Iterable[ImageLike], bool]:
    """The same images, and whether they are many and at rest. Frames from an iterator may be live."""
    if isinstance(images, Sized):
        return images, len(images) > few
    rest = iter(images)
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest), any(map(_origin_of, first))


def _require_many(images: object) -> None:
    """A path, an array and the like can be iterated too, but not into images."""
    if isinstance(images, str | os.PathLike):
        refuse_address(images)
        raise InputError(f"stream takes many images, such as a list of paths; got the one path {images}")
    shape = tuple(getattr(images, "shape", ()))
    is_numeric = getattr(getattr(images, "dtype", None), "kind", "u") in "buif"  # an array may also hold paths
    if is_numeric and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)):
        raise InputError(
            f"stream takes many images, such as a list or an [N, H, W, 3] array; got one array of {list(shape)}. "
            "For one image, call detector(image, color)"
        )
    if isinstance(images, Image.Image | bytes) or not (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
        raise InputError(f"stream takes many images, such as a list; got one {type(images).__name__}")


def _origin_of(image: ImageLike) -> _Origin:
    if isinstance(image, Page):
        return image
    if isinstance(image, Encoded):
        return image.source
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def _prepare_ahead(
    runner: Runner, images: Iterable[ImageLike], color: Color | None, at_rest: bool
) -> Generator[tuple[_Origin, Callable[[], Prepared]], None, None]:
    """Files, and frames that are at rest, are prepared ahead on other threads.

    Any other frame is taken at once: its source may be live, and may reuse its buffer for the next one.
    """
    workers = min(max(usable_cores(), runner.depth // 2), 8)
    waiting: deque[tuple[_Origin, Callable[[], Prepared]]] = deque()
    with ThreadPoolExecutor(workers, "detbake-decode") as pool:
        for image in images:
            origin, prepare = _origin_of(image), partial(runner.prepare, image, color)
            # A frame on the GPU is ordered after the work of the calling thread's own stream.
            is_stable = origin is not None or (at_rest and not is_on_gpu(image))
            waiting.append((origin, pool.submit(prepare).result if is_stable else prepare))
            while len(waiting) > (workers + runner.batch_size if is_stable else 0):
                yield waiting.popleft()
        yield from waiting
