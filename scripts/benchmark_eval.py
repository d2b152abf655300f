"""How much longer `eval` takes than inference alone, and how it grows with the images. Whole processes are timed."""

import json
import statistics
import tempfile
from pathlib import Path

from measuring import DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed
from PIL import Image

from detbake.demo import CHECKPOINTS
from detbake.images.scenes import make_scene

_INFERENCE = """
import sys
from detbake import Detector
from pathlib import Path
for _ in Detector(sys.argv[1], conf=0.001).stream(sorted(Path(sys.argv[2]).iterdir())):
    pass
"""


def repeated(labels: Path, times: int, output: Path) -> Path:
    contents = json.loads(labels.read_text())
    images = [image | {"id": f"{image['id']}-{n}"} for n in range(times) for image in contents["images"]]
    objects = [item | {"image_id": f"{item['image_id']}-{n}"} for n in range(times) for item in contents["annotations"]]
    output.write_text(json.dumps(contents | {"images": images, "annotations": objects}))
    return output


def small_images(folder: Path, count: int) -> Path:
    """A YOLO data set that repeats 100 generated scenes."""
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(count):
        image, labels = folder / f"images/{number}.jpg", folder / f"labels/{number}.txt"
        if number >= 100:
            for file in (image, labels):
                file.hardlink_to(file.with_stem(str(number % 100)))
            continue
        scene = make_scene((128, 128), number)
        Image.fromarray(scene.pixels).save(image)
        rows = zip(scene.class_ids.tolist(), (scene.boxes / 128).tolist(), strict=True)
        labels.write_text("".join(f"{c} {(x + r) / 2} {(y + b) / 2} {r - x} {b - y}\n" for c, (x, y, r, b) in rows))
    (folder / "data.yaml").write_text("val: images\nnames: [circle, square, triangle]\n")
    return folder / "data.yaml"


def measure_memory() -> None:
    """Suppression is all but off, so that the demo model fills its 300 rows as a real one does at threshold 0.001."""
    with tempfile.TemporaryDirectory() as scratch:
        model, results = Path(scratch, "model.onnx"), Path(scratch, "results.json")
        options = ["--size", 128, "--iou", 0.95, "--multi-label"]
        run_timed([*DETBAKE, "export", CHECKPOINTS["retinanet"], "-o", model, *options])
        labels = small_images(Path(scratch), 10_000)
        seconds, memory = run_timed([*DETBAKE, "eval", model, "--data", labels, "--results", results])
        detections = results.read_bytes().count(b"score")
    print_header("The demo RetinaNet at 128 px", "Detections", "Time", "Peak memory", "Target")
    verdict = f"0.6 GB, {'met' if memory <= 0.6 else 'missed'}"
    print_row("`eval --results`, 10,000 images", f"{detections:,}", f"{seconds:.0f} s", f"{memory:.2f} GB", verdict)


def measure_time(data: Path, turns: int) -> None:
    labels, images = data / "coco/val.json", data / "coco/val"
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model.onnx")
        run_timed([*DETBAKE, "export", data / "weights/yolo11n.pt", "-o", model])
        evaluate = [*DETBAKE, "eval", model, "--images", images, "--data"]
        commands = ([DETBAKE[0], "-c", _INFERENCE, model, images], [*evaluate, labels])
        runs = [[run_timed(command) for command in commands] for _ in range(turns)]
        alone, once = (
            [statistics.median(column) for column in zip(*side, strict=True)] for side in zip(*runs, strict=True)
        )
        tenfold = run_timed([*evaluate, repeated(labels, 10, Path(scratch, "tenfold.json"))])
    print_header("yolo11n at threshold 0.001", "Time", "Peak memory", "Ratio", "Target")
    for title, (seconds, memory), base, most in (
        ("Inference alone", alone, None, None),
        ("`eval`", once, alone[0], 1.15),
        ("`eval`, ten times the images", tenfold, once[0], 11),
    ):
        verdict = (
            (f"{seconds / base:.2f}", f"{most}, {'met' if seconds / base <= most else 'missed'}") if base else ("", "")
        )
        print_row(title, f"{seconds:.2f} s", f"{memory:.2f} GB", *verdict)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--only", choices=("time", "memory"))
    arguments = parser.parse_args()
    print_machine("onnxruntime-gpu")
    if arguments.only != "memory":
        measure_time(arguments.data, arguments.turns)
        print()
    if arguments.only != "time":
        measure_memory()
