"""Every family at its real size, for both targets in FP32 on onnxruntime.

Families without trained weights get seeded ones, whose crowds of detections are the CPU target's worst case.
Run it with the repository's root and `.upstream` on PYTHONPATH.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import peers  # noqa: F401 - keeps the training libraries offline
from measuring import DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed

from detbake import Detector
from tests.support import recorded, seeded

TARGETS = ("tensorrt", "cpu")
SEEDED = {
    "yolo11x": partial(seeded.ultralytics, "yolo11x.yaml", 80),
    "yolo26n": partial(seeded.ultralytics, "yolo26n.yaml", 80, nms_free=True),
    "yolo11n, 1 class": partial(seeded.ultralytics, "yolo11n.yaml", 1),
    "yolo11n, 1,000 classes": partial(seeded.ultralytics, "yolo11n.yaml", 1000),
    **{name: seeded.MODELS[name][1] for name in ("x-medium", "retinanet", "ssd", "ssdlite")},
}
RECORDED = {
    "yolov1": 448,
    "yolov4": 608,
    "ppyoloe-plus-m": 640,
    "ppyolov2": 640,
    "fcos-original": "800x1344",
    "centernet-dla34": 512,
}


def _call_ms(detector: Detector, image: Path) -> float:
    times = []
    while len(times) < 3 or (sum(times) < 1 and len(times) < 30):
        start = time.perf_counter()
        detector(image)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def _checkpoint(name: str, data: Path, folder: Path) -> list[object]:
    """The export's arguments."""
    if name in SEEDED:
        seeded.MODELS[name] = ("", SEEDED[name])
        return [seeded.make(name, folder / "model.pt").path, *["--size", 640] * name.startswith("yolo")]
    case = replace(recorded.CASES[name], narrowing=1)
    path, _ = recorded.write_checkpoint(case, recorded.read_record(name)["shapes"], folder, data)
    return [path, "--size", RECORDED[name], *(f"--{key}={value}" for key, value in case.options.items())]


def families(data: Path, folder: Path, names: list[str]) -> None:
    image = min((data / "coco/calib").iterdir())
    print_header("Model", "Checkpoint", *(f"{title}, {t}" for title in ("Export", "One call") for t in TARGETS))
    for name in names:
        arguments = _checkpoint(name, data, folder)
        costs = [
            run_timed([*DETBAKE, "export", *arguments, "-o", folder / f"{t}.onnx", "--target", t]) for t in TARGETS
        ]
        calls = [f"{_call_ms(Detector(folder / f'{t}.onnx'), image):.0f} ms" for t in TARGETS]
        exports = (f"{seconds:.0f} s, {memory:.1f} GB" for seconds, memory in costs)
        print_row(name, f"{arguments[0].stat().st_size / 1e6:.0f} MB", *exports, *calls)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", help="time only these families")
    arguments = parser.parse_args()
    print_machine("onnxruntime-gpu")
    with tempfile.TemporaryDirectory() as scratch:
        families(arguments.data, Path(scratch), arguments.models or [*SEEDED, *RECORDED])
