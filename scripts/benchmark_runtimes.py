"""Measure the files that run without detbake against `Detector`: `--input frame`, and the package for DeepStream.

DeepStream is simulated on the CPU. "black padding" is the same package with the padding left as nvinfer gives it.
"""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import numpy as np
from measuring import CHECKPOINTS, argument_parser, print_header, print_machine, print_row
from nvinfer_simulation import Nvinfer

from detbake import Detections, Detector, export_onnx
from detbake.evaluation.metrics.accuracy import measure_accuracy
from detbake.graph.session import cpu_session
from detbake.images.reading import read_image
from detbake.labels.reading import read_dataset
from detbake.serving import deepstream_input
from detbake.serving.deepstream import package_deepstream

CONF, PIXELS, SCORE = 0.25, 2, 0.02


def run_alone(artifact: Path) -> Callable[[np.ndarray], Detections]:
    session = cpu_session(artifact.read_bytes())

    def detect(image: np.ndarray) -> Detections:
        count, *outputs = session.run(None, {"images": image[None]})
        boxes, scores, classes = (output[0, : count[0, 0]] for output in outputs[:3])
        return Detections(boxes, scores, classes, list(map(str, classes)), *image.shape[1::-1])

    return detect


def share_within(expected: list[Detections], found: list[Detections]) -> str:
    """Of the detections that reach CONF on either side, those with a partner within PIXELS and SCORE."""
    has_partner = []
    for ours, theirs in (*zip(expected, found, strict=True), *zip(found, expected, strict=True)):
        sure = ours.above(CONF)
        is_near = np.abs(sure.boxes[:, None] - theirs.boxes).max(axis=2) <= PIXELS
        is_alike = np.abs(sure.scores[:, None] - theirs.scores) <= SCORE
        has_partner += (is_near & is_alike & (sure.class_ids[:, None] == theirs.class_ids)).any(axis=1).tolist()
    return f"{np.mean(has_partner):.1%}"


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--models", nargs="+", choices=CHECKPOINTS, default=["yolox_nano"])
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    dataset = read_dataset(options.data / "coco/val.json", options.data / "coco/val")
    images = [read_image(image.path) for image in dataset.images]
    categories = dataset.categories_for(dataset.names)  # every model here has COCO's classes, in its order
    print_machine("onnx")
    print_header("Model", "Run by", "mAP", f"Within {PIXELS} px and {SCORE} of Detector")
    for name in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            artifact, folder = Path(scratch, "model.onnx"), Path(scratch)
            export_onnx(options.data / "weights" / CHECKPOINTS[name], artifact, input="frame", conf=0.001)
            package_deepstream(artifact, folder / "repainted")
            with patch.object(deepstream_input, "_repaint_padding", lambda b, frames, *_: frames):
                package_deepstream(artifact, folder / "black")
            detector = Detector(artifact, device="cpu")
            ways = {
                "Detector": lambda image, detector=detector: detector(image, "rgb"),
                "`--input frame`, by itself": run_alone(artifact),
                "DeepStream, simulated": Nvinfer(folder / "repainted"),
                "the same with black padding": Nvinfer(folder / "black"),
            }
            found = {}
            for way, detect in ways.items():
                found[way] = [detect(image) for image in images]
                accuracy = measure_accuracy(dataset, found[way], categories)
                print_row(name, way, f"{100 * accuracy.map:.2f}", share_within(found["Detector"], found[way]))


if __name__ == "__main__":
    main()
