"""PaddleDetection. Its pins clash with ours, so this file also runs as a script in its own Python."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np


class Paddle:
    def __init__(self, python: str, source: Path, case: Any, folder: Path) -> None:
        self.command = [python, __file__, str(source / f"configs/{case.config}.yml"), *map(str, case.size)]
        self.folder = folder

    def shapes(self) -> dict[str, list[int]]:
        """Read from a file that Paddle itself saved."""
        from detbake.models.formats.pdparams import read_pdparams

        subprocess.run([*self.command, self.folder / "blank.pdparams"], check=True)
        return {name: list(value.shape) for name, value in read_pdparams(self.folder / "blank.pdparams").items()}

    def detect(self, weights: Path, images: list[np.ndarray]) -> list[np.ndarray]:
        files = [self.folder / f"{index}.npy" for index in range(len(images))]
        for file, image in zip(files, images, strict=True):
            np.save(file, image)
        subprocess.run([*self.command, weights, *files], check=True)
        return [np.load(file) for file in files]


def _run(config: str, height: str, width: str, weights: str, *images: str) -> None:
    """With no images, save a blank model. Else replace each image's file with its detections."""
    import paddle
    from ppdet.core.workspace import create, load_config, merge_config
    from ppdet.data import transform

    settings = load_config(config)
    merge_config({"num_classes": 3, "eval_size": None, "norm_type": "bn"})
    if "nms" in settings.get("BBoxPostProcess", {}):
        settings["BBoxPostProcess"]["nms"]["nms_top_k"] = 10_000
    model = create(settings.architecture)
    if not images:
        paddle.save(model.state_dict(), weights)
        return
    assert model.set_state_dict(paddle.load(weights)) == ([], [])
    model.eval()
    for file in images:
        pixels = np.load(file)
        sample = {"image": pixels, "im_shape": np.float32(pixels.shape[:2]), "scale_factor": np.ones(2, np.float32)}
        for step in settings["TestReader"]["sample_transforms"][1:]:
            ((name, options),) = step.items()
            resized = {"target_size": [int(height), int(width)]} if name == "Resize" else {}
            sample = getattr(transform, name)(**(options | resized))(sample)
        rows = model({name: paddle.to_tensor(np.float32(value)[None]) for name, value in sample.items()})["bbox"]
        np.save(file, rows.numpy()[:, [2, 3, 4, 5, 1, 0]])


if __name__ == "__main__":
    sys.path.pop(0)
    _run(*sys.argv[1:])
