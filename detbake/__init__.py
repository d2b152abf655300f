"""Turn a trained detector into one checked ONNX file and a TensorRT engine, and run either."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detbake.core.detections import Detections
    from detbake.core.errors import CheckError, DetbakeError, InputError
    from detbake.core.settings import Preprocess
    from detbake.deploy.backends.tensorrt.build import build_engine
    from detbake.deploy.detector import Detector
    from detbake.deploy.labelling import label_images
    from detbake.deploy.tracking import Tracker
    from detbake.deploy.video import detect_video
    from detbake.evaluation.evaluate import evaluate
    from detbake.export.pipeline import export_onnx
    from detbake.images.pages import split_pages
    from detbake.models.families.custom.loader import CustomModel
    from detbake.models.heads.codings import AnchorBoxes, CenterSize, Distances
    from detbake.models.heads.field_codings import Keypoints, Masks, RotatedBoxes, Values
    from detbake.models.heads.scores import ScoreRule
    from detbake.serving.deepstream import package_deepstream
    from detbake.serving.triton_repository import package_triton
    from detbake.validation.chain import validate

__version__ = "0.3.0"

# onnxruntime's own builds report their use to Microsoft, unless this is set before they start.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
__all__ = [
    "AnchorBoxes",
    "CenterSize",
    "CheckError",
    "CustomModel",
    "DetbakeError",
    "Detections",
    "Detector",
    "Distances",
    "InputError",
    "Keypoints",
    "Masks",
    "Preprocess",
    "RotatedBoxes",
    "ScoreRule",
    "Tracker",
    "Values",
    "build_engine",
    "detect_video",
    "evaluate",
    "export_onnx",
    "label_images",
    "package_deepstream",
    "package_triton",
    "split_pages",
    "validate",
]

# Imported on first use, so that `--help` is instant and inference never loads torch.
_HOMES = {
    "CheckError": "core.errors",
    "DetbakeError": "core.errors",
    "InputError": "core.errors",
    "Detections": "core.detections",
    "Preprocess": "core.settings",
    "AnchorBoxes": "models.heads.codings",
    "CenterSize": "models.heads.codings",
    "Distances": "models.heads.codings",
    "CustomModel": "models.families.custom.loader",
    "Keypoints": "models.heads.field_codings",
    "Masks": "models.heads.field_codings",
    "RotatedBoxes": "models.heads.field_codings",
    "Values": "models.heads.field_codings",
    "ScoreRule": "models.heads.scores",
    "Detector": "deploy.detector",
    "build_engine": "deploy.backends.tensorrt.build",
    "export_onnx": "export.pipeline",
    "label_images": "deploy.labelling",
    "Tracker": "deploy.tracking",
    "detect_video": "deploy.video",
    "package_deepstream": "serving.deepstream",
    "package_triton": "serving.triton_repository",
    "evaluate": "evaluation.evaluate",
    "split_pages": "images.pages",
    "validate": "validation.chain",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detbake' has no attribute {name!r}")
    return getattr(import_module(f"detbake.{_HOMES[name]}"), name)
