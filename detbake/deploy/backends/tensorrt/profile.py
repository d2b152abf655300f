"""The range of input shapes that an engine is built for."""

import logging
from dataclasses import dataclass

import numpy as np

from detbake.core.errors import CheckError, InputError
from detbake.core.metadata import Metadata, ShapeProfile
from detbake.core.settings import MAX_BATCH, Size, SizeLike, format_size, parse_size, require_count
from detbake.core.tensors import INPUT_NAME
from detbake.graph.session import cpu_session

log = logging.getLogger(__name__)

_DEFAULT_MAX_BATCH = 8
_SMALLEST_FRAME, _USUAL_FRAME, _LARGEST_FRAME = (16, 16), (1080, 1920), (4096, 4096)


@dataclass(frozen=True)
class ProfileRequest:
    """The batches and sizes that the user asked an engine to take. None leaves one to its default."""

    opt_batch: int | None = None
    max_batch: int | None = None
    min_size: SizeLike | None = None
    opt_size: SizeLike | None = None
    max_size: SizeLike | None = None

    def resolve(self, metadata: Metadata) -> ShapeProfile:
        """Fill in the defaults. Raises InputError if the file cannot take the shapes, or they are out of order."""
        batches, sizes = self._batches(metadata), self._sizes(metadata)
        low, best, high = ((batch, *size) for batch, size in zip(batches, sizes, strict=True))
        return ShapeProfile(low, best, high)

    def _batches(self, metadata: Metadata) -> tuple[int, int, int]:
        for option, value in (("--opt-batch", self.opt_batch), ("--max-batch", self.max_batch)):
            if value is not None:
                require_count(option, value, MAX_BATCH)
                if metadata.batch not in (None, value):
                    raise InputError(
                        f"{option} {value} needs a file exported with --batch dynamic; this one takes {metadata.batch}"
                    )
        if metadata.batch:
            return metadata.batch, metadata.batch, metadata.batch
        high = self.max_batch or max(self.opt_batch or 1, _DEFAULT_MAX_BATCH)
        best = self.opt_batch or high  # streams and Triton fill the largest batch
        if best > high:
            raise InputError(f"--opt-batch {best} is above --max-batch {high}")
        return 1, best, high

    def _sizes(self, metadata: Metadata) -> tuple[Size, Size, Size]:
        asked = (self.min_size, self.opt_size, self.max_size)
        is_frame = metadata.input == "frame"
        low, best, high = (
            None if size is None else parse_size(size, 1 if is_frame else metadata.stride) for size in asked
        )
        if not (metadata.dynamic_size or is_frame):
            if {low, best, high} - {None, metadata.size}:
                fixed = format_size(metadata.size)
                raise InputError(f"a range of sizes needs a file exported with --dynamic-size; this one takes {fixed}")
            return metadata.size, metadata.size, metadata.size
        smallest, usual, largest = (
            (_SMALLEST_FRAME, _USUAL_FRAME, _larger(_LARGEST_FRAME, metadata.size))
            if is_frame
            else ((2 * metadata.stride, 2 * metadata.stride), metadata.size, metadata.size)
        )
        usual = _larger(usual, low or usual)
        best = best or _smaller(usual, high or usual)
        low = low or _smaller(best, smallest)
        high = high or _larger(best, largest)
        if _smaller(low, best) != low or _larger(best, high) != high:
            sizes = ", ".join(map(format_size, (low, best, high)))
            raise InputError(
                f"--min-size, --opt-size and --max-size must be in rising order, in height and in width; got {sizes}"
            )
        return low, best, high


def require_fit(model: bytes, metadata: Metadata, profile: ShapeProfile) -> None:
    """Run the graph on onnxruntime at the ends of the profile.

    TensorRT builds an engine for a profile that the graph cannot take, at most with a warning, and that engine fails
    when it meets such a shape. Export has already run the exported size, in several batch sizes if those are free.

    Raises:
        CheckError: If the graph fails at the smallest size, the largest size, or a second batch size.
    """
    (least, *smallest), (most, *largest) = profile.min, profile.max
    extents = {(least, *smallest), (least, *largest), (min(least + 1, most), *smallest)}
    if not metadata.dynamic_size:  # with --input frame too, the network sees one size
        return
    try:
        session = cpu_session(model)
    except Exception as error:  # onnxruntime's errors share no base class
        log.warning("the range of shapes is not checked, as onnxruntime cannot load the graph: %s", error)
        return
    for batch, height, width in sorted(extents):
        try:
            session.run(None, {INPUT_NAME: np.zeros(metadata.input_shape(batch, height, width), metadata.input_dtype)})
        except Exception as error:
            raise CheckError(
                f"the graph does not fit the range of shapes: it fails on a batch of {batch} at "
                f"{format_size((height, width))}. Narrow the range with --min-size, --max-size or --max-batch. {error}"
            ) from error


def _smaller(first: Size, second: Size) -> Size:
    return min(first[0], second[0]), min(first[1], second[1])


def _larger(first: Size, second: Size) -> Size:
    return max(first[0], second[0]), max(first[1], second[1])
