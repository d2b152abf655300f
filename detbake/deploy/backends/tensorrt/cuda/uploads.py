"""Getting frames into device memory, as uint8, while earlier ones are still being worked on."""

import weakref
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from detbake.core.errors import InputError
from detbake.core.settings import Color, Preprocess, Size
from detbake.deploy.backends.tensorrt.cuda.driver import Buffer, Gpu, import_cuda
from detbake.deploy.backends.tensorrt.cuda.resize import FramePlan, plan_frame
from detbake.images.reading import ImageLike, is_on_gpu, read_image, rgb_channels

_LARGEST_SPAN = 2**31 - 1
"""The kernel's offsets are 32 bits."""


@dataclass(frozen=True)
class Upload:
    """A frame in device memory. Its buffer goes back to the pool when the last reference to this is dropped."""

    plan: FramePlan
    address: int
    """Of the first pixel, on the device."""


class Uploader:
    """Copies frames to the device from any thread.

    Its pool of buffers grows to the number of frames under way, and each buffer to the largest frame.
    """

    def __init__(self, gpu: Gpu, size: Size, rule: Preprocess) -> None:
        self._gpu, self._size, self._rule = gpu, size, rule
        self._idle: deque[Buffer] = deque()
        self.stream = gpu.stream()

    def upload(self, image: ImageLike, color: Color | None) -> Upload:
        """Start copying one image to the device. Afterwards the caller may reuse the image's memory."""
        if is_on_gpu(image):
            return self._from_device(image, color)
        if not isinstance(image, np.ndarray):
            image, color = read_image(image), "rgb"
        channels = rgb_channels(image.shape, image.dtype, color)
        pixels = np.atleast_3d(image)
        if pixels.strides[2] < 0:  # frame[..., ::-1]: flipped back, it can be copied in whole rows
            pixels, channels = pixels[..., ::-1], tuple(pixels.shape[2] - 1 - channel for channel in channels)
        height, width, depth = pixels.shape
        plan = plan_frame((height, width), (width * depth, depth), channels, self._size, self._rule, True)
        shape = (height if plan.rows is None else len(plan.rows), width, depth)
        length = shape[0] * width * depth
        with self._gpu.current():
            buffer, upload = self._lease(length, plan, 0)
            staged = buffer.host[:length].reshape(shape)
            if plan.rows is None:
                np.copyto(staged, pixels)
            else:
                np.take(pixels, plan.rows, axis=0, out=staged, mode="clip")  # the default mode copies twice
            self._gpu.copy(buffer.device_address, buffer.host_address, length, self.stream)
        return upload

    def _from_device(self, frame: Any, color: Color | None) -> Upload:
        if (device := frame.__dlpack_device__()[1]) != 0:
            raise InputError(f"this frame is on GPU {device}, and the engine runs on GPU 0")
        with self._gpu.current():
            # Our stream waits for the frame's maker.
            view = import_cuda("cuda.core.utils").StridedMemoryView.from_dlpack(frame, int(self.stream))
            channels = rgb_channels(view.shape, view.dtype, color)
            height, width, depth = shape = (*view.shape, 1)[:3]
            strides = (*view.strides, 1)[:3] if view.strides else (width * depth, depth, 1)
            reaches = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
            before, length = -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))
            offsets = tuple(channel * strides[2] for channel in channels)
            plan = plan_frame((height, width), (strides[0], strides[1]), offsets, self._size, self._rule, False)
            buffer, upload = self._lease(length, plan, before)
            # A copy within the GPU takes microseconds, and lets a video decoder reuse its surface at once.
            self._gpu.copy(buffer.device_address, view.ptr - before, length, self.stream)
            self._gpu.wait_for_stream(self.stream)
        return upload

    def _lease(self, length: int, plan: FramePlan, offset: int) -> tuple[Buffer, Upload]:
        if length > _LARGEST_SPAN:
            raise InputError(f"a frame may span at most 2 GiB of memory; this one spans {length / 2**30:.1f}")
        try:
            buffer = self._idle.pop()
        except IndexError:
            buffer = None
        if buffer is not None and len(buffer.host) < length:
            self._gpu.wait_for_stream(self.stream)  # its last frame may have been dropped while still on its way
            self._gpu.free(buffer)
            buffer = None
        buffer = buffer or self._gpu.buffer(1 << length.bit_length())
        upload = Upload(plan, buffer.device_address + offset)
        weakref.finalize(upload, self._idle.append, buffer)
        return buffer, upload
