"""Filling the templates."""

import base64
import io
from collections import Counter
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import cv2
import jinja2
import numpy as np
from PIL import Image

from detbake.core.detections import Detections
from detbake.core.fields import kind_of
from detbake.core.settings import Device
from detbake.deploy.artifact_files import is_engine
from detbake.deploy.detector import Detector
from detbake.deploy.machine import describe_machine
from detbake.evaluation.evaluate import Evaluation
from detbake.evaluation.metrics.fidelity import match
from detbake.evaluation.metrics.mistakes import Mistakes, WrongImage
from detbake.evaluation.timing import Timing, time_detectors
from detbake.images.reading import read_image
from detbake.report import plots
from detbake.validation.results import Link, Validation

_WORST_IMAGES = 4
_IMAGE_SIDE = 720
_MOST_BOXES = 60
_MOST_CLASSES = 20
_MOST_OUTLINES = 10
"""Of one mask's parts and holes."""
_TIMED_RUNS = 20


@dataclass(frozen=True)
class _Image:
    name: str
    address: str
    """A data: address."""
    size: tuple[int, int]
    sides: list[list[dict[str, Any]]]
    """The reference's boxes and the artifact's, in pixels of the shown image."""


@dataclass
class _PathCanvas:
    """Gathers what the kinds of field draw of one detection, as the data of an SVG path."""

    scale: float
    path: str = ""

    def tint(self, crop: np.ndarray, left: int, top: int) -> None:
        """Only the outline is drawn, so that both sides' masks can be seen."""
        if crop.size:
            pixels = np.ascontiguousarray(crop, np.uint8)
            outlines = cv2.findContours(pixels, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
            for outline in sorted(outlines, key=len)[-_MOST_OUTLINES:]:
                self.polygon(cv2.approxPolyDP(outline, 0.5 / self.scale, True)[:, 0] + (left + 0.5, top + 0.5))

    def line(self, points: np.ndarray, number: int = 0) -> None:
        self.path += "M" + " ".join(f"{value:.1f}" for value in (points * self.scale).flat)

    def polygon(self, points: np.ndarray) -> None:
        self.line(points)
        self.path += "Z"

    def dot(self, point: np.ndarray, number: int) -> None:
        self.polygon(point + np.array([(-3, 0), (0, -3), (3, 0), (0, 3)]) / self.scale)


def validation_page(result: Validation, device: Device, metadata: Path | None) -> bytes:
    """The HTML of `validate --report`. Each artifact that ran is timed, on `device` or with its `metadata` file."""
    images = [_worst_images(link) for link in result.links]
    timings = [_time(link, device, metadata) for link in result.artifacts]
    return _render("validation.html", result=result, photos=images, timings=timings)


def evaluation_page(artifact: Path, result: Evaluation) -> bytes:
    """The HTML of `eval --report`."""
    mistakes = result.accuracy.mistakes
    images = [_wrong_image(result, wrong) for wrong in mistakes.worst_images[:_WORST_IMAGES]]
    return _render("evaluation.html", artifact=artifact, result=result, matrix=_matrix(mistakes), images=images)


def _matrix(mistakes: Mistakes) -> dict[str, Any]:
    """The confusion matrix of the classes with the most mistakes. Its last row and column stand for no object."""
    wrong = Counter[str]()
    for cell in mistakes.confusion:
        for name in filter(None, (cell.labelled, cell.detected)):
            wrong[name] += cell.count * (cell.labelled != cell.detected)
    names = sorted(name for name, _ in wrong.most_common(_MOST_CLASSES))
    has_others, places = len(wrong) > len(names), {None: -1} | {name: n for n, name in enumerate(names)}
    counts = np.zeros((len(names) + has_others + 1,) * 2, int)
    for cell in mistakes.confusion:
        counts[places.get(cell.labelled, -2), places.get(cell.detected, -2)] += cell.count
    return {"names": [*names, "(others)"] if has_others else names, "counts": counts.tolist(), "has_others": has_others}


def _wrong_image(result: Evaluation, wrong: WrongImage) -> _Image:
    """Its boxes alone, since those are what the mistakes were counted on."""
    pairs = zip(result.dataset.images, result.found, strict=True)
    image, found = next(pair for pair in pairs if str(pair[0].path) == wrong.path)
    found = found.above(result.accuracy.mistakes.conf)
    found = replace(found, class_ids=result.categories[found.class_ids], columns={})
    class_ids = np.array([label.category for label in image.labels], np.int32)
    names = [result.dataset.names[class_id] for class_id in class_ids]
    boxes = image.boxes((found.height, found.width)).astype(np.float32)
    labels = Detections(boxes, np.ones(len(boxes), np.float32), class_ids, names, found.width, found.height)
    labels = labels[np.array([not label.is_ignored for label in image.labels], bool)]
    shown = _image(labels, found)
    for box, name in zip(shown.sides[0], labels.class_names, strict=False):
        box["label"] = name
    return replace(shown, name=f"{shown.name}: {wrong.missed} missed, {wrong.false} false")


def _render(template: str, **values: Any) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("detbake", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters["percent"] = lambda value: "none" if value is None else f"{100 * value:.2f}"
    page = environment.get_template(template).render(
        plots=plots, machine=describe_machine(), today=date.today(), **values
    )
    return page.encode(errors="backslashreplace")


def _time(link: Link, device: Device, metadata: Path | None) -> Timing | None:
    if not link.found:
        return None
    options: dict[str, Any] = {"metadata": metadata} if is_engine(link.artifact) else {"device": device}
    with Detector(link.artifact, **options) as detector:
        return time_detectors([detector], [Path(str(found.source)) for found in link.found], _TIMED_RUNS)[0]


def _worst_images(link: Link) -> list[_Image]:
    order = np.argsort(-link.comparison.badness, kind="stable")[:_WORST_IMAGES] if link.comparison else ()
    return [_image(link.expected[index], link.found[index]) for index in order]


def _image(expected: Detections, found: Detections) -> _Image:
    path, data = Path(str(found.source)), io.BytesIO()
    image = Image.fromarray(read_image(path))
    scale = _IMAGE_SIDE / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    image.resize(size, Image.Resampling.BILINEAR).save(data, "JPEG", quality=80)
    sides = [_boxes(side, other, scale) for side, other in ((expected, found), (found, expected))]
    return _Image(path.name, f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}", size, sides)


def _boxes(side: Detections, other: Detections, scale: float) -> list[dict[str, Any]]:
    is_upright = side.corners is None
    rows = zip((side.boxes * scale).tolist(), side.class_names, side.scores.tolist(), match(side, other), strict=True)
    return [
        {
            "corners": [round(n, 1) for n in box],
            "is_upright": is_upright,
            "path": _path(side[index], scale),
            "label": f"{name} {score:.2f}",
            "is_alone": partner < 0,
        }
        for index, (box, name, score, partner) in enumerate(list(rows)[:_MOST_BOXES])
    ]


def _path(one: Detections, scale: float) -> str:
    canvas = _PathCanvas(scale)
    for declared, column in one.columns.items():
        kind_of(declared).draw(canvas, column, 0)
    if (corners := one.corners) is not None:
        canvas.polygon(corners[0])
    return canvas.path
