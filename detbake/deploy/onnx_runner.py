"""Running an ONNX artifact on onnxruntime."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from detbake.core.errors import DetbakeError, InputError
from detbake.core.files import read_input
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.spec import INPUT_NAME, Color, Device
from detbake.deploy.runner import Prepared, Request, batch_size, finish_outputs, input_size
from detbake.images.prepare import as_input, letterbox
from detbake.images.reading import Picture, read_picture
from detbake.plugins.reference import NmsOutputs
from detbake.plugins.session import open_session


class OnnxRunner:
    depth = 1

    def __init__(self, path: Path, device: Device, request: Request) -> None:
        self._session, self.description = _open(read_input(path), path, device)
        text = self._session.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        self.metadata, settings = request.settle(Metadata.from_json(text, path) if text else _explain(path))
        if settings is not None:
            from detbake.plugins.artifact import read_artifact, with_nms  # onnx is slow to import and rarely needed

            model, self.metadata = with_nms(*read_artifact(path), self.metadata.nms_form, settings)
            self._session, self.description = _open(model.SerializeToString(), path, device)
        self.batch_size = batch_size(self.metadata, request.batch)
        self._size = input_size(self.metadata, request.size)

    def prepare(self, picture: Picture, color: Color | None) -> Prepared:
        return Prepared(*letterbox(read_picture(picture, color), self._size, self.metadata.preprocess))

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], NmsOutputs]:
        return lambda: self._run([item.payload for item in batch])

    def close(self) -> None:
        self._session = None

    def _run(self, canvases: Sequence[np.ndarray]) -> NmsOutputs:
        metadata, session = self.metadata, self._session
        if session is None:
            raise DetbakeError("this Detector is closed")
        filled = [*canvases, *[canvases[-1]] * ((metadata.batch or 0) - len(canvases))]
        try:
            outputs = session.run(None, {INPUT_NAME: as_input(np.stack(filled), metadata)})
        except Exception as error:  # onnxruntime's errors share no base class
            raise DetbakeError(f"{self.description} failed: {error}") from error
        return finish_outputs(outputs, metadata)


def _open(model: bytes, path: Path, device: Device) -> tuple[ort.InferenceSession, str]:
    try:
        return open_session(model, device)
    except DetbakeError:
        raise
    except Exception as error:
        _explain(path)
        raise InputError(f"onnxruntime {ort.__version__} cannot load {path}: {error}") from error


def _explain(path: Path) -> Metadata:
    """Our own reader has the clear messages for files that are damaged or foreign."""
    from detbake.plugins.artifact import read_artifact

    return read_artifact(path)[1]
