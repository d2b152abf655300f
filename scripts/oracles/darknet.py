"""Either Darknet's C library."""

import ctypes as c
import re
from pathlib import Path
from typing import Any

import numpy as np

_FLOATS = c.POINTER(c.c_float)
_THRESHOLD = 0.02
_NMS_KINDS = {"greedynms": 1, "diounms": 2}


def _structure(*fields: tuple[str, Any]) -> Any:
    return type("Structure", (c.Structure,), {"_fields_": list(fields)})


_Image = _structure(("w", c.c_int), ("h", c.c_int), ("c", c.c_int), ("data", _FLOATS))
_START = (("box", c.c_float * 4), ("classes", c.c_int))
_DETECTIONS = {
    "pjreddie": _structure(*_START, ("prob", _FLOATS), ("rest", c.c_char * 16)),
    "AlexeyAB": _structure(*_START, ("best", c.c_int), ("prob", _FLOATS), ("rest", c.c_char * 56)),
}


class Darknet:
    def __init__(self, sources: Path, case: Any) -> None:
        self.fork, self.case = "pjreddie" if "pjreddie" in case.oracle else "AlexeyAB", case
        self.library = library = c.CDLL(str(sources / self.fork / "libdarknet.so"))
        library.load_network.restype = c.c_void_p
        library.resize_image.restype = library.letterbox_image.restype = _Image
        library.get_network_boxes.restype = c.POINTER(_DETECTIONS[self.fork])

    def shapes(self) -> None:
        return None

    def detect(self, weights: Path, images: list[np.ndarray]) -> list[np.ndarray]:
        cfg = weights.with_suffix(".cfg")
        network = c.c_void_p(self.library.load_network(bytes(cfg), bytes(weights), 0))
        return [self._detect(network, cfg.read_text(), image) for image in images]

    def _detect(self, network: c.c_void_p, cfg: str, image: np.ndarray) -> np.ndarray:
        library, (height, width) = self.library, image.shape[:2]
        planes = np.ascontiguousarray(image.transpose(2, 0, 1) / np.float32(255))
        is_padded = "[region]" in cfg or "letter_box=1" in cfg
        fit = library.letterbox_image if is_padded else library.resize_image
        fitted = fit(_Image(width, height, 3, planes.ctypes.data_as(_FLOATS)), *self.case.size[::-1])
        # An artifact's input is bytes, and a network of seeded weights magnifies half a grey level past any tolerance.
        values = np.ctypeslib.as_array(fitted.data, (3, *self.case.size))
        values[:] = np.floor(values * 255 + 0.5) / 255
        (library.network_predict if self.fork == "pjreddie" else library.network_predict_ptr)(network, fitted.data)
        count, classes = c.c_int(), int(re.search(r"(?m)^classes=(\d+)", cfg)[1])
        thresholds = (c.c_float(_THRESHOLD), c.c_float(0.5))
        found = library.get_network_boxes(network, width, height, *thresholds, None, 0, c.byref(count), int(is_padded))
        common = (found, count, classes, c.c_float(0.4 if "[detection]" in cfg else 0.45))
        if kind := re.search(r"(?m)^nms_kind=(\w+)", cfg):
            library.diounms_sort(*common, _NMS_KINDS[kind[1]], c.c_float(float(re.search("beta_nms=(.*)", cfg)[1])))
        else:
            library.do_nms_sort(*common)
        rows = []
        for item in found[: count.value]:
            x, y, w, h = item.box
            scores = enumerate(item.prob[:classes])
            rows += [[x - w / 2, y - h / 2, x + w / 2, y + h / 2, score, n] for n, score in scores if score > 0]
        return np.array(rows)
