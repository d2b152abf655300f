"""Each test here that takes `backend` runs twice: on the host's emulation of CUDA, and on a GPU where there is one."""

import importlib.util
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from detbake.deploy.backends.tensorrt.cuda.driver import find_gpu


@pytest.fixture
def real_gpu():
    if find_gpu() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def host_cuda(tmp_path_factory, monkeypatch):
    if not (importlib.util.find_spec("cuda.core") and shutil.which("c++")):
        pytest.skip("needs cuda-core and a C++ compiler")
    from tests.support.host_cuda import HostCuda

    return HostCuda(tmp_path_factory.getbasetemp(), monkeypatch)


class OnDevice:
    """A NumPy array that claims to be on the GPU."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, **options):
        return self.array.__dlpack__(**options)


def _to_gpu(array):
    """With the same strides, which may be negative."""
    cupy = pytest.importorskip("cupy")
    base = array if array.base is None else array.base
    memory = cupy.asarray(np.ascontiguousarray(base)).data + (array.ctypes.data - base.ctypes.data)
    return cupy.ndarray(array.shape, array.dtype, memory, array.strides)


@pytest.fixture(params=["host", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    if request.param == "gpu":
        request.getfixturevalue("real_gpu")
        monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
        return SimpleNamespace(device="cuda", to_device=_to_gpu, run=lambda stream, work: work())
    cuda = request.getfixturevalue("host_cuda")
    return SimpleNamespace(device="cpu", to_device=OnDevice, run=cuda.enqueue)
