"""`detbake eval`"""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from detbake.cli.options import (
    BatchOption,
    DeviceOption,
    FastDecodeOption,
    JsonOption,
    LabelsOption,
    MetadataOption,
    ReportOption,
    SizeOption,
)
from detbake.cli.overwrite import OverwriteOption
from detbake.cli.terminal import print_fields, print_table
from detbake.core.output_kinds import COCO_RESULTS, EVALUATION_JSON, EVALUATION_PAGE
from detbake.core.outputs import as_json, check_outputs, write_together, writing

if TYPE_CHECKING:
    from detbake.evaluation.evaluate import Evaluation
    from detbake.evaluation.metrics.mistakes import Mistakes


def evaluate(
    artifact: Annotated[Path, Argument(help="An ONNX file or an engine.")],
    data: Annotated[Path, Option(help="COCO's JSON, YOLO's data.yaml, or a folder of VOC's XML or DOTA's text files.")],
    images: Annotated[Path | None, Option(help="The images' folder, if the labels do not lead to it.")] = None,
    names: Annotated[Path | None, Option(help="The model's classes, as the labels name them.")] = None,
    multi_label: LabelsOption = None,
    json_file: JsonOption = None,
    results: Annotated[Path | None, Option(help="Also write the detections as COCO results JSON.")] = None,
    report: ReportOption = None,
    overwrite: OverwriteOption = False,
    fast_decode: FastDecodeOption = False,
    size: SizeOption = None,
    batch: BatchOption = None,
    device: DeviceOption = "auto",
    metadata: MetadataOption = None,
) -> None:
    """Measure COCO mAP on labelled images, and suggest a threshold.

    \b
    detbake eval best.onnx --data data.yaml
    detbake eval best.onnx --data instances_val2017.json --images val2017/ --multi-label --json map.json
    """
    from detbake.deploy.artifact_files import sidecar_of
    from detbake.evaluation import evaluate as evaluation
    from detbake.labels.reading import read_dataset

    dataset = read_dataset(data, images)
    inputs = [artifact, sidecar_of(artifact), names, metadata, *dataset.files]
    check_outputs([(json_file, EVALUATION_JSON), (results, COCO_RESULTS), (report, EVALUATION_PAGE)], inputs, overwrite)
    result = evaluation.evaluate(
        artifact,
        dataset,
        names=names,
        multi_label=multi_label,
        fast_decode=fast_decode,
        size=size,
        batch=batch,
        device=device,
        metadata=metadata,
    )
    _print(result)
    files = {json_file: as_json(result.to_dict())} if json_file else {}
    if report:
        from detbake.report.pages import evaluation_page

        files[report] = evaluation_page(artifact, result)
    with ExitStack() as stack:
        if results:
            file = stack.enter_context(writing(results))
            file.writelines(_results_json(result))
            file.flush()
        write_together(files)


def _results_json(result: "Evaluation") -> Iterator[bytes]:
    """A row at a time, since a large set has millions."""
    from detbake.evaluation.metrics.accuracy import coco_results

    yield b"["
    for number, row in enumerate(coco_results(result.dataset, result.found, result.categories)):
        yield (b", " if number else b"") + as_json(row, indent=None)
    yield b"]"


def _describe_mistakes(mistakes: "Mistakes") -> dict[str, str]:
    wrong = [cell for cell in mistakes.confusion if cell.labelled and cell.detected not in (None, cell.labelled)]
    lines = {
        "confused": [f"{cell.labelled} as {cell.detected} ({cell.count})" for cell in wrong],
        "worst": [f"{Path(one.path).name} ({one.missed} missed, {one.false} false)" for one in mistakes.worst_images],
    }
    return {title: ", ".join(items[:3]) for title, items in lines.items() if items}


def _print(result: "Evaluation") -> None:
    def percent(value: float | None) -> str:
        return "none" if value is None else f"{100 * value:.2f}"

    accuracy, best = result.accuracy, result.accuracy.best_f1
    measured, further = accuracy.measured_fields, {f"{title} mAP": "not measured" for title in accuracy.fields}
    for title, each in measured.items():
        figures = f"{percent(each.map)}; mAP50 {percent(each.map50)}, mAP75 {percent(each.map75)}"
        further[f"{title} mAP"] = f"{figures}; by {each.protocol}"
    rows = [
        [
            name,
            row.labels,
            *map(percent, (row.map, row.map50, *(each.classes[name] for each in measured.values()))),
            *row.at_best_f1(),
        ]
        for name, row in accuracy.classes.items()
    ]
    print_table(
        [
            "class",
            "labels",
            "mAP",
            "mAP50",
            *(f"{title} mAP" for title in measured),
            "best conf",
            "precision",
            "recall",
        ],
        rows,
    )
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
            **further,
            **_describe_mistakes(accuracy.mistakes),
        }
    )
    for note in accuracy.notes:
        print(f"\n{note}")
