"""detbake beside its peers on this CPU: JPEG files to detections over coco/val, at threshold 0.25.

Each pipeline lives in a process of its own, so that no idle thread pool slows another, and they take turns.
Run it with `.upstream` on PYTHONPATH, and with openvino and nncf installed for Ultralytics' fastest routes.
"""

import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import peers
from measuring import CHECKPOINTS, DETBAKE, argument_parser, coco_map, print_header, print_machine, print_row, run_timed
from PIL import Image

import detbake
from detbake.evaluation.metrics.fidelity import measure_fidelity

TARGETS = [
    # Measure, ours, the peer, the least ratio, and the most mAP that may be lost.
    ("stream", "yolo11n cpu fp32", "Ultralytics OpenVINO", 1.5, 0.4),
    ("stream", "yolo11n cpu int8", "Ultralytics OpenVINO INT8", 2, 0.7),
    ("stream", "yolo11n cpu int8", "Ultralytics OpenVINO dynamic INT8", 2, 0.7),
    ("single calls", "yolo11n cpu int8", "Ultralytics OpenVINO dynamic INT8", 1.3, 0.7),
    ("single calls", "yolo11n cpu fp32", "Ultralytics OpenVINO", None, 0.4),
    ("single calls", "yolo11n cpu int8", "Ultralytics OpenVINO INT8", 1.3, 0.7),
    ("12 MP stream", "yolo11n cpu fp32", "Ultralytics OpenVINO", None, 0.4),
    ("12 MP stream", "yolo11n cpu fp32 fast-decode", "Ultralytics OpenVINO", 3, 0.7),
    ("stream", "yolo11n cpu fp32", "Ultralytics ONNX", 2, 0.4),
    ("stream", "yolov5n cpu fp32", "YOLOv5 ONNX", 2, 0.4),
    ("stream", "yolox_nano cpu fp32", "YOLOX ONNX", 2, 0.4),
    ("single calls", "yolox_nano cpu fp32", "YOLOX ONNX", 1.6, 0.4),
    ("stream", "yolo11n tensorrt fp32", "Ultralytics ONNX", 1.2, 0.4),
]
_ULTRALYTICS = {
    "Ultralytics ONNX": {"format": "onnx"},
    "Ultralytics OpenVINO": {"format": "openvino", "dynamic": True},
    "Ultralytics OpenVINO INT8": {"format": "openvino", "int8": True},
    "Ultralytics OpenVINO dynamic INT8": {"format": "openvino", "int8": True, "dynamic": True},
}
_LARGE_PIXELS, _LARGE_STEP = 12e6, 4
_pipeline: peers.Pipeline


def ours(artifact: Path, fast_decode: bool = False) -> peers.Pipeline:
    opened = partial(detbake.Detector, artifact, device="cpu", fast_decode=fast_decode)
    detectors = {conf: opened(conf=conf) for conf in (0.25, 0.001)}

    def detect(source: Path, conf: float) -> list[peers.Rows]:
        results = detectors[conf].stream(peers.images_in(source)) if source.is_dir() else [detectors[conf](source)]
        return [np.column_stack([found.boxes, found.scores, found.class_ids]) for found in results]

    return detect


def _export(name: str, data: Path, folder: Path) -> tuple[Path, Callable[[Path], peers.Pipeline]]:
    if name in _ULTRALYTICS:
        return peers.export_ultralytics(data, folder, **_ULTRALYTICS[name]), peers.ultralytics
    if name == "YOLOv5 ONNX":
        return peers.export_yolov5(data, folder), peers.yolov5
    if name == "YOLOX ONNX":
        return data / "weights/yolox_nano.onnx", peers.yolox
    model, target, precision, *options = name.split()
    if not (file := folder / "model.onnx").exists():
        calib = data / "coco/calib" if precision == "int8" else None
        detbake.export_onnx(
            data / "weights" / CHECKPOINTS[model], file, target=target, precision=precision, calib=calib
        )
    return file, partial(ours, fast_decode="fast-decode" in options)


def _write_images(data: Path, work: Path) -> dict[str, Path]:
    """The folder that each measure is timed on. The large images are enlarged, with noise like a sensor's."""
    images, random = peers.images_in(data / "coco/val"), np.random.default_rng(0)
    for folder in (small := work / "small", large := work / "large"):
        folder.mkdir(parents=True, exist_ok=True)
    for image in images[::2]:
        shutil.copyfile(image, small / image.name)
    for image in (image for image in images[::_LARGE_STEP] if not (large / image.name).exists()):
        pixels = cv2.imread(str(image))
        gain = (_LARGE_PIXELS / pixels[..., 0].size) ** 0.5
        pixels = cv2.resize(pixels, None, fx=gain, fy=gain, interpolation=cv2.INTER_CUBIC)
        noisy = cv2.add(pixels, random.integers(-5, 6, pixels.shape, np.int8), dtype=cv2.CV_8U)
        cv2.imwrite(str(large / image.name), noisy, [cv2.IMWRITE_JPEG_QUALITY, 92])
    return {"stream": small, "single calls": small, "12 MP stream": large}


