"""What `doctor` says of a GPU, with the host playing the driver."""

import subprocess
import sys

import pytest

from detbake.deploy.machine import examine


@pytest.fixture
def findings(host_cuda, monkeypatch):
    monkeypatch.setattr("detbake.deploy.machine.has_nvidia_driver", lambda: True)
    return lambda: {finding.topic: finding for finding in examine()}


def test_the_kernel_is_loaded_and_unloaded(findings, host_cuda):
    assert findings()["NVRTC"].state == "ok"
    assert "cuModuleGetFunction" in host_cuda.calls
    assert (host_cuda.objects, host_cuda.retained) == ({}, 0)


def test_a_kernel_that_compiles_but_does_not_load(findings, host_cuda):
    from tests.support.host_cuda import Failure

    def refuse(image):
        raise Failure("CUDA_ERROR_INVALID_IMAGE")

    host_cuda._cuModuleLoadData = refuse
    finding = findings()["NVRTC"]
    assert (finding.state, "driver is older" in finding.detail) == ("failed", True)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the last cuda-core for Python 3.10 does not check")
def test_nvidias_own_remedy_is_passed_on(host_cuda):
    code = (
        "import cuda.bindings; cuda.bindings.__version__ = '13.0.3'\n"
        "from detbake.deploy.backends.tensorrt.cuda.driver import import_cuda; import_cuda('cuda.core.utils')"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    ours = error.rpartition("DetbakeError: ")[2]
    assert ours.startswith("cuda.core.utils cannot be loaded")
    assert "13.0.3" in ours
    assert "pip install" in ours
