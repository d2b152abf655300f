"""What the benchmark scripts share: the data folder, an independent mAP, and timed processes."""

import argparse
import contextlib
import io
import json
import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from detbake import Detections, Detector
from detbake.core.resources import usable_cores

CHECKPOINTS = {
    "yolo11n": "yolo11n.pt",
    "yolov5n": "yolov5n.pt",
    "yolov7-tiny": "yolov7-tiny.pt",
    "yolox_nano": "yolox_nano.pth",
}
DETBAKE = [sys.executable, "-m", "detbake"]
# A child starts with its parent's peak memory, so a small process must stand between.
_STOPWATCH = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser that has `--data`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    default = os.environ.get("DETBAKE_TEST_DATA")
    parser.add_argument("--data", type=Path, default=default, required=not default, help="see CONTRIBUTING.md")
    return parser


def print_machine(*packages: str) -> None:
    """Print the cores and the versions that a measurement was made with."""
    versions = ", ".join(f"{name} {version(name)}" for name in ("detbake", "torch", *packages))
    print(f"{usable_cores()} cores, {platform.machine()}, Python {platform.python_version()}, {versions}\n")


def print_row(*cells: object) -> None:
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    """Start a Markdown table."""
    print_row(*titles)
    print("|" + "---|" * len(titles))


def run_timed(command: Sequence[object]) -> tuple[float, float]:
    """Seconds and peak GB of one process, which must succeed."""
    done = subprocess.run([sys.executable, "-c", _STOPWATCH, *map(str, command)], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{command} failed:\n{done.stderr[-2000:]}")
    seconds, kilobytes = map(float, done.stdout.split())
    return seconds, kilobytes * 1024 / 1e9


def detect_val(artifact: Path, data: Path, conf: float) -> list[Detections]:
    """An artifact's detections in each image of coco/val."""
    with Detector(artifact, conf=conf) as detector:
        return list(detector.stream(sorted((data / "coco/val").glob("*.jpg"))))


def coco_map(found: Sequence[Detections], data: Path) -> float:
    """AP50-95 from 0 to 100 by pycocotools, on the images of `found`, for a model of COCO's 80 classes."""
    labels = json.loads((data / "coco/val.json").read_text())
    image_ids = {image["file_name"]: image["id"] for image in labels["images"]}
    category_ids = sorted(category["id"] for category in labels["categories"])
    results = [
        {
            "image_id": image_ids[Path(picture.source).name],
            "category_id": category_ids[class_id],
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "score": score,
        }
        for picture in found
        for (x1, y1, x2, y2), score, class_id in zip(
            picture.boxes.tolist(), picture.scores.tolist(), picture.class_ids.tolist(), strict=True
        )
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(data / "coco/val.json")
        evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
        evaluation.params.imgIds = [image_ids[Path(picture.source).name] for picture in found]
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * float(evaluation.stats[0])
