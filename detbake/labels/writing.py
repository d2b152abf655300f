"""Detections as pseudo-labels, in YOLO's and COCO's formats."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.fields import Masks, kind_of
from detbake.core.fields.keypoints import CONFIDENT
from detbake.core.files import read_input
from detbake.core.metadata import Metadata
from detbake.core.output_kinds import OutputKind, starting_with
from detbake.core.outputs import write_errors, writing
from detbake.images.pages import Page
from detbake.labels.paths import absolute

_MARK = "Pseudo-labels written by detbake"
_CHECKSUMS = starting_with("a list of checksums", rb"[0-9a-f]{64}\n")
_OUTLINE_ERROR = 0.7
"""In pixels. It is just enough to straighten the steps of a slanted edge."""


class PseudoLabels:
    """Writes the labels of a list of images. Check `outputs`, `add` each result, and then `finish`.

    Args:
        sources: The files and folders that were asked for. Each image keeps its path below their common folder.
        images: The images in them.
        yolo: The folder for YOLO's text files and data.yaml, if they are wanted.
        coco: COCO's JSON file, if it is wanted.

    Raises:
        InputError: An image is one page of a file, which neither format can name.
    """

    def __init__(
        self, sources: Sequence[Path], images: Sequence[Path | Page], yolo: Path | None, coco: Path | None
    ) -> None:
        self._sources, self._yolo, self._coco = list(map(absolute, sources)), yolo, coco
        self._root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in self._sources]))
        names = []
        for image in images:
            if isinstance(image, Page):
                raise InputError(f"{image.path} has several pages, and labels need a file for each image; split it")
            names.append(absolute(image).relative_to(self._root))
        self._added: set[Path] = set()
        self._images: list[str] = []
        self._annotations: list[str] = []
        self.outputs: list[tuple[Path | None, OutputKind]] = [
            (coco, OutputKind("an unchanged label file", _is_unchanged_coco))
        ]
        if yolo:
            # A label file has no room for a mark. A checksum also tells if someone has corrected it since.
            self._checksums = yolo / ".detbake-checksums"
            self._known = set(read_input(self._checksums).split()) if self._checksums.is_file() else set()
            kind = OutputKind("an unchanged label file", lambda path: _checksum(path, read_input(path)) in self._known)
            files = [yolo / "data.yaml", *(yolo / name.with_suffix(".txt") for name in dict.fromkeys(names))]
            self.outputs += [(self._checksums, _CHECKSUMS), *((file, kind) for file in files)]

    def add(self, found: Detections) -> None:
        """Take one image's detections. An image with none gets an empty label file."""
        if (name := absolute(Path(str(found.source))).relative_to(self._root)) in self._added:
            return
        self._added.add(name)
        if self._yolo:
            self._write_known(self._yolo / name.with_suffix(".txt"), "".join(_yolo_rows(found)).encode())
        if self._coco:
            entry = {"id": len(self._added), "file_name": name.as_posix(), "width": found.width, "height": found.height}
            self._images.append(json.dumps(entry))
            for row in _coco_rows(found):
                self._annotations.append(json.dumps({"id": len(self._annotations) + 1, "image_id": entry["id"], **row}))

    def finish(self, metadata: Metadata) -> None:
        """Write the files that describe the whole set. With no image added, earlier ones stay."""
        names = metadata.class_names
        points = next((field.shape[0] for field in metadata.fields if field.name == "keypoints"), 0)
        if self._yolo and self._added:
            entries = [source.relative_to(self._root).as_posix() for source in self._sources]
            settings = {"path": str(self._root), "train": entries, "val": entries.copy(), "labels": "."}
            further = {"names": dict(enumerate(names)), **({"kpt_shape": [points, 3]} if points else {})}
            text = yaml.safe_dump(settings | further, sort_keys=False, allow_unicode=True)
            self._write_known(self._yolo / "data.yaml", f"# {_MARK}\n{text}".encode())
        if self._coco and self._added:
            keypoints = {"keypoints": list(map(str, range(points))), "skeleton": []} if points else {}
            categories = [json.dumps({"id": n, "name": name, **keypoints}) for n, name in enumerate(names, 1)]
            lists = {"categories": categories, "images": self._images, "annotations": self._annotations}
            parts = [f'"{key}": [\n' + ",\n".join(rows) + "]" for key, rows in lists.items()]
            body = (",\n".join(parts) + "}\n").encode()
            info = {"description": _MARK, "image_folder": str(self._root), "sha256": hashlib.sha256(body).hexdigest()}
            with writing(self._coco) as file:
                file.writelines([f'{{"info": {json.dumps(info)},\n'.encode(), body])

    def _write_known(self, path: Path, contents: bytes) -> None:
        """The checksum comes first, so that a run that is interrupted can be repeated."""
        if (checksum := _checksum(path, contents)) not in self._known:
            with write_errors(self._checksums):
                self._checksums.parent.mkdir(parents=True, exist_ok=True)
                with self._checksums.open("ab") as checksums:
                    checksums.write(checksum + b"\n")
        with writing(path) as file:
            file.write(contents)


