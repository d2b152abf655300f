"""`Detector`: images in, boxes in their own pixels out."""

import os
import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import TracebackType
from typing import Any, cast

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import PathLike
from detbake.core.metadata import Metadata
from detbake.core.resources import usable_cores
from detbake.core.settings import (
    Color,
    Device,
    Size,
    SizeLike,
    parse_size,
    require_choice,
    require_count,
    require_score,
)
from detbake.core.tensors import Tensors
from detbake.deploy.artifact_files import sidecar_of
from detbake.deploy.batches import Item, named, run_in_batches, to_detections
from detbake.deploy.forks import keep_across_forks, require_reopenable
from detbake.deploy.opening import open_runner
from detbake.deploy.read_ahead import Origin, look_ahead, origin_of, prepare_ahead, require_many
from detbake.deploy.runner import Prepared, Rebuildable, Request, Runner, input_size, prepare_reduced
from detbake.deploy.thresholds import (
    LEFT_OUT,
    ClassConf,
    ClassLike,
    Conf,
    is_even,
    only_classes,
    with_conf,
)
from detbake.deploy.tiling import merge_tiles, tile_windows
from detbake.images.reading import ImageLike, is_on_gpu, read_image

_FEW = 3
"""For so few batches, setting up more workers takes longer than it saves."""
_LEAST_TILE = 32


