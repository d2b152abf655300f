"""Running an ONNX artifact on onnxruntime."""

import copy
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import read_input, refuse_checkpoint
from detbake.core.resources import usable_cores
from detbake.core.settings import Color, Device, NmsSettings
from detbake.core.tensors import INPUT_NAME, LOOP_NAME, Tensors
from detbake.deploy.artifact_files import read_metadata
from detbake.deploy.runner import Prepared, Request, batch_size, finish_outputs, input_size
from detbake.deploy.thresholds import is_even
from detbake.graph.session import cpu_session, open_session, run_by_name, runs_on_cpu, stored_metadata
from detbake.images.letterbox import as_batch, fit
from detbake.images.reading import ImageLike, read_image

_MOST_WORKERS = 8
"""Each holds an image's activations. Cores beyond these help all of them."""


class OnnxRunner:
    """A `Runner` for an exported ONNX file.

    Raises:
        InputError: The file is not an export, or cannot serve the `request`.
        DetbakeError: `device` is "cuda", and that does not work.
    """

    depth = 1
    filters_classes = True
    """False once it has turned out that the graph cannot reject candidates by their class before `max_det` is spent."""

    def __init__(self, path: Path, device: Device, request: Request) -> None:
        refuse_checkpoint(path)
        self._path, self._device, self._request = path, device, request
        self._model = read_input(path)
        # Our own reader has the clear messages for a file that is damaged or foreign.
        self.metadata = stored_metadata(self._model, path) or read_metadata(path)
        wanted = batch_size(self.metadata, request.batch)
        if self.metadata.batch != 1 and LOOP_NAME.encode() in self._model:
            self._take_one_image()
        self.metadata, settings = request.settle(self.metadata)
        if settings is not None or self.metadata.compares_all_candidates:
            self._replace_nms(settings or self.metadata.nms)
        self._session, self.description = self._open(self._model_for_cpu)
        self._for_all_classes = self._model
        self.batch_size = self.metadata.batch or (1 if runs_on_cpu(self._session) else wanted)
        self._fitting = replace(self.metadata, size=input_size(self.metadata, request.size))
        self._threads = request.threads or usable_cores()
        self._pool: ThreadPoolExecutor | None = None
        self._twin: OnnxRunner | None = None
        self._lock = threading.Lock()

    @property
    def survives_fork(self) -> bool:
        """Whether a forked child can have it `reopened`. CUDA cannot be used again there."""
        return self._session is not None and runs_on_cpu(self._session)

    def reopened(self, thresholds: np.ndarray) -> "OnnxRunner":
        """The same model, from memory, with a session and threads of its own, for [C] `thresholds` or higher ones."""
        runner = copy.copy(self)
        runner._pool, runner._twin, runner._lock = None, None, threading.Lock()
        runner._model = self._for_all_classes
        runner.metadata, settings = Request(float(thresholds.min())).settle(self.metadata)
        if settings is not None:
            runner._replace_nms(settings)
        runner._for_all_classes = runner._model
        if not is_even(thresholds):
            runner._add_class_thresholds(thresholds)
        runner._session, runner.description = runner._open()
        return runner

    def _open(self, for_cpu: Callable[[], bytes] | None = None) -> tuple[ort.InferenceSession, str]:
        try:
            return open_session(self._model, self._device, self._request.threads, for_cpu)
        except DetbakeError:
            raise
        except Exception as error:
            read_metadata(self._path)  # our own reader has the clear messages for files that are damaged or foreign
            raise InputError(f"onnxruntime {ort.__version__} cannot load {self._path}: {error}") from error

    def _model_for_cpu(self) -> bytes:
        if self.metadata.any_batch:
            self._take_one_image()
        return self._model

    def _take_one_image(self) -> None:
        from detbake.graph.artifact import parse_artifact
        from detbake.graph.batching import declare_batch, without_loop

        change = partial(declare_batch, batch=1) if self.metadata.any_batch else without_loop
        model, self.metadata = change(parse_artifact(self._model, self._path)[0], self.metadata)
        self._model = model.SerializeToString()

    def _replace_nms(self, settings: NmsSettings) -> None:
        from detbake.graph.artifact import parse_artifact  # onnx is slow to import and rarely needed
        from detbake.plugins.attach import with_nms

        model, _ = parse_artifact(self._model, self._path)
        model, self.metadata = with_nms(model, self.metadata, self.metadata.nms_form, settings, for_onnxruntime=True)
        self._model = model.SerializeToString()

    def _add_class_thresholds(self, thresholds: np.ndarray) -> None:
        from detbake.deploy.backends.onnxruntime.class_thresholds import with_class_thresholds
        from detbake.graph.artifact import parse_artifact

        model = with_class_thresholds(parse_artifact(self._model, self._path)[0], self.metadata, thresholds)
        self.filters_classes = model is not None
        if model is not None:
            self._model = model.SerializeToString()

    def prepare(self, image: ImageLike, color: Color | None) -> Prepared:
        """Decode and letterbox one image."""
        return Prepared(*fit(read_image(image, color), self._fitting))

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], Tensors]:
        """Start a batch on a worker if there are any. Otherwise it runs when its result is asked for."""
        run = partial(self._run, [item.payload for item in batch])
        with self._lock:  # `close` may be shutting the pool down
            return partial(_result, self._pool.submit(run)) if self._pool and self._session else run

    def streaming(self) -> "OnnxRunner":
        """A runner that gives each CPU core an image of its own.

        That is faster than all cores on each image, because no layer waits for its slowest thread.
        """
        cores = self._threads
        workers = min(cores, _MOST_WORKERS) if self.batch_size == 1 else 1  # a batch keeps all cores busy by itself
        with self._lock:
            if not self._twin and workers > 1 and self._session and runs_on_cpu(self._session):
                self._twin = twin = copy.copy(self)
                twin._session = cpu_session(self._model, cores - workers + 1)
                twin._pool = ThreadPoolExecutor(workers, "detbake-run")
                twin.depth = 2 * workers  # results leave in order, so a slow image must not leave a worker idle
        return self._twin or self

    def close(self) -> None:
        """Drop the sessions, and cancel the batches that have not started."""
        with self._lock:
            self._session, self._model, self._for_all_classes = None, b"", b""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        if self._twin:
            self._twin.close()

    def _run(self, canvases: Sequence[np.ndarray]) -> Tensors:
        metadata, session = self.metadata, self._session
        if session is None:
            raise DetbakeError("this Detector is closed")
        try:
            outputs = run_by_name(session, {INPUT_NAME: as_batch(canvases, metadata)})
        except Exception as error:  # onnxruntime's errors share no base class
            raise DetbakeError(f"{self.description} failed: {error}") from error
        return finish_outputs(outputs, metadata)


def _result(future: Future[Tensors]) -> Tensors:
    try:
        return future.result()
    except CancelledError:
        raise DetbakeError("this Detector is closed") from None
