"""onnxruntime sessions that compute what the graph says."""

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from detbake.core.errors import DetbakeError
from detbake.core.metadata import METADATA_KEY, Metadata
from detbake.core.resources import has_nvidia_driver, usable_cores
from detbake.core.settings import Device
from detbake.core.targets import TRAITS, TargetTraits

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_VERSION = tuple(int(part) for part in ort.__version__.split(".")[:2])
_PRODUCT = Path(__file__).with_name("integer_product.onnx")
"""One MatMulInteger of uint8 `a` and int8 `b`, both [16, 16]. It is a file because onnx may not be installed."""
_METADATA_PROPS = 14
"""The number of that field in ONNX's ModelProto."""

if os.environ["ORT_DISABLE_TELEMETRY"] == "1":  # for a program that started onnxruntime before it imported detbake
    ort.disable_telemetry_events()


def open_session(
    model: bytes, device: Device, threads: int | None = None, for_cpu: Callable[[], bytes] | None = None
) -> tuple[ort.InferenceSession, str]:
    """Open a session, and say in words where it runs.

    The `device` "auto" takes CUDA where it works, and gives the reason where it does not. On the CPU, the model that
    `for_cpu` gives takes the place of `model`.

    Raises:
        DetbakeError: The `device` is "cuda", and that does not work.
    """
    name, reason = f"onnxruntime {ort.__version__}", ""
    if device == "cuda" or (device == "auto" and not _traits(model).prefers_cpu):
        try:
            return cuda_session(model), f"{name} on CUDA"
        except RuntimeError as error:
            if device == "cuda":
                raise DetbakeError(f"cannot run on CUDA: {error}") from error
            reason = f" ({error})"
    return cpu_session(for_cpu() if for_cpu else model, threads), f"{name} on the CPU{reason}"


