"""Every call into TensorRT. The same calls serve TensorRT 10.3 and later, 11, and TensorRT-RTX.

Only a call's result decides whether it worked. Good builds log warnings, and even errors, whose text changes between
versions, so the log is only ever shown.

A test checks each name used here against those bindings. It knows TensorRT's objects by their variables' names.
"""

import importlib
import importlib.util
import logging
import os
from collections import deque
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from detbake.core import progress
from detbake.core.errors import DetbakeError, InputError
from detbake.core.metadata import Metadata, ShapeProfile
from detbake.core.resources import has_nvidia_driver
from detbake.core.tensors import INPUT_NAME
from detbake.deploy.artifact_files import tensorrt_name
from detbake.deploy.backends.tensorrt.cuda.driver import find_gpu
from detbake.deploy.backends.tensorrt.cuda.network import Layout

log = logging.getLogger(__name__)

_FULL, _RTX = "tensorrt", "tensorrt_rtx"
INSTALL_HINT = (
    "install detbake's `tensorrt` extra, or `pip install tensorrt-cu13`; for RTX GPUs, `rtx` or `tensorrt-rtx-cu13`. "
    "A CUDA 12 driver needs the `tensorrt-cu12` or `rtx-cu12` extra. On a Jetson, create the virtual environment with "
    "--system-site-packages"
)


def installed_module(rtx: bool | None = None) -> str | None:
    """The name of the installed TensorRT module, or None.

    Where both are installed, `rtx` chooses. By default that is full TensorRT, for its plugin, unless there is no GPU.
    """
    present = [name for name in (_FULL, _RTX) if importlib.util.find_spec(name)]
    if rtx is None:
        rtx = os.environ.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != "0" or not has_nvidia_driver()
    return (present[-1] if rtx else present[0]) if present else None


def load_tensorrt(rtx: bool | None = None) -> "TensorRT":
    """The TensorRT that `installed_module` chooses. Raises DetbakeError if there is none, or it cannot be loaded."""
    if (name := installed_module(rtx)) is None:
        raise DetbakeError(f"no TensorRT is installed; {INSTALL_HINT}")
    return _import(name)


@cache
def _import(name: str) -> "TensorRT":
    try:
        return TensorRT(importlib.import_module(name))
    except (ImportError, OSError) as error:
        raise DetbakeError(f"{name} is installed but cannot be loaded: {error}") from error


