import json
import signal
import subprocess
import sys
import time

import av
import cv2
import numpy as np
import pytest

from detbake import Detector, InputError, detect_video
from tests.support.commands import run
from tests.support.compare import assert_same, columns
from tests.support.videos import scene, write_video

TIMES = np.cumsum([0, *[40, 25, 90, 33] * 6]).tolist()  # uneven, as a phone's are


@pytest.fixture(scope="module")
def detector(exported):
    return Detector(exported(conf=0.5))


def read_with_opencv(path):
    """It has an FFmpeg of its own, and turns frames upright by itself."""
    capture, frames, times = cv2.VideoCapture(str(path)), [], []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
        times.append(capture.get(cv2.CAP_PROP_POS_MSEC))
    return frames, times


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.mp4", {}), ("a b:猫.MOV", {"turn": -90, "size": (256, 192)}), ("a.mp4", {"turn": 180}), ("a.mkv", {})],
)
def test_every_frame_comes_upright_with_its_time(name, options, detector, tmp_path):
    video = write_video(tmp_path / name, TIMES, **options)
    results, (frames, _) = list(detect_video(detector, video)), read_with_opencv(video)
    assert [found.frame for found in results] == list(range(len(TIMES)))
    assert [1000 * found.timestamp for found in results] == pytest.approx(TIMES, abs=0.01)
    assert np.abs(frames[0] - scene(0, frames[0].shape[:2]).astype(int)).mean() < 5
    for found, frame in zip(results, frames, strict=True):  # the two round colours differently
        assert_same(columns(detector(frame, "rgb")), columns(found), pixels=0.5, score=0.02)


@pytest.mark.parametrize("options", [{"turn": 90, "size": (256, 192)}, {"size": (191, 255)}])
def test_the_annotated_video_keeps_timing_and_orientation(options, exported, tmp_path):
    video = write_video(tmp_path / "in.mov", TIMES, **options)
    assert run("predict", exported(), video, "--save", tmp_path / "out").exit_code == 0
    frames, times = read_with_opencv(saved := tmp_path / "out/in.mp4")
    assert times == pytest.approx(TIMES, abs=0.1)
    height, width = options["size"]
    assert frames[0].shape[:2] == (height + height % 2, width + width % 2)
    errors = np.abs(frames[0][:height, :width] - read_with_opencv(video)[0][0].astype(int)).max(axis=2)
    assert np.median(errors) < 10 < 60 < np.percentile(errors, 99)  # the same image, with boxes on it
    with av.open(saved) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert saved.read_bytes().index(b"moov") < saved.read_bytes().index(b"mdat")


def test_images_and_videos_share_one_output(exported, shapes, tmp_path):
    video = write_video(tmp_path / "a.mp4", TIMES)
    sources = (shapes / "00.png", video, shapes / "01.png")
    assert run("predict", exported(), *sources, "--max-frames", 2, "--jsonl", tmp_path / "a.jsonl").exit_code == 0
    records = [(line["source"], line.get("frame"), line.get("timestamp")) for line in lines(tmp_path / "a.jsonl")]
    assert records == [
        (str(sources[0]), None, None),
        (str(video), 0, 0),
        (str(video), 1, 0.04),
        (str(sources[2]), None, None),
    ]


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "+faststart"}), ("a.mkv", {}), ("a.avi", {})])
def test_a_truncated_video_gives_its_good_frames_and_an_error(name, options, exported, tmp_path):
    video = write_video(tmp_path / name, range(0, 4000, 40), **options)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    done = run("predict", exported(), video, "--jsonl", tmp_path / "a.jsonl", "--save", tmp_path / "out")
    assert (done.exit_code, "cannot be read whole" in done.stderr) == (2, True)
    assert 30 < len(lines(tmp_path / "a.jsonl")) == len(read_with_opencv(tmp_path / "out/a.mp4")[0]) < 70


def test_a_video_without_its_index_and_an_output_over_the_input(detector, exported, tmp_path):
    video = write_video(tmp_path / "a.mp4", TIMES)
    assert "would overwrite an input" in run("predict", exported(), video, "--save", tmp_path).stderr
    video.write_bytes(video.read_bytes()[:-2000])
    with pytest.raises(InputError, match="cut off before its index"):
        next(detect_video(detector, video))


def test_leaving_the_loop_finishes_the_video(detector, tmp_path):
    results = detect_video(detector, write_video(tmp_path / "a.mp4", TIMES), save=tmp_path / "b.mp4")
    for _ in range(5):
        next(results)
    results.close()
    assert len(read_with_opencv(tmp_path / "b.mp4")[0]) == 5


def test_ctrl_c_leaves_valid_files(exported, tmp_path):
    video, out = write_video(tmp_path / "a.mp4", range(0, 12_000, 40)), tmp_path / "out"
    command = ["predict", exported(size=1024), video, "--jsonl", out / "a.jsonl", "--save", out]
    with subprocess.Popen([sys.executable, "-m", "detbake", *command]) as process:
        while process.poll() is None and len(list(out.glob(".*"))) < 2:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    assert 0 < len(lines(out / "a.jsonl")) == len(read_with_opencv(out / "a.mp4")[0]) < 300
    assert not list(out.glob(".*"))
