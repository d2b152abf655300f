"""How long the commands take as whole processes, beside their targets. Prints the table in docs/benchmarks.md."""

import statistics
import tempfile
from pathlib import Path

from measuring import CHECKPOINTS, DETBAKE, argument_parser, print_header, print_machine, print_row, run_timed

TARGET_SECONDS = {"--help": 0.3, "export yolo11n": 15}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()
    data = arguments.data
    print_machine("onnx", "onnxslim")
    print_header("Command", "Median", "Peak memory", "Target")
    with tempfile.TemporaryDirectory() as scratch:
        commands = {"--help": ["--help"]}
        for name, file in CHECKPOINTS.items():
            commands[f"export {name}"] = ["export", data / "weights" / file, "-o", Path(scratch, f"{name}.onnx")]
        yolo11n = Path(scratch, "yolo11n.onnx")
        commands["build yolo11n"] = ["build", yolo11n, "-o", Path(scratch, "yolo11n.engine")]
        commands["predict yolo11n, 1 image"] = ["predict", yolo11n, min((data / "coco/val").iterdir())]
        commands["predict yolo11n, 206 images"] = ["predict", yolo11n, data / "coco/val"]
        for title, words in commands.items():
            seconds, gigabytes = zip(*(run_timed([*DETBAKE, *words]) for _ in range(arguments.runs)), strict=True)
            median, target = statistics.median(seconds), TARGET_SECONDS.get(title)
            verdict = "" if target is None else f"{target} s, {'met' if median <= target else 'MISSED'}"
            print_row(f"`{title}`", f"{median:.2f} s", f"{max(gigabytes):.2f} GB", verdict)


if __name__ == "__main__":
    main()
