"""The range of input shapes that an engine is built for."""

from dataclasses import dataclass

from detbake.core.errors import InputError
from detbake.core.metadata import Metadata, ShapeProfile
from detbake.core.spec import MAX_BATCH, Size, SizeLike, format_size, parse_size, require_count

_DEFAULT_MAX_BATCH = 8


@dataclass(frozen=True)
class ProfileRequest:
    opt_batch: int | None = None
    max_batch: int | None = None
    min_size: SizeLike | None = None
    opt_size: SizeLike | None = None
    max_size: SizeLike | None = None

    def resolve(self, metadata: Metadata) -> ShapeProfile:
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
        best = self.opt_batch or 1
        high = self.max_batch or max(best, _DEFAULT_MAX_BATCH)
        if best > high:
            raise InputError(f"--opt-batch {best} is above --max-batch {high}")
        return 1, best, high

    def _sizes(self, metadata: Metadata) -> tuple[Size, Size, Size]:
        asked = (self.min_size, self.opt_size, self.max_size)
        low, best, high = (None if size is None else parse_size(size, metadata.stride) for size in asked)
        if not metadata.dynamic_size:
            if {low, best, high} - {None, metadata.size}:
                fixed = format_size(metadata.size)
                raise InputError(f"a range of sizes needs a file exported with --dynamic-size; this one takes {fixed}")
            return metadata.size, metadata.size, metadata.size
        exported = _larger(metadata.size, low or metadata.size)
        best = best or _smaller(exported, high or exported)
        low = low or _smaller(best, (2 * metadata.stride, 2 * metadata.stride))
        high = high or _larger(best, metadata.size)
        if _smaller(low, best) != low or _larger(best, high) != high:
            sizes = ", ".join(map(format_size, (low, best, high)))
            raise InputError(
                f"--min-size, --opt-size and --max-size must be in rising order, in height and in width; got {sizes}"
            )
        return low, best, high


def _smaller(first: Size, second: Size) -> Size:
    return min(first[0], second[0]), min(first[1], second[1])


def _larger(first: Size, second: Size) -> Size:
    return max(first[0], second[0]), max(first[1], second[1])
