"""`detbake bench`"""

import tempfile
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from detbake.cli.options import BatchOption, DeviceOption, JsonOption, MetadataOption, SizeOption
from detbake.cli.overwrite import OverwriteOption
from detbake.cli.terminal import print_table
from detbake.core.output_kinds import BENCH_JSON
from detbake.core.outputs import as_json, check_outputs, write_together
from detbake.core.signals import exiting_on_sigterm

_FULL_HD = (1080, 1920)


def bench(
    artifacts: Annotated[list[Path], Argument(help="ONNX files and engines, to time side by side.")],
    images: Annotated[Path | None, Option(help="An image or a folder.  [default: generated 1080p JPEGs]")] = None,
    runs: Annotated[int, Option(min=1, help="Images to time for each artifact.")] = 100,
    json_file: JsonOption = None,
    size: SizeOption = None,
    batch: BatchOption = None,
    device: DeviceOption = "auto",
    metadata: MetadataOption = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Measure latency, stage by stage, and throughput.

    \b
    detbake bench fp16.engine int8.engine --images photos/ --json times.json
    """
    from detbake.demo import write_samples
    from detbake.deploy.artifact_files import is_engine, sidecar_of
    from detbake.deploy.detector import Detector
    from detbake.deploy.machine import describe_machine
    from detbake.evaluation.timing import time_detectors
    from detbake.images.sources import list_images

    with exiting_on_sigterm(), ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="detbake-")))
        pictures = list_images(images) if images else write_samples(scratch, 4, _FULL_HD)
        inputs = [*artifacts, *map(sidecar_of, artifacts), *pictures, metadata]
        check_outputs([(json_file, BENCH_JSON)], inputs, overwrite)
        detectors = [
            stack.enter_context(
                Detector(path, size=size, batch=batch, device=device, metadata=metadata if is_engine(path) else None)
            )
            for path in artifacts
        ]
        timings = time_detectors(detectors, pictures, runs)
    report = {
        "machine": describe_machine(),
        "images": str(images or "generated 1080p JPEGs"),
        "results": [
            {"artifact": str(path), "precision": detector.metadata.precision, **asdict(timing)}
            for path, detector, timing in zip(artifacts, detectors, timings, strict=True)
        ],
    }
    _print_report(report)
    if json_file:
        write_together({json_file: as_json(report)})


def _print_report(report: dict[str, Any]) -> None:
    machine, results = report["machine"], report["results"]
    rows = [
        [stage, *(" / ".join(f"{ms:.2f}" for ms in r["latency_ms"][stage].values()) for r in results)]
        for stage in results[0]["latency_ms"]
    ]
    rows.append(["streamed files a second", *(f"{r['throughput']:.1f} at batch {r['batch']}" for r in results)])
    print_table(["p50 / p95 / p99, ms", *(r["artifact"] for r in results)], rows)
    for result in results:
        print(f"{result['artifact']}: {result['precision']}, {result['runtime']}")
    for slow in (r for r in results if r["precision"] == "int8"):
        if faster := [
            r["artifact"] for r in results if r["precision"] != "int8" and r["throughput"] >= slow["throughput"]
        ]:
            print(f"INT8 gains nothing here: {slow['artifact']} is no faster than {faster[0]}")
    print(f"{report['images']}; {machine['cores']} cores of {machine['cpu']}; {machine['gpu'] or 'no GPU'}")
    print(", ".join(f"{name} {version}" for name, version in machine["versions"].items()))
