"""The two models that run inside Triton's Python backend."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from detbake.core.detections import Detections
from detbake.core.errors import DetbakeError
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.served import to_served
from detbake.core.tensors import INPUT_NAME, SERVED_INPUT, Tensors
from detbake.deploy.detector import Detector
from detbake.deploy.runner import Prepared, finish_outputs
from detbake.images.letterbox import as_batch, fit
from detbake.images.reading import Encoded, read_image


class Pipeline:
    """Encoded images to boxes in their own pixels: a `Detector` whose runner is the network model."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Read the metadata from the model's config. Triton calls this once."""
        config = json.loads(arguments["model_config"])
        parameters = {key: value["string_value"] for key, value in config["parameters"].items()}
        metadata = Metadata.from_json(parameters[METADATA_KEY], "config.pbtxt")
        runner = _NetworkRunner(metadata, parameters["network"], int(parameters["network_batch"]))
        self._detector = Detector.from_runner(runner)

    def execute(self, requests: list[Any]) -> list[Any]:
        """Triton has batched these, and each may hold several images."""
        groups = [
            [
                Encoded(data, f"image {row} of request {index}")
                for row, data in enumerate(_input(request, SERVED_INPUT).flat)
            ]
            for index, request in enumerate(requests)
        ]
        results = self._detector.stream([image for group in groups for image in group], on_error=lambda error: None)
        found = {result.source: result for result in results}
        return [_respond([found.get(image.source) for image in group], self._detector.metadata) for group in groups]


def _input(request: Any, name: str) -> np.ndarray:
    return triton.get_input_tensor_by_name(request, name).as_numpy()


def _respond(results: Sequence[Detections | None], metadata: Metadata) -> Any:
    found = [result for result in results if result is not None]
    if len(found) < len(results):
        problem = f"image {results.index(None)} is damaged, or not a JPEG, PNG, WebP, BMP or TIFF"
        return triton.InferenceResponse(error=triton.TritonError(problem, triton.TritonError.INVALID_ARG))
    return _response(to_served(found, metadata))


def _response(tensors: Tensors) -> Any:
    return triton.InferenceResponse([triton.Tensor(name, values) for name, values in tensors.items()])


class _NetworkRunner:
    depth = 1

    def __init__(self, metadata: Metadata, model: str, batch_size: int) -> None:
        self.metadata, self.description, self.batch_size = metadata, model, batch_size

    def prepare(self, image: Any, color: Any) -> Prepared:
        return Prepared(*fit(read_image(image, color), self.metadata))

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], Tensors]:
        names = list(self.metadata.output_layouts())
        response = triton.InferenceRequest(
            model_name=self.description,
            requested_output_names=names,
            inputs=[triton.Tensor(INPUT_NAME, as_batch([item.payload for item in batch], self.metadata))],
            preferred_memory=triton.PreferredMemory(triton.TRITONSERVER_MEMORY_CPU),
        ).exec()
        if response.has_error():
            raise DetbakeError(f"{self.description} failed: {response.error().message()}")
        outputs = {name: triton.get_output_tensor_by_name(response, name).as_numpy().copy() for name in names}
        return lambda: finish_outputs(outputs, self.metadata)

    def streaming(self) -> "_NetworkRunner":
        return self

    def close(self) -> None:
        pass


class Network:
    """The ONNX file on onnxruntime, for a server that has only the Python backend."""

    def initialize(self, arguments: dict[str, str]) -> None:
        """Open the ONNX file. Triton calls this once."""
        from detbake.graph.session import open_session

        file = Path(arguments["model_repository"], arguments["model_version"], "model.onnx")
        self._session, _ = open_session(file.read_bytes(), "auto")

    def execute(self, requests: list[Any]) -> list[Any]:
        """Run each request by itself."""
        from detbake.graph.session import run_by_name

        return [_response(run_by_name(self._session, {INPUT_NAME: _input(each, INPUT_NAME)})) for each in requests]
