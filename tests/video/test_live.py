import json
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing

import av
import pytest

from detbake.video import reading
from detbake.video.reading import Frames
from detbake.video.sources import as_video
from tests.support.commands import run_fresh
from tests.support.videos import Camera


def test_a_slow_reader_gets_the_newest_frame_and_the_rest_are_counted():
    with closing(Camera()) as camera, Frames(as_video(camera.address)) as frames:
        numbers = []
        for frame in frames:
            numbers.append(frame.number)
            if len(numbers) == 5:
                break
            time.sleep(0.3)
        assert numbers[-1] - numbers[-2] > 2
        assert frames.dropped >= numbers[-1] + 1 - len(numbers)


def test_it_connects_again_and_time_goes_on(monkeypatch):
    monkeypatch.setattr(reading, "FIRST_WAIT", 0.05)
    with closing(Camera(frames=15)) as camera, Frames(as_video(camera.address)) as frames:
        times = []
        for frame in frames:
            times.append(frame.timestamp)
            if frame.number > 35:
                break
    assert frames.reconnections >= 2
    assert times == sorted(set(times))


def test_the_wait_doubles_up_to_a_limit(monkeypatch, caplog):
    monkeypatch.setattr(reading, "FIRST_WAIT", 0.01)
    monkeypatch.setattr(reading, "LONGEST_WAIT", 0.04)
    camera, stop = Camera(frames=15), threading.Event()
    frames = Frames(as_video(camera.address), stop)
    camera.close()

    def waits():
        return [record.args[2] for record in caplog.records if record.name == reading.log.name]

    monkeypatch.setattr(reading.log, "filters", [lambda record: len(waits()) < 5 or stop.set()])
    with frames:
        assert list(frames)
    assert waits() == [0.01, 0.02, 0.04, 0.04, 0.04]
    assert Camera.PASSWORD not in caplog.text


def test_ctrl_c_ends_a_stream_and_no_output_holds_the_password(exported, tmp_path):
    lines = tmp_path / "a.jsonl"
    with closing(Camera(frames=40)) as camera:
        command = ["--debug", "predict", exported(), camera.address, "--jsonl", lines, "--save", tmp_path]
        with subprocess.Popen(
            [sys.executable, "-m", "detbake", *command], stderr=subprocess.PIPE, text=True
        ) as process:
            while process.poll() is None and not (camera.connections > 1 and lines.exists() and lines.read_text()):
                time.sleep(0.05)
            process.send_signal(signal.SIGINT)
            log = process.stderr.read()
    assert (process.returncode, "stale frames" in log, "trying again" in log) == (130, True, True), log
    records = [json.loads(line) for line in lines.read_text().splitlines()]
    assert {record["source"] for record in records} == {f"rtsp://{camera.host}"}
    (video,) = tmp_path.glob("*.mp4")
    with av.open(video) as container:
        assert len(list(container.decode())) == len(records)
    assert Camera.PASSWORD.encode() not in (log + video.name).encode() + lines.read_bytes() + video.read_bytes()


def test_a_wrong_password_is_an_error_that_does_not_show_it(exported):
    with closing(Camera()) as camera:
        done = run_fresh("--debug", "predict", exported(), f"rtsp://admin:hunter2@{camera.host}/live")
    assert "401 Unauthorized" in done.stderr
    assert "hunter2" not in done.stderr + done.stdout


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:p@ss@cam:554/a", "rtsp://cam:554"),
        ("rtsp://me:pa/ss@cam/a", "rtsp://..."),
        ("rtsp://cam/user=me&password=pass", "rtsp://cam"),
        ("https://cam?token=pass", "https://cam"),
        ("camera:1", "camera:1"),
    ],
)
def test_only_the_host_is_shown(address, name):
    source = as_video(address)
    assert (source.name, source.is_live, "pass" in repr(source)) == (name, True, False)
