"""Opening a source, and telling a finished video at an address from a live one."""

import shutil
import tempfile
import urllib.request
from contextlib import ExitStack, suppress
from http.client import HTTPException
from typing import IO
from urllib.parse import unquote, urlsplit

import av
from av.container import InputContainer

from detbake.core.errors import InputError
from detbake.video.sources import VideoSource

_TIMEOUT = 10.0
_FILE_SCHEMES = ("http://", "https://")
_MOST_STRETCH = 16
"""A pixel that is more times as wide as it is high, or the reverse, comes from a damaged header."""


def open_source(source: VideoSource, stack: ExitStack) -> tuple[InputContainer, bool]:
    """The container, and whether it is live. `stack` receives a download, which must outlive the container."""
    container = open_container(source)
    if not source.is_live or not _is_finished(source, container):
        return container, source.is_live
    if "mp4" not in container.format.name:
        return container, False
    # Where the index comes last, a server that takes no ranges cannot go back from it to the frames.
    is_readable = False
    with container, suppress(av.FFmpegError):
        is_readable = next(container.demux()).size > 0
    if is_readable:
        return open_container(source), False
    copy = stack.enter_context(tempfile.TemporaryFile(prefix="detbake-"))  # noqa: SIM115
    _download(source, copy)
    return open_container(source, copy), False


def open_container(source: VideoSource, copy: IO[bytes] | None = None) -> InputContainer:
    """Open a source, or a `copy` of its bytes, with errors that hold no password."""
    # Over UDP, one lost packet smears every frame up to the next key frame.
    options = {"rtsp_transport": "tcp"} if source.address.lower().startswith("rtsp") else {}
    timeout = _TIMEOUT if source.is_live else None
    try:
        container = av.open(copy or source.address, "r", source.format, options, timeout=timeout)
    except (av.FFmpegError, ValueError) as error:  # its text holds the address, and with that the password
        reason = getattr(error, "strerror", None) or "FFmpeg has no support for it here"
        hint = "; it is no video, or was cut off before its index" * isinstance(error, av.InvalidDataError)
        raise InputError(f"cannot open {source.name}: {reason}{hint}") from None
    if not container.streams.video:
        container.close()
        raise InputError(f"cannot open {source.name}: it holds no video")
    if not 1 / _MOST_STRETCH <= (aspect := pixel_aspect(container)) <= _MOST_STRETCH:
        container.close()
        raise InputError(f"cannot open {source.name}: its header makes each pixel {aspect:g} times as wide as high")
    return container


def pixel_aspect(container: InputContainer) -> float:
    """A stored pixel's width over its height."""
    return float(getattr(container.streams.best("video"), "sample_aspect_ratio", None) or 1)


def _is_finished(source: VideoSource, container: InputContainer) -> bool:
    """Whether an address holds a whole file, or a closed playlist, and not a live stream."""
    if not source.address.lower().startswith(_FILE_SCHEMES):
        return False
    if container.format.name in ("hls", "dash"):  # the size is only the playlist's
        return bool(container.duration)
    has_length = bool(container.duration) and "matroska" in container.format.name
    return (container.size or 0) > 0 or has_length or any(stream.frames for stream in container.streams.video)


def _download(source: VideoSource, file: IO[bytes]) -> None:
    parts = urlsplit(source.address)
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
    if parts.username:
        passwords.add_password(None, address, unquote(parts.username), unquote(parts.password or ""))
    opener = urllib.request.build_opener(urllib.request.HTTPBasicAuthHandler(passwords))
    try:
        with opener.open(address, timeout=_TIMEOUT) as response:
            shutil.copyfileobj(response, file)
        file.seek(0)
    except (OSError, ValueError, HTTPException) as error:  # its text may hold the address
        reason = getattr(error, "strerror", None) or getattr(error, "reason", None) or type(error).__name__
        raise InputError(f"cannot download {source.name}: {reason}") from None
