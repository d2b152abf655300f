"""`detbake package`"""

import logging
import shlex
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from detbake.cli.options import MetadataOption
from detbake.cli.overwrite import OverwriteOption

log = logging.getLogger(__name__)


def package(
    artifact: Annotated[Path, Argument(help="An ONNX file or an engine.")],
    triton: Annotated[Path, Option(help="The folder of a Triton model repository, new or existing.")],
    name: Annotated[str | None, Option(help="What clients ask for.  [default: the artifact's]")] = None,
    backend: Annotated[
        Literal["auto", "python"], Option(help="auto is TensorRT's or onnxruntime's own; python runs on any Triton.")
    ] = "auto",
    instances: Annotated[int, Option(help="Processes that decode and scale images.")] = 2,
    metadata: MetadataOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Write a Triton model repository, from encoded images to boxes, and print the command that serves it.

    \b
    detbake package best.engine --triton models/
    detbake package best.onnx --triton models/ --backend python
    """
    from detbake.serving.triton_repository import LAUNCHER, package_triton

    name = package_triton(
        artifact, triton, name=name, backend=backend, instances=instances, metadata=metadata, overwrite=overwrite
    )
    needs = "numpy opencv-python-headless pillow" + " onnxruntime" * (backend == "python")
    log.info("Wrote %s. The server's Python needs: pip install %s", triton / name, needs)
    log.info("It will answer at http://localhost:8000/%s and grpc://localhost:8001/%s once you run:", name, name)
    print(shlex.join(["python3", str(triton / LAUNCHER)]))
