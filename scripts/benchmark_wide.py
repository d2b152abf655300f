"""Every family at its real size, and inputs that nothing was tuned to, for both targets in FP32 on onnxruntime.

Families without trained weights get seeded ones, whose crowds of detections are the CPU target's worst case.
Run it with the repository's root and `.upstream` on PYTHONPATH.
"""

import statistics
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import peers  # noqa: F401 - keeps the training libraries offline
from measuring import DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed
from PIL import Image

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


def inputs(data: Path, folder: Path) -> None:
    photos = sorted((data / "coco/calib").iterdir())
    tiles = np.stack([np.asarray(Image.open(photo).convert("RGB").resize((213, 160))) for photo in photos[:9]])
    pictures = {
        "An image": Image.open(photos[0]),
        "64 px": Image.open(photos[0]).resize((64, 48)),
        "24 megapixels": Image.open(photos[0]).resize((6000, 4000)),
        "Blank": Image.new("RGB", (640, 480), "grey"),
        "Nine images in one": Image.fromarray(np.vstack([np.hstack(row) for row in np.split(tiles, 3)])),
    }
    files = {target: folder / f"{target}.onnx" for target in TARGETS}

    def export(*options: object) -> None:
        for target, file in files.items():
            run_timed([*DETBAKE, "export", data / "weights/yolo11n.pt", "-o", file, "--target", target, *options])

    export()
    print_header("yolo11n, one call", *(f"{t} at {conf}" for conf in (0.25, 0.001) for t in TARGETS), "`predict`, cpu")
    for title, picture in pictures.items():
        picture.save(path := folder / "picture.jpg", quality=90)
        calls = [f"{_call_ms(Detector(files[t], conf=conf), path):.1f} ms" for conf in (0.25, 0.001) for t in TARGETS]
        seconds, memory = run_timed([*DETBAKE, "predict", files["cpu"], path])
        print_row(title, *calls, f"{seconds:.2f} s, {memory:.2f} GB")
    print()
    print_header("yolo11n, `predict` on 128 images", *TARGETS)
    for options in ("--batch 1", "--batch 32", "--size 1280", "--conf 0.001 --multi-label"):
        export(*options.split())
        costs = [run_timed([*DETBAKE, "predict", file, data / "coco/calib"]) for file in files.values()]
        print_row(f"`{options}`", *(f"{seconds:.1f} s, {memory:.2f} GB" for seconds, memory in costs))


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("models", nargs="*", help="time only these families")
    arguments = parser.parse_args()
    print_machine("onnxruntime-gpu")
    with tempfile.TemporaryDirectory() as scratch:
        if not arguments.models:
            inputs(arguments.data, Path(scratch))
            print()
        families(arguments.data, Path(scratch), arguments.models or [*SEEDED, *RECORDED])
