"""Naming an address without its credentials, even one that was mistaken for a path."""

import os
import re

from detbake.core.errors import InputError

_CREDENTIALS = re.compile(r":.*@|\?.*=|(?:password|passwd|pwd|token)=", re.DOTALL | re.IGNORECASE)


def without_credentials(address: str) -> str:
    """The scheme and the host alone, since cameras also take passwords and tokens in the path and the query."""
    match = re.match(r"\w+://", address)
    scheme = match[0] if match else ""
    rest = address.removeprefix(scheme)
    authority = re.split("[/?#]", rest)[0]
    # With an @ further on, there is no telling whether the password holds a slash or the path an @.
    return scheme + ("..." if "@" in rest[len(authority) :] else authority.rpartition("@")[2])


def may_hold_credentials(text: str) -> bool:
    """Whether `text` names no file and reads like an address with a password or a token."""
    # A Windows drive's colon is no password's.
    return _CREDENTIALS.search(os.path.splitdrive(text)[1]) is not None and not os.path.lexists(text)


def refuse_address(path: str | os.PathLike[str]) -> None:
    """Refuse a missing file that may be a mistyped address, in words that do not repeat its password."""
    if may_hold_credentials(text := os.fspath(path)):
        raise InputError(
            f"{without_credentials(text)} is not a file (the rest is hidden, as it may hold a password). "
            "The address of a stream starts with its scheme, such as rtsp://, and is for `predict` or `detect_video`"
        ) from None
