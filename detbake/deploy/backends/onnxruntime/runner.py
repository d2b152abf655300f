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
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.resources import usable_cores
from detbake.core.settings import INPUT_NAME, Color, Device
from detbake.deploy.artifact_files import read_metadata
from detbake.deploy.runner import Prepared, Request, batch_size, finish_outputs, input_size
from detbake.graph.session import cpu_session, open_session, runs_on_cpu
from detbake.images.letterbox import as_batch, fit
from detbake.images.reading import ImageLike, read_image
from detbake.plugins.reference import NmsOutputs

_MOST_WORKERS = 8
"""Each holds an image's activations. Cores beyond these help all of them."""


class OnnxRunner:
    depth = 1

    def __init__(self, path: Path, device: Device, request: Request) -> None:
        refuse_checkpoint(path)
        self._path, self._device, self._request = path, device, request
        self._model = read_input(path)
        self._session, self.description = _open(self._model, path, device, request.threads)
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        self.metadata, settings = request.settle(Metadata.from_json(text, path) if text else read_metadata(path))
        # The static form's graph suits TensorRT, and `with_nms` has a faster one for onnxruntime.
        is_slow = (
            self.metadata.nms_form == "static" and self.metadata.target != "cpu" and self.metadata.nms.rule != "none"
        )
        if settings is not None or is_slow:
            from detbake.graph.artifact import read_artifact, with_nms  # onnx is slow to import and rarely needed

            model, self.metadata = with_nms(
                *read_artifact(path), self.metadata.nms_form, settings or self.metadata.nms, for_onnxruntime=True
            )
            self._model = model.SerializeToString()
            self._session, self.description = _open(self._model, path, device, request.threads)
        self.batch_size = batch_size(self.metadata, request.batch)
        self._fitting = replace(self.metadata, size=input_size(self.metadata, request.size))
        self._threads = request.threads or usable_cores()
        self._pool: ThreadPoolExecutor | None = None
        self._twin: OnnxRunner | None = None
        self._lock = threading.Lock()

    @property
    def survives_fork(self) -> bool:
        """Whether a forked child can have it `reopened`. CUDA cannot be used again there."""
        return self._session is not None and runs_on_cpu(self._session)

    def reopened(self, conf: float) -> "OnnxRunner":
        """The same model, from memory, with a session and threads of its own and a threshold of `conf` or lower."""
        runner = copy.copy(self)
        runner._pool, runner._twin, runner._lock = None, None, threading.Lock()
        runner.metadata, settings = Request(conf).settle(self.metadata)
        if settings is not None:
            import onnx

            from detbake.graph.artifact import with_nms

            model = onnx.load_from_string(self._model)
            model, runner.metadata = with_nms(
                model, self.metadata, self.metadata.nms_form, settings, for_onnxruntime=True
            )
            runner._model = model.SerializeToString()
        runner._session, runner.description = _open(runner._model, self._path, self._device, self._request.threads)
        return runner

    def prepare(self, image: ImageLike, color: Color | None) -> Prepared:
        return Prepared(*fit(read_image(image, color), self._fitting))

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], NmsOutputs]:
        run = partial(self._run, [item.payload for item in batch])
        with self._lock:  # `close` may be shutting the pool down
            return partial(_result, self._pool.submit(run)) if self._pool and self._session else run

    def streaming(self) -> "OnnxRunner":
        """On the CPU, an image for each core is faster than all cores on each: no layer waits for its slowest part."""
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
        with self._lock:
            self._session, self._model = None, b""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        if self._twin:
            self._twin.close()

    def _run(self, canvases: Sequence[np.ndarray]) -> NmsOutputs:
        metadata, session = self.metadata, self._session
        if session is None:
            raise DetbakeError("this Detector is closed")
        try:
            outputs = session.run(None, {INPUT_NAME: as_batch(canvases, metadata)})
        except Exception as error:  # onnxruntime's errors share no base class
            raise DetbakeError(f"{self.description} failed: {error}") from error
        return finish_outputs(outputs, metadata)


def _result(future: Future[NmsOutputs]) -> NmsOutputs:
    try:
        return future.result()
    except CancelledError:
        raise DetbakeError("this Detector is closed") from None


def _open(model: bytes, path: Path, device: Device, threads: int | None) -> tuple[ort.InferenceSession, str]:
    try:
        return open_session(model, device, threads)
    except DetbakeError:
        raise
    except Exception as error:
        read_metadata(path)  # our own reader has the clear messages for files that are damaged or foreign
        raise InputError(f"onnxruntime {ort.__version__} cannot load {path}: {error}") from error
