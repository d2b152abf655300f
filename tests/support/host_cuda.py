"""CUDA's driver played by the host, so that the pipeline's own logic is tested on machines without a GPU.

Memory is the host's, and the kernel is compiled by the C++ compiler. Streams do their work as late as the rules allow,
so a missing wait or a buffer reused too soon gives wrong results. This says nothing about a real GPU or TensorRT.
"""

import contextlib
import ctypes
import itertools
import subprocess
import threading
from collections import deque

from cuda.bindings import driver

from detbake.deploy.backends.tensorrt.cuda import resize

SUCCESS = driver.CUresult.CUDA_SUCCESS

_LAUNCHER = """
struct Index { unsigned x, y, z; };
static Index blockIdx, blockDim, threadIdx;
#define __global__
#define __device__
%s
extern "C" void launch(const unsigned* n, const Frame* frames, OUTPUT* images) {
    blockDim = {n[3], n[4], n[5]};
    for (blockIdx.z = 0; blockIdx.z < n[2]; ++blockIdx.z)
    for (blockIdx.y = 0; blockIdx.y < n[1]; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < n[0]; ++blockIdx.x)
    for (threadIdx.y = 0; threadIdx.y < n[4]; ++threadIdx.y)
    for (threadIdx.x = 0; threadIdx.x < n[3]; ++threadIdx.x) letterbox(frames, images);
}
"""
_NEED_NO_CONTEXT = ("cuInit", "cuDevice", "cuDriver", "cuCtxPush")


class Failure(Exception):
    pass


class Stream:
    def __init__(self):
        self.waiting, self.done, self.capturing = deque(), 0, None

    def add(self, work):
        (self.waiting if self.capturing is None else self.capturing).append(work)

    def mark(self):
        """Returns what runs all that has been enqueued so far."""
        target = self.done + len(self.waiting)

        def catch_up():
            while self.done < target:
                self.waiting.popleft()()
                self.done += 1

        return catch_up


class HostCuda:
    """Takes the place of `cuda.bindings.driver`. Each call first goes through the real binding's argument checks."""

    def __init__(self, folder, monkeypatch):
        self.objects, self.calls, self.memory_left, self.retained = {}, [], 2**32, 0
        self._folder, self._handles = folder, itertools.count(1000)
        self._lock, self._thread = threading.RLock(), threading.local()
        monkeypatch.setattr("detbake.deploy.backends.tensorrt.cuda.driver.load_bindings", lambda: self)
        monkeypatch.setattr(resize, "compile_kernel", self._compile)

    def _compile(self, source, capability):
        library = self._folder / f"{abs(hash(source))}.so"
        if not library.exists():
            command = ["c++", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
            subprocess.run(command, input=_LAUNCHER % source, text=True, check=True)
        return bytes(library)

    def __getattr__(self, name):
        real = getattr(driver, name)
        if not name.startswith("cu"):
            return real

        def call(*arguments):
            with self._lock:
                if name not in self.calls:
                    with contextlib.suppress(RuntimeError):  # no driver; a wrong argument raises TypeError before that
                        real(*arguments)
                assert getattr(self._thread, "depth", 0) or name.startswith(_NEED_NO_CONTEXT), f"{name}: no context"
                self.calls.append(name)
                try:
                    result = getattr(self, f"_{name}")(*arguments)
                except Failure as failure:
                    return getattr(driver.CUresult, str(failure)), None
            return (
                (SUCCESS,) if result is None else (SUCCESS, *result) if isinstance(result, tuple) else (SUCCESS, result)
            )

        return call

    def enqueue(self, stream, work):
        with self._lock:
            self.objects[int(stream)].add(work)

    def _make(self, kind, value):
        self.objects[handle := next(self._handles)] = value
        return kind(handle)

    def _forget(self, handle):
        del self.objects[int(handle)]

    _cuStreamDestroy = _cuEventDestroy = _cuModuleUnload = _cuGraphDestroy = _cuGraphExecDestroy = _forget

    def _cuInit(self, flags):
        pass

    def _cuDeviceGet(self, ordinal):
        return driver.CUdevice(ordinal)

    def _cuDeviceGetAttribute(self, attribute, device):
        return 9 if attribute.name.endswith("MAJOR") else 0

    def _cuDeviceGetName(self, length, device):
        return b"Host emulation".ljust(length, b"\0")

    def _cuDriverGetVersion(self):
        return 13000

    def _cuDeviceTotalMem(self, device):
        return 2**32

    def _cuMemGetInfo(self):
        return self.memory_left, 2**32

    def _cuDevicePrimaryCtxRetain(self, device):
        self.retained += 1
        return driver.CUcontext(1)

    def _cuDevicePrimaryCtxRelease(self, device):
        self.retained -= 1

    def _cuCtxPushCurrent(self, context):
        self._thread.depth = getattr(self._thread, "depth", 0) + 1

    def _cuCtxPopCurrent(self):
        self._thread.depth -= 1
        return driver.CUcontext(1)

    def _cuMemHostAlloc(self, size, flags):
        if size > self.memory_left:
            raise Failure("CUDA_ERROR_OUT_OF_MEMORY")
        memory = ctypes.create_string_buffer(b"\xa5" * size, size)
        self.objects[ctypes.addressof(memory)], self.memory_left = memory, self.memory_left - size
        return ctypes.addressof(memory)

    def _cuMemAlloc(self, size):
        return driver.CUdeviceptr(self._cuMemHostAlloc(size, 0))

    def _cuMemFree(self, address):
        self.memory_left += len(self.objects.pop(int(address)))

    _cuMemFreeHost = _cuMemFree

    def _cuMemcpyAsync(self, target, source, size, stream):
        self.enqueue(stream, lambda: ctypes.memmove(target, source, size))

    def _cuStreamCreate(self, flags):
        return self._make(driver.CUstream, Stream())

    def _cuStreamSynchronize(self, stream):
        if self.objects[int(stream)].capturing is not None:
            raise Failure("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
        self.objects[int(stream)].mark()()

    def _cuEventCreate(self, flags):
        return self._make(driver.CUevent, lambda: None)

    def _cuEventRecord(self, event, stream):
        self.objects[int(event)] = self.objects[int(stream)].mark()

    def _cuEventSynchronize(self, event):
        self.objects[int(event)]()

    def _cuStreamWaitEvent(self, stream, event, flags):
        self.enqueue(stream, self.objects[int(event)])

    def _cuModuleLoadData(self, image):
        return self._make(driver.CUmodule, ctypes.CDLL(image.decode()))

    def _cuModuleGetFunction(self, module, name):
        assert hasattr(self.objects[int(module)], name.decode())
        return driver.CUfunction(int(module))

    def _cuLaunchKernel(self, kernel, *arguments):
        *extents, _, stream, (values, kinds), _ = arguments
        launch, pointers = self.objects[int(kernel)].launch, [kind(v) for kind, v in zip(kinds, values, strict=True)]
        self.enqueue(stream, lambda: launch((ctypes.c_uint * 6)(*extents), *pointers))

    def _cuStreamBeginCapture(self, stream, mode):
        self.objects[int(stream)].capturing = []

    def _cuStreamEndCapture(self, stream):
        steps, self.objects[int(stream)].capturing = self.objects[int(stream)].capturing, None
        return self._make(driver.CUgraph, steps)

    def _cuGraphInstantiate(self, graph, flags):
        return self._make(driver.CUgraphExec, self.objects[int(graph)])

    def _cuGraphLaunch(self, graph, stream):
        for step in self.objects[int(graph)]:
            self.enqueue(stream, step)
