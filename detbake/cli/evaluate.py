"""`detbake eval`"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from detbake.cli.options import (
    BatchOption,
    DeviceOption,
    JsonOption,
    LabelsOption,
    MetadataOption,
    ReportOption,
    SizeOption,
)
from detbake.cli.terminal import print_fields, print_table
from detbake.core.files import as_json, require_distinct, write_together

if TYPE_CHECKING:
    from detbake.deploy.evaluation import Evaluation


def evaluate(
    artifact: Annotated[Path, Argument(help="An ONNX file or an engine.")],
    data: Annotated[Path, Option(help="COCO's JSON, YOLO's data.yaml, or a folder of Pascal VOC's XML files.")],
    images: Annotated[Path | None, Option(help="The pictures' folder, if the labels do not lead to it.")] = None,
    names: Annotated[Path | None, Option(help="The model's classes, as the labels name them.")] = None,
    multi_label: LabelsOption = None,
    json_file: JsonOption = None,
    results: Annotated[Path | None, Option(help="Also write the detections as COCO results JSON.")] = None,
    report: ReportOption = None,
    size: SizeOption = None,
    batch: BatchOption = None,
    device: DeviceOption = "auto",
    metadata: MetadataOption = None,
) -> None:
    """Measure COCO mAP on labelled photos, and suggest a threshold.

    \b
    detbake eval best.onnx --data data.yaml
    detbake eval best.onnx --data instances_val2017.json --images val2017/ --multi-label --json map.json
    """
    from detbake.deploy import evaluation
    from detbake.deploy.engine_files import sidecar_of
    from detbake.labels.reading import read_dataset

    dataset = read_dataset(data, images)
    inputs = [artifact, sidecar_of(artifact), names, metadata, *dataset.files]
    require_distinct([json_file, results, report], inputs)
    result = evaluation.evaluate(
        artifact,
        dataset,
        names=names,
        multi_label=multi_label,
        size=size,
        batch=batch,
        device=device,
        metadata=metadata,
    )
    _print(result)
    files = {json_file: as_json(result.to_dict())} if json_file else {}
    if results:
        files[results] = as_json(result.coco_results(), indent=None)
    if report:
        from detbake.report.pages import evaluation_page

        files[report] = evaluation_page(artifact, result)
    write_together(files)


def _print(result: "Evaluation") -> None:
    def percent(value: float | None) -> str:
        return "none" if value is None else f"{100 * value:.2f}"

    accuracy, best = result.accuracy, result.accuracy.best_f1
    rows = [[name, row.labels, percent(row.map), percent(row.map50)] for name, row in accuracy.classes.items()]
    print_table(["class", "labels", "mAP", "mAP50"], rows)
    by_size = {size: getattr(accuracy, f"map_{size}") for size in ("small", "medium", "large")}
    print_fields(
        {
            "protocol": result.protocol,
            "runtime": result.runtime,
            "mAP": percent(accuracy.map),
            "mAP50": percent(accuracy.map50),
            "mAP75": percent(accuracy.map75),
            "by size": ", ".join(f"{size} {percent(value)}" for size, value in by_size.items()),
            "best F1": best.describe() if best else "none, as no detection is right",
        }
    )
