"""What the static form of NMS adds to TensorRT-RTX's plan in FP16. These are counts, not times."""

import tempfile
from pathlib import Path

from measuring import CHECKPOINTS, argument_parser, print_header, print_machine, print_row
from rtx_plan import plan_kernels

from detbake import export_onnx

MOST_ADDED = {"yolo11n": (28, 80)}
"""Kernels and megabytes."""


def cost(checkpoint: Path, **options: object) -> tuple[int, float]:
    with tempfile.TemporaryDirectory() as folder:
        export_onnx(checkpoint, file := Path(folder, "model.onnx"), precision="fp16", **options)
        kernels = plan_kernels(file.read_bytes())
    return len(kernels), sum(kernel.megabytes for kernel in kernels)


def main() -> None:
    data = argument_parser(__doc__).parse_args().data
    print_machine("tensorrt-rtx-cu13")
    print_header("Model", "Threshold", "Without NMS", "With 3,840 candidates", "Added", "Target")
    for name in ("yolo11n", "yolov5n"):
        checkpoint = data / "weights" / CHECKPOINTS[name]
        bare = cost(checkpoint, nms="none")
        for conf in (0.25, 0.001):
            whole = cost(checkpoint, nms="static", conf=conf)
            added, most = (whole[0] - bare[0], whole[1] - bare[1]), MOST_ADDED.get(name)
            verdict = f"{most}, {'met' if added[0] <= most[0] and added[1] <= most[1] else 'missed'}" if most else ""
            print_row(name, conf, *(f"{kernels} kernels, {mb:.0f} MB" for kernels, mb in (bare, whole, added)), verdict)


if __name__ == "__main__":
    main()
