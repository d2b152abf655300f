"""From prepared images to a runner's batches, and from their outputs to each image's detections."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from detbake.core.detections import Detections
from detbake.core.errors import InputError
from detbake.core.metadata import Metadata
from detbake.core.served import from_served
from detbake.core.tensors import Tensors
from detbake.deploy.read_ahead import Origin
from detbake.deploy.runner import Prepared, Runner
from detbake.deploy.thresholds import apply_thresholds
from detbake.images.pages import Page

log = logging.getLogger(__name__)

Item = tuple[Origin, Prepared]


def run_in_batches(
    images: Iterable[tuple[Origin, Callable[[], Prepared]]],
    current: Callable[[], Runner],
    on_error: Callable[[InputError], None] | None,
) -> Iterator[tuple[list[Item], Tensors]]:
    """Yield each batch with its outputs, in order, with as many under way as the `current` runner asks for.

    Raises:
        InputError: An image cannot be prepared and there is no `on_error`. The batches before it come first.
    """
    runner = current()
    under_way: deque[tuple[list[Item], Callable[[], Tensors]]] = deque()
    batch: list[Item] = []

    def advance(leave: int) -> Iterator[tuple[list[Item], Tensors]]:
        if batch:
            under_way.append((batch.copy(), current().submit([prepared for _, prepared in batch])))
            batch.clear()
        while len(under_way) > leave:
            started, wait = under_way.popleft()
            yield started, wait()

    for origin, prepared in images:
        try:
            batch.append((origin, prepared()))
        except InputError as error:
            if on_error is None:
                yield from advance(leave=0)
                raise
            on_error(error)
        if len(batch) == runner.batch_size:
            yield from advance(leave=runner.depth - 1)
    yield from advance(leave=0)


def to_detections(
    batch: Sequence[Item], outputs: Tensors, metadata: Metadata, thresholds: np.ndarray, filters_classes: bool
) -> list[Detections]:
    """Each image's detections that reach [C] `thresholds`, in its own pixels.

    Raises:
        InputError: Unless the runner `filters_classes`: unwanted ones took rows that wanted ones may have needed.
    """
    results = []
    for row, (origin, prepared) in enumerate(batch):
        if prepared.placement is None:
            given = from_served(outputs, row, metadata, None)
        else:
            given = Detections.from_outputs(outputs, row, prepared.placement, metadata)
        found = named(apply_thresholds(given, thresholds), origin)
        if found.truncated and len(found) < len(given) and not filters_classes:
            raise InputError(
                f"{found.source or 'an image'} filled this model's limit of {len(given)} detections, partly with "
                "classes or scores that are not wanted, which it cannot leave out sooner; export it with a larger "
                "--max-det, or run an ONNX file that was exported with --target cpu"
            )
        results.append(found)
    return results


def named(found: Detections, origin: Origin) -> Detections:
    """With the file, and the page, that they were found in."""
    if isinstance(origin, Page):
        return replace(found, source=str(origin.path), frame=origin.number)
    return found if origin is None else replace(found, source=origin)


def warn_of_truncation(source: str | None, max_det: int) -> None:
    """Log that `source` filled the limit of `max_det` detections. Call it once in a run."""
    log.warning(
        "%s filled the limit of %d detections, so objects may be missing from it and from any other result marked "
        '"truncated"; export the model with a larger --max-det',
        source,
        max_det,
    )
