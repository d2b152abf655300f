"""`detbake predict`"""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from detbake.cli.options import BatchOption, DeviceOption, FastDecodeOption, MetadataOption, SizeOption
from detbake.cli.overwrite import OverwriteOption
from detbake.core.addresses import refuse_address
from detbake.core.errors import DetbakeError, InputError

_RAY_ADDRESS = re.compile(r"local|auto|ray://.*|[\w.\[\]:-]+:\d+")


class PredictCommand(TyperCommand):
    """The command, with a --ray whose address may be left out."""

    def parse_args(self, context: Any, arguments: list[str]) -> list[str]:
        """Typer has no option whose value may be left out, so a bare --ray gets its own here."""
        following = [*arguments[1:], ""]
        filled = (
            "--ray=local" if word == "--ray" and not _RAY_ADDRESS.fullmatch(after) else word
            for word, after in zip(arguments, following, strict=False)
        )
        return super().parse_args(context, list(filled))


def predict(
    artifact: Annotated[str, Argument(help="An ONNX file, an engine, or a served model's http:// or grpc:// address.")],
    sources: Annotated[list[str], Argument(help="Images, folders of them, videos, camera:0, or rtsp:// streams.")],
    jsonl: Annotated[
        Path | None, Option(help="Write a line of JSON for each image or frame; - is standard output.")
    ] = None,
    save: Annotated[Path | None, Option(help="A folder for the images and videos with their boxes drawn.")] = None,
    conf: Annotated[float | None, Option(help="The lowest score to keep.  [default: as exported]")] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="NAMES", help="Keep only these classes, by name or id, such as person,car.")
    ] = None,
    class_conf: Annotated[
        list[str] | None, Option(metavar="NAME=F", help="Thresholds for single classes, such as person=0.5,car=0.3.")
    ] = None,
    tile: Annotated[bool, Option("--tile", help="Also detect in overlapping tiles, to find small objects.")] = False,
    tile_size: Annotated[str | None, Option(help="In the image's pixels.  [default: the input size]")] = None,
    track: Annotated[bool, Option("--track", help="Give each object in a video an id that follows it.")] = False,
    yolo_labels: Annotated[Path | None, Option(metavar="DIR", help="Write pseudo-labels in YOLO's format.")] = None,
    coco: Annotated[Path | None, Option(metavar="FILE", help="Write pseudo-labels as COCO's JSON.")] = None,
    max_frames: Annotated[int | None, Option(min=1, help="Stop each video after this many frames.")] = None,
    fast_decode: FastDecodeOption = False,
    size: SizeOption = None,
    batch: BatchOption = None,
    device: DeviceOption = "auto",
    metadata: MetadataOption = None,
    ray: Annotated[
        str | None,
        Option(metavar="[ADDRESS]", help="Run on a Ray cluster, or a local Ray. A rerun skips what is done."),
    ] = None,
    parquet: Annotated[str | None, Option(metavar="DIR", help="With --ray, write Parquet files there.")] = None,
    per_gpu: Annotated[int, Option(min=1, help="With --ray, the actors that share one GPU.")] = 1,
    overwrite: OverwriteOption = False,
) -> None:
    """Detect objects in images and videos.

    \b
    detbake predict best.onnx street.jpg --save out/
    detbake predict best.onnx photos/ drive.mp4 --jsonl found.jsonl
    detbake predict best.onnx drive.mp4 --classes person,car --track --save out/
    detbake predict best.onnx aerial/ --tile --yolo-labels labels/
    detbake predict best.onnx s3://bucket/photos --ray auto --parquet s3://bucket/found
    """
    options: dict[str, Any] = {"conf": conf, "size": size, "batch": batch, "device": device, "fast_decode": fast_decode}
    options |= {"tile": tile, "tile_size": tile_size, "class_conf": _parse_class_conf(class_conf or [])}
    options["classes"] = None if classes is None else _items(classes)
    if ray is not None:
        if track or yolo_labels or coco:
            raise InputError("--track, --yolo-labels and --coco run in one process; leave out --ray")
        if save or "://" in artifact or (jsonl is None) == (parquet is None) or str(jsonl) == "-":
            raise InputError("--ray takes an ONNX file or an engine, and writes either --jsonl FILE or --parquet DIR")
        refuse_address(artifact)
        if "@" in ray:
            raise InputError("the address of a Ray cluster may not hold a password")
        _on_ray(Path(artifact), sources, jsonl, parquet, ray, per_gpu, metadata, overwrite, options)
    elif parquet is not None:
        raise InputError("--parquet needs --ray")
    else:
        from detbake.cli.predict_here import Outputs, predict_here

        outputs = Outputs(jsonl, save, yolo_labels, coco, overwrite)
        predict_here(artifact, sources, outputs, max_frames, track, options | {"metadata": metadata})


def _items(lists: list[str]) -> list[str]:
    """The items of an option that takes commas and may be repeated."""
    return [item.strip() for text in lists for item in text.split(",") if item.strip()]


def _parse_class_conf(lists: list[str]) -> dict[str, float]:
    thresholds = {}
    for item in _items(lists):
        name, _, value = item.rpartition("=")
        try:
            thresholds[name.strip()] = float(value if name else "")
        except ValueError:
            raise InputError(f"--class-conf takes NAME=THRESHOLD, such as person=0.5; got {item!r}") from None
    return thresholds


def _on_ray(
    artifact: Path,
    sources: list[str],
    jsonl: Path | None,
    parquet: str | None,
    address: str,
    per_gpu: int,
    metadata: Path | None,
    overwrite: bool,
    options: dict[str, Any],
) -> None:
    if find_spec("ray") is None:
        raise DetbakeError('--ray needs Ray Data: pip install "detbake[ray]"')
    from detbake.serving.ledger import JsonLines, Parquet
    from detbake.serving.ray_data import predict_with_ray

    ledger = JsonLines(jsonl, overwrite) if jsonl else Parquet(str(parquet), overwrite)
    total, unreadable = predict_with_ray(artifact, sources, ledger, address, per_gpu, metadata, **options)
    if unreadable:
        raise InputError(
            f"{len(unreadable)} of {total} images could not be read, and {ledger.unreadable} lists them; the rest "
            f"are done. The first: {unreadable[0]}"
        )
    print(f"{total} images are in {ledger.place}")
