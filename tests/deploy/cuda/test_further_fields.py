"""Further fields and prototypes through the CUDA pipeline, with onnxruntime in the engine's place."""

import ctypes
from types import SimpleNamespace

import numpy as np

from detbake import Detector
from detbake.deploy.backends.tensorrt.cuda.driver import Gpu
from detbake.deploy.backends.tensorrt.cuda.pipeline import GpuRunner
from detbake.graph.session import cpu_session, run_by_name
from detbake.images.scenes import make_scene
from tests.support.kinds import assert_same_fields, model_of_every_kind


def test_every_field_outlives_the_buffers_that_it_came_in(host_cuda, exported):
    file = exported(model_of_every_kind(), batch="dynamic", conf=0.55)
    reference, session = Detector(file, device="cpu"), cpu_session(file.read_bytes())

    def bind(shape):
        images = np.zeros(shape, np.uint8)

        def infer(addresses):
            ctypes.memmove(images.ctypes.data, addresses["images"], images.nbytes)
            for name, values in run_by_name(session, {"images": images}).items():
                ctypes.memmove(addresses[name], values.ctypes.data, values.nbytes)

        outputs = {name: (each.shape, each.dtype) for name, each in run_by_name(session, {"images": images}).items()}
        return SimpleNamespace(outputs=outputs, enqueue=lambda at, stream: host_cuda.enqueue(stream, lambda: infer(at)))

    # These need only padding, so that both sides see the same pixels.
    frames = [make_scene([(64, 64), (48, 64), (64, 40)][seed % 3], seed).pixels for seed in range(11)]
    with Detector.from_runner(GpuRunner(Gpu(), bind, reference.metadata, (64, 64), [1, 2], "onnxruntime")) as detector:
        results = list(detector.stream(frames, "rgb"))
    for frame, found in zip(frames, results, strict=True):
        assert_same_fields(reference(frame, "rgb"), found)
