"""How much longer `eval` takes than inference alone, and how it grows with the photos. Whole processes are timed."""

import json
import statistics
import tempfile
from pathlib import Path

from measuring import DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed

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


def main(data: Path, turns: int) -> None:
    print_machine("onnxruntime-gpu", "faster-coco-eval")
    labels, photos = data / "coco/val.json", data / "coco/val"
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model.onnx")
        run_timed([*DETBAKE, "export", data / "weights/yolo11n.pt", "-o", model])
        evaluate = [*DETBAKE, "eval", model, "--images", photos, "--data"]
        commands = ([DETBAKE[0], "-c", _INFERENCE, model, photos], [*evaluate, labels])
        runs = [[run_timed(command) for command in commands] for _ in range(turns)]
        alone, once = (
            [statistics.median(column) for column in zip(*side, strict=True)] for side in zip(*runs, strict=True)
        )
        tenfold = run_timed([*evaluate, repeated(labels, 10, Path(scratch, "tenfold.json"))])
    print_header("yolo11n at threshold 0.001", "Time", "Peak memory", "Ratio", "Target")
    for title, (seconds, memory), base, most in (
        ("Inference alone", alone, None, None),
        ("`eval`", once, alone[0], 1.15),
        ("`eval`, ten times the photos", tenfold, once[0], 11),
    ):
        verdict = (
            (f"{seconds / base:.2f}", f"{most}, {'met' if seconds / base <= most else 'missed'}") if base else ("", "")
        )
        print_row(title, f"{seconds:.2f} s", f"{memory:.2f} GB", *verdict)


if __name__ == "__main__":
    parser = argument_parser(__doc__)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    main(arguments.data, arguments.turns)
