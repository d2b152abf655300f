"""Letting cleanup run when the process is told to end."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Make SIGTERM raise SystemExit, where it would otherwise end the process at once and leave scratch files behind.

    A program's own handler is left alone.
    """
    if _handler() != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        if _handler() is _exit:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _handler() -> object:
    """None on any thread but the main one, which alone may set a handler."""
    return signal.getsignal(signal.SIGTERM) if threading.current_thread() is threading.main_thread() else None


def _exit(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_DFL)  # a second signal acts at once
    raise SystemExit(128 + number)
