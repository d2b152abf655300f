"""Long work reports here; whoever owns the terminal decides whether and how to show it."""

from collections.abc import Callable, Iterable, Iterator, Sized
from contextvars import ContextVar
from typing import TypeVar

Item = TypeVar("Item")

Listener = Callable[[str, int, int | None], None]
"""Takes a task's title, the steps done, and the total. A task ends when the two are equal."""

listener: ContextVar[Listener] = ContextVar("progress listener", default=lambda title, done, total: None)


def track(items: Iterable[Item], title: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items`, and report the progress to the current `listener`.

    Args:
        items: The steps of the work.
        title: What a progress bar shows.
        total: The number of items, where they have no length and it is known.
    """
    report = listener.get()
    total = len(items) if isinstance(items, Sized) else total
    done = 0
    report(title, done, total)
    try:
        for item in items:
            yield item
            done += 1
            report(title, done, total)
    finally:
        report(title, done, done)
