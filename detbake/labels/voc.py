"""Pascal VOC: an XML file for each image."""

from collections import defaultdict
from functools import cache
from pathlib import Path
from xml.etree import ElementTree

from detbake.core.errors import InputError
from detbake.core.files import read_input, read_text
from detbake.images.sources import list_files, list_images
from detbake.labels.dataset import Dataset, Label, LabelledImage, image_ids, numbers
from detbake.labels.paths import Finder, as_path, folded

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_USUAL_SUFFIXES = (".jpg", ".jpeg", ".png")


def read_voc(source: Path, images: Path | None) -> Dataset:
    """`source` is an XML file, a folder of them, VOC's own root, or one of its lists in `ImageSets/Main`."""
    finder = Finder()
    files = _label_files(source, finder)
    index = cache(_images_by_stem)
    folder_for = cache(lambda parent: images or _image_folder(parent, source, finder))
    names: dict[str, int] = {}
    described_by: dict[Path, Path] = {}
    contents, from_one = [], False
    for file in files:
        root = _parse(file)
        # Only the challenge's own files are known to count pixels from 1. Labelling tools count from 0.
        origin = int(root.findtext("source/database", "").strip().startswith("The VOC"))
        labels = [
            _label(item, origin, names, f"{file}, object {n}") for n, item in enumerate(root.findall("object"), 1)
        ]
        sides = [root.findtext(f"size/{side}", "").strip() or 0 for side in ("height", "width")]
        height, width = map(int, numbers(sides, 2, f"{file}, size"))
        beside = None if images else finder.first(*(file.with_suffix(suffix) for suffix in _USUAL_SUFFIXES))
        image = _image_of(file, root, index(file.parent if beside else folder_for(file.parent)))
        if described_by.setdefault(image, file) != file:
            raise InputError(f"{described_by[image]} and {file} both fit {image}; give each the name of its own image")
        contents.append((labels, (height, width) if height * width else None))
        from_one |= bool(origin)
    description = f"Pascal VOC XML, with pixels counted from {int(from_one)}"
    paths = list(described_by)
    labelled = [
        LabelledImage(path, key, *rest) for path, key, rest in zip(paths, image_ids(paths), contents, strict=True)
    ]
    return Dataset(source, description, list(names), list(names), labelled, files)


def _label_files(source: Path, finder: Finder) -> list[Path]:
    if source.suffix.lower() == ".txt":
        stems = [line.split()[0] for line in read_text(source).splitlines() if line.strip()]
        files = [finder.spelling(source.parent / as_path(f"../../Annotations/{stem}.xml")) for stem in stems]
        if absent := [file for file in files if not finder.find(file)]:
            raise InputError(f"{source} is read as a Pascal VOC list, but {absent[0]} does not exist")
    else:
        files = list_files(finder.find(source / "Annotations") or source)
        files = [file for file in files if file.suffix.lower() == ".xml" or file == source]
    if not files:
        raise InputError(
            f"{source} holds no labels: give COCO's JSON, YOLO's data.yaml, or a folder of VOC's XML or DOTA's text"
        )
    return list(dict.fromkeys(files))


def _parse(file: Path) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(read_input(file).lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"cannot parse {file}: {error}") from error
    if root.tag != "annotation":
        raise InputError(f"{file} is not a Pascal VOC file: it starts with <{root.tag}>, and not <annotation>")
    return root


def _label(item: ElementTree.Element, origin: int, names: dict[str, int], place: str) -> Label:
    if not (name := item.findtext("name", "").strip()):
        raise InputError(f"{place}: it has no name")
    x1, y1, x2, y2 = numbers([item.findtext(f"bndbox/{corner}") for corner in _CORNERS], 4, f"{place}, bndbox")
    if x2 < x1 or y2 < y1:
        raise InputError(f"{place}: its bndbox ends before it starts")
    is_difficult = item.findtext("difficult", "").strip().lower() in ("1", "true")
    return Label((x1 - origin, y1 - origin, x2, y2), names.setdefault(name, len(names)), is_difficult)


def _image_folder(label_folder: Path, source: Path, finder: Finder) -> Path:
    """`JPEGImages` or `images` beside the XML files' folder, or beside the nearest folder above it in `source`."""
    above = [
        folder
        for folder in label_folder.parents
        if folder.is_relative_to(source) or folded(folder.name) == "annotations"
    ]
    usual = (folder / ".." / name for folder in (label_folder, *above) for name in ("JPEGImages", "images"))
    found = finder.first(*usual)
    return found.resolve() if found else (source if source.is_dir() else source.parent)


def _images_by_stem(folder: Path) -> dict[str, list[Path]]:
    by_stem = defaultdict(list)
    for image in list_images(folder):
        by_stem[folded(image.stem)].append(image)
    return by_stem


def _image_of(file: Path, root: ElementTree.Element, by_stem: dict[str, list[Path]]) -> Path:
    """The file's own name goes before the one inside it, which is often from before a renaming."""
    recorded = as_path(root.findtext("filename", "").strip())
    found = by_stem.get(folded(file.stem)) or by_stem.get(folded(recorded.stem))
    if not found:
        raise InputError(f"{file} has no image of its name; give the images' folder with --images")

    def likeness(image: Path) -> tuple[int, bool, bool]:
        shared_folders = sum(a == b for a, b in zip(image.parent.parts[::-1], file.parent.parts[::-1], strict=False))
        return shared_folders, image.stem == file.stem, image.name == recorded.name

    best, *others = sorted(found, key=likeness, reverse=True)
    if others and likeness(others[0]) == likeness(best):
        raise InputError(f"{file} fits both {best} and {others[0]}; give the images' folder with --images")
    return best
