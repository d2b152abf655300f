"""Choosing the runner for an artifact."""

from pathlib import Path

from detbake.core.addresses import refuse_address
from detbake.core.errors import InputError
from detbake.core.settings import Device
from detbake.deploy.artifact_files import is_engine
from detbake.deploy.runner import Request, Runner


def open_runner(artifact: str, metadata: Path | None, device: Device, request: Request) -> Runner:
    """Each runtime is imported only when it is used."""
    if artifact.startswith("hf://"):
        raise InputError(f"{artifact} is a checkpoint. Export it first with: detbake export {artifact} -o model.onnx")
    if "://" in artifact:
        from detbake.deploy.backends.triton.runner import TritonRunner

        return TritonRunner(artifact, request)
    refuse_address(artifact)
    if is_engine(path := Path(artifact)):
        from detbake.deploy.backends.tensorrt.runner import open_engine

        if device == "cpu":
            raise InputError(f"{path} is an engine, which cannot run on the CPU; use its ONNX file")
        return open_engine(path, metadata, request)
    from detbake.deploy.backends.onnxruntime.runner import OnnxRunner

    if metadata is not None:
        raise InputError(f"--metadata is for engines, whose names end in .engine, .plan or .trt; got {path}")
    return OnnxRunner(path, device, request)
