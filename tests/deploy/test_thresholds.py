"""Choosing classes and thresholds. The oracle is a file with room for every detection, filtered afterwards."""

import json
from dataclasses import replace

import numpy as np
import pytest

from detbake import Detector, InputError
from tests.support import kinds
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.fields import own_model


@pytest.fixture
def image(shapes):
    return shapes / "01.png"


class Fixed:
    """A runner whose NMS cannot be changed, as an engine's cannot."""

    batch_size, depth, description = 1, 1, "TensorRT"

    def __init__(self, path, **changes):
        runner = Detector(path).runner
        self.metadata = replace(runner.metadata, nms=replace(runner.metadata.nms, **changes))
        self.prepare, self.submit, self.close = runner.prepare, runner.submit, runner.close


@pytest.mark.parametrize(
    "options", [{}, {"target": "cpu"}, {"nms": "static", "multi_label": True}, {"nms": "none"}], ids=str
)
def test_other_classes_take_none_of_max_det(options, exported, image):
    labels = options.get("multi_label")
    everything = Detector(exported(), conf=0.02, multi_label=labels)(image)
    name = next(name for name in everything.class_names if name not in everything.class_names[:1])
    expected = everything[np.array(everything.class_names) == name]
    found = Detector(exported(max_det=1, **options), conf=0.02, classes=[name])(image)
    assert_same(columns(expected[:1]), columns(found))
    assert found.truncated


def test_a_box_does_not_come_out_under_its_second_class_and_keeps_its_fields(exported):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    everything = Detector(exported(own_model()))(pixels, "rgb")
    assert set(everything.class_ids) == {0, 1}
    expected, found = everything[everything.class_ids == 1], Detector(exported(own_model()), classes=1)(pixels, "rgb")
    assert_same(columns(expected), columns(found))
    np.testing.assert_allclose(found.fields["ripeness"], expected.fields["ripeness"], atol=1e-6)


def test_thresholds_for_each_class_and_each_call(exported, image):
    everything = Detector(exported(), conf=0.005)(image)

    def check(found, *thresholds):
        expected = everything[everything.scores >= np.array(thresholds)[everything.class_ids]]
        assert_same(columns(expected), columns(found))
        return len(found)

    detector = Detector(exported(), conf=0.5, class_conf={"square": 0.02, 2: 1})
    counts = [
        check(detector(image), 0.5, 0.02, 1),
        check(detector(image, conf=0.01), 0.01, 0.01, 0.01),
        check(next(detector.stream([image], conf={"circle": 0.005})), 0.005, 0.02, 1),
        check(detector(image), 0.5, 0.02, 1),
    ]
    assert len(set(counts)) == 3
    detector.conf = 0.005
    check(detector(image), 0.005, 0.02, 1)


def test_one_call_s_threshold_does_not_outlast_it(exported, image):
    detector, expected = Detector(exported()), Detector(exported())(image)
    best, other = expected[0].class_id, (expected[0].class_id + 1) % 3
    for conf in ({best: 1}, {best: 1, other: 0.01}):
        assert best not in detector(image, conf=conf).class_ids
        assert_same(columns(expected), columns(detector(image)))


def test_a_fixed_runtime_is_right_or_refuses(exported, image):
    everything = Detector(exported())(image)
    best = everything[0].class_id
    found = Detector.from_runner(Fixed(exported()))(image, conf={best: 1})
    assert_same(columns(everything[everything.class_ids != best]), columns(found))
    with pytest.raises(InputError, match="larger --max-det"):
        Detector.from_runner(Fixed(exported(max_det=1)))(image, conf={best: 1})
    with pytest.raises(InputError, match="suppresses across classes"):
        Detector.from_runner(Fixed(exported(), agnostic=True))(image, conf={best: 1})
    with pytest.raises(InputError, match="cannot go down"):
        Detector.from_runner(Fixed(exported()))(image, conf={best: 0.1})


def test_the_command_line(exported, image):
    options = ("--classes", "circle, 1", "--class-conf", "square=0.02", "--jsonl", "-")
    record = json.loads(run("predict", exported(), image, *options).stdout)
    assert record == Detector(exported(), classes=[0, "square"], class_conf={1: 0.02})(image).to_dict()
    assert record["scores"]
    assert "triangle" not in record["class_names"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--classes", "Circle"), "did you mean 'circle'"),
        (("--classes", "3"), "circle, square, triangle"),
        (("--classes", ""), "names no class"),
        (("--class-conf", "0.5"), "NAME=THRESHOLD"),
        (("--class-conf", "circle=50"), "from 0 to 1"),
        (("--tile-size", "64"), "needs --tile"),
        (("--tile", "--tile-size", "4"), "at least 32"),
        (("--track",), "is not one"),
    ],
    ids=str,
)
def test_bad_options_are_named(options, message, exported, image):
    done = run("predict", exported(), image, *options)
    assert done.exit_code == 2
    assert message in " ".join(done.output.split())


def test_detections_iterate_and_convert():
    found = replace(kinds.detections(3), track_ids=np.array([7, -1, 9], np.int32))
    assert [(one.track_id, one.class_name, one.score) for one in found] == list(
        zip([7, -1, 9], "aaa", found.scores.tolist(), strict=True)
    )
    assert found[-1].box.tolist() == found.boxes[2].tolist()
    assert not hasattr(found, "box")
    converted = found.to_supervision()
    assert converted.tracker_id.tolist() == [7, -1, 9]
    assert converted.area.tolist() == found.masks.areas.tolist()
    assert converted.xyxy.tolist() == found.boxes.tolist()
    assert converted[1:].data["keypoints"].tolist() == found.keypoints[1:].tolist()
    assert converted.data["xyxyxyxy"].shape == (3, 4, 2)
    assert len(found[:0].to_supervision()) == 0
