"""FP16 and INT8 accuracy, time and memory, beside NVIDIA's Model Optimizer. Prints the table in docs/precision.md.

Model Optimizer pins its own onnx and onnxruntime, so it gets an environment of its own:

    python -m venv modelopt && modelopt/bin/pip install "nvidia-modelopt[onnx]"
    python scripts/benchmark_precision.py --data DIR --modelopt modelopt/bin/python

It is given the same graph and the same images, with decode excluded, and is scored by the same code.
"""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from measuring import (
    CHECKPOINTS,
    DETBAKE,
    argument_parser,
    coco_map,
    detect_val,
    print_header,
    print_machine,
    print_row,
    run_timed,
)

from detbake import export_onnx
from detbake.core.metadata import METADATA_KEY
from detbake.evaluation.metrics.fidelity import FLOOR, USUAL_THRESHOLD, measure_fidelity
from detbake.export.precision.calibration_images import CalibrationImages
from detbake.graph.artifact import read_artifact

Candidate = tuple[str, Path, tuple[float, float]]
"""A method, its file, and its seconds and GB."""

MODELOPT = """
import sys, numpy
from modelopt.onnx.quantization import quantize
source, images, method, output = sys.argv[1:]
quantize(source, calibration_data=numpy.load(images), calibration_method=method, calibration_eps=["cpu"],
         nodes_to_exclude=["decode/.*"], high_precision_dtype="fp32", output_path=output)
"""


def ours(checkpoint: Path, calib: Path, folder: Path) -> Iterator[Candidate]:
    int8 = ["--precision", "int8", "--calib", calib]
    methods = {"FP16": ["--precision", "fp16"], "INT8": int8}
    if checkpoint.stem in ("yolo11n", "yolox_nano"):  # the two with depthwise convolutions, which suffer most
        methods["INT8, `--min-int8 97`"] = [*int8, "--min-int8", 97]
    for index, (method, options) in enumerate(methods.items()):
        output = folder / f"{index}.onnx"
        yield f"detbake {method}", output, run_timed([*DETBAKE, "export", checkpoint, "-o", output, *options])


def model_optimizer(python: Path, checkpoint: Path, calib: Path, folder: Path) -> Iterator[Candidate]:
    source, images = folder / "plain.onnx", folder / "photos.npy"
    metadata = export_onnx(checkpoint, source, nms="none", input="float")
    np.save(images, np.concatenate(list(CalibrationImages.find(calib, metadata).inputs("Reading images"))))
    for method in ("entropy", "max"):
        output = folder / f"{method}.onnx"
        cost = run_timed([python, "-c", MODELOPT, source, images, method, output])
        model = onnx.load(output)
        onnx.helper.set_model_props(model, {METADATA_KEY: metadata.to_json()})
        onnx.save(model, output)
        yield f"Model Optimizer INT8, {method}", output, cost


def print_memory_growth(checkpoint: Path, calib: Path, folder: Path) -> None:
    (folder / "tenfold").mkdir()
    for copy, image in itertools.product(range(10), calib.iterdir()):
        (folder / "tenfold" / f"{copy}-{image.name}").symlink_to(image.resolve())
    for images in (calib, folder / "tenfold"):
        command = [*DETBAKE, "export", checkpoint, "-o", folder / "int8.onnx", "--precision", "int8", "--calib", images]
        print("{} images: {:.0f} s, {:.2f} GB".format(len(list(images.iterdir())), *run_timed(command)), flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--modelopt", type=Path, help="the Python that has Model Optimizer")
    parser.add_argument("--tenfold", action="store_true", help="instead, yolo11n's cost with ten times the images")
    parser.add_argument("models", nargs="*", default=list(CHECKPOINTS))
    arguments = parser.parse_args()
    data, calib = arguments.data, arguments.data / "coco/calib"
    print_machine("onnx")
    if arguments.tenfold:
        with tempfile.TemporaryDirectory() as scratch:
            print_memory_growth(data / "weights/yolo11n.pt", calib, Path(scratch))
        return
    print_header("Model", "Method", "mAP", "Agreement", "Score drift", "Recall", "INT8 share", "Boundaries", "Cost")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            checkpoint, folder = data / "weights" / CHECKPOINTS[name], Path(scratch)
            export_onnx(checkpoint, folder / "fp32.onnx")
            reference = detect_val(folder / "fp32.onnx", data, FLOOR)
            print_row(name, "FP32", f"{coco_map(reference, data):.2f}", *[""] * 6)
            peers = model_optimizer(arguments.modelopt, checkpoint, calib, folder) if arguments.modelopt else ()
            for method, file, (seconds, gigabytes) in (*ours(checkpoint, calib, folder), *peers):
                found, int8 = detect_val(file, data, FLOOR), read_artifact(file)[1].quantization
                fidelity = measure_fidelity(reference, found, USUAL_THRESHOLD)
                assert fidelity is not None
                accuracy = (f"{coco_map(found, data):.2f}", f"{fidelity.agreement:.1f}")
                level = (f"{fidelity.score_drift:+.3f}", f"{fidelity.recall:.0%}")
                layout = (f"{int8.int8_share:.1%}", int8.boundaries) if int8 else ("", "")
                print_row("", method, *accuracy, *level, *layout, f"{seconds:.0f} s, {gigabytes:.1f} GB")


if __name__ == "__main__":
    main()
