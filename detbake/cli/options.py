"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from detbake.core.errors import InputError
from detbake.core.settings import Device

SizeOption = Annotated[str | None, Option(help="The input size, if it is dynamic.  [default: as exported or built]")]
BatchOption = Annotated[int | None, Option(help="Images in one run, if that is dynamic.  [default: an engine's most]")]
FastDecodeOption = Annotated[
    bool, Option("--fast-decode", help="Decode large JPEGs at a reduced size. It changes scores a little.")
]
DeviceOption = Annotated[Device, Option(help="For an ONNX file; auto takes CUDA where it works.")]
MetadataOption = Annotated[Path | None, Option(help="For an engine from trtexec: its JSON or its ONNX file.")]
FamilyOption = Annotated[str | None, Option(help="Only where the file cannot tell, as for yolox-legacy.")]
CfgOption = Annotated[
    str | None, Option(metavar="FILE", help="Darknet's cfg, unless it lies beside the weights, or Paddle's config.")
]
TrustOption = Annotated[
    bool, Option("--trust-checkpoint", help="Run the checkpoint's own code, with its training library installed.")
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="What the file cannot tell, such as color=bgr. May be repeated."),
]
LabelsOption = Annotated[
    bool | None, Option("--multi-label/--best-class", help="Labels for each box.  [default: as exported]")
]
ReportOption = Annotated[Path | None, Option(help="Also write one self-contained HTML page.")]
JsonOption = Annotated[Path | None, Option("--json", help="Also write the figures as JSON.")]


def parse_set(pairs: list[str] | None) -> dict[str, str]:
    """The values of `--set` by key."""
    values: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as color=bgr; got {pair!r}")
        if values.setdefault(key.strip(), value) != value:
            raise InputError(f"--set {key} is given twice, with different values")
    return values