def run_by_name(session: ort.InferenceSession, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Run a session, and return all its outputs by name."""
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def runs_on_cpu(session: ort.InferenceSession) -> bool:
    """Whether the session has no CUDA provider."""
    return _CUDA not in session.get_providers()


def stored_metadata(model: bytes, source: object) -> Metadata | None:
    """The metadata in a serialised model, if it has any, read without onnx and without parsing the graph.

    onnxruntime shows it only after the options that depend on it have been set.

    Raises:
        InputError: The metadata is not valid. `source` names the file in the message.
    """

    def fields_of(message: bytes, number: int) -> list[bytes]:
        fields = UnknownFieldSet(Empty.FromString(message))
        return [field.data for field in fields if field.field_number == number and isinstance(field.data, bytes)]

    with contextlib.suppress(DecodeError):
        for entry in fields_of(model, _METADATA_PROPS):
            if fields_of(entry, 1) == [METADATA_KEY.encode()]:
                return Metadata.from_json(b"".join(fields_of(entry, 2)), source)
    return None


def _traits(model: bytes) -> TargetTraits:
    metadata = stored_metadata(model, "the model")
    return metadata.traits if metadata else TRAITS["tensorrt"]


def cpu_session(model: bytes, threads: int | None = None) -> ort.InferenceSession:
    """A session on the CPU, with `threads` or else all usable cores, and the options that the model's target needs."""
    metadata = stored_metadata(model, "the model")
    integer_kernels = metadata is not None and metadata.traits.integer_kernels
    is_safe = metadata is not None and metadata.fits_16_bits
    options = _options(threads, literal=not integer_kernels)
    if integer_kernels and not is_safe and b"QuantizeLinear" in model and _saturates():
        options.add_session_config_entry("session.x64quantprecision", "1")  # exact, but slower
    return _create(model, options, [_CPU])


def _create(model: bytes, options: ort.SessionOptions, providers: list[Any]) -> ort.InferenceSession:
    if _VERSION < (1, 30) and b"QuantizeLinear" in model and not _traits(model).integer_kernels:
        model = _quantizing_in_fp32(model)
    # Before 1.32 it moves zero padding into a MaxPool, where padding means minus infinity.
    disabled = ["Pad_Fusion"] if _VERSION < (1, 32) else []
    # With its fallback, a session whose CUDA run fails would print to standard output and carry on on the CPU.
    return ort.InferenceSession(model, options, providers, disabled_optimizers=disabled, enable_fallback=0)


def _quantizing_in_fp32(model: bytes) -> bytes:
    """Before 1.30, the CPU's QuantizeLinear cuts FP16 values off in place of rounding them, which ruins INT8."""
    import onnx

    parsed = onnx.load_from_string(model)
    for index, node in reversed(list(enumerate(parsed.graph.node))):
        for place in (0, 1) if node.op_type == "QuantizeLinear" else ():
            cast = onnx.helper.make_node(
                "Cast", [node.input[place]], [f"{node.output[0]}.wide{place}"], to=onnx.TensorProto.FLOAT
            )
            node.input[place] = cast.output[0]
            parsed.graph.node.insert(index, cast)
    return parsed.SerializeToString()


@cache
def _saturates() -> bool:
    """Whether this CPU's uint8 by int8 products overflow 16 bits on the way, as they do on x86 without VNNI."""
    feed = {"a": np.full((16, 16), 255, np.uint8), "b": np.full((16, 16), 127, np.int8)}
    return bool(cpu_session(_PRODUCT.read_bytes(), 1).run(None, feed)[0].min() != 16 * 255 * 127)


def cuda_session(model: bytes, profile_prefix: str = "") -> ort.InferenceSession:
    """Open a session on the CUDA provider, which writes a profile if there is a `profile_prefix`.

    Raises:
        RuntimeError: The provider does not work here. The message gives the reason.
    """
    if _CUDA not in ort.get_available_providers():
        raise RuntimeError("this onnxruntime was built without CUDA")
    if not has_nvidia_driver():
        raise RuntimeError("no NVIDIA driver")
    options = _options()
    options.enable_profiling, options.profile_file_prefix = bool(profile_prefix), profile_prefix
    try:
        with contextlib.redirect_stdout(sys.stderr):  # onnxruntime prints its advice among our results
            ort.preload_dlls()
            # TF32 is on by default, and would quietly cut FP32 to ten bits of mantissa.
            session = _create(model, options, [(_CUDA, {"use_tf32": 0}), _CPU])
    except Exception as error:  # onnxruntime's errors share no base class
        raise RuntimeError(f"the CUDA provider failed: {error}") from error
    if _CUDA not in session.get_providers():
        raise RuntimeError("the CUDA provider could not load its CUDA and cuDNN libraries, or found no GPU")
    return session


def cpu_fallbacks(model: bytes, feed: Mapping[str, np.ndarray]) -> Counter[str]:
    """Count the operators that the CUDA provider leaves to the CPU, from the profile of one run.

    Raises:
        RuntimeError: The provider does not work here.
    """
    with tempfile.TemporaryDirectory(prefix="detbake-") as folder:
        session = cuda_session(model, str(Path(folder, "profile")))
        try:
            session.run(None, feed)
        except Exception as error:  # cuDNN is loaded only by the first run
            raise RuntimeError(f"the CUDA provider failed: {error}") from error
        return nodes_on_cpu(Path(session.end_profiling()))


def nodes_on_cpu(profile: Path) -> Counter[str]:
    """How many nodes of each operator ran on the CPU, from a session's profile."""
    details = (event.get("args", {}) for event in json.loads(profile.read_bytes()))
    return Counter(detail["op_name"] for detail in details if detail.get("provider") == _CPU)


def _options(threads: int | None = None, literal: bool = True) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY  # every error also arrives as an exception
    options.intra_op_num_threads = threads or usable_cores()
    if literal:  # execute Q/DQ as written, since the integer kernels round differently from TensorRT's
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    # A model that comes as bytes could otherwise read its weights from any file below the working folder.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    # Between runs, spinning threads would take the cores that decode the next image.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