def _is_unchanged_coco(path: Path) -> bool:
    """Its first line holds the checksum of the rest."""
    first, _, rest = read_input(path).partition(b"\n")
    return hashlib.sha256(rest).hexdigest().encode() in first


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(os.fsencode(path.name) + b"\0" + contents).hexdigest().encode()


def _yolo_rows(found: Detections) -> Iterator[str]:
    """Each is a class, and then a box with any keypoints, four corners, or a mask's polygon, in fractions."""
    sides, corners, masks = np.array([found.width, found.height]), found.corners, found.masks
    keypoints = None if found.keypoints is None else _with_visibility(found.keypoints) / (*sides, 1)
    for index, (start, end) in enumerate(found.boxes.reshape(-1, 2, 2) / sides):
        values = np.concatenate([(start + end) / 2, end - start])
        if keypoints is not None:
            values = np.append(values, keypoints[index])
        elif corners is not None:
            values = corners[index] / sides
        elif masks is not None:
            outline = _outline(masks, index)
            values = (
                np.array([start, (end[0], start[1]), end, (start[0], end[1])]) if outline is None else outline / sides
            )
        yield f"{found.class_ids[index]} {' '.join(f'{value:.6g}' for value in values.ravel().tolist())}\n"


def _coco_rows(found: Detections) -> Iterator[dict[str, Any]]:
    fields = {field.coco_key: kind_of(field).to_coco(column) for field, column in found.columns.items()}
    sizes = found.boxes[:, 2:] - found.boxes[:, :2]
    if found.masks is not None:
        areas = found.masks.areas
    else:
        areas = (sizes if found.rotated_boxes is None else found.rotated_boxes[:, 2:4]).prod(axis=1)
    if found.keypoints is not None:
        keypoints = _with_visibility(found.keypoints)
        fields["keypoints"] = [[n for x, y, flag in row for n in (x, y, int(flag))] for row in _rounded(keypoints)]
        fields["num_keypoints"] = np.count_nonzero(keypoints[..., 2], axis=1).tolist()
    if (corners := found.corners) is not None:
        fields["segmentation"] = _rounded(corners.reshape(-1, 1, 8))
    columns = {
        "category_id": (found.class_ids + 1).tolist(),
        "bbox": _rounded(np.hstack([found.boxes[:, :2], sizes])),
        "area": _rounded(areas),
        "iscrowd": [0] * len(found),
        "score": _rounded(found.scores, 6),
        **fields,
    }
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _rounded(values: np.ndarray, decimals: int = 3) -> list[Any]:
    return values.astype(float).round(decimals).tolist()


def _with_visibility(keypoints: np.ndarray) -> np.ndarray:
    """[N, K, 3] as both formats have them: x, y and 2 for a confident point, and zeros for any other."""
    is_seen = keypoints[..., 2:] >= CONFIDENT
    return np.concatenate([keypoints[..., :2] * is_seen, 2.0 * is_seen], axis=2)


def _outline(masks: Masks, index: int) -> np.ndarray | None:
    """One [M, 2] polygon for a mask, or None if it is empty. Further parts and holes hang on cuts of no width."""
    crop, left, top = masks.crop(index)
    if not crop.size:
        return None
    # OpenCV traces the centres of pixels. At twice the size, each centre lies beside a corner of the original's.
    doubled = crop.repeat(2, axis=0).repeat(2, axis=1).astype(np.uint8)
    parts = []
    for contour in cv2.findContours(doubled, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        simpler = cv2.approxPolyDP(exact := (contour + 1) // 2, _OUTLINE_ERROR, True)
        parts.append((simpler if len(simpler) > 3 else exact).reshape(-1, 2))
    outline, *others = sorted(parts, key=len, reverse=True)
    for part in others:
        nearest = np.square(outline - part[0]).sum(axis=1).argmin()
        outline = np.concatenate([outline[: nearest + 1], part, part[:1], outline[nearest:]])
    return outline + np.array([left, top])
