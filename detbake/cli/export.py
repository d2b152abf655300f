"""`detbake export`"""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from detbake.cli.options import CfgOption, FamilyOption, SetOption, TrustOption, parse_set
from detbake.cli.overwrite import OverwriteOption
from detbake.cli.summary import describe_artifact
from detbake.cli.terminal import print_fields
from detbake.core.errors import InputError
from detbake.core.settings import DEFAULT_MIN_AGREEMENT, InputType, NmsChoice, Precision, TargetName
from detbake.core.targets import TRAITS


def export(
    checkpoint: Annotated[
        str,
        Argument(
            help="A .pt, .pth, .weights, .pdparams or .onnx file, a folder from transformers, "
            "torchvision:NAME, hf://OWNER/REPO or hf://OWNER/REPO/FILE."
        ),
    ],
    output: Annotated[Path, Option("-o", "--output", help="MODEL.onnx, or MODEL.engine to write both.")],
    family: FamilyOption = None,
    cfg: CfgOption = None,
    trust_checkpoint: TrustOption = False,
    overrides: SetOption = None,
    names: Annotated[
        str | None, Option(metavar="FILE", help="Class names: one a line, or a YAML or JSON file.")
    ] = None,
    size: Annotated[str | None, Option(help="640, or HEIGHTxWIDTH.  [default: the checkpoint's]")] = None,
    dynamic_size: Annotated[bool, Option("--dynamic-size", help="Accept any multiple of the stride.")] = False,
    batch: Annotated[str, Option(metavar="N|dynamic", help="Images in one run.")] = "1",
    conf: Annotated[float | None, Option(help="The lowest score to keep.  [default: as recorded, or 0.25]")] = None,
    iou: Annotated[float | None, Option(help="Overlap at which a box is dropped.  [default: the family's]")] = None,
    max_det: Annotated[
        int | None, Option(help="The most detections in one image.  [default: as recorded, or 300]")
    ] = None,
    multi_label: Annotated[
        bool | None, Option("--multi-label/--best-class", help="Labels for each box.  [default: the family's]")
    ] = None,
    agnostic: Annotated[
        bool | None,
        Option("--agnostic/--per-class", help="Suppress across classes.  [default: as recorded, or per class]"),
    ] = None,
    max_candidates: Annotated[
        int | None, Option(help="Box-class pairs that enter NMS.  [default: 3840; more above --max-det 300]")
    ] = None,
    precision: Annotated[Precision, Option(help="Of the network; decode and NMS stay in fp32.")] = "fp32",
    calib: Annotated[
        Path | None, Option(help="A folder of unlabelled images, for int8 or to find an ONNX file's preprocessing.")
    ] = None,
    min_agreement: Annotated[
        float | None, Option(help=f"Fail unless int8 agrees this well with fp32.  [default: {DEFAULT_MIN_AGREEMENT:g}]")
    ] = None,
    min_int8: Annotated[
        float | None,
        Option(help="Percent of multiply-adds in int8.  [default: 90 of those that can be; down to 70 for accuracy]"),
    ] = None,
    nms: Annotated[NmsChoice, Option(help="The form of NMS in the graph.")] = "auto",
    input: Annotated[
        InputType, Option(help="uint8 RGB [B,H,W,3]; upstream's float [B,3,H,W]; or frame: uint8 RGB of any size.")
    ] = "uint8",
    target: Annotated[
        TargetName, Option(help="cpu: optimised for onnxruntime; cannot become a TensorRT engine.")
    ] = "tensorrt",
    overwrite: OverwriteOption = False,
) -> None:
    """Export a checkpoint to one checked ONNX file, from pixels to final boxes.

    \b
    detbake export best.pt -o best.onnx
    detbake export best.pt -o best.engine --precision fp16
    detbake export best.pt -o best.onnx --precision int8 --calib photos/
    detbake export best.pt -o best.onnx --target cpu
    detbake export yolov4.weights -o yolov4.onnx --names coco.names
    """
    from detbake.deploy.artifact_files import is_engine
    from detbake.deploy.backends.tensorrt.build import build_engine
    from detbake.export.pipeline import export_onnx

    if is_engine(output) and not TRAITS[target].builds_engines:
        raise InputError("--target cpu is for onnxruntime, and makes no engine; name the output MODEL.onnx")
    onnx = _onnx_beside(output) if is_engine(output) else output
    metadata = export_onnx(
        checkpoint,
        onnx,
        family=family,
        cfg=cfg,
        trust_checkpoint=trust_checkpoint,
        set=parse_set(overrides),
        names=names,
        size=size,
        dynamic_size=dynamic_size,
        batch=_parse_batch(batch),
        conf=conf,
        iou=iou,
        max_det=max_det,
        multi_label=multi_label,
        agnostic=agnostic,
        max_candidates=max_candidates,
        precision=precision,
        calib=calib,
        min_agreement=min_agreement,
        min_int8=min_int8,
        nms=nms,
        input=input,
        target=target,
        overwrite=overwrite,
    )
    if is_engine(output):
        metadata = build_engine(onnx, output)
    print_fields({"wrote": ", ".join(map(str, dict.fromkeys([onnx, output]))), **describe_artifact(metadata)})


def _parse_batch(text: str) -> int | Literal["dynamic"]:
    if text != "dynamic" and not (text.isdecimal() and len(text) < 10):
        raise InputError(f"--batch takes a number or dynamic; got {text!r}")
    return "dynamic" if text == "dynamic" else int(text)


def _onnx_beside(engine: Path) -> Path:
    """Where the engine's ONNX file goes. The user did not name it, so it may replace only one of ours."""
    from detbake.deploy.backends.tensorrt.build import installed_release
    from detbake.graph.artifact import read_artifact

    installed_release()  # without a TensorRT, fail before the export instead of after it
    onnx = engine.with_suffix(".onnx")
    try:
        if onnx.exists():
            read_artifact(onnx)
    except InputError as error:
        raise InputError(f"exporting {engine} also writes {onnx}, which is not detbake's; move it first") from error
    return onnx
