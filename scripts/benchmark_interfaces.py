"""The same work through Python, the command line and Triton, on small and large inputs; and the other commands.

The model is yolov5n in FP32. Triton is the server that `make test` installs, on loopback. Linux only.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from measuring import DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed
from PIL import Image

from detbake import Detector, detect_video, export_onnx, package_triton, split_pages

MODELS = {
    "default": {},
    "cpu": {"target": "cpu"},
    "default-batch32": {"batch": 32},
    "cpu-batch32": {"target": "cpu", "batch": 32},
    "static": {"nms": "static"},
    "crowds": {"target": "cpu", "max_det": 10_000, "conf": 0.001, "multi_label": True},
    "static-crowds": {"nms": "static", "max_det": 1000, "conf": 0.001, "multi_label": True},
}
CASES = [
    ("One image", "cpu", "one.jpg"),
    *((f"64 images, {name}", name, "many") for name in ("cpu", "cpu-batch32", "default", "default-batch32", "static")),
    ("8 images, 10,000 detections", "crowds", "few"),
    ("8 images, static, 1,000 detections", "static-crowds", "few"),
    ("A 24-megapixel JPEG", "cpu", "large.jpg"),
    ("A 24-megapixel 16-bit TIFF", "cpu", "deep.tif"),
    ("A TIFF of 64 pages", "cpu", "pages.tif"),
    ("100 frames of video", "cpu", "video.avi"),
]
FRAMES = 100
MOST_SECONDS = {"`--help`": 0.3, "`export`": 15}


def write_inputs(data: Path, folder: Path) -> None:
    images = sorted((data / "coco/calib").iterdir())[:64]
    for name, files in (("many", images), ("few", images[:8])):
        (folder / name).mkdir()
        for file in files:
            shutil.copyfile(file, folder / name / file.name)
    shutil.copyfile(images[0], folder / "one.jpg")
    shutil.copyfile(data / "video/PETS09-S2L1.avi", folder / "video.avi")
    large = cv2.resize(cv2.imread(str(images[0])), (6000, 4000))
    cv2.imwrite(str(folder / "large.jpg"), large)
    cv2.imwrite(str(folder / "deep.tif"), large.astype(np.uint16) * 257)
    Image.open(images[0]).save(folder / "pages.tif", save_all=True, append_images=list(map(Image.open, images[1:])))


@contextmanager
def serving(repository: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = [f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / ".upstream/triton")}
    with (log := repository.with_suffix(".log")).open("w") as file:
        server = subprocess.Popen(
            [sys.executable, repository / "serve.py", *options], env=environment, stdout=file, stderr=file
        )
    with server:
        try:
            while "Started GRPCInferenceService" not in log.read_text():
                if server.poll() is not None:
                    raise SystemExit(log.read_text()[-2000:])
                time.sleep(0.2)
            yield f"grpc://127.0.0.1:{port}"
        finally:
            server.terminate()


def seconds_in_python(artifact: Path | str, source: Path) -> float:
    """With the detector open and warm."""
    with Detector(artifact) as detector:
        detector(source.with_name("one.jpg"))
        start = time.perf_counter()
        if source.suffix == ".avi":
            list(detect_video(detector, source, max_frames=FRAMES))
        else:
            list(detector.stream(sorted(source.iterdir()) if source.is_dir() else split_pages(source)))
        return time.perf_counter() - start


def command(*arguments: object) -> str:
    return "{:.2f} s, {:.2f} GB".format(*run_timed([*DETBAKE, *arguments]))


def main(data: Path, folder: Path) -> None:
    print_machine("onnxruntime-gpu")
    checkpoint, found = data / "weights/yolov5n.pt", folder / "found.jsonl"
    write_inputs(data, folder)
    for name, options in MODELS.items():
        export_onnx(checkpoint, folder / f"{name}.onnx", **options)
        package_triton(folder / f"{name}.onnx", folder / "models", backend="python")
    print_header("Work", "Python", "Triton", "`predict`, whole process")
    with serving(folder / "models") as address:
        for title, name, source in CASES:
            file, source = folder / f"{name}.onnx", folder / source
            times = (f"{seconds_in_python(each, source):.2f} s" for each in (file, f"{address}/{name}"))
            print_row(title, *times, command("predict", file, source, "--max-frames", FRAMES, "--jsonl", found))

    print()
    print_header("Command", "Whole process", "Target")
    file, many = folder / "default.onnx", folder / "many"
    commands = {
        "`--help`": ["--help"],
        "`export`": ["export", checkpoint, "-o", file],
        "`export` of an ONNX file": ["export", data / "third-party/yolov5n-fp16.onnx", "-o", folder / "imported.onnx"],
        "`build`, on TensorRT-RTX": ["build", file, "-o", folder / "a.engine"],
        "`package --triton`": ["package", file, "--triton", folder / "models", "--backend", "python"],
        "`predict --save`, 64 images": ["predict", file, many, "--save", folder / "out", "--jsonl", found],
        "The same over its own output": ["predict", file, many, "--save", folder / "out", "--jsonl", found],
        "`validate`, 64 images": ["validate", checkpoint, file, "--images", many],
        "`validate --expected`": ["validate", checkpoint, file, "--images", many, "--expected", found],
        "`eval`, 206 images": ["eval", file, "--data", data / "coco/val.json"],
    }
    for title, arguments in commands.items():
        print_row(title, command(*arguments), f"{MOST_SECONDS[title]} s" if title in MOST_SECONDS else "")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(argument_parser(__doc__).parse_args().data, Path(scratch))
