"""The whole path, tried on the demo detectors as far as this machine allows."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import CheckError, DetbakeError
from detbake.core.settings import Precision
from detbake.demo import CHECKPOINTS, write_samples
from detbake.deploy.backends.tensorrt.api import installed_module
from detbake.deploy.backends.tensorrt.build import build_engine
from detbake.deploy.backends.tensorrt.cuda.driver import find_gpu
from detbake.deploy.detector import Detector
from detbake.deploy.machine import Finding, examine_cuda_provider
from detbake.evaluation.metrics.fidelity import match
from detbake.export.pipeline import export_onnx

_CONF = 0.5
_TOLERANCES: dict[Precision, tuple[float, float]] = {"fp32": (0.95, 0.01), "fp16": (0.8, 0.03), "int8": (0.7, 0.1)}
"""The least IoU and the most change in score. At lower precision, a neighbouring cell may win an object."""


def prove(with_cuda_provider: bool) -> Iterator[Finding]:
    """Export, build and run the demo detectors as far as this machine allows, and yield a finding for each step.

    Args:
        with_cuda_provider: Also try a demo file on onnxruntime's CUDA provider.
    """
    with tempfile.TemporaryDirectory(prefix="detbake-") as scratch:
        images = write_samples(Path(scratch, "images"), 24)
        for family, checkpoint in CHECKPOINTS.items():
            for precision in get_args(Precision) if installed_module() else ("fp32",):
                onnx, topic = Path(scratch, f"{family}-{precision}.onnx"), f"{family} {precision}"
                # The engine is compared with this very file, so how good its INT8 is does not matter here.
                calib, gate = (images[0].parent, 0) if precision == "int8" else (None, None)
                try:
                    export_onnx(checkpoint, onnx, conf=_CONF, precision=precision, calib=calib, min_agreement=gate)
                    yield _try_engine(topic, onnx, images, precision)
                except DetbakeError as error:
                    yield Finding(topic, "failed", str(error))
        if with_cuda_provider and onnx.exists():
            yield examine_cuda_provider(onnx)


def _try_engine(topic: str, onnx: Path, images: Sequence[Path], precision: Precision) -> Finding:
    if installed_module() is None:
        return Finding(topic, "not run", "exported and checked; an engine needs TensorRT")
    engine = onnx.with_suffix(".engine")
    form = build_engine(onnx, engine).nms_form
    if find_gpu() is None:
        return Finding(topic, "not run", f"exported, checked and built with {form} NMS; running it needs a GPU")
    with Detector(onnx, device="cpu") as reference, Detector(engine) as detector:
        count = compare(list(reference.stream(images)), list(detector.stream(images)), precision)
        return Finding(topic, "ok", f"{count} detections agree with onnxruntime; {form} NMS, {detector.runtime}")


def compare(expected: Sequence[Detections], found: Sequence[Detections], precision: Precision) -> int:
    """Compare two sides' detections, and return how many were compared.

    Raises:
        CheckError: One side lacks a detection that the other is clearly sure of.
    """
    min_iou, slack = _TOLERANCES[precision]
    count = 0
    for first, second in (*zip(expected, found, strict=True), *zip(found, expected, strict=True)):
        sure = first.above(_CONF + slack)
        partners = match(sure, second, min_iou)
        if (partners < 0).any() or (np.abs(second.scores[partners] - sure.scores) > slack).any():
            sides = " against ".join(
                str(side.to_dict() | {"source": Path(side.source or "").name}) for side in (first, second)
            )
            raise CheckError(f"the engine and onnxruntime disagree: {sides}. Try another TensorRT version")
        count += len(sure)
    if not count:
        raise CheckError("neither the engine nor onnxruntime found anything")
    return count // 2