class TensorRT:
    """An imported TensorRT. A process has only one, as TensorRT keeps the first logger that it is given."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = trt.__name__ == _RTX
        self.version = tuple(int(part) for part in trt.__version__.split(".") if part.isdigit())
        self._errors: deque[str] = deque(maxlen=100)
        self._warnings: deque[str] = deque(maxlen=100)
        self._logger = self._make_logger()
        trt.init_libnvinfer_plugins(self._logger, "")  # needed before parsing, and before loading an engine

    def __str__(self) -> str:
        return tensorrt_name(self.is_rtx, self.version)

    def has_plugin(self, name: str) -> bool:
        """Whether version 1 of the named plugin is registered."""
        registry = self.trt.get_plugin_registry()
        # Not `all_creators`, which is None as soon as one creator is of a kind that the bindings do not know.
        return registry.get_creator(name, "1", "") is not None

    def build(
        self, model: bytes, metadata: Metadata, shapes: ShapeProfile, tf32: bool, timing_cache: Path | None
    ) -> bytes:
        """Build a strongly typed plan, in which every precision is the one written in the graph.

        Raises:
            DetbakeError: TensorRT cannot parse or build the model.
        """
        from polygraphy import config as polygraphy_config

        polygraphy_config.USE_TENSORRT_RTX = self.is_rtx  # read when the backend is imported
        from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network
        from polygraphy.exception import PolygraphyException
        from polygraphy.logger import G_LOGGER

        builder, network, parser = self.parse(model)
        cache = timing_cache and str(timing_cache)
        extents = (metadata.input_shape(*extent) for extent in (shapes.min, shapes.opt, shapes.max))
        try:
            with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):  # polygraphy logs to standard output
                make_config = CreateConfig(
                    tf32=tf32,
                    profiles=[Profile().add(INPUT_NAME, *extents)],
                    load_timing_cache=cache,
                    progress_monitor=self._make_monitor(),
                    profiling_verbosity=self.trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
                )
                config = make_config(builder, network)
                if self.is_rtx and (gpu := find_gpu()) and gpu.capability == (7, 5):  # RTX's default leaves Turing out
                    config.num_compute_capabilities = 1
                    config.set_compute_capability(self.trt.ComputeCapability.SM75, 0)
                plan = bytes(engine_bytes_from_network((builder, network, parser), config, cache))
        except PolygraphyException as error:
            raise self.failure("could not build the engine", error) from error
        return plan

    def parse(self, model: bytes) -> tuple[Any, Any, Any]:
        """Parse a model, and return the builder, the network, and the parser that owns the network's weights.

        Raises:
            DetbakeError: The builder cannot start, or the parser refuses the model.
        """
        trt = self.trt
        self._errors.clear()
        try:
            builder = trt.Builder(self._logger)
        except (TypeError, RuntimeError) as error:  # how the bindings report that there is no usable GPU
            raise self.failure(
                "could not start its builder, which needs a GPU and a driver for its CUDA", error
            ) from error
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(model):
            reasons = "; ".join(problem.desc() for problem in map(parser.get_error, range(parser.num_errors)))
            raise DetbakeError(f"TensorRT could not parse the graph: {reasons}")
        return builder, network, parser

    def load(self, plan: bytes) -> "LoadedEngine":
        """Deserialise a plan.

        Raises:
            InputError: TensorRT refuses the plan itself.
        """
        self._errors.clear()
        self._warnings.clear()
        try:
            runtime = self.trt.Runtime(self._logger)
        except (TypeError, RuntimeError) as error:
            raise self.failure("could not start its runtime", error) from error
        if (engine := runtime.deserialize_cuda_engine(plan)) is None:
            raise self.failure("refused it", "no reason given", InputError)
        for warning in dict.fromkeys(self._warnings):  # such as that the plan is from another model of GPU
            log.warning("TensorRT: %s", warning)
        return LoadedEngine(self, runtime, engine)

    def failure(self, what: str, fallback: object, kind: type[DetbakeError] = DetbakeError) -> DetbakeError:
        """An error that carries what TensorRT has logged."""
        # The last ones: TensorRT 11 also logs an error for each tactic that it skips, and then carries on.
        reasons = "; ".join(list(dict.fromkeys(self._errors))[-4:]) or str(fallback)
        self._errors.clear()
        return kind(f"TensorRT {what}: {reasons}")

    def _make_logger(self) -> Any:
        trt, errors, warnings = self.trt, self._errors, self._warnings

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.WARNING):
                    line = " ".join(message.split())
                    (warnings if severity == trt.ILogger.WARNING else errors).append(line)
                    log.debug("TensorRT: %s", line)

        return Logger()

    def _make_monitor(self) -> Any:
        report = progress.listener.get()
        totals: dict[str, int] = {}

        class Monitor(self.trt.IProgressMonitor):  # type: ignore[name-defined]
            def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
                totals[phase] = steps
                report(phase, 0, steps)

            def step_complete(self, phase: str, step: int) -> bool:
                report(phase, step + 1, totals.get(phase))
                return True

            def phase_finish(self, phase: str) -> None:
                steps = totals.pop(phase, 0)
                report(phase, steps, steps)

        return Monitor()


class LoadedEngine:
    """A deserialised engine, with the layouts of its tensors and the range of its input."""

    def __init__(self, tensorrt: TensorRT, runtime: Any, engine: Any) -> None:
        # In this order, so that the engine is destroyed before the runtime that made it.
        self.engine, self._runtime, self.tensorrt = engine, runtime, tensorrt
        self.tensors: dict[str, Layout] = {
            name: (tuple(engine.get_tensor_shape(name)), np.dtype(tensorrt.trt.nptype(engine.get_tensor_dtype(name))))
            for name in map(engine.get_tensor_name, range(engine.num_io_tensors))
        }
        """A free axis is -1."""
        shape = self.tensors[INPUT_NAME][0] if INPUT_NAME in self.tensors else ()
        self.is_dynamic = -1 in shape
        bounds = engine.get_tensor_profile_shape(INPUT_NAME, 0) if self.is_dynamic else [shape] * 3
        self.input_range = [tuple(bound) for bound in bounds]
        """The least, the tuned and the largest shape of `images`."""

    def bind(self, shape: tuple[int, ...]) -> "EngineBinding":
        """Make an execution context for one shape of `images`."""
        return EngineBinding(self, shape)


class EngineBinding:
    """An execution context that keeps one input shape."""

    def __init__(self, loaded: LoadedEngine, shape: tuple[int, ...]) -> None:
        tensorrt, engine = loaded.tensorrt, loaded.engine
        if tensorrt.is_rtx:
            # By default RTX swaps in faster kernels later, which a CUDA graph would never see.
            runtime_config = engine.create_runtime_config()
            eager = tensorrt.trt.DynamicShapesKernelSpecializationStrategy.EAGER
            runtime_config.dynamic_shapes_kernel_specialization_strategy = eager
            context = engine.create_execution_context(runtime_config)
        else:
            runtime_config, context = None, engine.create_execution_context()
        if context is None:
            raise tensorrt.failure(
                "could not prepare the engine; a smaller batch or size needs less memory", "no reason given"
            )
        if loaded.is_dynamic and not context.set_input_shape(INPUT_NAME, shape):
            raise tensorrt.failure(f"refused the input shape {list(shape)}", "it is outside the profile", InputError)
        self._context, self._runtime_config, self._loaded = context, runtime_config, loaded
        names = [name for name in loaded.tensors if name != INPUT_NAME]
        self.outputs: Mapping[str, Layout] = {
            name: (tuple(context.get_tensor_shape(name)), loaded.tensors[name][1]) for name in names
        }

    def enqueue(self, addresses: Mapping[str, int], stream: int) -> None:
        """Put one run on the stream, with each tensor at its device address. Raises DetbakeError on a refusal."""
        context = self._context
        is_bound = all(context.set_tensor_address(name, address) for name, address in addresses.items())
        if not (is_bound and context.execute_async_v3(stream)):
            raise self._loaded.tensorrt.failure("could not enqueue the engine", "no reason given")
