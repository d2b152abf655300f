"""`detbake package`"""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from detbake.cli.options import MetadataOption
from detbake.cli.overwrite import OverwriteOption
from detbake.core.errors import InputError

log = logging.getLogger(__name__)


def package(
    artifact: Annotated[Path, Argument(help="An ONNX file or an engine.")],
    triton: Annotated[Path | None, Option(help="The folder of a Triton model repository, new or existing.")] = None,
    deepstream: Annotated[Path | None, Option(help="The folder for DeepStream's files, new or existing.")] = None,
    batch: Annotated[int | None, Option(help="For DeepStream: streams, if the batch is dynamic.  [default: 1]")] = None,
    name: Annotated[str | None, Option(help="What clients ask for.  [default: the artifact's]")] = None,
    backend: Annotated[
        Literal["auto", "python"], Option(help="auto is TensorRT's or onnxruntime's own; python runs on any Triton.")
    ] = "auto",
    instances: Annotated[int | None, Option(help="Processes that decode and scale images.  [default: 2]")] = None,
    metadata: MetadataOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a Triton model repository or the files for DeepStream, and print the command that runs them.

    \b
    detbake package best.engine --triton models/
    detbake package best.onnx --triton models/ --backend python
    detbake package best.onnx --deepstream deepstream/
    """
    if deepstream is not None and triton is None:
        from detbake.serving.deepstream import package_deepstream

        if (name, backend, instances, metadata) != (None, "auto", None, None):
            raise InputError("--name, --backend, --instances and --metadata are for --triton; leave them out")
        command = package_deepstream(artifact, deepstream, batch=batch, overwrite=overwrite)
        log.info("Wrote %s. Where DeepStream is installed, run this with a video's path or URI:", deepstream)
        print(command, "VIDEO")
        return
    if triton is None or deepstream is not None:
        raise InputError("package takes either --triton DIR or --deepstream DIR")
    if batch is not None:
        raise InputError("--batch is for --deepstream; Triton fills whatever batch the artifact takes")

    from detbake.serving.triton_repository import LAUNCHER, package_triton

    instances = 2 if instances is None else instances
    name = package_triton(
        artifact, triton, name=name, backend=backend, instances=instances, metadata=metadata, overwrite=overwrite
    )
    needs = "numpy opencv-python-headless pillow" + " onnxruntime" * (backend == "python")
    log.info("Wrote %s. The server's Python needs: pip install %s", triton / name, needs)
    log.info("It will answer at http://localhost:8000/%s and grpc://localhost:8001/%s once you run:", name, name)
    print(shlex.join(["python3", str(triton / LAUNCHER)]))
