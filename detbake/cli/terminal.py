"""Results go to standard output; messages, progress and errors go to standard error."""

import errno
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from detbake.core import progress
from detbake.core.errors import DetbakeError


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a progress bar swaps the stream in order to keep lines above itself.
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        print(f"{level}{record.getMessage()}", file=sys.stderr)


@contextmanager
def reported(debug: bool) -> Iterator[None]:
    """Show logs and progress, and turn our errors into one line and an exit status."""
    log, handler = logging.getLogger("detbake"), _Handler()
    log.setLevel(logging.DEBUG if debug else logging.INFO)
    log.addHandler(handler)
    try:
        with _progress_bars() if sys.stderr.isatty() else nullcontext():
            yield
    except DetbakeError as error:
        if debug:
            raise
        log.error("%s", error)
        raise SystemExit(error.exit_status) from None
    except ModuleNotFoundError as error:
        if debug:
            raise
        remedy = "which requirements-runtime.txt leaves out; install detbake in full"
        log.error("this needs the module %s, %s", error.name, remedy)
        raise SystemExit(1) from None
    finally:
        log.removeHandler(handler)


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Turn a full disk into one line and an exit status, for standard output and temporary files too.

    Output that is still buffered fails only when it is flushed, so that is done here.
    """
    try:
        try:
            yield
        finally:
            if sys.stdout:
                sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EPIPE):
            raise
        if error.errno != errno.EPIPE:  # a reader such as `head` has all that it wants
            place = error.filename or "standard output or a temporary file"
            print(f"error: cannot write {place}: {error.strerror}", file=sys.stderr)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python would try again as it exits
        raise SystemExit(1) from None


@contextmanager
def _progress_bars() -> Iterator[None]:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bars = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty())
    tasks: dict[str, TaskID] = {}

    def show(title: str, done: int, total: int | None) -> None:
        if done != total:
            if title not in tasks:
                tasks[title] = bars.add_task(title, total=total)
                bars.start()
            bars.update(tasks[title], completed=done)
        elif title in tasks:
            bars.remove_task(tasks.pop(title))
            if not tasks:
                bars.stop()

    token = progress.listener.set(show)
    try:
        yield
    finally:
        progress.listener.reset(token)
        bars.stop()


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one aligned line for each name and value."""
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:{width}}  {value}")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table whose cells are shown as plain text, never as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    columns = (Column(text, justify="right" if n else "left", overflow="fold") for n, text in enumerate(headings))
    table = Table(*columns, box=box.SIMPLE)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 10_000
    console.print(table)
