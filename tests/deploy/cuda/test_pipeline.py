"""The whole pipeline around a PyTorch network, against the ONNX file on onnxruntime."""

import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from torch_network import TorchNetwork

from detbake import DetbakeError, Detector, InputError
from detbake.demo import CHECKPOINTS
from detbake.deploy.backends.tensorrt.cuda.driver import Gpu
from detbake.deploy.backends.tensorrt.cuda.pipeline import GpuRunner
from detbake.images.reading import read_image
from detbake.models.loading import load_checkpoint
from tests.support.compare import assert_same, columns


@pytest.fixture(scope="module")
def reference(exported):
    """`TorchNetwork` compares every pair of candidates, which takes a CPU over a second at the default cap."""
    return Detector(exported("fcos", conf=0.5, max_det=50, max_candidates=200), device="cpu")


@pytest.fixture
def images(shapes):
    return sorted(shapes.iterdir())[:14]


def open_detector(reference, device, run, batch=1, syncs=False):
    gpu, network = Gpu(), TorchNetwork(load_checkpoint(CHECKPOINTS["fcos"]).model, reference.metadata, device)

    def bind(shape):
        binding = network(shape)

        def enqueue(addresses, stream):
            run(stream, lambda: binding.enqueue(addresses, stream))
            if syncs:  # as an engine with NonMaxSuppression does
                gpu.wait_for_stream(stream)

        return SimpleNamespace(outputs=binding.outputs, enqueue=enqueue)

    return Detector.from_runner(GpuRunner(gpu, bind, reference.metadata, (256, 256), [1, batch], "PyTorch"))


@pytest.fixture
def detector(backend, reference):
    with open_detector(reference, backend.device, backend.run, batch=4) as opened:
        yield opened


@pytest.fixture
def check(reference):
    def compare(images, results):
        for image, found in zip(images, results, strict=True):
            # A grey level here and there, from the resize, is worth about this much.
            assert_same(columns(reference(image)), columns(found), pixels=0.3, score=0.005)

    return compare


def test_calls_with_frames_of_changing_size(detector, images, check):
    check(images, map(detector, images))
    assert detector.runtime.endswith("as a CUDA graph")


@pytest.mark.parametrize("count", [1, 3, 14])
def test_a_stream_with_a_short_last_batch(count, detector, images, check):
    check(images[:count], detector.stream(images[:count]))


@pytest.mark.parametrize("where", ["host", "device"])
def test_a_source_that_reuses_its_buffer(where, detector, backend, images, check):
    paths = images[::3]
    buffer = np.empty((256, 256, 3), np.uint8)
    frame = buffer if where == "host" else backend.to_device(buffer)

    def camera():
        for path in paths:
            buffer[:] = read_image(path)
            if hasattr(frame, "set"):
                frame.set(buffer)
            yield frame

    check(paths, detector.stream(camera(), "rgb"))


def test_threads_share_one(detector, images, check):
    with ThreadPoolExecutor(6) as pool:
        streams = [pool.submit(list, detector.stream(images[start:])) for start in (0, 5)]
        check(images, pool.map(detector, images))
    check(images + images[5:], streams[0].result() + streams[1].result())


def test_a_paused_stream_blocks_nothing_and_loses_nothing(detector, images, check):
    paused = detector.stream(images)
    first = next(paused)
    check(images[::-1], detector.stream(images[::-1]))
    check(images, [first, *paused])


def test_a_network_that_cannot_be_captured(backend, reference, images, check):
    with open_detector(reference, backend.device, backend.run, syncs=True) as detector:
        check(images, detector.stream(images))
        assert "with plain launches" in detector.runtime


def test_bad_frames_leave_it_usable(detector, backend, images, check):
    with pytest.raises(InputError, match="channel order"):
        detector(backend.to_device(np.zeros((9, 9, 3), np.uint8)))
    with pytest.raises(InputError, match="got float32"):
        detector(backend.to_device(np.zeros((9, 9, 3), np.float32)), "rgb")
    check(images[:1], [detector(images[0])])


def test_a_closed_one_refuses(detector, images):
    stream = detector.stream(images)
    next(stream)
    detector.close()
    for attempt in (lambda: detector(images[0]), lambda: list(stream)):
        with pytest.raises(DetbakeError, match="closed"):
            attempt()


def test_a_warm_frame_costs_one_upload_one_graph_and_one_wait(host_cuda, reference, images):
    with open_detector(reference, "cpu", host_cuda.enqueue) as detector:
        for _ in range(2):
            list(map(detector, images[:6]))
        host_cuda.calls.clear()
        list(map(detector, images[:6]))
        work = [name for name in host_cuda.calls if not name.startswith(("cuCtx", "cuEventRecord", "cuStreamWait"))]
        assert work == ["cuMemcpyAsync", "cuGraphLaunch", "cuEventSynchronize"] * 6


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_everything_is_freed(ending, host_cuda, reference, images):
    detector = open_detector(reference, "cpu", host_cuda.enqueue, batch=4)
    next(detector.stream(images))
    assert host_cuda.objects
    if ending == "close":
        detector.close()
    del detector
    gc.collect()
    assert (host_cuda.objects, host_cuda.retained) == ({}, 0)


def test_out_of_memory(host_cuda, reference):
    host_cuda.memory_left = 100_000
    with pytest.raises(DetbakeError, match="out of memory"):
        open_detector(reference, "cpu", host_cuda.enqueue)
    assert (host_cuda.objects, host_cuda.retained) == ({}, 0)
