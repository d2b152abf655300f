"""`detbake build`"""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from detbake.cli.options import LabelsOption
from detbake.cli.overwrite import OverwriteOption
from detbake.cli.summary import describe_artifact
from detbake.cli.terminal import print_fields
from detbake.core.errors import InputError
from detbake.core.settings import NmsChoice


def build(
    onnx: Annotated[Path, Argument(help="A file from `detbake export`.")],
    output: Annotated[Path, Option("-o", "--output", help="MODEL.engine; its metadata goes to MODEL.engine.json.")],
    opt_batch: Annotated[int | None, Option(help="The dynamic batch to tune for.  [default: the largest]")] = None,
    max_batch: Annotated[int | None, Option(help="The largest dynamic batch.  [default: 8]")] = None,
    min_size: Annotated[str | None, Option(help="The smallest dynamic size.  [default: two strides]")] = None,
    opt_size: Annotated[str | None, Option(help="The dynamic size to tune for.  [default: as exported]")] = None,
    max_size: Annotated[str | None, Option(help="The largest dynamic size.  [default: as exported]")] = None,
    tf32: Annotated[bool, Option("--tf32", help="Let FP32 layers use the faster, coarser TF32.")] = False,
    nms: Annotated[NmsChoice, Option(help="auto keeps the file's form if this TensorRT can build it.")] = "auto",
    conf: Annotated[float | None, Option(help="The lowest score to keep.  [default: as exported]")] = None,
    multi_label: LabelsOption = None,
    timing_cache: Annotated[Path | None, Option(help="[default: in the user's cache folder]")] = None,
    trtexec: Annotated[bool, Option("--trtexec", help="Build with trtexec instead of TensorRT for Python.")] = False,
    print_command: Annotated[
        bool, Option("--print-command", help="Prepare files and a trtexec command for another machine.")
    ] = False,
    version: Annotated[str | None, Option("--for", help="That machine's TensorRT: 10.3, 11 or rtx.")] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Build a TensorRT engine, in the precision that the ONNX file holds.

    For a file with --input frame, the three sizes are those of the images: by default 16, 1080x1920 and 4096.

    \b
    detbake build best.onnx -o best.engine
    detbake build best.onnx -o best.engine --print-command --for 10.3
    """
    from detbake.deploy.backends.tensorrt.build import build_engine, prepare_command
    from detbake.deploy.backends.tensorrt.profile import ProfileRequest

    if print_command != (version is not None):
        raise InputError("--print-command and --for VERSION go together")
    shapes = ProfileRequest(opt_batch, max_batch, min_size, opt_size, max_size)
    if version is not None:
        print(prepare_command(onnx, output, version, shapes, tf32, nms, conf, multi_label, overwrite))
        return
    metadata = build_engine(
        onnx,
        output,
        **vars(shapes),
        tf32=tf32,
        nms=nms,
        conf=conf,
        multi_label=multi_label,
        trtexec=trtexec,
        timing_cache=timing_cache,
        overwrite=overwrite,
    )
    print_fields({"wrote": output, **describe_artifact(metadata)})
