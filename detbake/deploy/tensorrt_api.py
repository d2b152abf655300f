"""Every call into TensorRT. The same calls serve TensorRT 10.3 and later, 11, and TensorRT-RTX."""

import importlib
import importlib.util
import logging
import os
from functools import cache
from pathlib import Path
from typing import Any

from detbake.core import progress
from detbake.core.errors import DetbakeError
from detbake.core.metadata import Metadata, ShapeProfile
from detbake.core.resources import has_nvidia_driver
from detbake.core.spec import INPUT_NAME

log = logging.getLogger(__name__)

_FULL, _RTX = "tensorrt", "tensorrt_rtx"
INSTALL_HINT = "install one with `pip install tensorrt-cu13` or, for RTX GPUs, `pip install tensorrt-rtx-cu13`"


def installed_module() -> str | None:
    """Full TensorRT if it can work here, since it has the plugin; else RTX, which builds without a GPU."""
    present = [name for name in (_FULL, _RTX) if importlib.util.find_spec(name)]
    if _RTX in present and (os.environ.get("POLYGRAPHY_USE_TENSORRT_RTX", "0") != "0" or not has_nvidia_driver()):
        return _RTX
    return present[0] if present else None


@cache
def load_tensorrt() -> "TensorRT":
    if (name := installed_module()) is None:
        raise DetbakeError(f"no TensorRT is installed; {INSTALL_HINT}")
    try:
        return TensorRT(importlib.import_module(name))
    except (ImportError, OSError) as error:
        raise DetbakeError(f"{name} is installed but cannot be loaded: {error}") from error


class TensorRT:
    """One for each process, as TensorRT keeps the first logger that it is given."""

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.is_rtx = trt.__name__ == _RTX
        self.version = tuple(int(part) for part in trt.__version__.split(".") if part.isdigit())
        self._errors: list[str] = []
        self._warnings: list[str] = []
        self._logger = self._make_logger()
        trt.init_libnvinfer_plugins(self._logger, "")

    def has_plugin(self, name: str) -> bool:
        return any(creator.name == name for creator in self.trt.get_plugin_registry().all_creators)

    def build(self, model: bytes, metadata: Metadata, shapes: ShapeProfile, tf32: bool, timing_cache: Path) -> bytes:
        """A strongly typed plan: every precision is the one written in the graph."""
        from polygraphy import config as polygraphy_config

        polygraphy_config.USE_TENSORRT_RTX = self.is_rtx  # read when the backend is imported
        from polygraphy.backend.trt import CreateConfig, Profile, engine_bytes_from_network
        from polygraphy.exception import PolygraphyException
        from polygraphy.logger import G_LOGGER

        parsed = self.parse(model)
        cache = None if self.is_rtx else str(timing_cache)  # RTX times its kernels on the user's GPU instead
        extents = (metadata.input_shape(*extent) for extent in (shapes.min, shapes.opt, shapes.max))
        try:
            with G_LOGGER.verbosity(G_LOGGER.CRITICAL + 1):  # polygraphy logs to standard output
                config = CreateConfig(
                    tf32=tf32,
                    profiles=[Profile().add(INPUT_NAME, *extents)],
                    load_timing_cache=cache,
                    progress_monitor=self._make_monitor(),
                    profiling_verbosity=self.trt.ProfilingVerbosity.LAYER_NAMES_ONLY,
                )
                plan = bytes(engine_bytes_from_network(parsed, config, cache))
        except PolygraphyException as error:
            raise self._failure("could not build the engine", error) from error
        for warning in dict.fromkeys(self._warnings):
            # RTX only warns of shapes in the profile that the graph cannot take, and the engine then fails on them.
            if "profile" in warning.lower():
                raise DetbakeError(f"the graph does not fit the range of shapes: {warning}")
            log.debug("TensorRT: %s", warning)
        return plan

    def parse(self, model: bytes) -> tuple[Any, Any, Any]:
        """The builder, the network, and the parser that owns the network's weights."""
        trt = self.trt
        self._errors.clear()
        self._warnings.clear()
        try:
            builder = trt.Builder(self._logger)
        except (TypeError, RuntimeError) as error:  # how the bindings report that there is no usable GPU
            raise self._failure("could not start its builder, which needs an NVIDIA GPU and driver", error) from error
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(model):
            reasons = "; ".join(parser.get_error(index).desc() for index in range(parser.num_errors))
            raise DetbakeError(f"TensorRT could not parse the graph: {reasons}")
        return builder, network, parser

    def _failure(self, what: str, fallback: object) -> DetbakeError:
        return DetbakeError(f"TensorRT {what}: {'; '.join(self._errors[:3]) or fallback}")

    def _make_logger(self) -> Any:
        trt, errors, warnings = self.trt, self._errors, self._warnings

        class Logger(trt.ILogger):  # type: ignore[name-defined]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.WARNING):
                    (warnings if severity == trt.ILogger.WARNING else errors).append(" ".join(message.split()))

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
