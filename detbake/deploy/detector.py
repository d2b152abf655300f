"""`Detector`: images in, boxes in their own pixels out."""

import ctypes
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Protocol, runtime_checkable

from detbake.core.addresses import refuse_address
from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import PathLike
from detbake.core.metadata import Metadata
from detbake.core.served import from_served
from detbake.core.settings import Color, Device, SizeLike, require_choice, require_count, require_score
from detbake.core.tensors import Tensors
from detbake.deploy.artifact_files import is_engine, sidecar_of
from detbake.deploy.read_ahead import Origin, look_ahead, origin_of, prepare_ahead, require_many
from detbake.deploy.runner import Prepared, Request, Runner
from detbake.images.pages import Page
from detbake.images.reading import ImageLike

log = logging.getLogger(__name__)

_Item = tuple[Origin, Prepared]
_FEW = 3
"""For so few batches, setting up more workers takes longer than it saves."""


@runtime_checkable
class _Reopenable(Protocol):
    """A runner that can be opened afresh, for a forked child or a lower threshold. An engine cannot."""

    @property
    def survives_fork(self) -> bool: ...

    def reopened(self, conf: float) -> Runner: ...


class Detector:
    """Runs an exported ONNX file, an engine, or a model that Triton serves. Threads may share one.

    Args:
        artifact: The file's path, or the served model's http:// or grpc:// address.
        conf: The lowest score to keep, in place of the exported one.
        multi_label: Whether a box may come out under several classes, in place of the exported setting.
        size: The input size, among those that a dynamic artifact takes.
        batch: The images in one run of a stream, among the batches that a dynamic artifact takes.
        device: For an ONNX file. "auto" takes CUDA where it works.
        threads: The most cores to use for inference.
        metadata: The JSON or ONNX file that describes an engine which trtexec built.

    Raises:
        InputError: The artifact or an option cannot be used.
        DetbakeError: The runtime that it needs is missing or fails.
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
        """A detector around a runtime of your own, which follows the `Runner` protocol."""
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
        """The runtime that it drives."""
        if self._process != os.getpid():
            self._adopt()
        return self._runner

    @property
    def metadata(self) -> Metadata:
        """The artifact's description, with the NMS settings that are in use."""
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
        """Detect the objects in one image.

        Args:
            picture: A path, a PIL image or a uint8 [H, W, 3] array. For an engine, the array may be on the GPU.
            color: An array's channel order, which must be stated.

        Returns:
            The detections, in pixels of the upright original.

        Raises:
            InputError: The image cannot be read.
            DetbakeError: The runtime fails, or the detector is closed.
        """
        runner = self._live_runner()
        prepared = runner.prepare(picture, color)
        return self.collect([(origin_of(picture), prepared)], runner.submit([prepared])())[0]

    def stream(
        self,
        pictures: Iterable[ImageLike],
        color: Color | None = None,
        on_error: Callable[[InputError], None] | None = None,
        at_rest: bool = False,
    ) -> Generator[Detections, None, None]:
        """Detect the objects in many images, in bounded memory, while the next files are being decoded.

        Args:
            pictures: Anything that a single call takes, as a list or an iterator.
            color: The arrays' channel order.
            on_error: Is given each unreadable image's error, and the image is then skipped.
            at_rest: Promises that an iterator's frames are not live and keep their memory, so several can be taken.

        Yields:
            Each image's detections, in order.

        Raises:
            InputError: An image cannot be read and there is no `on_error`. The results before it come first.
            DetbakeError: The runtime fails, or the detector is closed.
        """
        require_many(pictures)
        pictures, is_bulk = look_ahead(pictures, _FEW * self._live_runner().batch_size)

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

        with closing(prepare_ahead(runner, pictures, color, at_rest or isinstance(pictures, Sequence))) as ahead:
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
        """Free the session or the GPU's memory. Later calls raise DetbakeError."""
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
    """Log that `source` filled the limit of `max_det` detections. Call it once in a run."""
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
