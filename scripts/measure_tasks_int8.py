"""What INT8 costs a mask, a keypoint and a rotated-box model, with the default target and gates."""

import tempfile
from pathlib import Path

import numpy as np
from measuring import argument_parser, print_machine
from PIL import Image

from detbake import Detector, evaluate, export_onnx
from detbake.evaluation.metrics.fidelity import FLOOR, measure_fidelity

LABELLED = {"yolov8n-seg": ("val-instances", "mask_map"), "yolo11n-pose": ("val-keypoints", "keypoint_map")}
ROTATED = "yolo26n-obb"


def labelled(name: str, data: Path, folder: Path) -> str:
    """tests/test_real_tasks.py prints the same figure for FP32."""
    labels, key = LABELLED[name]
    made = export_onnx(data / f"weights/{name}.pt", folder / "int8.onnx", precision="int8", calib=data / "coco/calib")
    figures = evaluate(folder / "int8.onnx", data / f"coco/{labels}.json", images=data / "coco/val").to_dict()
    return f"{key} {100 * figures[key]:.2f}, map {100 * figures['map']:.2f}; {made.quantization.describe()}"


def turned(path: Path) -> list[Image.Image]:
    """The image as it is, mirrored, flipped and transposed, since there are few aerial images."""
    image = Image.open(path).convert("RGB")
    turns = (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM, Image.Transpose.TRANSPOSE)
    return [image, *map(image.transpose, turns)]


def rotated(data: Path, folder: Path) -> str:
    """Calibrated on dota8's four training images and P1888, and compared with FP32 on its four validation images."""
    (calib := folder / "calib").mkdir()
    sources = [*sorted((data / "aerial/dota8/images/train").iterdir()), data / "aerial/P1888.png"]
    for number, image in enumerate(image for path in sources for image in turned(path)):
        image.save(calib / f"{number:02}.png", compress_level=1)
    export_onnx(data / f"weights/{ROTATED}.pt", folder / "fp32.onnx")
    made = export_onnx(data / f"weights/{ROTATED}.pt", folder / "int8.onnx", precision="int8", calib=calib)
    images = [np.asarray(i) for path in sorted((data / "aerial/dota8/images/val").iterdir()) for i in turned(path)]
    sides = (list(Detector(folder / name, conf=FLOOR).stream(images, "rgb")) for name in ("fp32.onnx", "int8.onnx"))
    return f"{measure_fidelity(*sides, 0.25).describe('validation images')}; {made.quantization.describe()}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=[*LABELLED, ROTATED], default=[*LABELLED, ROTATED])
    options = parser.parse_args()
    print_machine("onnxruntime-gpu")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            result = (
                rotated(options.data, Path(folder)) if name == ROTATED else labelled(name, options.data, Path(folder))
            )
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
