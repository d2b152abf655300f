"""detbake beside its peers on this CPU: JPEG files to detections over coco/val, at threshold 0.25.

Each pipeline lives in a process of its own, so that no idle thread pool slows another, and they take turns.
Run it with `.upstream` on PYTHONPATH, and with openvino and nncf installed for Ultralytics' INT8 route.
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import peers
from measuring import CHECKPOINTS, DETBAKE, argument_parser, coco_map, print_header, print_machine, print_row, run_timed

import detbake

TARGETS = [
    # Measure, ours, the peer, the least ratio, and the most mAP that may be lost.
    ("throughput", "yolo11n cpu fp32", "Ultralytics ONNX", 2, 0.4),
    ("throughput", "yolo11n cpu fp32", "Ultralytics dynamic ONNX", 1.5, 0.4),
    ("throughput", "yolov5n cpu fp32", "YOLOv5 ONNX", 2, 0.4),
    ("throughput", "yolox_nano cpu fp32", "YOLOX ONNX", 2, 0.4),
    ("throughput", "yolo11n cpu int8", "Ultralytics ONNX", 3.5, 0.7),
    ("throughput", "yolo11n cpu int8", "Ultralytics OpenVINO INT8", 1.5, 0.7),
    ("throughput", "yolov5n cpu int8", "YOLOv5 ONNX", None, 0.7),
    ("throughput", "yolox_nano cpu int8", "YOLOX ONNX", None, 0.7),
    ("latency", "yolo11n cpu fp32", "Ultralytics ONNX", 1.6, 0.4),
    ("latency", "yolov5n cpu fp32", "YOLOv5 ONNX", 1.6, 0.4),
    ("latency", "yolox_nano cpu fp32", "YOLOX ONNX", 1.6, 0.4),
    ("latency", "yolo11n cpu int8", "Ultralytics OpenVINO INT8", None, 0.7),
    ("throughput", "yolo11n tensorrt fp32", "Ultralytics nms=True", 1.2, 0.4),
    ("latency", "yolo11n tensorrt fp32", "Ultralytics nms=True", 1.2, 0.4),
]
_ULTRALYTICS = {
    "Ultralytics ONNX": {"format": "onnx"},
    "Ultralytics dynamic ONNX": {"format": "onnx", "dynamic": True},
    "Ultralytics nms=True": {"format": "onnx", "nms": True},
    "Ultralytics OpenVINO INT8": {"format": "openvino", "int8": True},
}
_pipeline: peers.Pipeline


def ours(artifact: Path) -> peers.Pipeline:
    detectors = {conf: detbake.Detector(artifact, conf=conf, device="cpu") for conf in (0.25, 0.001)}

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
    model, target, precision = name.split()
    if not (file := folder / "model.onnx").exists():
        calib = data / "coco/calib" if precision == "int8" else None
        detbake.export_onnx(
            data / "weights" / CHECKPOINTS[model], file, target=target, precision=precision, calib=calib
        )
    return file, ours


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
    return timed(folder) / len(images) if measure == "throughput" else statistics.median(map(timed, images[::3]))


def _map(data: Path) -> float:
    images = peers.images_in(data / "coco/val")
    found = [
        detbake.Detections(rows[:, :4], rows[:, 4], rows[:, 5].astype(int), [], 0, 0, str(image))
        for image, rows in zip(images, _pipeline(data / "coco/val", 0.001), strict=True)
    ]
    return coco_map(found, data)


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
    image, files, workers = peers.images_in(val)[0], {}, {}
    for name in dict.fromkeys(name for target in TARGETS for name in target[1:3]):
        with process(initializer=_quieten) as exporter:
            files[name], load = exporter.submit(_export, name, data, work / name.replace(" ", "-")).result()
        workers[name] = process(initializer=_quieten)
        workers[name].submit(_start, files[name], load, image).result()

    def timed(measure: str, name: str) -> float:
        time.sleep(0.1)  # until the last one's threads have stopped spinning
        return workers[name].submit(_milliseconds, measure, val).result()

    # A shared machine's speed drifts, so the two sides of a ratio run one right after the other.
    runs = np.array(
        [[[timed(measure, name) for name in names] for measure, *names, _, _ in TARGETS] for _ in range(turns)]
    )
    # The threshold of an nms=True export is built in; its network is the default export's.
    accuracy = {name: workers[name.replace("nms=True", "ONNX")].submit(_map, data).result() for name in workers}
    for worker in workers.values():
        worker.shutdown()

    print_header("Measure", "detbake", "ms", "mAP", "Peer", "ms", "mAP", "Ratio", "Target")
    for (measure, own, peer, least, most_lost), times in zip(TARGETS, runs.swapaxes(0, 1), strict=True):
        (own_ms, peer_ms), ratios = np.median(times, axis=0), times[:, 1] / times[:, 0]
        is_fast, is_accurate = np.median(ratios) >= (least or 0), accuracy[own] >= accuracy[peer] - most_lost
        verdict = "missed" if not is_fast else "met" if is_accurate else f"met, but loses over {most_lost} mAP"
        sides = (own, f"{own_ms:.1f}", f"{accuracy[own]:.2f}", peer, f"{peer_ms:.1f}", f"{accuracy[peer]:.2f}")
        ratio = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
        print_row(measure, *sides, ratio, f"{least}, {verdict}" if least else "")
    models = [onnx.load(files[name]) for name in ("yolo11n tensorrt fp32", "Ultralytics nms=True")]
    own_nodes, peer_nodes = (len(model.graph.node) for model in models)
    inside = sum(node.op_type != "Constant" for node in models[0].functions[0].node)
    print(f"\nNodes: {own_nodes} against {peer_nodes}. One of ours is NMS, whose function holds {inside} operators")
    _whole_processes(files, image, turns)


def _quieten() -> None:
    sys.stdout = sys.stderr


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--work", type=Path, help="a folder that keeps detbake's exports between runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.data, arguments.work or Path(scratch), arguments.turns)
