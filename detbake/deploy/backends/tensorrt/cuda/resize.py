"""Scaling and padding on the GPU.

The host works out, once for each frame size, where in the source every output row and column lies. The kernel
only follows those tables, so one launch, and one CUDA graph, serves frames of any size, layout and colour order.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from detbake.core.geometry import Placement, place, sampling
from detbake.core.settings import InputType, Preprocess, Size
from detbake.deploy.backends.tensorrt.cuda.driver import find_gpu
from detbake.deploy.backends.tensorrt.cuda.nvrtc import NEWEST_CUDA, compile_cubin

KERNEL_NAME = "letterbox"
BLOCK = (32, 8, 1)
_ONE = 2048
"""Weights have 11 bits, and the sums are rounded in the same places, as in OpenCV's bilinear resize."""
_FILTERS = {"cubic": 1, "antialiased": 2, "warp": 3}
"""The interpolations that blend more than two rows and columns of the image."""

_SOURCE = """
#if FILTER
struct Tap { float position; int length, stride, inside; };  // of the source's axis, whose stride is in bytes
#else
struct Tap { int first, second, weight, inside; };  // byte offsets, and the second one's share of 2048
#endif
struct Frame {
    const unsigned char* pixels;
    int channels[3];
    float steps[2], unused;
    Tap rows[HEIGHT], columns[WIDTH];
};

#if FILTER
__device__ float weigh(float distance) {
    const float d = distance < 0 ? -distance : distance;
    if (FILTER != CUBIC) return d < 1 ? 1 - d : 0;
    return d < 1 ? (1.25f * d - 2.25f) * d * d + 1 : d < 2 ? ((-0.75f * d + 3.75f) * d - 6) * d + 3 : 0;
}

__device__ int sample(const unsigned char* plane, Tap row, Tap column, const float* steps, int pad) {
    const float wide = FILTER == ANTIALIASED && steps[0] > 1 ? steps[0] : 1;
    const float tall = FILTER == ANTIALIASED && steps[1] > 1 ? steps[1] : 1;
    const float reach = FILTER == CUBIC ? 2 : 1;
    float sum = 0, total = 0;
    for (int y = int(row.position - reach * tall) - 1; y <= row.position + reach * tall; ++y) {
        const int v = y < 0 ? 0 : y < row.length ? y : row.length - 1;
        const float row_weight = weigh((y - row.position) / tall);
        for (int x = int(column.position - reach * wide) - 1; x <= column.position + reach * wide; ++x) {
            const int u = x < 0 ? 0 : x < column.length ? x : column.length - 1;
            const bool outside = u != x || v != y;
            const float weight = row_weight * weigh((x - column.position) / wide);
            if (weight == 0 || (outside && FILTER == ANTIALIASED)) continue;
            sum += weight * (outside && FILTER == WARP ? pad : plane[v * row.stride + u * column.stride]);
            total += weight;
        }
    }
    const int value = int(sum / total + 0.5f);
    return value < 0 ? 0 : value > 255 ? 255 : value;
}
#else
__device__ int sample(const unsigned char* plane, Tap row, Tap column, const float*, int) {
    const unsigned char *upper = plane + row.first, *lower = plane + row.second;
    const int above = upper[column.first] * (2048 - column.weight) + upper[column.second] * column.weight;
    const int below = lower[column.first] * (2048 - column.weight) + lower[column.second] * column.weight;
    return (((2048 - row.weight) * (above >> 4) >> 16) + (row.weight * (below >> 4) >> 16) + 2) >> 2;
}
#endif

extern "C" __global__ void letterbox(const Frame* frames, OUTPUT* images) {
    const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    if (x >= WIDTH || y >= HEIGHT) return;
    const Frame& frame = frames[blockIdx.z];
    const Tap row = frame.rows[y], column = frame.columns[x];
    const int pad[3] = {PAD};
    OUTPUT* image = images + (unsigned long long)blockIdx.z * HEIGHT * WIDTH * 3;
    for (int channel = 0; channel < 3; ++channel) {
        int value = pad[channel];
        if (row.inside && column.inside)
            value = sample(frame.pixels + frame.channels[channel], row, column, frame.steps, value);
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
    """The CUDA C++ of the kernel that letterboxes frames by `rule` into an `input` tensor of `size`."""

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
        "FILTER": _FILTERS.get(rule.interpolation, 0),
        **{name.upper(): number for name, number in _FILTERS.items()},
    }
    return "".join(f"#define {name} {value}\n" for name, value in settings.items()) + _SOURCE


def compile_kernel(source: str, capability: tuple[int, int]) -> bytes:
    """A cubin that this machine's driver can load."""
    gpu = find_gpu()
    return compile_cubin(source, capability, gpu.cuda_major if gpu else NEWEST_CUDA)


def record_length(size: Size) -> int:
    """The length of the kernel's Frame, in int32 values. The first two hold the address of the pixels."""
    return 8 + 4 * sum(size)


@dataclass(frozen=True)
class FramePlan:
    """How the kernel reads frames of one size and layout."""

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
    steps = sampling(at, rule)
    taps = _filter_taps if rule.interpolation in _FILTERS else _blend_taps
    rows, columns = (
        taps(np.arange(canvas) * step + start, length)
        for canvas, (step, start), length in zip(size, steps[::-1], original, strict=True)
    )
    shown = slice(at.top, at.top + at.resized[0]), slice(at.left, at.left + at.resized[1])
    needed = None
    if compact and taps is _blend_taps:
        used, renumbered = np.unique(rows[shown[0], :2], return_inverse=True)
        if len(used) < original[0]:
            needed, rows[shown[0], :2] = used, renumbered.reshape(-1, 2)
    for table, stride, span in zip((rows, columns), strides, shown, strict=True):
        table[:, (0, 1) if taps is _blend_taps else 2] *= stride
        table[slice(None) if rule.interpolation == "warp" else span, 3] = 1
    header = (0, 0, *channels, *_as_bits(steps[:, 0]), 0)
    return FramePlan(at, np.concatenate([header, rows.ravel(), columns.ravel()]).astype(np.int32), needed)


def _blend_taps(positions: np.ndarray, length: int) -> np.ndarray:
    """int64 [positions, 4]: the kernel's Taps along one axis, as indices, and none yet inside."""
    positions = positions.clip(0, length - 1)
    first = positions.astype(np.int64)
    weight = np.rint((positions - first) * _ONE).astype(np.int64)
    return np.stack([first, first + (weight > 0), weight, np.zeros_like(first)], axis=1)


def _filter_taps(positions: np.ndarray, length: int) -> np.ndarray:
    """The same, for a kernel with a filter."""
    return np.stack(np.broadcast_arrays(_as_bits(positions.clip(-2, length + 1)), length, 1, 0), axis=1)


def _as_bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32).view(np.int32).astype(np.int64)