def _start(artifact: Path, load: Callable[[Path], peers.Pipeline], image: Path) -> None:
    global _pipeline
    _pipeline = load(artifact)
    list(_pipeline(image, 0.25))


def _milliseconds(measure: str, folder: Path) -> float:
    """For one image: the mean of a stream, or the median of single calls."""

    def timed(source: Path) -> float:
        start = time.perf_counter()
        list(_pipeline(source, 0.25))
        return 1000 * (time.perf_counter() - start)

    images = peers.images_in(folder)
    return timed(folder) / len(images) if "stream" in measure else statistics.median(map(timed, images[::2]))


def _detections(folder: Path, data: Path) -> list[detbake.Detections]:
    """In the pixels of coco/val's images, of which those in `folder` may be enlargements."""
    found = []
    for image, rows in zip(peers.images_in(folder), _pipeline(folder, 0.001), strict=True):
        gains = np.divide(Image.open(data / "coco/val" / image.name).size, Image.open(image).size)
        columns = rows[:, :4] * np.tile(gains, 2), rows[:, 4], rows[:, 5].astype(int), [""] * len(rows)
        found.append(detbake.Detections(*columns, 0, 0, str(image)))
    return found


def _whole_processes(files: dict[str, Path], image: Path, turns: int) -> None:
    yolo = [sys.executable, "-c", "from ultralytics.cfg import entrypoint; entrypoint()"]
    commands = {
        "`yolo predict`, ONNX": [
            *yolo,
            "predict",
            f"model={files['Ultralytics ONNX']}",
            f"source={image}",
            "save=False",
        ],
        "`detbake predict`": [*DETBAKE, "predict", files["yolo11n cpu fp32"], image],
    }
    runs = np.median([[run_timed(command) for command in commands.values()] for _ in range(turns)], axis=0)
    print()
    print_header("One image, whole process", "Time", "Peak memory")
    for title, (seconds, memory) in zip(commands, runs, strict=True):
        print_row(title, f"{seconds:.2f} s", f"{memory:.2f} GB")
    shares = zip(runs[1] / runs[0], (1 / 3, 1 / 2), strict=True)
    print_row(
        "Share", *(f"{share:.2f}; {most:.2f} is {'met' if share <= most else 'missed'}" for share, most in shares)
    )


def main(data: Path, work: Path, turns: int) -> None:
    print_machine("onnxruntime-gpu", "ultralytics", "openvino")
    process, val = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn")), data / "coco/val"
    folders = _write_images(data, work)
    image, files, workers = peers.images_in(val)[0], {}, {}
    for name in dict.fromkeys(name for target in TARGETS for name in target[1:3]):
        with process(initializer=_quieten) as exporter:
            files[name], load = exporter.submit(_export, name, data, work / name.replace(" ", "-")).result()
        workers[name] = process(initializer=_quieten)
        workers[name].submit(_start, files[name], load, image).result()

    def timed(measure: str, name: str) -> float:
        time.sleep(0.1)  # until the last one's threads have stopped spinning
        return workers[name].submit(_milliseconds, measure, folders[measure]).result()

    # A shared machine's speed drifts, so the two sides of a ratio run one right after the other.
    runs = np.array(
        [[[timed(measure, name) for name in names] for measure, *names, _, _ in TARGETS] for _ in range(turns)]
    )
    scored = {(name, "MP" in measure) for measure, *names, _, _ in TARGETS for name in names}
    found = {
        (name, is_large): workers[name].submit(_detections, folders["12 MP stream"] if is_large else val, data).result()
        for name, is_large in scored
    }
    accuracy = {key: coco_map(detections, data) for key, detections in found.items()}
    for worker in workers.values():
        worker.shutdown()

    print_header("Measure", "detbake", "ms", "mAP", "Peer", "ms", "mAP", "Ratio", "Target")
    for (measure, own, peer, least, most_lost), times in zip(TARGETS, runs.swapaxes(0, 1), strict=True):
        (own_ms, peer_ms), ratios = np.median(times, axis=0), times[:, 1] / times[:, 0]
        own_map, peer_map = (accuracy[name, "MP" in measure] for name in (own, peer))
        is_fast, is_accurate = np.median(ratios) >= (least or 0), own_map >= peer_map - most_lost
        verdict = "missed" if not is_fast else "met" if is_accurate else f"met, but loses over {most_lost} mAP"
        sides = (own, f"{own_ms:.1f}", f"{own_map:.2f}", peer, f"{peer_ms:.1f}", f"{peer_map:.2f}")
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print_row(measure, *sides, ratio, f"{least}, {verdict}" if least else "")
    change = measure_fidelity(found["yolo11n cpu fp32", True], found["yolo11n cpu fp32 fast-decode", True], 0.25)
    print(f"\n--fast-decode against a full decode: {change.describe('large images')}")
    _whole_processes(files, image, turns)


def _quieten() -> None:
    sys.stdout = sys.stderr


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--work", type=Path, help="a folder that keeps the exports and images between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.data, arguments.work or Path(scratch), arguments.turns)
