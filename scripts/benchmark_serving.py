"""Video to JSON Lines against its two halves, and the throughput of one worker. Linux only; it needs two cores.

The video is 1080p H.264 that pans across the calibration images.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import av
import cv2
from measuring import DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed

FRAMES = 300
_DECODING = """
import av, sys, time
start = time.perf_counter()
with av.open(sys.argv[1]) as container:
    count = sum(frame.to_ndarray(format="rgb24") is not None for frame in container.decode(video=0))
print(count / (time.perf_counter() - start))
"""
_INFERENCE = """
import av, itertools, sys, time
from detbake import Detector
decoded = itertools.islice(av.open(sys.argv[1]).decode(video=0), 0, 300, 5)
frames = [frame.to_ndarray(format="rgb24") for frame in decoded]
detector = Detector(sys.argv[2])
detector(frames[0], "rgb")
start = time.perf_counter()
count = sum(1 for _ in detector.stream(frames * 3, "rgb"))
print(count / (time.perf_counter() - start))
"""


def write_video(path: Path, images: list[Path]) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"})
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = 1080, 1920, "yuv420p"
        for number in range(FRAMES):
            wide, left = cv2.resize(cv2.imread(str(images[number // 30])), (2160, 1080)), number % 30 * 8
            container.mux(stream.encode(av.VideoFrame.from_ndarray(wide[:, left : left + 1920].copy(), "bgr24")))
        container.mux(stream.encode(None))
    return path


def repeated(video: Path, times: int, path: Path) -> Path:
    with av.open(path, "w") as output:
        for turn in range(times):
            with av.open(video) as source:
                original = source.streams.video[0]
                stream = output.streams.video[0] if turn else output.add_stream_from_template(original)
                for packet in (packet for packet in source.demux() if packet.size):
                    shift = turn * original.duration
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    output.mux(packet)
    return path


def on_one_core(code: str, *arguments: object) -> float:
    return float(subprocess.check_output(["taskset", "-c", "0", sys.executable, "-c", code, *map(str, arguments)]))


def main(data: Path, folder: Path) -> None:
    print_machine("onnxruntime-gpu", "av", "ray")
    model, images = folder / "model.onnx", sorted((data / "coco/calib").iterdir())
    run_timed([*DETBAKE, "export", data / "weights/yolo11n.pt", "-o", model, "--target", "cpu"])
    short = write_video(folder / "short.mp4", images)
    decoding, inference = on_one_core(_DECODING, short), on_one_core(_INFERENCE, short, model)
    print_header("yolo11n, `--target cpu`, 1080p", "Frames a second", "Peak memory", "Of the slower half")
    print_row("Decoding alone, one core", f"{decoding:.0f}", "", "")
    print_row("Inference alone, one core", f"{inference:.0f}", "", "")
    for title, video, count, options in (
        ("To JSON Lines", short, FRAMES, ()),
        ("The same, ten times as long", repeated(short, 10, folder / "long.mp4"), 10 * FRAMES, ()),
        ("With `--save`", short, FRAMES, ("--save", folder / "out")),
    ):
        seconds, memory = run_timed([*DETBAKE, "predict", model, video, "--jsonl", folder / "a.jsonl", *options])
        print_row(
            title, f"{count / seconds:.0f}", f"{memory:.2f} GB", f"{count / seconds / min(decoding, inference):.0%}"
        )

    print()
    print_header("`predict --ray`, 640 px JPEGs", "Time")
    for times in (2, 20):
        (many := folder / f"images{times}").mkdir()
        for number, image in enumerate(images * times):
            (many / f"{number}.jpg").symlink_to(image)
        seconds, _ = run_timed([*DETBAKE, "predict", model, many, "--ray", "--parquet", folder / f"found{times}"])
        print_row(f"{times * len(images)} images", f"{seconds:.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(argument_parser(__doc__).parse_args().data, Path(scratch))
