"""`detbake doctor`"""

import importlib.util
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from detbake.core.errors import CheckError

if TYPE_CHECKING:
    from detbake.deploy.machine import Finding


def doctor(
    onnx: Annotated[Path | None, Argument(help="An ONNX file to try on onnxruntime's CUDA provider.")] = None,
) -> None:
    """Examine this machine, and prove as much of the path as it allows.

    \b
    detbake doctor
    detbake doctor best.onnx
    """
    log = logging.getLogger("detbake")
    if log.level == logging.INFO:  # the findings say it all
        log.setLevel(logging.WARNING)
    failed = []
    for finding in _findings(onnx):
        print(f"{finding.state:8} {finding.topic:15} {finding.detail}", flush=True)
        failed += [finding.topic] * (finding.state == "failed")
    if failed:
        raise CheckError(f"failed: {', '.join(failed)}")


def _findings(onnx: Path | None) -> Iterator["Finding"]:
    from detbake.deploy.machine import Finding, examine, examine_cuda_provider, package_versions

    yield Finding("packages", "ok", ", ".join(f"{name} {version}" for name, version in package_versions().items()))
    yield from examine()
    if onnx is not None:
        yield examine_cuda_provider(onnx)
    if importlib.util.find_spec("torch") and importlib.util.find_spec("torchvision"):
        from detbake.demo.proof import prove

        yield from prove(with_cuda_provider=onnx is None)
    else:
        yield Finding("demo models", "not run", "exporting them needs `pip install torch torchvision`")
