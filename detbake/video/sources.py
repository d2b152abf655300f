"""Telling videos from images, and naming them without their credentials."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from detbake.core.addresses import refuse_address, without_credentials
from detbake.images.sources import VIDEO_SUFFIXES

_CAMERA_FORMATS = {"darwin": ("avfoundation", "{}:none"), "win32": ("dshow", "video={}")}


@dataclass(frozen=True)
class VideoSource:
    """A video file, a camera or a stream."""

    address: str = field(repr=False)
    """For FFmpeg alone."""
    name: str
    """For logs and outputs."""
    is_live: bool
    """Whether it may have no end. An address may still turn out, once it is open, to hold a finished video."""
    format: str | None = None

    @property
    def stem(self) -> str:
        """The name of its annotated video, without a suffix."""
        return re.sub(r"\W+", "-", self.name).strip("-") if self.is_live else Path(self.name).stem

    @property
    def file(self) -> Path | None:
        """Where it lies, if it is a file on this machine."""
        return Path(self.address.removeprefix("file:")) if self.address.startswith("file:") else None


def as_video(source: str) -> VideoSource | None:
    """None for what is no video: an image or a folder."""
    if source.startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    elif re.match(r"\w+://", source):
        return VideoSource(source, without_credentials(source), is_live=True)
    refuse_address(source)
    if source.startswith(("camera:", "/dev/video")):
        format, pattern = _CAMERA_FORMATS.get(sys.platform, ("v4l2", "/dev/video{}"))
        return VideoSource(pattern.format(re.sub("^(camera:|/dev/video)", "", source)), source, True, format)
    if Path(source).suffix.lower() in VIDEO_SUFFIXES and not Path(source).is_dir():
        # FFmpeg would take a name with a colon for an address.
        return VideoSource(f"file:{source}", source, is_live=False)
    return None
