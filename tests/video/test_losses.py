"""Every frame arrives as a player shows it, or its loss is reported."""

import functools
import http.server
import subprocess
import sys
import threading
from fractions import Fraction

import av
import numpy as np
import pytest

from detbake import Detector, InputError, detect_video
from detbake.video.reading import Frames
from detbake.video.sources import as_video
from tests.support.videos import MILLISECOND, scene, write_video

COUNT = 60
UPRIGHT = scene(0, (96, 128))


def read(source):
    with Frames(as_video(str(source))) as frames:
        return [frame.pixels for frame in frames], frames.damage


def write_clip(path, images, codec="libx264", interval=40, prepare=lambda stream: None, sound=False, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, 25, {"g": "10", "crf": "12"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = MILLISECOND
        prepare(stream)
        audio = container.add_stream("aac", 8000) if sound else None
        for number, pixels in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = number * interval + number % 2 * (interval - 40), MILLISECOND
            container.mux(stream.encode(frame))
            if audio:
                silence = av.AudioFrame.from_ndarray(np.zeros((2, 8 * interval), np.float32), "fltp", "stereo")
                silence.sample_rate, silence.pts = 8000, number * 8 * interval
                container.mux(audio.encode(silence))
        container.mux([*stream.encode(None), *(audio.encode(None) if audio else [])])
    return path


def moving():
    return [np.roll(UPRIGHT, 3 * number, 1) for number in range(COUNT)]


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_every_display_matrix(turn, is_mirrored, tmp_path):
    """FFmpeg's matrix turns the stored frame anticlockwise, and then mirrors it."""
    stored = np.rot90(UPRIGHT[:, ::-1] if is_mirrored else UPRIGHT, -turn // 90)
    video = write_clip(tmp_path / "a.mp4", [stored], prepare=lambda s: s.set_display_rotation(turn, hflip=is_mirrored))
    assert np.abs(read(video)[0][0] - UPRIGHT.astype(int)).mean() < 6


@pytest.mark.parametrize(("name", "turn"), [("a.mp4", 0), ("a.mp4", 90), ("a.mkv", 0), ("a.ts", 0)])
def test_anamorphic_video_gets_square_pixels(name, turn, tmp_path):
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        if turn:
            stream.set_display_rotation(turn)

    squeezed = np.rot90(UPRIGHT, -turn // 90)[:, ::2]
    (first, *_), _ = read(write_clip(tmp_path / name, [squeezed] * 5, prepare=prepare))
    assert first.shape == UPRIGHT.shape
    assert np.abs(first - UPRIGHT.astype(int)).mean() < 10


FORMATS = [
    ("a.mkv", {"sound": True}),
    ("a.webm", {"codec": "libvpx"}),
    ("a.webm", {"codec": "libvpx", "live": "1"}),
    ("a.ts", {"sound": True}),
    ("a.m2ts", {}),
]


@pytest.mark.parametrize(("name", "options"), FORMATS)
def test_no_frame_is_lost_without_a_word(name, options, tmp_path):
    video, rng, losses = write_clip(tmp_path / name, moving(), **options), np.random.default_rng(0), 0
    whole = video.read_bytes()
    for share in (0.3, 0.6, 0.9):
        start, length = int(share * len(whole)) | 1, len(whole) // 12
        before, after = whole[:start], whole[start + length :]
        for data in (before, before + after, before + bytes(length) + after, before + rng.bytes(length) + after):
            video.write_bytes(data)
            frames, damage = read(video)
            losses += len(frames) < COUNT
            assert damage or len(frames) == COUNT
    assert losses >= 8


@pytest.mark.parametrize(("name", "options"), FORMATS)
@pytest.mark.parametrize("interval", [40, 700])
def test_a_whole_video_is_not_called_damaged_even_with_long_pauses(name, options, interval, tmp_path):
    frames, damage = read(write_clip(tmp_path / name, moving()[:25], interval=interval, **options))
    assert (len(frames), damage) == (25, None)


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path` on loopback, and takes no ranges."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as served:
        threading.Thread(target=served.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{served.server_port}"
        served.shutdown()


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.m3u8"])
def test_a_finished_video_at_an_address_gives_each_frame_once(name, server, exported, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (20, 96, 128, 3), np.uint8)  # larger than FFmpeg's buffer
    write_clip(tmp_path / name, noise)
    results = detect_video(Detector(exported()), f"{server}/{name}", max_frames=30)
    assert [found.frame for found in results] == list(range(20))


@pytest.mark.parametrize("name", ["a.ts", "a.flv"])
def test_an_address_without_a_length_is_live(name, server, tmp_path, monkeypatch):
    monkeypatch.setattr(http.server.SimpleHTTPRequestHandler, "send_header", lambda *arguments: None)
    write_clip(tmp_path / name, moving())
    with Frames(as_video(f"{server}/{name}")) as frames:
        assert frames.is_live
        assert next(iter(frames)).pixels.shape == UPRIGHT.shape


def test_a_damaged_video_at_an_address_is_reported(server, tmp_path):
    whole = write_clip(tmp_path / "a.webm", moving(), "libvpx").read_bytes()
    third = len(whole) // 3
    (tmp_path / "a.webm").write_bytes(whole[:third] + bytes(third) + whole[2 * third :])
    frames, damage = read(f"{server}/a.webm")
    assert len(frames) < COUNT and "damaged" in damage


@pytest.mark.parametrize(
    "ending", ["break", "signal.raise_signal(signal.SIGINT)", "signal.raise_signal(signal.SIGTERM)"]
)
def test_a_script_that_leaves_a_named_loop_gets_its_video(ending, exported, tmp_path):
    write_video(tmp_path / "in.mp4", range(0, 1200, 40))
    script = f"""
import signal, sys, detbake
signal.signal(signal.SIGINT, signal.default_int_handler)
with detbake.Detector(sys.argv[1]) as detector:
    results = detbake.detect_video(detector, "in.mp4", save="out.mp4")
    for found in results:
        if found.frame == 9: {ending}
"""
    subprocess.run([sys.executable, "-c", script, exported()], cwd=tmp_path, check=False, timeout=120)
    assert len(read(tmp_path / "out.mp4")[0]) == 10
    assert not list(tmp_path.glob(".*"))


def test_ctrl_c_during_inference_keeps_the_video(exported, tmp_path):
    video = write_video(tmp_path / "in.mp4", range(0, 400, 40))
    results = detect_video(Detector(exported()), video, save=tmp_path / "out.mp4")
    next(results)
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt)
    assert len(read(tmp_path / "out.mp4")[0]) == 1


def test_python_follows_the_rule_for_outputs(exported, tmp_path):
    detector, (video, other) = Detector(exported()), (write_video(tmp_path / name, [0]) for name in ("a.mp4", "b.mp4"))
    with pytest.raises(InputError, match="overwrite=True"):
        detect_video(detector, video, save=other)
    for protected in (video, exported()):
        with pytest.raises(InputError, match="would overwrite an input"):
            detect_video(detector, video, save=protected, overwrite=True)
    for overwrite in (True, False):
        assert len(list(detect_video(detector, video, save=other, overwrite=overwrite))) == 1
