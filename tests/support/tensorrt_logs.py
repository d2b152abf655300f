"""What TensorRT 10 and 11 log in builds and loads that succeed, replayed through TensorRT-RTX's real builder.

The lines come from public logs, from NVIDIA/TensorRT's own notebooks and from the parser's source, onnx-tensorrt.
"""

from contextlib import contextmanager
from unittest import mock

BUILD_WARNINGS = [
    # Every 10.x build through Polygraphy, which queries each preview feature.
    "profileSharing0806 is on by default in TensorRT 10.0. This flag is deprecated and has no effect.",
    # The parser of 10.x and 11.x.
    "ModelImporter.cpp:797: Make sure output labels has Int64 binding.",
    "onnxOpImporters.cpp:6641: Attribute pType not found in plugin node! Ensure that the plugin creator has a default "
    "value defined or the engine may fail to build.",
    # 10.x on a Jetson Orin.
    "Tactic Device request: 1000MB Available: 302MB. Device memory is insufficient to use tactic.",
    "UNSUPPORTED_STATE: Skipping tactic 44 due to insufficient memory on requested size of 1048576000 detected for "
    "tactic 0x6e2a3c7a7fc5e4e1.",
    # 10.7, in INT8.
    "Missing scale and zero-point for tensor /model.23/TopK_output_1, expect fall back to non-int8 implementation for "
    "any layer consuming or producing given tensor",
    "[RemoveDeadLayers] Input Tensor turn_indicators is unused or used only at compile-time, but is not being removed.",
]
# TensorRT 11 logs a tactic that it skips as an error, and carries on.
BUILD_ERRORS = ["Error Code 2: OutOfMemory (Requested size was 3450470400 bytes.)"]
LOAD_WARNINGS = [
    "Using an engine plan file across different models of devices is not recommended and is likely to affect "
    "performance or even cause errors."
]
LOAD_OUT_OF_MEMORY = [
    "[defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)",
    "[engine.cpp::readEngineFromArchive::1091] Error Code 2: OutOfMemory (Requested size was 5244672 bytes.)",
]


@contextmanager
def replayed_in_builds():
    """Every build first logs those lines. Yields the list of builders that did."""
    import tensorrt_rtx as trt

    real, builders = trt.Builder.build_serialized_network, []

    def build(builder, network, config):
        builders.append(builder)
        for severity, lines in ((trt.ILogger.WARNING, BUILD_WARNINGS), (trt.ILogger.ERROR, BUILD_ERRORS)):
            for line in lines:
                builder.logger.log(severity, line)
        return real(builder, network, config)

    with mock.patch.object(trt.Builder, "build_serialized_network", build):
        yield builders
