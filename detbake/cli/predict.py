"""`detbake predict`"""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

from typer import Argument, Option

from detbake.cli.options import BatchOption, DeviceOption, MetadataOption, SizeOption
from detbake.cli.summary import describe_detections
from detbake.core.errors import InputError
from detbake.core.files import replacing, require_writable
from detbake.core.progress import track

log = logging.getLogger(__name__)


def predict(
    artifact: Annotated[Path, Argument(help="An ONNX file or an engine.")],
    sources: Annotated[list[Path], Argument(help="Pictures, and folders of them.")],
    jsonl: Annotated[Path | None, Option(help="Write a line of JSON for each picture; - is standard output.")] = None,
    save: Annotated[Path | None, Option(help="A folder for the pictures with their boxes drawn.")] = None,
    conf: Annotated[float | None, Option(help="The lowest score to keep.  [default: as exported]")] = None,
    size: SizeOption = None,
    batch: BatchOption = None,
    device: DeviceOption = "auto",
    metadata: MetadataOption = None,
) -> None:
    """Detect objects in pictures.

    \b
    detbake predict best.onnx street.jpg --save out/
    detbake predict best.onnx photos/ --jsonl found.jsonl
    """
    from detbake.deploy.detector import Detector
    from detbake.deploy.engine_files import sidecar_of
    from detbake.images.gallery import Gallery
    from detbake.images.sources import list_pictures

    pictures = [path for source in sources for path in list_pictures(source)]
    gallery = Gallery(save, sources, pictures) if save else None
    if jsonl:
        require_writable(jsonl, artifact, metadata or sidecar_of(artifact), *pictures)
    unreadable: list[InputError] = []

    def note(error: InputError) -> None:
        unreadable.append(error)
        if len(pictures) > 1:
            log.error("%s", error)

    with (
        Detector(artifact, conf=conf, size=size, batch=batch, device=device, metadata=metadata) as detector,
        _opened(jsonl) as lines,
    ):
        log.info("Running on %s", detector.runtime)
        for found in track(detector.stream(pictures, on_error=note), "Detecting", len(pictures)):
            if lines is None:
                print(describe_detections(found))
            else:
                lines.write(json.dumps(found.to_dict(), ensure_ascii=lines is sys.stdout) + "\n")
            if gallery:
                gallery.add(found)
        if len(unreadable) == len(pictures):  # leaves an earlier --jsonl file in place
            raise unreadable[0] if len(pictures) == 1 else InputError("none of the pictures could be read")
    if unreadable:
        raise InputError(f"{len(unreadable)} of {len(pictures)} pictures could not be read; the rest are done")


@contextmanager
def _opened(path: Path | None) -> Iterator[TextIO | None]:
    if path is None or str(path) == "-":
        yield sys.stdout if path else None
        return
    # A file name that is not valid UTF-8 comes out as JSON's own escapes.
    with replacing(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace") as file:
        yield file
