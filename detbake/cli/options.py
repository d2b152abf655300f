"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from detbake.core.spec import Device

SizeOption = Annotated[str | None, Option(help="The input size, if it is dynamic.  [default: as exported or built]")]
BatchOption = Annotated[
    int | None, Option(help="Pictures in one run, if that is dynamic.  [default: an engine's most]")
]
DeviceOption = Annotated[Device, Option(help="For an ONNX file; auto takes CUDA where it works.")]
MetadataOption = Annotated[Path | None, Option(help="For an engine from trtexec: its JSON or its ONNX file.")]
