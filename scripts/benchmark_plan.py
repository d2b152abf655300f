"""The kernels of TensorRT-RTX's plans and their traffic, beside the peers' exports. These are counts, not times.

A peer's export has no NMS, and is converted to FP16 as Ultralytics does it. Run this with the repository's root and
`.upstream` on PYTHONPATH.
"""

import tempfile
from pathlib import Path

import onnx
import peers
from benchmark_rewrites import FOR_TENSORRT, without
from measuring import argument_parser, print_header, print_machine, print_row
from onnxruntime.transformers.float16 import convert_float_to_float16
from rtx_plan import plan_kernels

from detbake import export_onnx

MODELS = ("yolo11n.pt", "yolov5n.pt", "yolox_nano.pth", "yolov8n-seg.pt", "deimv2-atto.onnx")
MOST = {"yolo11n.pt": (127, 190)}
"""Kernels and megabytes, with NMS."""


def cost(model: bytes) -> tuple[int, float]:
    kernels = plan_kernels(model)
    return len(kernels), sum(kernel.megabytes for kernel in kernels)


def own_cost(checkpoint: Path, folder: Path, **options: object) -> tuple[int, float]:
    export_onnx(checkpoint, folder / "own.onnx", precision="fp16", **options)
    return cost((folder / "own.onnx").read_bytes())


def peer_cost(checkpoint: Path, data: Path, folder: Path) -> tuple[int, float]:
    if checkpoint.stem == "yolov5n":
        file = peers.export_yolov5(data, folder / checkpoint.stem)
    elif not (file := checkpoint.with_suffix(".onnx")).exists():
        file = peers.export_ultralytics(data, folder / checkpoint.stem, checkpoint.stem, format="onnx")
    model = onnx.load(file)
    for value in model.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value = 1
    return cost(convert_float_to_float16(model, keep_io_types=True).SerializeToString())


def in_words(counts: tuple[int, float]) -> str:
    return "{} kernels, {:.0f} MB".format(*counts)


def main(data: Path, folder: Path) -> None:
    print_machine("tensorrt-rtx-cu13", "ultralytics")
    print_header("Model, FP16", "Its own export", "detbake, without NMS", "detbake, with NMS", "Target")
    for name in MODELS:
        checkpoint = data / "weights" / name
        bare, whole = (own_cost(checkpoint, folder, nms=form) for form in ("none", "static"))
        most = MOST.get(name)
        verdict = f"{most}, {'met' if whole[0] <= most[0] and whole[1] <= most[1] else 'missed'}" if most else ""
        print_row(checkpoint.stem, *map(in_words, (peer_cost(checkpoint, data, folder), bare, whole)), verdict)
    print()
    print_header("FP16 with NMS, without", "yolo11n", "yolov5n")
    for title, name in FOR_TENSORRT.items():
        with without(name, "tensorrt"):
            print_row(title, *(in_words(own_cost(data / "weights" / m, folder, nms="static")) for m in MODELS[:2]))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(argument_parser(__doc__).parse_args().data, Path(scratch))
