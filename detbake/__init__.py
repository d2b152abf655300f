"""Turn a trained detector into one checked ONNX file and a TensorRT engine, and run either."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from detbake.core.detections import Detections
    from detbake.core.errors import CheckError, DetbakeError, InputError
    from detbake.deploy.build import build_engine
    from detbake.deploy.detector import Detector
    from detbake.export.pipeline import export_onnx

__version__ = "0.1.0"
__all__ = ["CheckError", "DetbakeError", "Detections", "Detector", "InputError", "build_engine", "export_onnx"]

# Imported on first use, so that `--help` is instant and inference never loads torch.
_HOMES = {
    "CheckError": "core.errors",
    "DetbakeError": "core.errors",
    "InputError": "core.errors",
    "Detections": "core.detections",
    "Detector": "deploy.detector",
    "build_engine": "deploy.build",
    "export_onnx": "export.pipeline",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'detbake' has no attribute {name!r}")
    return getattr(import_module(f"detbake.{_HOMES[name]}"), name)
