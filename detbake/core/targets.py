"""What each export target means to whoever runs the file. `export.targets` adds how such a file is made."""

from dataclasses import dataclass

from detbake.core.settings import TargetName


@dataclass(frozen=True)
class TargetTraits:
    """No code compares a target's name; it asks for one of these."""

    builds_engines: bool
    """TensorRT can build the file: no shape depends on the data, and every operator keeps to TensorRT's limits."""
    prefers_cpu: bool
    """The file runs on the CPU unless a GPU is asked for by name."""
    integer_kernels: bool
    """onnxruntime fuses Q/DQ into integer kernels. Otherwise it executes them as written, to round as TensorRT does."""


TRAITS: dict[TargetName, TargetTraits] = {
    "tensorrt": TargetTraits(builds_engines=True, prefers_cpu=False, integer_kernels=False),
    "cpu": TargetTraits(builds_engines=False, prefers_cpu=True, integer_kernels=True),
}
