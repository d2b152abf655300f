"""Compiling CUDA C++ with an NVRTC whose output the driver can load.

NVIDIA's Python packages take the newest NVRTC in the process, which is torch's CUDA 13 even where the driver serves
only CUDA 12. So the library is chosen here, and called directly.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from detbake.core.errors import DetbakeError

_PACKAGES = {13: ("nvidia-cuda-nvrtc", "nvidia/cu13"), 12: ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc")}
"""For each CUDA major version, newest first: the wheel that holds NVRTC, and the folder that it installs."""
NEWEST_CUDA = max(_PACKAGES)


@cache
def compile_cubin(source: str, capability: tuple[int, int], driver_cuda: int) -> bytes:
    """Compile a kernel with the newest NVRTC that suits both the driver and the GPU.

    Args:
        source: CUDA C++ that includes no header.
        capability: The GPU's compute capability.
        driver_cuda: The major version of the newest CUDA that the driver serves.

    Returns:
        The cubin.

    Raises:
        DetbakeError: If no installed NVRTC suits. The message names the package to install.
    """
    majors = [major for major in _PACKAGES if major <= driver_cuda]
    if not majors:
        raise DetbakeError(f"the NVIDIA driver serves only CUDA {driver_cuda}; update it to one for CUDA 12 or later")
    problems = []
    for major in majors:
        for library in _libraries(major):
            try:
                return _compile(library, source, capability)
            except RuntimeError as error:  # each NVRTC knows only a range of GPUs
                problems.append(f"NVRTC {major}: {error}")
    found = "; ".join(dict.fromkeys(problems)) or "none is installed"
    # CUDA 13 dropped the GPUs before Turing.
    package, _ = _PACKAGES[majors[0] if capability >= (7, 5) else 12]
    raise DetbakeError(
        f"the resize kernel needs an NVRTC for this GPU and its CUDA {driver_cuda} driver ({found}); "
        f"run `pip install --upgrade {package}`"
    )


def _libraries(major: int) -> Iterator[ctypes.CDLL]:
    """The system's NVRTC of this major version, as on a Jetson, and then those from wheels."""
    is_windows = sys.platform == "win32"
    name = f"nvrtc64_{major}0_0.dll" if is_windows else f"libnvrtc.so.{major}"
    with suppress(OSError):
        yield ctypes.CDLL(name)
    for root in sys.path:
        for path in Path(root, _PACKAGES[major][1]).rglob(name):
            with suppress(OSError):
                # NVRTC opens its built-ins by name alone, and a wheel's folder is not on the loader's path.
                for builtins in path.parent.glob("nvrtc-builtins64_*.dll" if is_windows else "libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
                yield ctypes.CDLL(str(path))


def _compile(library: ctypes.CDLL, source: str, capability: tuple[int, int]) -> bytes:
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    library.nvrtcGetErrorString.restype = ctypes.c_char_p

    def call(name: str, *arguments: object) -> None:
        if status := getattr(library, name)(*arguments):
            raise RuntimeError(library.nvrtcGetErrorString(status).decode())

    def read(product: str) -> bytes:
        call(f"nvrtcGet{product}Size", program, ctypes.byref(size))
        call(f"nvrtcGet{product}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    call("nvrtcCreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        options = (ctypes.c_char_p * 1)(f"--gpu-architecture=sm_{capability[0]}{capability[1]}".encode())
        if library.nvrtcCompileProgram(program, len(options), options):
            raise RuntimeError(" ".join(read("ProgramLog").rstrip(b"\0").decode(errors="replace").split()))
        return read("CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))
