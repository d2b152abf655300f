"""Keeping torch's pace when another process shares its cores."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from detbake.core.resources import allowed_cores

_PARALLEL = 1 << 20
"""Enough values that torch fills them with all its threads."""


@contextmanager
def yielding_threads() -> Iterator[None]:
    """Within it, a torch thread that waits for the others sleeps almost at once.

    By default it spins for milliseconds after each of calibration's thousands of small operators, on a core that the
    thread which it waits for may need. GNU OpenMP reads its settings only when torch is imported, but it also stops
    spinning while it has more threads than there are CPUs. So idle teams of threads are kept until it has.
    """
    helpers = torch.get_num_threads() - 1
    teams = -(-allowed_cores() // helpers) if helpers else 0
    all_started = threading.Barrier(teams + 1)  # or else one thread of the pool could take every task

    def start_team() -> None:
        try:
            torch.ones(_PARALLEL)
        finally:
            all_started.wait()

    with ThreadPoolExecutor(max(teams, 1), "detbake-idle") as pool:
        try:
            for _ in range(teams):
                pool.submit(start_team)
            all_started.wait()
        finally:
            all_started.abort()  # if a thread could not start, the others must not wait for it
        yield
