import numpy as np
from PIL import ImageDraw

from detbake import Detections
from detbake.core.geometry import box_iou
from detbake.images.drawing import annotate


def test_labels_in_a_large_image_are_small_and_never_overlap(monkeypatch):
    corners = np.random.default_rng(0).uniform(0, 500, (60, 2))
    boxes, names = np.hstack([corners, corners + 50]).astype("f"), [f"class {n}" for n in range(60)]
    found, labels = Detections(boxes, np.linspace(1, 0.3, 60, dtype="f"), np.arange(60), names, 4000, 600), []
    monkeypatch.setattr(ImageDraw.ImageDraw, "rectangle", lambda _, box, fill=None, **rest: fill and labels.append(box))
    annotate(np.zeros((600, 4000, 3), np.uint8), found)
    assert len(labels) > 45
    assert max(bottom - top for _, top, _, bottom in labels) < 25
    assert not np.triu(box_iou(np.array(labels), np.array(labels)), 1).any()
