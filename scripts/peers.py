"""Other tools' CPU pipelines, from JPEG files to detections, each as its own documentation has it.

Ultralytics, yolov5 and yolox must be importable, as from the `.upstream/` that `make test` leaves.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import cv2
import numpy as np

# Keeps Ultralytics from installing or reporting anything, and OpenVINO from sending usage data.
os.environ.update(
    YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLOv5_AUTOINSTALL="false", YOLO_VERBOSE="false", CI="true"
)

Rows = np.ndarray
"""[N, 6]: corners in the image's pixels, score and class. A peer's rotated boxes have five numbers for the four."""
Pipeline = Callable[[Path, float], Iterable[Rows]]
"""Takes an image or a folder, and a threshold."""


def images_in(source: Path) -> list[Path]:
    """A folder's files, or the file itself."""
    return sorted(source.iterdir()) if source.is_dir() else [source]


def export_ultralytics(data: Path, folder: Path, weights: str = "yolo11n", **options: Any) -> Path:
    """Export a copy of the named weights in `folder`, with its own `export` options, unless that is done."""
    from ultralytics import YOLO

    if done := [*folder.glob("*_openvino_model"), *folder.glob("*.onnx")]:
        return done[0]
    folder.mkdir(parents=True, exist_ok=True)
    model = YOLO(shutil.copyfile(data / f"weights/{weights}.pt", folder / f"{weights}.pt"))
    if options.get("int8"):
        shutil.copytree(data / "coco/calib", folder / "images", dirs_exist_ok=True, copy_function=shutil.copyfile)
        settings = {"train": "images", "val": "images", "names": list(model.names.values())}
        (folder / "calib.yaml").write_text(json.dumps(settings))
        options["data"] = str(folder / "calib.yaml")
    return Path(model.export(**options))


def ultralytics(artifact: Path, task: str = "detect", size: int = 640) -> Pipeline:
    """Its `predict` on an exported file. A dynamic one would run at 640, whatever `size` it was trained at."""
    from ultralytics import YOLO

    model = YOLO(artifact, task=task)

    def detect(source: Path, conf: float) -> Iterable[Rows]:
        for result in model.predict(source, conf=conf, imgsz=size, stream=True):
            yield (result.obb if task == "obb" else result.boxes).data.numpy()

    return detect


def export_yolov5(data: Path, folder: Path) -> Path:
    """As its export.py does by default."""
    import torch
    import yolov5

    sys.path.append(yolov5.__path__[0])  # its pickles name a top-level `models`
    folder.mkdir(parents=True, exist_ok=True)
    model = torch.load(data / "weights/yolov5n.pt", weights_only=False)["model"].float().fuse().eval()
    for layer in model.modules():
        layer.inplace, layer.recompute_scale_factor = False, None
    model.model[-1].export = True
    names = {"input_names": ["images"], "output_names": ["output0"]}
    torch.onnx.export(model, torch.zeros(1, 3, 640, 640), folder / "a.onnx", opset_version=17, dynamo=False, **names)
    return folder / "a.onnx"


def yolov5(artifact: Path) -> Pipeline:
    """The steps of its detect.py."""
    import onnxruntime
    import torch
    from yolov5.utils.dataloaders import LoadImages
    from yolov5.utils.general import non_max_suppression, scale_boxes

    torch.set_num_threads(1)  # left alone, its threads fight onnxruntime's, which costs this peer a third of its speed
    session = onnxruntime.InferenceSession(artifact, providers=["CPUExecutionProvider"])

    def detect(source: Path, conf: float) -> Iterable[Rows]:
        for _, planes, original, *_ in LoadImages(source, 640, auto=False):
            pixels = torch.from_numpy(planes).float()[None] / 255
            (rows,) = non_max_suppression(torch.from_numpy(session.run(None, {"images": pixels.numpy()})[0]), conf)
            rows[:, :4] = scale_boxes(pixels.shape[2:], rows[:, :4], original.shape)
            yield rows.numpy()

    return detect


def yolox(artifact: Path) -> Pipeline:
    """The steps of its demo/ONNXRuntime. Its package lacks the demo's NumPy NMS, so OpenCV's faster one stands in."""
    import onnxruntime
    from yolox.data.data_augment import preproc

    session = onnxruntime.InferenceSession(artifact, providers=["CPUExecutionProvider"])
    cells = np.array([(x, y, s) for s in (8, 16, 32) for y in range(416 // s) for x in range(416 // s)], np.float32)

    def detect(source: Path, conf: float) -> Iterable[Rows]:
        for image in images_in(source):
            planes, ratio = preproc(cv2.imread(str(image)), (416, 416))
            rows = session.run(None, {"images": planes[None]})[0][0]
            centers, sizes = (
                side * cells[:, 2:] / ratio for side in (rows[:, :2] + cells[:, :2], np.exp(rows[:, 2:4]))
            )
            scores = rows[:, 4:5] * rows[:, 5:]
            table = np.column_stack([centers - sizes / 2, sizes, scores.max(1), scores.argmax(1)])
            table = table[table[:, 4] >= conf]
            table = table[list(cv2.dnn.NMSBoxesBatched(table[:, :4], table[:, 4], table[:, 5].astype(int), 0, 0.45))]
            table[:, 2:4] += table[:, :2]
            yield table

    return detect
