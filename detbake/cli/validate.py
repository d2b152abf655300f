"""`detbake validate`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from detbake.cli.options import (
    CfgOption,
    DeviceOption,
    FamilyOption,
    JsonOption,
    MetadataOption,
    ReportOption,
    SetOption,
    TrustOption,
    parse_set,
)
from detbake.cli.overwrite import OverwriteOption
from detbake.cli.terminal import print_table
from detbake.core.output_kinds import VALIDATION_JSON, VALIDATION_PAGE
from detbake.core.outputs import as_json, check_outputs, write_together
from detbake.core.settings import DEFAULT_MIN_AGREEMENT

if TYPE_CHECKING:
    from detbake.validation.results import Validation


def validate(
    checkpoint: Annotated[str, Argument(help="What the artifacts were exported from.")],
    artifacts: Annotated[list[Path], Argument(help="ONNX files and engines, in any order.")],
    images: Annotated[Path | None, Option(help="A folder of images. They need no labels.")] = None,
    data: Annotated[Path | None, Option(help="Labels, as for eval, which add mAP and precision-recall curves.")] = None,
    expected: Annotated[
        Path | None, Option(metavar="FILE", help="Your own pipeline's detections, as JSON Lines or COCO results.")
    ] = None,
    layers: Annotated[bool, Option("--layers", help="Find the tensor where each ONNX file diverges.")] = False,
    min_agreement: Annotated[float, Option(help="The least that INT8 must reach.")] = DEFAULT_MIN_AGREEMENT,
    report: ReportOption = None,
    json_file: JsonOption = None,
    overwrite: OverwriteOption = False,
    overrides: SetOption = None,
    family: FamilyOption = None,
    cfg: CfgOption = None,
    trust_checkpoint: TrustOption = False,
    device: DeviceOption = "auto",
    metadata: MetadataOption = None,
) -> None:
    """Check that each artifact finds what the checkpoint finds, and name the stage where it does not.

    \b
    detbake validate best.pt best.onnx best.engine --images photos/ --report report.html
    detbake validate best.pt int8.onnx --images photos/ --layers
    detbake validate best.pt best.onnx --images photos/ --expected mine.jsonl
    """
    from detbake.deploy.artifact_files import sidecar_of
    from detbake.images.sources import list_images
    from detbake.labels.reading import read_dataset
    from detbake.validation import chain

    dataset = read_dataset(data, images) if data else None
    photos = list_images(images) if images and not dataset else []
    inputs = [Path(checkpoint), *artifacts, *map(sidecar_of, artifacts), metadata, expected, Path(cfg) if cfg else None]
    inputs += dataset.files if dataset else photos
    check_outputs([(report, VALIDATION_PAGE), (json_file, VALIDATION_JSON)], inputs, overwrite)
    result = chain.validate(
        checkpoint,
        *artifacts,
        images=photos,
        data=dataset,
        expected=expected,
        layers=layers,
        min_agreement=min_agreement,
        set=parse_set(overrides),
        family=family,
        cfg=cfg,
        trust_checkpoint=trust_checkpoint,
        device=device,
        metadata=metadata,
    )
    _print(result)
    files = {json_file: as_json(result.to_dict())} if json_file else {}
    if report:
        from detbake.report.pages import validation_page

        files[report] = validation_page(result, device, metadata)
    write_together(files)
    if not result.passed:
        raise Exit(1)


def _print(result: "Validation") -> None:
    rows = [link.cells() for link in result.links]
    print_table(list(rows[0]), [list(row.values()) for row in rows])
    for link in result.links:
        for remark in link.remarks():
            print(f"{link.artifact.name}: {remark}")
    print(f"\n{result.compared_with}\n{result.verdict}")
