"""Telling videos from pictures, and naming them without their credentials."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".mpg", ".mpeg", ".flv", ".wmv"}
)
_CAMERA_FORMATS = {"darwin": ("avfoundation", "{}:none"), "win32": ("dshow", "video={}")}


@dataclass(frozen=True)
class VideoSource:
    address: str = field(repr=False)
    """For FFmpeg alone."""
    name: str
    """For logs and outputs."""
    is_live: bool
    format: str | None = None

    @property
    def stem(self) -> str:
        return re.sub(r"\W+", "-", self.name).strip("-") if self.is_live else Path(self.name).stem


def as_video(source: str) -> VideoSource | None:
    """None for what is no video: a picture or a folder."""
    if source.startswith(("camera:", "/dev/video")):
        format, pattern = _CAMERA_FORMATS.get(sys.platform, ("v4l2", "/dev/video{}"))
        return VideoSource(pattern.format(re.sub("^(camera:|/dev/video)", "", source)), source, True, format)
    if match := re.fullmatch(r"(\w+://)(.*)", source, re.DOTALL):
        return VideoSource(source, match[1] + _host(match[2]), is_live=True)
    if Path(source).suffix.lower() in VIDEO_SUFFIXES and not Path(source).is_dir():
        # FFmpeg would take a name with a colon for an address.
        return VideoSource(f"file:{source}", source, is_live=False)
    return None


def _host(rest: str) -> str:
    """Cameras also take passwords and tokens in the path and the query, so only the host is ever shown."""
    authority = re.split("[/?#]", rest)[0]
    # With an @ further on, there is no telling whether the password holds a slash or the path an @.
    return "..." if "@" in rest[len(authority) :] else authority.rpartition("@")[2]
