import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image

from detbake import DetbakeError, Detector, InputError
from detbake.core.resources import has_nvidia_driver
from tests.support.compare import assert_same, columns


@pytest.fixture(scope="module")
def detector(exported):
    return Detector(exported())


@pytest.fixture
def images(shapes):
    return sorted(shapes.iterdir())


def test_every_route_gives_the_same(detector, images):
    path = images[1]
    expected, bgr = detector(path), cv2.imread(str(path))
    assert (expected.source, expected.width, expected.height) == (str(path), 400, 300)
    assert expected.class_names == [("circle", "square", "triangle")[i] for i in expected.class_ids]
    for found in (detector(Image.open(path)), detector(bgr, "bgr"), detector(bgr[..., ::-1], "rgb")):
        assert_same(columns(expected), columns(found), 0, 0)


@pytest.mark.parametrize(
    ("image", "color", "message"),
    [
        (np.zeros((9, 9, 3), np.uint8), None, "must state its channel order"),
        (np.zeros((9, 9, 3), np.uint8), "hsv", "one of rgb, bgr"),
        (np.zeros((9, 9, 3), np.float32), "rgb", "got float32"),
        (np.zeros((3, 9, 9), np.uint8), "rgb", r"got uint8 \[3, 9, 9\]"),
        (np.zeros((0, 9, 3), np.uint8), "rgb", "must be uint8"),
        (None, "bgr", "got NoneType"),
        ("absent.jpg", None, "cannot read absent.jpg"),
    ],
)
def test_bad_images(detector, image, color, message):
    with pytest.raises(InputError, match=message):
        detector(image, color)


@pytest.mark.parametrize("batch", [1, 5, "dynamic"])
def test_a_stream_keeps_order_and_results(batch, true_batches, detector, exported, images):
    streamed = list(Detector(exported(batch=batch)).stream(images))
    assert [found.source for found in streamed] == list(map(str, images))
    for path, found in zip(images, streamed, strict=True):
        assert_same(columns(detector(path)), columns(found))


def test_a_stream_reads_only_a_little_ahead(detector, images):
    taken = []
    stream = detector.stream(taken.append(index) or images[0] for index in range(10**9))
    next(stream)
    stream.close()
    assert len(taken) < 16


def test_a_live_source_may_reuse_its_buffer(true_batches, detector, exported, images):
    frames = [cv2.imread(str(path))[..., ::-1] for path in images[::3]]
    buffer = np.empty_like(frames[0])
    streamed = Detector(exported(batch=5)).stream((np.copyto(buffer, frame) or buffer for frame in frames), "rgb")
    for frame, found in zip(frames, streamed, strict=True):
        assert_same(columns(detector(frame, "rgb")), columns(found))


def test_a_bad_file_in_a_stream_loses_no_other(true_batches, exported, images):
    detector, mixed, errors = Detector(exported(batch=5)), [*images[:2], "absent.png", images[2]], []
    stream = detector.stream(mixed)
    assert [next(stream).source, next(stream).source] == list(map(str, images[:2]))
    with pytest.raises(InputError, match=r"absent\.png"):
        next(stream)
    assert len(list(detector.stream(mixed, on_error=errors.append))) == 3
    assert len(errors) == 1


@pytest.mark.parametrize("conf", [0.01, 0.8])
@pytest.mark.parametrize("form", ["plugin", "static", "none"])
def test_another_threshold_equals_an_export_at_it(conf, form, exported, images):
    expected, found = Detector(exported("fcos", conf=conf)), Detector(exported("fcos", nms=form), conf=conf)
    assert_same(columns(expected(images[2])), columns(found(images[2])))


def test_threads_may_share_one(detector, images):
    with ThreadPoolExecutor(4) as pool:
        for path, found in zip(images, pool.map(detector, images), strict=True):
            assert_same(columns(detector(path)), columns(found))


def test_closing(exported, images):
    with Detector(exported()) as detector:
        pass
    with pytest.raises(DetbakeError, match="closed"):
        detector(images[0])


def test_it_says_where_it_runs(detector, exported):
    assert Detector(exported(), device="cpu").runtime.endswith("on the CPU")
    if not has_nvidia_driver():
        assert "on the CPU (" in detector.runtime
        with pytest.raises(DetbakeError, match="cannot run on CUDA"):
            Detector(exported(), device="cuda")


def test_a_fixed_size_is_not_overridden(exported):
    with pytest.raises(InputError, match="takes only 256x256"):
        Detector(exported(), size=320)


def test_inference_never_imports_torch(exported, images):
    code = "import sys; sys.modules['torch'] = None; from detbake.cli import main; main()"
    command = [sys.executable, "-c", code, "predict", exported(), images[0], "--conf", "0.1"]
    assert "nothing" not in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("form", ["plugin", "none"])
def test_assigning_a_lower_threshold_works_even_during_a_stream(form, exported, images):
    expected, detector = Detector(exported("fcos", conf=0.01))(images[2]), Detector(exported("fcos", nms=form))
    stream = detector.stream([images[2]] * 40)
    assert len(next(stream)) < len(expected)
    detector.conf = 0.01
    for found in (detector(images[2]), list(stream)[-1]):
        assert_same(columns(expected), columns(found))
    with pytest.raises(InputError, match="conf"):
        detector.conf = 2


def test_a_runtime_that_cannot_lower_its_threshold_refuses(detector):
    fixed = Detector.from_runner(SimpleNamespace(metadata=detector.metadata, description="TensorRT"))
    with pytest.raises(InputError, match=r"cannot go down to 0\.1"):
        fixed.conf = 0.1
    assert fixed.conf == 0.25


@pytest.mark.parametrize("one", [np.zeros((9, 9, 3), np.uint8), np.zeros((9, 9), np.uint8), Image.new("L", (9, 9))])
def test_a_stream_of_one_image_is_refused(one, detector):
    with pytest.raises(InputError, match="stream takes many images"):
        next(detector.stream(one, "rgb"))


def test_an_array_may_hold_many_images(detector, images):
    for many in (np.zeros((2, 9, 9, 3), np.uint8), np.zeros((2, 9, 9), np.uint8), np.array(images[:2], str)):
        assert len(list(detector.stream(many, "rgb"))) == 2


def test_closing_during_a_stream(exported, images):
    detector = Detector(exported(), threads=2)
    stream = detector.stream(images)
    next(stream)
    detector.close()
    with pytest.raises(DetbakeError, match="closed"):
        list(stream)


def test_a_forked_child_can_use_it_or_drop_it(exported, images):
    script = """
import gc, multiprocessing, sys
from detbake import Detector

def count(is_dropped):
    global detector
    found = [] if is_dropped else [len(found) for found in detector.stream(sys.argv[2:])]
    detector.close()
    del detector
    gc.collect()
    return found

detector = Detector(sys.argv[1], threads=2, device="cpu")
expected = [len(found) for found in detector.stream(sys.argv[2:])]
for is_dropped in (False, True):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count, [is_dropped]).get(60) == ([] if is_dropped else expected)
assert sum(expected)
"""
    subprocess.run([sys.executable, "-c", script, exported(), *images[:8]], check=True)
