"""The kernels of the plan that TensorRT-RTX builds from an ONNX file, read from its builder's log. Needs no GPU."""

import math
import re
from dataclasses import dataclass

import tensorrt_rtx as trt

_BYTES = {"Float": 4, "Half": 2, "BFloat16": 2, "Int8": 1, "UInt8": 1, "FP8": 1, "Int32": 4, "Int64": 8, "Bool": 1}
_LAYER = re.compile(r"Name: (\S+), LayerType: (\w+), Inputs: (.*), Constants: .*, Outputs: (.*?), TacticName")
_TENSOR = re.compile(r"Dimensions: \[([\d,]*)\].*?Datatype: (\w+)")


@dataclass(frozen=True)
class Kernel:
    name: str
    megabytes: float
    """What it reads and writes, weights aside."""


class _Log(trt.ILogger):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def log(self, severity: object, message: str) -> None:
        self.lines += message.splitlines()


_LOG = _Log()  # TensorRT keeps the first logger that it is given


def plan_kernels(model: bytes) -> list[Kernel]:
    """The kernels of a serialised ONNX model with fixed shapes, in their order."""
    _LOG.lines.clear()
    builder = trt.Builder(_LOG)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, _LOG)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    if not parser.parse(model) or not builder.build_serialized_network(network, config):
        raise SystemExit("TensorRT-RTX could not build the model:\n" + "\n".join(_LOG.lines[-5:]))
    layers = [layer for layer in map(_LAYER.search, _LOG.lines) if layer and layer[2] not in ("wait", "signal")]
    if not layers:
        raise SystemExit("TensorRT-RTX's log lists no layers")
    return [Kernel(layer[1], _megabytes(layer[3] + layer[4])) for layer in layers]


def _megabytes(tensors: str) -> float:
    sizes = (_BYTES[kind] * math.prod(map(int, re.findall(r"\d+", shape))) for shape, kind in _TENSOR.findall(tensors))
    return sum(sizes) / 1e6
