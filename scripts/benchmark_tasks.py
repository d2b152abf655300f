"""Masks, keypoints and rotated boxes beside Ultralytics' fastest export on this CPU: JPEG files to full results.

detbake runs its `--target cpu` file as a stream at threshold 0.25, and computes every mask's pixels at the image's
resolution. Ultralytics runs with its defaults, which leave masks at the input's resolution. Each pipeline lives in a
process of its own, and they take turns. Run it with `.upstream` on PYTHONPATH, and with openvino installed.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import peers
from benchmark_cpu import _milliseconds, _quieten, _start
from measuring import argument_parser, print_header, print_machine, print_row

import detbake
from detbake.deploy.artifact_files import read_metadata

TASKS = {
    # The weights, Ultralytics' name for the task, the images, how many of them, and the least ratio.
    "masks": ("yolov8n-seg", "segment", "coco/val", 100, 2),
    "keypoints": ("yolo11n-pose", "pose", "coco/val", 100, 2),
    "rotated boxes": ("yolo26n-obb", "obb", "aerial/dota8/images", 32, 2),
}


def ours(artifact: Path) -> peers.Pipeline:
    """detbake's stream, with the pixels of every mask computed."""
    detector = detbake.Detector(artifact, device="cpu")

    def detect(source: Path, conf: float) -> Iterator[peers.Rows]:
        detector.conf = conf
        for found in detector.stream(peers.images_in(source)):
            for index in range(len(found.masks or ())):  # a mask is computed only when it is used
                found.masks.crop(index)
            yield np.column_stack([found.boxes, found.scores, found.class_ids])

    return detect


def _export_ours(weights: Path, folder: Path) -> Path:
    if not (file := folder / "model.onnx").exists():
        detbake.export_onnx(weights, file, target="cpu")
    return file


def _copy_images(source: Path, count: int, folder: Path) -> Path:
    """The first `count` JPEG files, repeated if there are fewer."""
    files = sorted(source.rglob("*.jpg"))
    folder.mkdir(parents=True)
    for number in range(count):
        shutil.copyfile(files[number % len(files)], folder / f"{number:04}.jpg")
    return folder


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quieten)


def _timed(worker: ProcessPoolExecutor, images: Path) -> float:
    time.sleep(0.1)  # until the last one's threads have stopped spinning
    return worker.submit(_milliseconds, "stream", images).result()


def main(data: Path, work: Path, scratch: Path, turns: int, most: int | None) -> None:
    """Export and time both sides of each task, and print a row for it."""
    print_machine("onnxruntime-gpu", "ultralytics", "openvino")
    print_header("Results", "Model", "Images", "detbake, ms", "Ultralytics OpenVINO, ms", "Ratio", "Target")
    for title, (model, task, source, count, least) in TASKS.items():
        images = _copy_images(data / source, most or count, scratch / f"{model}-images")
        with _process() as exporter:
            own_file = exporter.submit(_export_ours, data / f"weights/{model}.pt", work / model).result()
            export = partial(peers.export_ultralytics, format="openvino", dynamic=True)
            peer_file = exporter.submit(export, data, scratch / model, model).result()
        with _process() as own, _process() as peer:
            own.submit(_start, own_file, ours, images).result()
            load = partial(peers.ultralytics, task=task, size=read_metadata(own_file).size[0])
            peer.submit(_start, peer_file, load, peers.images_in(images)[0]).result()
            times = np.array([[_timed(worker, images) for worker in (own, peer)] for _ in range(turns)])
        ratios = times[:, 1] / times[:, 0]
        verdict = f"{least}, {'met' if np.median(ratios) >= least else 'missed'}"
        medians = (f"{value:.1f}" for value in np.median(times, axis=0))
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print_row(title, model, most or count, *medians, ratio, verdict)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--images", type=int, help="how many images each stream has, in place of the usual numbers")
    parser.add_argument("--work", type=Path, help="a folder that keeps detbake's exports between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        main(arguments.data, arguments.work or Path(folder, "ours"), Path(folder), arguments.turns, arguments.images)
