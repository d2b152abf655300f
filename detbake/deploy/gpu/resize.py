"""Scaling and padding on the GPU.

The host works out, once for each frame size, which two source rows and columns every output pixel blends. The kernel
only follows those tables, so one launch, and one CUDA graph, serves frames of any size, layout and colour order.
"""

from dataclasses import dataclass
from functools import cache, lru_cache

import numpy as np

from detbake.core.errors import DetbakeError
from detbake.core.geometry import Placement, place
from detbake.core.spec import InputType, Preprocess, Size
from detbake.deploy.gpu.driver import NO_PACKAGES

KERNEL_NAME = "letterbox"
BLOCK = (32, 8, 1)
_ONE = 2048
"""Weights have 11 bits, and the sums are rounded in the same places, as in OpenCV's bilinear resize."""

_SOURCE = """
struct Tap { int first, second, weight, inside; };  // byte offsets, and the second one's share of 2048
struct Frame { const unsigned char* pixels; int channels[3], unused[3]; Tap rows[HEIGHT], columns[WIDTH]; };

extern "C" __global__ void letterbox(const Frame* frames, OUTPUT* images) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= WIDTH || y >= HEIGHT) return;
    const Frame& frame = frames[blockIdx.z];
    const Tap row = frame.rows[y], column = frame.columns[x];
    const int pad[3] = {PAD};
    OUTPUT* image = images + (unsigned long long)blockIdx.z * HEIGHT * WIDTH * 3;
    for (int channel = 0; channel < 3; ++channel) {
        int value = pad[channel];
        if (row.inside && column.inside) {
            const unsigned char* upper = frame.pixels + frame.channels[channel] + row.first;
            const unsigned char* lower = frame.pixels + frame.channels[channel] + row.second;
            const int above = upper[column.first] * (2048 - column.weight) + upper[column.second] * column.weight;
            const int below = lower[column.first] * (2048 - column.weight) + lower[column.second] * column.weight;
            value = (((2048 - row.weight) * (above >> 4) >> 16) + (row.weight * (below >> 4) >> 16) + 2) >> 2;
        }
#if PLANAR
        const float mean[3] = {MEAN}, deviation[3] = {DEVIATION};
        const int plane = REVERSED ? 2 - channel : channel;
        image[(plane * HEIGHT + y) * WIDTH + x] = (value / DIVISOR - mean[plane]) / deviation[plane];
#else
        image[(y * WIDTH + x) * 3 + channel] = value;
#endif
    }
}
"""


def kernel_source(size: Size, rule: Preprocess, input: InputType) -> str:
    def floats(*values: float) -> str:
        return ", ".join(f"{float(value)!r}f" for value in values)

    settings = {
        "HEIGHT": int(size[0]),
        "WIDTH": int(size[1]),
        "PAD": ", ".join(str(int(value)) for value in rule.pad),
        "OUTPUT": "float" if input == "float" else "unsigned char",
        "PLANAR": int(input == "float"),
        "REVERSED": int(rule.color == "bgr"),
        "DIVISOR": floats(rule.divisor),
        "MEAN": floats(*rule.mean),
        "DEVIATION": floats(*rule.std),
    }
    return "".join(f"#define {name} {value}\n" for name, value in settings.items()) + _SOURCE


@cache
def compile_kernel(source: str, capability: tuple[int, int]) -> bytes:
    try:
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(arch=f"sm_{capability[0]}{capability[1]}")
        return bytes(Program(source, "c++", options).compile("cubin").code)
    except ImportError as error:
        raise DetbakeError(NO_PACKAGES) from error
    except Exception as error:  # a missing NVRTC and a GPU that it does not know raise unrelated types
        raise DetbakeError(f"NVRTC could not compile the resize kernel: {error}") from error


def record_length(size: Size) -> int:
    """Of the kernel's Frame, in int32 values. The first two hold the address of the pixels."""
    return 8 + 4 * sum(size)


@dataclass(frozen=True)
class FramePlan:
    placement: Placement
    record: np.ndarray
    """int32 [record_length]: the kernel's Frame, but for the address."""
    rows: np.ndarray | None
    """The only source rows that are needed, if the record expects just those; else None."""


@lru_cache(maxsize=64)
def plan_frame(
    original: Size, strides: tuple[int, int], channels: tuple[int, ...], size: Size, rule: Preprocess, compact: bool
) -> FramePlan:
    """`strides` of rows and columns, and the offsets of the red, green and blue `channels`, are in bytes.

    Shrinking skips rows: 1080p into 640 reads one in three. If `compact`, the frame is taken to hold only those read.
    """
    at = place(original, size, rule)
    rows, columns = (_taps(*axis) for axis in zip(original, at.resized, (at.top, at.left), size, strict=True))
    needed = None
    if compact:
        used, renumbered = np.unique(rows[at.top : at.top + at.resized[0], :2], return_inverse=True)
        if len(used) < original[0]:
            needed, rows[at.top : at.top + at.resized[0], :2] = used, renumbered.reshape(-1, 2)
    rows[:, :2] *= strides[0]
    columns[:, :2] *= strides[1]
    record = np.concatenate([(0, 0, *channels, 0, 0, 0), rows.ravel(), columns.ravel()]).astype(np.int32)
    return FramePlan(at, record, needed)


def _taps(source: int, resized: int, start: int, canvas: int) -> np.ndarray:
    """int64 [canvas, 4]: the kernel's Taps along one axis, as indices."""
    position = ((np.arange(resized) + 0.5) * (source / resized) - 0.5).clip(0, source - 1)
    first = position.astype(np.int64)
    weight = np.rint((position - first) * _ONE).astype(np.int64)
    taps = np.zeros((canvas, 4), np.int64)
    taps[start : start + resized] = np.stack([first, first + (weight > 0), weight, np.ones_like(first)], axis=1)
    return taps
