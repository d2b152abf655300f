"""Taking the images of a stream, and preparing them ahead of the runtime where that is safe."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sized
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from PIL import Image

from detbake.core.addresses import refuse_address
from detbake.core.errors import InputError
from detbake.images.pages import Page
from detbake.images.reading import Encoded, ImageLike, is_on_gpu

Origin = str | Page | None
"""The file or page that an image came from, if any."""
_Ready = TypeVar("_Ready")


def look_ahead(images: Iterable[ImageLike], few: int) -> tuple[Iterable[ImageLike], bool]:
    """The same images, and whether they are many and at rest. Frames from an iterator may be live."""
    if isinstance(images, Sized):
        return images, len(images) > few
    rest = iter(images)
    first = list(itertools.islice(rest, 1))
    return itertools.chain(first, rest), any(map(origin_of, first))


def require_many(images: object) -> None:
    """Raise InputError for a path, one array and the like, which can be iterated too, but not into images."""
    if isinstance(images, str | os.PathLike):
        refuse_address(images)
        raise InputError(f"stream takes many images, such as a list of paths; got the one path {images}")
    shape = tuple(getattr(images, "shape", ()))
    is_numeric = getattr(getattr(images, "dtype", None), "kind", "u") in "buif"  # an array may also hold paths
    if is_numeric and (len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)):
        raise InputError(
            f"stream takes many images, such as a list or an [N, H, W, 3] array; got one array of {list(shape)}. "
            "For one image, call detector(image, color)"
        )
    if isinstance(images, Image.Image | bytes) or not (isinstance(images, Iterable) or hasattr(images, "__getitem__")):
        raise InputError(f"stream takes many images, such as a list; got one {type(images).__name__}")


def origin_of(image: ImageLike) -> Origin:
    """The file or page that an image comes from, if any."""
    if isinstance(image, Page):
        return image
    if isinstance(image, Encoded):
        return image.source
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def prepare_ahead(
    images: Iterable[ImageLike], prepare: Callable[[ImageLike], _Ready], at_rest: bool, workers: int, ahead: int
) -> Generator[tuple[Origin, Callable[[], _Ready]], None, None]:
    """Yield each image's origin, and a function that gives the prepared image or raises its error.

    Files, and frames that are at rest, are prepared by `workers` threads, up to `ahead` images early. Any other frame
    is taken at once: its source may be live, and may reuse its buffer for the next one.
    """
    waiting: deque[tuple[Origin, Callable[[], _Ready]]] = deque()
    with ThreadPoolExecutor(workers, "detbake-decode") as pool:
        for image in images:
            origin, work = origin_of(image), partial(prepare, image)
            # A frame on the GPU is ordered after the work of the calling thread's own stream.
            is_stable = origin is not None or (at_rest and not is_on_gpu(image))
            waiting.append((origin, pool.submit(work).result if is_stable else work))
            while len(waiting) > (ahead if is_stable else 0):
                yield waiting.popleft()
        yield from waiting
