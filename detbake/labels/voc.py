"""Pascal VOC: an XML file for each picture."""

from collections import defaultdict
from pathlib import Path, PureWindowsPath
from xml.etree import ElementTree

from detbake.core.errors import InputError
from detbake.core.files import read_input, read_text
from detbake.images.sources import list_files, list_pictures
from detbake.labels.dataset import Dataset, Label, LabelledPicture, numbers
from detbake.labels.yolo import picture_id

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(source: Path, images: Path | None) -> Dataset:
    """`source` is an XML file, a folder of them, VOC's own root, or one of its lists in `ImageSets/Main`."""
    files = _label_files(source)
    usual = (files[0].parent / ".." / name for name in ("JPEGImages", "images"))
    folder = images or next(filter(Path.is_dir, usual), source if source.is_dir() else source.parent)
    by_stem = defaultdict(list)
    for picture in list_pictures(folder):
        by_stem[picture.stem].append(picture)
    names: dict[str, int] = {}
    pictures, from_one = [], False
    for file in files:
        root = _parse(file)
        # Only the challenge's own files are known to count pixels from 1. Labelling tools count from 0.
        origin = int(root.findtext("source/database", "").strip().startswith("The VOC"))
        labels = [
            _label(item, origin, names, f"{file}, object {n}") for n, item in enumerate(root.findall("object"), 1)
        ]
        sides = [root.findtext(f"size/{side}", "").strip() or 0 for side in ("height", "width")]
        height, width = map(int, numbers(sides, 2, f"{file}, size"))
        picture = _picture_of(file, root, by_stem)
        pictures.append(
            LabelledPicture(picture, picture_id(picture), labels, (height, width) if height * width else None)
        )
        from_one |= bool(origin)
    description = f"Pascal VOC XML, with pixels counted from {int(from_one)}"
    return Dataset(source, description, list(names), list(names), pictures, files)


def _label_files(source: Path) -> list[Path]:
    if source.suffix.lower() == ".txt":
        stems = [line.split()[0] for line in read_text(source).splitlines() if line.strip()]
        files = [source.parent / f"../../Annotations/{stem}.xml" for stem in stems]
    else:
        files = list_files(source / "Annotations" if (source / "Annotations").is_dir() else source)
        files = [file for file in files if file.suffix.lower() == ".xml" or file == source]
    if not files:
        raise InputError(
            f"{source} holds no labels: give COCO's JSON, YOLO's data.yaml, or a folder of VOC's XML files"
        )
    return files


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


def _picture_of(file: Path, root: ElementTree.Element, by_stem: dict[str, list[Path]]) -> Path:
    """The file's own name goes before the one inside it, which is often from before a renaming."""
    recorded = PureWindowsPath(root.findtext("filename", "").strip())
    found = by_stem.get(file.stem) or by_stem.get(recorded.stem, [])
    for is_likelier in (lambda p: p.parent.name == file.parent.name, lambda p: p.name == recorded.name):
        found = list(filter(is_likelier, found)) or found
    if len(found) != 1:
        problem = f"fits both {found[0]} and {found[1]}" if found else "has no picture of its name"
        raise InputError(f"{file} {problem}; give the pictures' folder with --images")
    return found[0]
