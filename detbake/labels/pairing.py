"""Finding the image that a path, a name or an id in another program's results stands for."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path

from detbake.core.errors import InputError
from detbake.labels.paths import absolute, as_path, folded

_Parts = tuple[str, ...]


def pair_by_name(names: Sequence[str], images: Sequence[Path], source: Path) -> dict[int, int]:
    """Pair names with images by the longest end that their paths share, since they may be from another machine.

    Args:
        names: Paths, file names, stems or numbers.
        images: The files.
        source: The file that holds the names, for errors.

    Returns:
        For the index of each image that is named, the index of its name.

    Raises:
        InputError: A name fits two images equally well, or an image two names.
    """
    free_names = {index: as_path(name).parts for index, name in enumerate(names)}
    free_images = {index: absolute(image).parts for index, image in enumerate(images)}
    suffixes = {folded(image.suffix) for image in images} | {".jpg", ".jpeg", ".png"}
    pairs = {}
    for key in _keys(max(map(len, free_images.values()), default=0), suffixes):
        named, present = _grouped(free_names, key), _grouped(free_images, key)
        for shared in (shared for shared in named if shared in present):
            (name, *other_names), (image, *other_images) = named[shared], present[shared]
            if other_images:
                raise InputError(
                    f"{names[name]} in {source} may be {images[image]} or {images[other_images[0]]}; "
                    "write each image's path with its folder"
                )
            if other_names:
                raise InputError(
                    f"{source} has two entries that may be {images[image]}: {names[name]} and "
                    f"{names[other_names[0]]}; keep one, or give --images a folder that tells them apart"
                )
            pairs[image] = name
            del free_names[name], free_images[image]
    return pairs


def _keys(depth: int, suffixes: set[str]) -> Iterator[Callable[[_Parts], Hashable]]:
    """Ways to compare two paths, the strictest first. A key is None for a path that it does not apply to."""

    def without_suffix(parts: _Parts) -> _Parts:
        *folders, name = map(folded, parts)
        return *folders, Path(name).stem if Path(name).suffix in suffixes else name

    def as_number(parts: _Parts) -> str | None:
        stem = without_suffix(parts)[-1] if parts else ""
        return stem.lstrip("0") if stem.isdecimal() else None

    for length in range(depth, 0, -1):
        for spelling in (tuple, lambda parts: tuple(map(folded, parts)), without_suffix):
            yield _path_end(length, spelling)
    yield as_number


def _path_end(length: int, spelling: Callable[[_Parts], _Parts]) -> Callable[[_Parts], Hashable]:
    return lambda parts: spelling(parts[-length:]) if len(parts) >= length else None


def _grouped(paths: dict[int, _Parts], key: Callable[[_Parts], Hashable]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for index, parts in paths.items():
        if (value := key(parts)) is not None:
            groups[value].append(index)
    return groups
