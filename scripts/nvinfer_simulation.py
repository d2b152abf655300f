"""What DeepStream's nvinfer does around a network, on the CPU, driven by a package's own config.

It follows the behaviour read in DeepStream 9.1's source, with its parsers' faults, and OpenCV scales the frame.
"""

import configparser
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from detbake import Detections
from detbake.graph.session import cpu_session, run_by_name


@dataclass
class Objects:
    """Left, top, width, height, score, class and angle of each object, and its mask if it has one."""

    rows: np.ndarray
    masks: np.ndarray | None = None


class Nvinfer:
    def __init__(self, folder: Path) -> None:
        config = configparser.ConfigParser()
        config.read(folder / "config_infer.txt")
        self.keys, self.conf = config["property"], config["class-attrs-all"].getfloat("pre-cluster-threshold")
        self.labels = [
            line.split(";")[0]
            for line in (folder / self.keys["labelfile-path"]).read_text("utf-8").splitlines()
            if line
        ]
        self.session = cpu_session((folder / self.keys["onnx-file"]).read_bytes())
        self.size = tuple(self.session.get_inputs()[0].shape[2:])
        self.function = self.keys.get("parse-bbox-func-name") or self.keys["parse-bbox-instance-mask-func-name"]

    def letterbox(self, frame: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The uint8 canvas of an RGB frame, and the frame's offset and scale in it, as x and y."""
        (height, width), (rows, columns) = self.size, frame.shape[:2]
        if self.keys.getboolean("maintain-aspect-ratio"):
            height, width = min(height, width * rows // columns), min(width, height * columns // rows)
        top, left = (np.subtract(self.size, (height, width)) // 2) * self.keys.getint("symmetric-padding")
        canvas = np.zeros((*self.size, 3), np.uint8)
        canvas[top : top + height, left : left + width] = cv2.resize(frame, (width, height))
        return canvas, np.array([left, top]), np.array([width / columns, height / rows])

    def parse(self, outputs: dict[str, np.ndarray]) -> Objects:
        """One frame's outputs, without their batch axis, as objects in the input's pixels."""
        tensors, last, masks = list(outputs.values()), np.array(self.size[::-1]) - 1, None
        if self.function.endswith("EfficientDetTAO"):
            (count,), boxes, scores, classes = tensors[0].view(np.int32), *(each.view("f") for each in tensors[1:])
            assert not count or boxes.max() >= 2, "the parser aborts"
            sizes = (boxes[:, [3, 2]] - boxes[:, [1, 0]])[:count]
            columns = [boxes[:count, [1, 0]].clip(0, last), sizes.clip(0, last), scores[:count], classes[:count]]
            rows, is_kept = np.column_stack([*columns, np.zeros(count)]), (sizes >= 0).all(axis=1)
        elif self.function.endswith("MrcnnTLTV2"):
            table, planes = outputs["generate_detections"], outputs["mask_fcn_logits/BiasAdd"]
            sizes = table[:, [3, 2]].clip(0, last) - table[:, [1, 0]]
            rows = np.column_stack([table[:, [1, 0]].clip(0, last), sizes, table[:, [5, 4]], np.zeros(len(table))])
            masks, is_kept = planes[np.arange(len(table)), table[:, 4].astype(int)], (sizes > 0).all(axis=1)
        else:
            ((table,),) = tensors
            scaled = table[:, :4] * self.size[1] / 640
            centres, sizes = scaled[:, :2].clip(0, last[0]), scaled[:, 2:].clip(1, self.size[1])
            rows = np.column_stack([centres - sizes / 2, sizes, table[:, [4, 6]], table[:, 5] % np.pi])
            is_kept = np.ones(len(rows), bool)
        is_kept &= rows[:, 4] >= np.float32(self.conf)
        return Objects(rows[is_kept], None if masks is None else masks[is_kept])

    def objects(self, frame: np.ndarray) -> Objects:
        """The objects that nvinfer attaches to an RGB frame, in its pixels."""
        canvas, offset, scale = self.letterbox(frame)
        ordered = canvas[..., ::-1] if self.keys.getint("model-color-format") else canvas
        planes = ordered.transpose(2, 0, 1)[None] * np.float32(self.keys["net-scale-factor"])
        outputs = run_by_name(self.session, {"images": planes.repeat(self.keys.getint("batch-size"), axis=0)})
        found = self.parse({name: values[-1] for name, values in outputs.items()})
        assert self.keys.getboolean("crop-objects-to-roi-boundary"), "objects at the lower edge would be dropped"
        corners = ((found.rows[:, :2] - offset) / scale).clip(min=0)  # it moves the corner, and keeps the size
        found.rows[:, 2:4] = np.minimum(found.rows[:, 2:4] / scale, frame.shape[1::-1] - corners)
        found.rows[:, :2] = corners
        return found

    def __call__(self, frame: np.ndarray, source: str | None = None) -> Detections:
        rows = self.objects(frame).rows
        boxes, classes = np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]]), rows[:, 5].astype(np.int32)
        return Detections(boxes, rows[:, 4], classes, [self.labels[n] for n in classes], *frame.shape[1::-1], source)
