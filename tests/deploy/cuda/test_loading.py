"""From an engine file to detections, with onnxruntime in the place of TensorRT's runtime and the host as the GPU.

This executes our side of each call. tests/deploy/test_bindings.py holds the calls' names to the real bindings.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from detbake import DetbakeError, Detector, InputError, build_engine
from detbake.demo.proof import compare
from detbake.graph.artifact import read_artifact
from detbake.graph.session import cpu_session
from tests.support import tensorrt_logs


class Engine:
    def __init__(self, trt, cuda, onnx):
        model, metadata = read_artifact(onnx)
        self.trt, self.cuda, self.layouts = trt, cuda, metadata.layouts()
        self.session, self.num_io_tensors = cpu_session(model.SerializeToString()), len(self.layouts)

    def get_tensor_name(self, index):
        return list(self.layouts)[index]

    def get_tensor_shape(self, name):
        return self.trt.Dims(self.layouts[name][0])

    def get_tensor_dtype(self, name):
        return getattr(self.trt, self.layouts[name][1])

    def get_tensor_profile_shape(self, name, profile):
        return [self.trt.Dims((batch, *self.layouts[name][0][1:])) for batch in (1, 4, 4)]

    def create_runtime_config(self):
        return SimpleNamespace()

    def create_execution_context(self, config):
        return Context(self)


class Context:
    def __init__(self, engine):
        self.engine, self.addresses = engine, {}

    def set_input_shape(self, name, shape):
        self.batch = shape[0]
        return True

    def get_tensor_shape(self, name):
        return self.engine.trt.Dims((self.batch, *self.engine.layouts[name][0][1:]))

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        def run():
            images = np.empty(tuple(self.get_tensor_shape("images")), np.uint8)
            ctypes.memmove(images.ctypes.data, self.addresses["images"], images.nbytes)
            _, *names = self.engine.layouts
            for name, values in zip(names, self.engine.session.run(names, {"images": images}), strict=True):
                ctypes.memmove(self.addresses[name], values.ctypes.data, values.nbytes)

        self.engine.cuda.enqueue(stream, run)
        return True


@pytest.fixture
def onnx(exported):
    return exported(batch="dynamic")


@pytest.fixture
def engine(rtx, host_cuda, onnx, tmp_path):
    build_engine(onnx, tmp_path / "a.engine", max_batch=4)
    return tmp_path / "a.engine"


@pytest.fixture
def loading(rtx, monkeypatch):
    """Sets what a load logs and returns."""
    import tensorrt_rtx as trt

    def install(severity, lines, make):
        def runtime(logger):
            def deserialize(plan):
                for line in lines:
                    logger.log(getattr(trt.ILogger, severity), line)
                return make(trt)

            return SimpleNamespace(deserialize_cuda_engine=deserialize)

        monkeypatch.setattr(trt, "Runtime", runtime)

    return install


def test_a_load_that_warns_works_and_the_user_is_told(engine, loading, host_cuda, onnx, shapes, caplog):
    loading("WARNING", tensorrt_logs.LOAD_WARNINGS, lambda trt: Engine(trt, host_cuda, onnx))
    images = sorted(shapes.iterdir())[:5]
    with Detector(engine) as detector:
        assert detector.runner.batch_size == detector.metadata.engine.profile.opt[0] == 4
        assert compare(list(Detector(onnx).stream(images)), list(detector.stream(images)), "fp32") > 5
    assert "across different models of devices" in caplog.text
    assert not host_cuda.objects


def test_a_whole_engine_from_this_machine_is_not_blamed(engine, loading):
    loading("ERROR", tensorrt_logs.LOAD_OUT_OF_MEMORY, lambda trt: None)
    with pytest.raises(DetbakeError, match=r"5244672 bytes.*4,096 MiB free.*close other programs") as caught:
        Detector(engine)
    assert caught.value.exit_status == 1


def test_an_engine_from_another_gpu_is_to_be_rebuilt(engine, loading):
    sidecar = engine.with_name("a.engine.json")
    sidecar.write_text(sidecar.read_text().replace("Host emulation", "Orin"))
    loading("ERROR", ["a layer named out_of_memory/outofmemory is incompatible"], lambda trt: None)
    with pytest.raises(InputError, match=r"for Orin.*on Host emulation.*is incompatible.*Rebuild"):
        Detector(engine)
