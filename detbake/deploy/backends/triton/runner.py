"""A model that Triton serves, as a runner. The server does all the work, so `prepare` is the whole request."""

import importlib
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from detbake.core.errors import DetbakeError, InputError
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.served import served_layouts
from detbake.core.settings import Color
from detbake.core.tensors import SERVED_INPUT, Tensors
from detbake.deploy.runner import Prepared, Request
from detbake.images.reading import ImageLike, encode

_ADDRESS = re.compile(r"(http|grpc)(s?)://([^/@]+)/(?:v2/models/)?([\w.-]+)/?")
_TIMEOUT = 60
_BAD_IMAGE = re.compile(r"\w+ \d+ is damaged")
_BAD_INPUT = ("400", "StatusCode.INVALID_ARGUMENT")


class TritonRunner:
    """A `Runner` for a pipeline that `detbake package` wrote.

    Raises:
        InputError: The address names no such pipeline, or the `request` changes what the server fixes.
        DetbakeError: Triton's client is missing, or the server cannot be reached.
    """

    batch_size = 1
    depth = 8

    def __init__(self, address: str, request: Request) -> None:
        if not (match := _ADDRESS.fullmatch(address)):
            raise InputError(
                "a served model's address is http://HOST:PORT/NAME or grpc://HOST:PORT/NAME, or https or grpcs"
            )
        self._address = address
        protocol, self._is_secure, self._server, self._model = match.groups()
        try:
            self._api: Any = importlib.import_module(f"tritonclient.{protocol}")
        except (ImportError, RuntimeError) as error:
            raise DetbakeError('a served model needs Triton\'s client: pip install "detbake[triton]"') from error
        self.description, self._is_grpc, self._is_closed = f"Triton at {address}", protocol == "grpc", False
        self._own = threading.local()  # the HTTP client cannot be shared between threads
        if self._is_grpc:
            config = self._ask("get_model_config", as_json=True)["config"]
        else:
            config = self._ask("get_model_config")
        if METADATA_KEY not in config.get("parameters", {}):
            raise InputError(f"{address} is not a pipeline that `detbake package` wrote")
        self.metadata = Metadata.from_json(config["parameters"][METADATA_KEY]["string_value"], address)
        if request.size or request.batch or request.settle(self.metadata) != (self.metadata, None):
            raise InputError(
                f"the server fixes the size, the batch and NMS ({self.metadata.nms.describe()}); only conf may rise"
            )

    def prepare(self, image: ImageLike, color: Color | None) -> Prepared:
        """Send one image, and wait for the server's answer.

        Raises:
            InputError: The server cannot decode the image.
        """
        encoded, tensor = encode(image, color), self._api.InferInput(SERVED_INPUT, [1, 1], "BYTES")
        tensor.set_data_from_numpy(np.array([[encoded.data]], object))
        try:
            result = self._ask("infer", [tensor])
        except InputError as error:
            raise InputError(f"cannot decode {encoded.source}: {error}") from error
        return Prepared({name: result.as_numpy(name) for name in served_layouts(self.metadata)}, None)

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], Tensors]:
        """Hand over the answer that `prepare` already has."""
        return lambda: batch[0].payload

    @property
    def survives_fork(self) -> bool:
        """gRPC's own threads do not."""
        return not self._is_grpc

    def reopened(self, thresholds: np.ndarray) -> "TritonRunner":
        """The same served model, on connections of its own."""
        return TritonRunner(self._address, Request(float(thresholds.min())))

    def streaming(self) -> "TritonRunner":
        """The same runner, since a stream already prepares several images at once."""
        return self

    def close(self) -> None:
        """Drop the connections."""
        self._is_closed, self._own = True, threading.local()

    def _ask(self, method: str, *arguments: Any, **options: Any) -> Any:
        if self._is_closed:
            raise DetbakeError("this Detector is closed")
        try:
            if not hasattr(self._own, "client"):
                limits = {} if self._is_grpc else {"connection_timeout": _TIMEOUT, "network_timeout": _TIMEOUT}
                self._own.client = self._api.InferenceServerClient(self._server, ssl=bool(self._is_secure), **limits)
            options |= {"client_timeout": _TIMEOUT} if self._is_grpc else {}
            return getattr(self._own.client, method)(self._model, *arguments, **options)
        except self._api.InferenceServerException as error:
            if error.status() in _BAD_INPUT and _BAD_IMAGE.match(error.message()):
                raise InputError(error.message()) from error
            raise DetbakeError(f"{self.description} failed: {error.message()}") from error
        except Exception as error:  # sockets, TLS and the HTTP parser raise unrelated types
            raise DetbakeError(f"cannot reach {self.description}: {error}") from error
