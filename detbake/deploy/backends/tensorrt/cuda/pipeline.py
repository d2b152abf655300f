"""Resize, network and read-back as one CUDA graph, with uploads overlapping it on a second stream."""

import logging
import math
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from detbake.core.errors import DetbakeError
from detbake.core.metadata import Metadata
from detbake.core.settings import Color, Size
from detbake.core.tensors import INPUT_NAME, Tensors
from detbake.deploy.backends.tensorrt.cuda import resize
from detbake.deploy.backends.tensorrt.cuda.driver import Buffer, Gpu
from detbake.deploy.backends.tensorrt.cuda.network import Binding, Network
from detbake.deploy.backends.tensorrt.cuda.uploads import Upload, Uploader
from detbake.deploy.runner import Prepared, finish_outputs
from detbake.images.reading import ImageLike

log = logging.getLogger(__name__)

_ALIGNMENT = 256
"""TensorRT requires it of every tensor."""


class GpuRunner:
    """A `Runner` that resizes, runs and reads back on the GPU. It owns `gpu` and `network`, and frees both.

    A batch is padded up to the least of `batch_sizes` that holds it. Each of those costs a set of the network's
    activations, so there are few.
    """

    depth = 3

    def __init__(
        self, gpu: Gpu, network: Network, metadata: Metadata, size: Size, batch_sizes: Sequence[int], name: str
    ) -> None:
        self.metadata, self.batch_size = metadata, max(batch_sizes)
        self._name, self._batch_sizes = f"{name} on {gpu.info}", sorted(batch_sizes)
        self._gpu, self._size = gpu, size
        # Whatever holds the network's device memory is in this list and this dict, so that both can be emptied.
        self._network, self._lanes = [network], dict[int, _Lane]()
        self._streams: list[Any] = []
        self._free = weakref.finalize(self, _release, gpu, self._streams, self._lanes, self._network)
        self._submitting = threading.Lock()
        self._users, self._quiet = 0, threading.Condition()
        self._closed = False
        try:
            with gpu.current():
                self._uploader, self._uploaded = Uploader(gpu, size, metadata.preprocess), gpu.event()
                self._streams += [gpu.stream(), self._uploader.stream]
                source = resize.kernel_source(size, metadata.preprocess, metadata.input)
                self._kernel = gpu.kernel(resize.compile_kernel(source, gpu.info.capability), resize.KERNEL_NAME)
                self._lane(1)  # so that a lack of memory shows now, and the first image is not slow
        except BaseException:
            self._free()
            raise

    @property
    def description(self) -> str:
        """The runtime and the GPU, and whether runs are replayed as a CUDA graph."""
        reason = next((lane.uncapturable for lane in list(self._lanes.values()) if lane.uncapturable), None)
        return f"{self._name}, {f'with plain launches (no CUDA graph: {reason})' if reason else 'as a CUDA graph'}"

    def prepare(self, image: ImageLike, color: Color | None) -> Prepared:
        """Decode one image, and start its upload."""
        with self._in_use():
            upload = self._uploader.upload(image, color)
        return Prepared(upload, upload.plan.placement)

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], Tensors]:
        """Put a batch on the stream. The result waits for its outputs."""
        with self._in_use(), self._submitting, self._gpu.current():
            lane = self._lane(len(batch))
            self._gpu.record(self._uploaded, self._uploader.stream)
            self._gpu.hold_until(self._uploaded, self._streams[0])
            return partial(self._wait, lane.start([item.payload for item in batch]))

    def streaming(self) -> "GpuRunner":
        """The same runner, which already overlaps several batches."""
        return self

    def close(self) -> None:
        """Wait for other threads to leave, and free all device memory."""
        with self._quiet:
            self._closed = True
            self._quiet.wait_for(lambda: self._users == 0)
        self._free()

    def _wait(self, run: "_Run") -> Tensors:
        with self._in_use(), self._gpu.current():
            outputs = run.finish()
        return finish_outputs(outputs, self.metadata)

    def _lane(self, count: int) -> "_Lane":
        batch = next(size for size in self._batch_sizes if size >= count)
        if batch not in self._lanes:
            shape = self.metadata.input_shape(batch, *self._size)
            input_bytes = math.prod(shape) * np.dtype(self.metadata.input_dtype).itemsize
            images, binding = self._gpu.allocate(input_bytes), self._network[0](shape)
            self._lanes[batch] = _Lane(self._gpu, self._streams[0], self._kernel, binding, images, batch, self._size)
        return self._lanes[batch]

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        """Keeps another thread's `close` from freeing memory that is being touched."""
        with self._quiet:
            if self._closed:
                raise DetbakeError("this Detector is closed")
            self._users += 1
        try:
            yield
        finally:
            with self._quiet:
                self._users -= 1
                self._quiet.notify_all()


