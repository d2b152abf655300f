"""Tracks, against objects whose paths are known."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from detbake import DetbakeError, Detections, Detector, detect_video
from detbake.deploy.tracking import Tracker
from detbake.images.drawing import annotate
from tests.support import kinds
from tests.support.commands import run
from tests.support.videos import scene, write_video


def frame(*rows):
    """Each row is a left edge, a score and a class."""
    left, scores, class_ids = np.array(rows, "f").reshape(-1, 3).T
    boxes = (left[:, None] * (1, 0, 1, 0) + (0, 10, 30, 70)).astype("f")
    return Detections(boxes, scores, class_ids.astype(np.int32), ["a"] * len(rows), 2000, 100)


def test_low_scores_keep_a_track_alive_and_are_not_returned(exported):
    tracker = Tracker(Detector(exported()))
    assert tracker.conf == {0: 0.1, 1: 0.1, 2: 0.1}
    scores = [0.9] * 5 + [0.15] * 40 + [0.9]
    ids = [
        tracker.update(frame((4 * n, score, 0), (900, 0.12, 0))).track_ids.tolist() for n, score in enumerate(scores)
    ]
    assert ids == [[1]] * 5 + [[]] * 40 + [[1]]


def test_a_track_starts_in_its_second_frame_keeps_its_class_and_ends(exported):
    tracker = Tracker(Detector(exported()))
    one, other = frame((50, 0.9, 0)), frame((50, 0.9, 1))
    frames = [frame(), one, one, other, other, *[frame()] * 5, one, *[frame()] * 40, one, one]
    assert [number for each in frames for number in tracker.update(each).track_ids] == [-1, 1, -1, 2, 1, -1, 3]


def test_every_field_stays_with_its_track(exported):
    tracker, found = Tracker(Detector(exported(), conf=0.5)), kinds.detections(4)
    first = tracker.update(found)
    second = tracker.update(replace(found[::-1][1:], scores=found.scores[:3]))
    assert second.track_ids.tolist() == first.track_ids[::-1].tolist() == [3, 2, 1]
    assert np.array_equal(second.masks, first.masks[::-1])


def test_a_video_has_ids_and_pixels(exported, tmp_path):
    video, detector = write_video(tmp_path / "a.mp4", range(0, 120, 40)), Detector(exported())
    plain, tracked = list(detect_video(detector, video)), list(detect_video(detector, video, track=True, pixels=True))
    assert (plain[0].pixels, plain[0].track_ids) == (None, None)
    assert np.abs(tracked[2].pixels.astype(int) - scene(2)).mean() < 8
    assert [found.boxes.tolist() for found in tracked] == [found.boxes.tolist() for found in plain]
    by_place = [found.track_ids[found.boxes[:, 0].argsort()].tolist() for found in tracked]
    assert by_place[0] == by_place[1] == by_place[2]
    assert sorted(by_place[0]) == list(range(1, len(plain[0]) + 1)) != []
    done = run("predict", exported(), video, video, "--track", "--jsonl", "-", "--save", tmp_path / "out")
    assert [json.loads(line) for line in done.stdout.splitlines()] == [found.to_dict() for found in tracked] * 2


def test_a_drawing_shows_the_id():
    black = np.zeros((100, 200, 3), np.uint8)
    drawn = [np.asarray(annotate(black, replace(frame((50, 0.9, 0)), track_ids=np.array([n])))) for n in (1, 22)]
    assert not np.array_equal(*(pixels.any(axis=2) for pixels in drawn))
    assert drawn[0][69, 60].tolist() != drawn[1][69, 60].tolist()


def test_a_fixed_threshold_and_a_missing_extra_are_named(exported, caplog, monkeypatch):
    engine = Detector.from_runner(SimpleNamespace(metadata=Detector(exported()).metadata, description="TensorRT"))
    assert set(Tracker(engine).conf.values()) == {0.25}
    assert "--conf 0.1" in caplog.text
    monkeypatch.setitem(sys.modules, "edgefirst.tracker", None)
    with pytest.raises(DetbakeError, match=r"detbake\[track\]"):
        Tracker(engine)
