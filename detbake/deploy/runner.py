"""What `Detector` needs of a runtime."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from detbake.core.errors import InputError
from detbake.core.geometry import Placement, place
from detbake.core.metadata import Metadata
from detbake.core.settings import MAX_BATCH, NmsSettings, Size, SizeLike, format_size, parse_size
from detbake.core.tensors import Tensors
from detbake.images.reading import Encoded, read_reduced
from detbake.plugins.reference import efficient_nms


@dataclass(frozen=True)
class Prepared:
    """One image that is ready to be submitted."""

    payload: Any
    """The image, in whatever form its runner wants it."""
    placement: Placement | None
    """None where a server answers in the image's own pixels, with the tensors of `core.served`."""


class Runner(Protocol):
    """A runtime that `Detector` drives. It passes outputs by name, and knows nothing of what they mean."""

    metadata: Metadata
    batch_size: int
    """The most images that one `submit` takes."""
    depth: int
    """How many submitted batches it pays to have under way at once."""

    @property
    def description(self) -> str:
        """The runtime and the device, for people."""

    def prepare(self, image: Any, color: Any) -> Prepared:
        """The work on one image that any thread may do. Afterwards the caller may reuse the image's memory."""

    def submit(self, batch: Sequence[Prepared]) -> Callable[[], Tensors]:
        """Start a batch. The result waits for its outputs, which may have more rows than there were images."""

    def streaming(self) -> "Runner":
        """The runner to use for many images, where throughput matters more than the delay of each."""

    def close(self) -> None:
        """Free the runtime's resources. Later calls raise DetbakeError."""


@runtime_checkable
class Reopenable(Protocol):
    """A runner that can be opened afresh, for a forked child. An engine cannot."""

    @property
    def survives_fork(self) -> bool: ...

    def reopened(self, thresholds: np.ndarray) -> Runner: ...


@runtime_checkable
class Rebuildable(Reopenable, Protocol):
    """A runner that builds the thresholds which it is reopened with into its NMS. Only an ONNX file's can."""

    filters_classes: bool


@dataclass(frozen=True)
class Request:
    """How a user wants an artifact run. None leaves a choice to the artifact."""

    conf: float | None = None
    multi_label: bool | None = None
    size: SizeLike | None = None
    batch: int | None = None
    threads: int | None = None

    def settle(self, metadata: Metadata) -> tuple[Metadata, NmsSettings | None]:
        """The metadata to run with, and the NMS that must be built into the graph first, if any.

        A higher threshold needs none, since the results can be cut; nor does NMS that runs on the host.
        """
        lower = None if self.conf is None else min(self.conf, metadata.nms.conf)
        settings = metadata.nms.changed(lower, self.multi_label)
        if metadata.nms_form == "none" or settings == metadata.nms:
            return replace(metadata, nms=settings), None
        return metadata, settings


def input_size(metadata: Metadata, requested: SizeLike | None) -> Size:
    """The size that images are fitted into: by default the exported one, or the one an engine is tuned for.

    Raises:
        InputError: The artifact cannot take the requested size.
    """
    if metadata.input == "frame":  # an engine's profile is then that of the images, and not of the network
        if requested is not None and parse_size(requested, metadata.stride) != metadata.size:
            raise InputError(
                f"this model fits every image into {format_size(metadata.size)}; export with another --size"
            )
        return metadata.size
    profile = metadata.engine.profile if metadata.engine else None
    default = profile.opt[1:] if profile else metadata.size
    size = default if requested is None else parse_size(requested, metadata.stride)
    if size != default and not metadata.dynamic_size:
        raise InputError(f"this model takes only {format_size(default)}; for other sizes, export with --dynamic-size")
    if profile and not all(
        low <= n <= high for low, n, high in zip(profile.min[1:], size, profile.max[1:], strict=True)
    ):
        sizes = f"{format_size(profile.min[1:])} to {format_size(profile.max[1:])}"
        raise InputError(f"this engine takes {sizes}, not {format_size(size)}; rebuild with --min-size and --max-size")
    return size


def batch_size(metadata: Metadata, requested: int | None) -> int:
    """How many images a stream runs at once: by default an engine's largest batch, and one for a dynamic ONNX file.

    Raises:
        InputError: The artifact cannot take the requested batch.
    """
    if metadata.engine and not metadata.batch:
        least, most = metadata.engine.profile.min[0], metadata.engine.profile.max[0]
        default, remedy = most, "rebuild with --max-batch"
    else:
        least, most = metadata.batch or 1, metadata.batch or MAX_BATCH
        default, remedy = least, "export with --batch dynamic"
    if requested is not None and not least <= requested <= most:
        taken = str(most) if least == most else f"{least} to {most}"
        raise InputError(f"this model takes batches of {taken}, not {requested}; for others, {remedy}")
    return requested or default


def prepare_reduced(runner: Runner, image: Any, color: Any, size: Size) -> Prepared:
    """`Runner.prepare`, with a JPEG decoded no larger than it must be for an input of `size`."""
    if not isinstance(image, str | os.PathLike | Encoded):
        return runner.prepare(image, color)
    pixels, reduction = read_reduced(image, lambda original: place(original, size, runner.metadata.preprocess).resized)
    prepared = runner.prepare(pixels, "rgb")
    assert prepared.placement is not None
    return replace(prepared, placement=reduction.undo(prepared.placement)) if reduction else prepared


def finish_outputs(outputs: Tensors, metadata: Metadata) -> Tensors:
    """The outputs of NMS. For a graph without NMS, it is run on the host here."""
    return efficient_nms(outputs, metadata.nms, metadata.fields) if metadata.nms_form == "none" else outputs
