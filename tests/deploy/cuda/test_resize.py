"""The kernel against OpenCV's resize on the host."""

import importlib.util
import math
from dataclasses import replace

import numpy as np
import pytest

from detbake.core.settings import Preprocess
from detbake.deploy.backends.tensorrt.cuda import resize
from detbake.deploy.backends.tensorrt.cuda.driver import Gpu
from detbake.deploy.backends.tensorrt.cuda.pipeline import GpuRunner
from detbake.graph.artifact import read_artifact
from detbake.images.letterbox import as_input, letterbox

CANVAS = (100, 164)  # no multiple of the kernel's block
RULES = {
    "centred": Preprocess(),
    "top left": Preprocess("down", "top_left", pad=(124, 116, 104)),
    "normalised": Preprocess(color="bgr", divisor=2.0, mean=(1.0, 2.0, 3.0), std=(0.5, 1.0, 2.0)),
}
SIZES = [(100, 164), (200, 328), (300, 492), (1080, 1920), (333, 77), (37, 53), (1, 1), (1, 900), (900, 1), (99, 164)]


class Echo:
    """A network whose one output is its input."""

    def __init__(self, gpu, shape, dtype):
        self.gpu, self.length = gpu, math.prod(shape) * np.dtype(dtype).itemsize
        self.outputs = {"echo": (shape, np.dtype(dtype))}

    def enqueue(self, addresses, stream):
        self.gpu.copy(addresses["echo"], addresses["images"], self.length, stream)


@pytest.fixture
def resized(backend, exported, monkeypatch):
    monkeypatch.setattr(
        "detbake.deploy.backends.tensorrt.cuda.pipeline.finish_outputs", lambda outputs, metadata: outputs["echo"]
    )
    runners = []

    def make(rule, input="uint8"):
        gpu, metadata = Gpu(), replace(read_artifact(exported())[1], preprocess=rule, input=input)
        dtype = np.uint8 if input == "uint8" else np.float32
        runners.append(
            runner := GpuRunner(gpu, lambda shape: Echo(gpu, shape, dtype), metadata, CANVAS, [1, 16], "echo")
        )
        return metadata, lambda frames, color: runner.submit([runner.prepare(frame, color) for frame in frames])()

    yield make
    for runner in runners:
        runner.close()


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("input", ["uint8", "float"])
def test_a_batch_of_mixed_sizes_is_within_one_grey_level(rule, input, resized):
    metadata, run = resized(RULES[rule], input)
    frames = [noise(*size, 3) for size in SIZES]
    expected = as_input(np.stack([letterbox(frame, CANVAS, RULES[rule])[0] for frame in frames]), metadata)
    level = 1 if input == "uint8" else 1 / RULES[rule].divisor / min(RULES[rule].std)
    errors = np.abs(run(frames, "rgb").astype(float) - expected)
    assert errors.max() <= level * 1.001
    assert (errors > level / 1000).mean() < 0.05


@pytest.mark.parametrize(
    "rule",
    [
        Preprocess(placement="stretch"),
        Preprocess(placement="stretch", interpolation="cubic"),
        Preprocess("integer", interpolation="corners"),
        Preprocess("integer", "top_left", interpolation="antialiased"),
        Preprocess(restore="nominal", pad=(0, 10, 20), interpolation="warp"),
    ],
    ids=lambda rule: rule.interpolation,
)
def test_other_interpolations_are_within_one_grey_level(rule, resized):
    frames = [noise(*size, 3) for size in SIZES]
    expected = np.stack([letterbox(frame, CANVAS, rule)[0] for frame in frames])
    assert np.abs(resized(rule)[1](frames, "rgb").astype(int) - expected).max() <= 1


LAYOUTS = {
    "bgr": lambda: (noise(210, 300, 3), "bgr"),
    "bgra": lambda: (noise(210, 300, 4), "bgr"),
    "grey": lambda: (noise(210, 300), None),
    "reversed channels": lambda: (noise(210, 300, 3)[..., ::-1], "rgb"),
    "planar": lambda: (noise(3, 210, 300).transpose(1, 2, 0), "rgb"),
    "flipped crop": lambda: (noise(600, 700, 3)[500:90:-1, 50:600:2], "rgb"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("where", ["host", "device"])
def test_any_layout_of_a_frame(layout, where, resized, backend):
    frame, color = LAYOUTS[layout]()
    rgb = np.atleast_3d(frame)[..., {"bgr": [2, 1, 0], "rgb": [0, 1, 2], None: [0, 0, 0]}[color]]
    got = resized(Preprocess())[1]([backend.to_device(frame) if where == "device" else frame], color)[0]
    assert np.abs(got.astype(int) - letterbox(rgb, CANVAS, Preprocess())[0]).max() <= 1


def test_full_hd_uploads_a_third_of_its_rows():
    assert len(resize.plan_frame((1080, 1920), (5760, 3), (0, 1, 2), (640, 640), Preprocess(), True).rows) == 360


@pytest.mark.parametrize("capability", [(7, 5), (8, 7), (9, 0), (12, 0)])
@pytest.mark.parametrize(("input", "interpolation"), [("uint8", "linear"), ("float", "linear"), ("uint8", "cubic")])
def test_nvrtc_compiles_it(capability, input, interpolation):
    if not importlib.util.find_spec("cuda.core"):
        pytest.skip("needs cuda-core")
    rule = replace(RULES["normalised"], interpolation=interpolation)
    cubin = resize.compile_kernel(resize.kernel_source((640, 640), rule, input), capability)
    assert cubin.startswith(b"\x7fELF")
    assert resize.KERNEL_NAME.encode() in cubin
