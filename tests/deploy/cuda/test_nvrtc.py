"""The real NVRTC 12 and 13, installed side by side as they are beside torch."""

import re
import subprocess
import sys

import pytest

from detbake import DetbakeError
from detbake.deploy.backends.tensorrt.cuda import nvrtc

KERNEL = 'extern "C" __global__ void fill(float* values) { values[threadIdx.x] = 1; }'
COMPILE = """
import sys
from cuda.bindings import nvrtc
from detbake.core.settings import Preprocess
from detbake.deploy.backends.tensorrt.cuda import driver
from detbake.deploy.backends.tensorrt.cuda import resize

assert nvrtc.nvrtcVersion()[1] == 13  # it is in the process first, as it is after importing torch
sys.path.append(sys.argv[1])
for cuda in ("12.6", "13.0"):
    resize.find_gpu = lambda: driver.GpuInfo("Orin", (8, 7), 2**33, cuda)
    print(resize.compile_kernel(resize.kernel_source((64, 64), Preprocess(), "uint8"), (8, 7)).hex())
"""


@pytest.fixture
def nvrtc12(upstream):
    if not (upstream / "nvrtc12").is_dir():
        pytest.skip("needs the NVRTC 12 that `make test` installs on x86-64 Linux")
    return upstream / "nvrtc12"


def cuda_of(cubin):
    """From the ELF header: CUDA 13 moved to ABI version 8, which older drivers cannot read."""
    assert cubin.startswith(b"\x7fELF")
    return {7: 12, 8: 13}[cubin[8]]


def test_each_driver_gets_a_cubin_of_its_own_cuda(nvrtc12):
    old, new = map(bytes.fromhex, subprocess.check_output([sys.executable, "-c", COMPILE, nvrtc12], text=True).split())
    assert (cuda_of(old), cuda_of(new)) == (12, 13)
    assert re.search(rb"release 13\.", new)
    assert not re.search(rb"release 13\.", old)


def test_a_gpu_that_cuda_13_dropped(nvrtc12, monkeypatch):
    monkeypatch.syspath_prepend(nvrtc12)
    assert cuda_of(nvrtc.compile_cubin(KERNEL, (7, 0), 13)) == 12


@pytest.mark.parametrize(("cuda", "remedy"), [(11, "CUDA 12 or later"), (12, "nvrtc-cu12`"), (14, "cuda-nvrtc`")])
def test_the_remedy_suits_the_driver(cuda, remedy, monkeypatch):
    monkeypatch.setattr(nvrtc, "_libraries", lambda major: iter(()))
    with pytest.raises(DetbakeError, match=remedy):
        nvrtc.compile_cubin(KERNEL, (8, 6), cuda)


def test_the_compilers_own_words_are_passed_on(nvrtc12):
    with pytest.raises(DetbakeError, match='identifier "absent" is undefined'):
        nvrtc.compile_cubin(KERNEL.replace("1;", "absent;"), (8, 6), 13)
