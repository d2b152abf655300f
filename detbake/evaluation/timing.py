"""Latency and throughput of `Detector`s, measured in turns so that a busy machine slows all of them alike."""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from detbake.core.progress import track
from detbake.deploy.detector import Detector
from detbake.images.reading import read_image

STAGES = ("decode", "preprocess", "network", "postprocess")
PERCENTILES = (50, 95, 99)
_WARM_UP = 4
_TURNS = 5


@dataclass(frozen=True)
class Timing:
    """One artifact's latency and throughput."""

    runtime: str
    batch: int
    runs: int
    latency_ms: dict[str, dict[str, float]]
    """For each stage and "total": p50, p95 and p99 of one image at a time."""
    throughput: float
    """Files a second through `stream`."""


def time_detectors(detectors: Sequence[Detector], images: Sequence[Path], runs: int) -> list[Timing]:
    """Time `runs` images on each detector, in turns, after warming each up."""
    for detector in detectors:
        list(detector.stream([images[0]] * _WARM_UP * detector.runner.batch_size))
        detector(images[0])
    sequence = list(itertools.islice(itertools.cycle(images), runs))
    stages: list[list[np.ndarray]] = [[] for _ in detectors]
    streamed = np.zeros((len(detectors), 2))
    for turn in track(range(min(_TURNS, runs)), "Timing"):
        share = sequence[turn::_TURNS]
        for index, detector in enumerate(detectors):
            stages[index] += [_time_stages(detector, image) for image in share]
            # Whole batches, and enough of them that filling the pipeline is a small part.
            batch = detector.runner.batch_size
            count = max(-(-len(share) // batch), 4 * detector.runner.streaming().depth) * batch
            start = time.perf_counter()
            for _ in detector.stream(itertools.islice(itertools.cycle(share), count)):
                pass
            streamed[index] += count, time.perf_counter() - start
    return [
        Timing(
            detector.runtime, detector.runner.batch_size, runs, _percentiles(np.array(rows)), round(count / seconds, 2)
        )
        for detector, rows, (count, seconds) in zip(detectors, stages, streamed.tolist(), strict=True)
    ]


def _time_stages(detector: Detector, image: Path) -> np.ndarray:
    """Milliseconds for each of STAGES, by the host's clock."""
    marks = [time.perf_counter()]
    pixels = read_image(image)
    marks.append(time.perf_counter())
    prepared = detector.runner.prepare(pixels, "rgb")
    marks.append(time.perf_counter())
    outputs = detector.runner.submit([prepared])()
    marks.append(time.perf_counter())
    detector.collect([(None, prepared)], outputs)
    return 1000 * np.diff([*marks, time.perf_counter()])


def _percentiles(rows: np.ndarray) -> dict[str, dict[str, float]]:
    columns = dict(zip(STAGES, rows.T, strict=True)) | {"total": rows.sum(axis=1)}
    return {
        stage: {f"p{rank}": round(float(np.percentile(values, rank)), 4) for rank in PERCENTILES}
        for stage, values in columns.items()
    }