class Detector:
    """Runs an exported ONNX file, an engine, or a model that Triton serves. Threads may share one.

    Args:
        artifact: The file's path, or the served model's http:// or grpc:// address.
        conf: The lowest score to keep, in place of the exported one.
        classes: The names or ids of the only classes to keep. The others take none of the rows of `max_det`.
        class_conf: Thresholds by class name or id, which take the place of `conf` for those classes.
        tile: Also detect in overlapping tiles of each image, and merge the results, to find small objects.
        tile_size: A tile's size in the image's pixels, if not the input size.
        fast_decode: Decode a large JPEG at a half, a quarter or an eighth of its size, but no smaller than the input.
            That is faster, and changes scores a little.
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
    _tile: Size | None
    _reduce_for: Size | None
    """With `fast_decode`, the input size."""

    def __init__(
        self,
        artifact: PathLike,
        *,
        conf: float | None = None,
        classes: Iterable[ClassLike] | ClassLike | None = None,
        class_conf: ClassConf | None = None,
        tile: bool = False,
        tile_size: SizeLike | None = None,
        fast_decode: bool = False,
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
        if tile_size is not None and not tile:
            raise InputError("--tile-size needs --tile (in Python, tile=True)")
        if tile_size is not None and min(parse_size(tile_size, 1)) < _LEAST_TILE:
            raise InputError(f"a tile's sides must be at least {_LEAST_TILE} pixels; got {tile_size}")
        if fast_decode and tile:
            raise InputError("--tile needs every pixel of an image; leave out --fast-decode")
        if fast_decode and "://" in os.fspath(artifact):
            raise InputError("a served model decodes its images itself; leave out --fast-decode")
        request = Request(conf, multi_label, size, batch, threads)
        self._use(open_runner(os.fspath(artifact), Path(metadata) if metadata else None, device, request), conf)
        self.files = [Path(artifact), Path(metadata) if metadata else sidecar_of(Path(artifact))]
        if tile:
            self._tile = input_size(self.metadata, size) if tile_size is None else parse_size(tile_size, 1)
        if fast_decode:
            self._reduce_for = input_size(self.metadata, size)
        if classes is not None or class_conf:
            try:
                self._thresholds, self._class_conf = only_classes(classes, self._names), dict(class_conf or {})
                self._served = np.full(len(self._names), LEFT_OUT)
                self.conf = self._conf
            except BaseException:
                self.close()
                raise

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
        self._names, self._class_conf = runner.metadata.class_names, dict[Any, float]()
        self._thresholds = np.full(len(self._names), float(self._conf))
        self._served = self._thresholds  # the lowest that any call has asked of the runner
        self._tile = self._reduce_for = None
        keep_across_forks(self, attrgetter("_runner"))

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
            thresholds = with_conf(with_conf(self._thresholds, conf, self._names), self._class_conf, self._names)
            self._serve(thresholds)
            self._conf, self._thresholds = conf, thresholds

    @property
    def thresholds(self) -> np.ndarray:
        """float64 [C]: the lowest score to keep for each class id. It is infinite for a class that is left out."""
        return self._thresholds.copy()

    @property
    def lowest_conf(self) -> float:
        """How far a threshold can fall: to 0 for an ONNX file, and to its own for an engine or a served model."""
        return 0.0 if isinstance(self._runner, Rebuildable) else self.metadata.nms.conf

    def _serve(self, thresholds: np.ndarray) -> None:
        """Make sure that the runner gives all that reaches [C] `thresholds`, and all that it was asked for before."""
        nms, lowest = self.metadata.nms, thresholds.min()
        if lowest < self.lowest_conf:
            raise InputError(
                f"{self.runtime} runs with the threshold {nms.conf:g}, and cannot go down to {lowest:g}; "
                f"build or export the model with --conf {lowest:g}"
            )
        if not isinstance(self._runner, Rebuildable):
            if nms.agnostic and nms.rule != "none" and not is_even(thresholds):
                raise InputError(
                    f"{self.runtime} suppresses across classes, so boxes that are not wanted would remove some that "
                    "are; to choose classes or their thresholds, run the ONNX file"
                )
            return
        with self._lock:
            if (thresholds < self._served).any():
                served = np.minimum(thresholds, self._served)
                if lowest < self.metadata.nms.conf or not (is_even(served) and is_even(self._served)):
                    # Other threads may still be using the old one.
                    self._runner = cast(Rebuildable, self._live_runner()).reopened(served)
                self._served = served

    def _for_call(self, conf: Conf | None) -> np.ndarray | None:
        if conf is None:
            return None
        self._serve(thresholds := with_conf(self._thresholds, conf, self._names))
        return thresholds

    @property
    def runtime(self) -> str:
        """What it runs on, in words."""
        return self._runner.description

    def __call__(self, picture: ImageLike, color: Color | None = None, *, conf: Conf | None = None) -> Detections:
        """Detect the objects in one image.

        Args:
            picture: A path, a PIL image or a uint8 [H, W, 3] array. For an engine, the array may be on the GPU.
            color: An array's channel order, which must be stated.
            conf: For this call alone: a threshold for all classes, or a mapping from some classes to theirs.

        Returns:
            The detections, in pixels of the upright original.

        Raises:
            InputError: The image cannot be read.
            DetbakeError: The runtime fails, or the detector is closed.
        """
        thresholds, runner = self._for_call(conf), self._live_runner()
        if self._tile:
            return self._in_tiles(origin_of(picture), _on_host(picture, color), self._tile, thresholds)
        prepared = self._prepare(runner, picture, color)
        return self.collect([(origin_of(picture), prepared)], runner.submit([prepared])(), thresholds)[0]

    def stream(
        self,
        pictures: Iterable[ImageLike],
        color: Color | None = None,
        on_error: Callable[[InputError], None] | None = None,
        at_rest: bool = False,
        *,
        conf: Conf | None = None,
    ) -> Generator[Detections, None, None]:
        """Detect the objects in many images, in bounded memory, while the next files are being decoded.

        Args:
            pictures: Anything that a single call takes, as a list or an iterator.
            color: The arrays' channel order.
            on_error: Is given each unreadable image's error, and the image is then skipped.
            at_rest: Promises that an iterator's frames are not live and keep their memory, so several can be taken.
            conf: For this stream alone: a threshold for all classes, or a mapping from some classes to theirs.

        Yields:
            Each image's detections, in order.

        Raises:
            InputError: An image cannot be read and there is no `on_error`. The results before it come first.
            DetbakeError: The runtime fails, or the detector is closed.
        """
        require_many(pictures)
        thresholds, at_rest_by_type = self._for_call(conf), isinstance(pictures, Sequence)
        if not self._tile:
            yield from self._stream(pictures, color, on_error, at_rest, thresholds)
            return
        # Large images take much memory, so only one is decoded ahead.
        images = prepare_ahead(pictures, partial(_on_host, color=color), at_rest or at_rest_by_type, 1, 1)
        with closing(images):
            for origin, read in images:
                try:
                    pixels = read()
                except InputError as error:
                    if on_error is None:
                        raise
                    on_error(error)
                else:
                    yield self._in_tiles(origin, pixels, self._tile, thresholds)

    def _prepare(self, runner: Runner, image: ImageLike, color: Color | None) -> Prepared:
        size = self._reduce_for
        return prepare_reduced(runner, image, color, size) if size else runner.prepare(image, color)

    def _in_tiles(self, origin: Origin, pixels: np.ndarray, tile: Size, thresholds: np.ndarray | None) -> Detections:
        windows = tile_windows((pixels.shape[0], pixels.shape[1]), tile)
        crops = [pixels[top:bottom, left:right] for left, top, right, bottom in windows.tolist()]
        results = list(self._stream(crops, "rgb", None, False, thresholds))
        return named(merge_tiles(results, windows, self.metadata.nms.agnostic), origin)

    def _stream(
        self,
        pictures: Iterable[ImageLike],
        color: Color | None,
        on_error: Callable[[InputError], None] | None,
        at_rest: bool,
        thresholds: np.ndarray | None,
    ) -> Generator[Detections, None, None]:
        pictures, is_bulk = look_ahead(pictures, _FEW * self._live_runner().batch_size)

        def current() -> Runner:
            """Looked up for each batch, since assigning a lower `conf` replaces it."""
            runner = self._live_runner()
            return runner.streaming() if is_bulk or at_rest else runner

        runner = current()
        workers, is_stable = min(max(usable_cores(), runner.depth // 2), 8), at_rest or isinstance(pictures, Sequence)
        ahead = prepare_ahead(
            pictures, partial(self._prepare, runner, color=color), is_stable, workers, workers + runner.batch_size
        )
        with closing(ahead):
            for batch, outputs in run_in_batches(ahead, current, on_error):
                yield from self.collect(batch, outputs, thresholds)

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
        inherited = require_reopenable(self._runner)
        self._runner = inherited.reopened(self._served if isinstance(inherited, Rebuildable) else self._thresholds)
        self._lock, self._process = threading.RLock(), os.getpid()

    def collect(
        self, batch: Sequence[Item], outputs: Tensors, thresholds: np.ndarray | None = None
    ) -> list[Detections]:
        """Turn a runner's outputs into each image's detections, at [C] `thresholds` or else the detector's own.

        Raises:
            InputError: Classes that are not wanted took rows of `max_det` that wanted ones may have needed.
        """
        own, filters_classes = self._thresholds, getattr(self._runner, "filters_classes", False)
        return to_detections(batch, outputs, self.metadata, own if thresholds is None else thresholds, filters_classes)


def _on_host(image: ImageLike, color: Color | None) -> np.ndarray:
    if is_on_gpu(image):
        raise InputError("tiles are cut on the host; copy the frame there first")
    return read_image(image, color)
