"""How far RetinaNet and FCOS are from torchvision on images that need padding. Prints the table in docs/models.md."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from measuring import print_header, print_row
from train_demo import SIZE, make_model

from detbake import Detections, Detector, export_onnx
from detbake.demo import CHECKPOINTS
from detbake.evaluation.metrics.fidelity import match
from detbake.images.scenes import make_scene

CONF = 0.25
# The image's size, and the multiple that torchvision pads it to: 32 is its own, and SIZE gives detbake's canvas.
CASES = {
    "fills the input": ((256, 256), 32),
    "scaled, on the same canvas": ((480, 640), SIZE),
    "scaled, on torchvision's smaller canvas": ((480, 640), 32),
}


@torch.no_grad()
def torchvision_detections(model: torch.nn.Module, pixels: np.ndarray) -> Detections:
    found = model([torch.from_numpy(pixels).permute(2, 0, 1) / 255])[0]
    return Detections(*(found[key].numpy() for key in ("boxes", "scores", "labels")), [], *pixels.shape[1::-1])


def main() -> None:
    print_header("Model", "Image", "Found", "Extra", "Corner error, median / 99th", "Score error, median / 99th")
    for family, checkpoint in CHECKPOINTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            export_onnx(checkpoint, Path(scratch, "model.onnx"), conf=CONF)
            detector = Detector(Path(scratch, "model.onnx"))
        oracle = make_model(family, score_thresh=CONF).eval()
        oracle.load_state_dict(torch.load(checkpoint)["model"])
        for case, (size, multiple) in CASES.items():
            oracle.transform.size_divisible = multiple
            corner_errors, score_errors, wanted, given = [], [], 0, 0
            for seed in range(200):
                pixels = make_scene(size, seed).pixels
                expected, found = torchvision_detections(oracle, pixels), detector(pixels, "rgb")
                partners = match(expected, found)
                ours, theirs = partners[partners >= 0], partners >= 0
                corner_errors += np.abs(found.boxes[ours] - expected.boxes[theirs]).max(axis=1).tolist()
                score_errors += np.abs(found.scores[ours] - expected.scores[theirs]).tolist()
                wanted, given = wanted + len(expected), given + len(found)
            corners, scores = (np.percentile(errors, [50, 99]) for errors in (corner_errors, score_errors))
            counts = (f"{len(corner_errors)} of {wanted}", given - len(corner_errors))
            print_row(family, case, *counts, "{:.3f} / {:.2f} px".format(*corners), "{:.4f} / {:.4f}".format(*scores))


if __name__ == "__main__":
    main()
