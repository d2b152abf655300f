"""CUDA's driver API, with failures as exceptions and every resource owned by one `Gpu`."""

import ctypes
import importlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from detbake.core.errors import DetbakeError
from detbake.core.resources import has_nvidia_driver

NO_DRIVER = "no NVIDIA driver is installed, or this container was started without `--gpus all`"
OUT_OF_MEMORY = "the GPU is out of memory; close other programs that use it, or choose a smaller batch or size"
_CAUSES = {
    "CUDA_ERROR_OUT_OF_MEMORY": OUT_OF_MEMORY,
    "CUDA_ERROR_NO_DEVICE": "the NVIDIA driver sees no GPU; check CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_STUB_LIBRARY": NO_DRIVER,
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "the NVIDIA driver was updated while loaded; restart the machine",
    "CUDA_ERROR_INVALID_IMAGE": "the NVIDIA driver is older than the CUDA packages; update it, or install those for it",
}


def load_bindings() -> Any:
    """The module of CUDA's driver API. Raises DetbakeError if the driver or NVIDIA's packages are missing."""
    if not has_nvidia_driver():
        raise DetbakeError(NO_DRIVER)
    return import_cuda("cuda.bindings.driver")


def import_cuda(module: str) -> Any:
    """Import one of NVIDIA's CUDA modules.

    Raises:
        DetbakeError: It is missing or fails. NVIDIA's own message, which names the matching versions, is kept.
    """
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise DetbakeError(
            f"NVIDIA's CUDA packages are missing ({error}); run `pip install --upgrade cuda-bindings cuda-core`"
        ) from error
    except ImportError as error:
        raise DetbakeError(f"{module} cannot be loaded: {error}") from error


@dataclass(frozen=True)
class GpuInfo:
    """What a GPU is, and which CUDA its driver serves."""

    name: str
    capability: tuple[int, int]
    memory: int
    """In bytes."""
    cuda: str
    """The newest CUDA version that the driver serves."""

    @property
    def cuda_major(self) -> int:
        """The major number of `cuda`."""
        return int(self.cuda.partition(".")[0])

    def __str__(self) -> str:
        return f"{self.name} (SM {self.capability[0]}.{self.capability[1]})"


@dataclass(frozen=True)
class Buffer:
    """Pinned host memory and device memory of one size."""

    host: np.ndarray
    """uint8 [size]"""
    host_address: int
    device_address: int