def _release(gpu: Gpu, streams: list[Any], lanes: dict[int, "_Lane"], network: list[Network]) -> None:
    try:
        with gpu.current():
            for stream in streams:
                gpu.wait_for_stream(stream)
            for lane in lanes.values():
                del lane.binding
            network.clear()
    except DetbakeError as error:  # a fault that the failing call has already reported
        log.debug("While closing: %s", error)
    gpu.close()


class _Run:
    """One batch under way. It keeps its frames' buffers out of the pool until the GPU is done with them."""

    def __init__(self, gpu: Gpu, slot: "_Slot", uploads: Sequence[Upload]) -> None:
        self._gpu, self._done, self._views, self._uploads = gpu, slot.done, slot.outputs, list(uploads)
        self._lock = threading.Lock()
        self._outputs: Tensors | None = None

    def finish(self) -> Tensors:
        """Called by whoever comes first: the owner of the results, or a later batch that needs the slot."""
        with self._lock:
            if self._outputs is None:
                self._gpu.wait_for_event(self._done)
                self._outputs = {name: view[: len(self._uploads)].copy() for name, view in self._views.items()}
                self._uploads.clear()
            return self._outputs


@dataclass
class _Slot:
    """The host's side of one batch: what it writes before a run, and reads after it."""

    records: Buffer
    results: Buffer
    outputs: Tensors
    """Views of `results`."""
    done: Any
    graph: Any = None
    run: _Run | None = None


class _Lane:
    """Everything for one batch size. Runs share the device tensors, since one stream keeps them in order."""

    def __init__(
        self, gpu: Gpu, stream: Any, kernel: Any, binding: Binding, images: int, batch: int, size: Size
    ) -> None:
        self._gpu, self._stream, self._kernel, self._batch, self._size = gpu, stream, kernel, batch, size
        self.binding = binding
        self.uncapturable: str | None = None
        lengths = [math.prod(shape) * dtype.itemsize for shape, dtype in binding.outputs.values()]
        *offsets, total = np.cumsum([0, *(-(-length // _ALIGNMENT) * _ALIGNMENT for length in lengths)]).tolist()
        self._slots: deque[_Slot] = deque()
        for _ in range(GpuRunner.depth):
            records, results = gpu.buffer(4 * batch * resize.record_length(size)), gpu.buffer(total)
            records.host[:] = 0  # all padding
            layouts = zip(binding.outputs.items(), offsets, strict=True)
            views = {name: np.ndarray(shape, dtype, results.host, offset) for (name, (shape, dtype)), offset in layouts}
            self._slots.append(_Slot(records, results, views, gpu.event()))
        # The outputs lie in one block, so that one copy brings them all back.
        self._results = self._slots[0].results.device_address
        outputs = {name: self._results + offset for name, offset in zip(binding.outputs, offsets, strict=True)}
        self._addresses = {INPUT_NAME: images, **outputs}
        self._enqueue(self._slots[0])  # TensorRT sets itself up on the first run, which cannot be captured
        gpu.wait_for_stream(stream)
        try:
            graphs = [gpu.capture(partial(self._enqueue, slot), stream) for slot in self._slots]
        except (DetbakeError, RuntimeError) as error:
            self.uncapturable = str(error).splitlines()[0]
        else:
            for slot, graph in zip(self._slots, graphs, strict=True):
                slot.graph = graph

    def start(self, uploads: Sequence[Upload]) -> _Run:
        self._slots.rotate()
        slot = self._slots[0]
        if slot.run is not None:
            slot.run.finish()
        records = slot.records.host.view(np.int32).reshape(self._batch, -1)
        for record, upload in zip(records, uploads, strict=False):
            record[:] = upload.plan.record
            record[:2].view(np.uint64)[0] = upload.address
        records[len(uploads) :] = 0
        if slot.graph is None:
            self._enqueue(slot)
        else:
            self._gpu.replay(slot.graph, self._stream)
        self._gpu.record(slot.done, self._stream)
        slot.run = _Run(self._gpu, slot, uploads)
        return slot.run

    def _enqueue(self, slot: _Slot) -> None:
        gpu, stream, records = self._gpu, self._stream, slot.records
        gpu.copy(records.device_address, records.host_address, len(records.host), stream)
        grid = (-(-self._size[1] // resize.BLOCK[0]), -(-self._size[0] // resize.BLOCK[1]), self._batch)
        gpu.launch(self._kernel, grid, resize.BLOCK, (records.device_address, self._addresses[INPUT_NAME]), stream)
        self.binding.enqueue(self._addresses, int(stream))
        gpu.copy(slot.results.host_address, self._results, len(slot.results.host), stream)