class Gpu:
    """The first visible GPU, in the primary context that TensorRT and torch use too.

    Apart from `info`, `current` and `close`, everything must be called inside `with gpu.current()`.
    """

    def __init__(self) -> None:
        self._cuda = load_bindings()
        self._call("cuInit", 0)
        self._device = self._call("cuDeviceGet", 0)
        self.info = self._describe()
        self._context: Any = None
        self._owned: dict[int, tuple[str, Any]] = {}
        self._lock = threading.Lock()

    def _call(self, name: str, *arguments: Any) -> Any:
        try:
            status, *results = getattr(self._cuda, name)(*arguments)
        except RuntimeError as error:  # how the bindings report a function that the driver lacks
            raise DetbakeError(f"the NVIDIA driver does not offer {name} ({error}); update it") from error
        if status != self._cuda.CUresult.CUDA_SUCCESS:
            raise DetbakeError(_CAUSES.get(status.name, f"CUDA failed in {name}: {status.name}"))
        return results[0] if len(results) == 1 else results

    def _describe(self) -> GpuInfo:
        attributes = self._cuda.CUdevice_attribute
        major, minor = (
            self._call("cuDeviceGetAttribute", attribute, self._device)
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        name = self._call("cuDeviceGetName", 256, self._device).partition(b"\0")[0].decode()
        version, memory = self._call("cuDriverGetVersion"), self._call("cuDeviceTotalMem", self._device)
        return GpuInfo(name, (major, minor), memory, f"{version // 1000}.{version % 1000 // 10}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make this GPU's context current in the block. The caller's own choice of device is restored after it."""
        with self._lock:
            if self._context is None:
                self._context = self._call("cuDevicePrimaryCtxRetain", self._device)
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def close(self) -> None:
        """Free everything. The caller must have waited for its streams."""
        if self._context is not None:
            with self.current():
                while self._owned:
                    destroy, handle = self._owned.popitem()[1]
                    getattr(self._cuda, destroy)(handle)  # after a fault every call fails, and nothing can be done
            self._context = None
            self._call("cuDevicePrimaryCtxRelease", self._device)

    def _create(self, create: str, destroy: str, *arguments: Any) -> Any:
        handle = self._call(create, *arguments)
        self._owned[int(handle)] = destroy, handle
        return handle

    def _destroy(self, handle: Any) -> None:
        self._call(*self._owned.pop(int(handle)))

    def allocate(self, size: int) -> int:
        """Allocate `size` bytes on the device, and return their address."""
        return int(self._create("cuMemAlloc", "cuMemFree", size))

    def buffer(self, size: int) -> Buffer:
        """Allocate `size` bytes of pinned host memory, and as many on the device."""
        address = int(self._create("cuMemHostAlloc", "cuMemFreeHost", size, 0))
        return Buffer(
            np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address)), address, self.allocate(size)
        )

    def free(self, buffer: Buffer) -> None:
        """Free both halves of a buffer before `close` would."""
        self._destroy(buffer.host_address)
        self._destroy(buffer.device_address)

    def stream(self) -> Any:
        """Create a stream that does not wait for the default one."""
        return self._create("cuStreamCreate", "cuStreamDestroy", self._cuda.CUstream_flags.CU_STREAM_NON_BLOCKING.value)

    def event(self) -> Any:
        """Create an event that keeps no time."""
        return self._create("cuEventCreate", "cuEventDestroy", self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING.value)

    def kernel(self, cubin: bytes, name: str) -> Any:
        """Load a compiled module, and return its function of that name."""
        return self._call(
            "cuModuleGetFunction", self._create("cuModuleLoadData", "cuModuleUnload", cubin), name.encode()
        )

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        """Put a copy of `size` bytes on the stream. Either address may be in pinned or in device memory."""
        self._call("cuMemcpyAsync", target, source, size, stream)

    def launch(
        self, kernel: Any, grid: Sequence[int], block: Sequence[int], pointers: Sequence[int], stream: Any
    ) -> None:
        """Put a kernel whose arguments are all device `pointers` on the stream."""
        parameters = (tuple(pointers), (ctypes.c_void_p,) * len(pointers))
        self._call("cuLaunchKernel", kernel, *grid, *block, 0, stream, parameters, 0)

    def record(self, event: Any, stream: Any) -> None:
        """Let `event` complete once the stream's work so far has."""
        self._call("cuEventRecord", event, stream)

    def hold_until(self, event: Any, stream: Any) -> None:
        """Make later work on `stream` wait for the event. The host does not wait."""
        self._call("cuStreamWaitEvent", stream, event, 0)

    def wait_for_event(self, event: Any) -> None:
        """Block the host until the event has completed."""
        self._call("cuEventSynchronize", event)

    def wait_for_stream(self, stream: Any) -> None:
        """Block the host until all work on the stream has completed."""
        self._call("cuStreamSynchronize", stream)

    def capture(self, enqueue: Callable[[], None], stream: Any) -> Any:
        """Record, without running it, what `enqueue` puts on the stream. Raises if that cannot be a graph."""
        # In this mode other threads may go on allocating and uploading.
        self._call("cuStreamBeginCapture", stream, self._cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            enqueue()
        except BaseException:
            status, graph = self._cuda.cuStreamEndCapture(stream)
            if status == self._cuda.CUresult.CUDA_SUCCESS:
                self._call("cuGraphDestroy", graph)
            raise
        graph = self._call("cuStreamEndCapture", stream)
        try:
            return self._create("cuGraphInstantiate", "cuGraphExecDestroy", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

    def replay(self, graph: Any, stream: Any) -> None:
        """Put a captured graph on the stream."""
        self._call("cuGraphLaunch", graph, stream)

    def free_memory(self) -> int:
        """The device's free memory, in bytes."""
        return int(self._call("cuMemGetInfo")[0])


def find_gpu() -> GpuInfo | None:
    """The first visible GPU, or None if there is no usable one."""
    try:
        return Gpu().info
    except DetbakeError:
        return None
