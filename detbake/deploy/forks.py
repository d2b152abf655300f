"""Runners in a forked child, which has the parent's sessions and pools but none of their threads."""

import ctypes
import os
import weakref
from collections.abc import Callable
from typing import Any

from detbake.core.errors import DetbakeError
from detbake.deploy.runner import Reopenable, Runner

_owners: weakref.WeakKeyDictionary[Any, Callable[[Any], Runner]] = weakref.WeakKeyDictionary()


def keep_across_forks(owner: object, runner_of: Callable[[Any], Runner]) -> None:
    """Have a child never free the runner that `owner` holds at the fork: it would wait in vain for its threads."""
    _owners[owner] = runner_of


def require_reopenable(inherited: Runner) -> Reopenable:
    """The parent's runner, from which the child opens its own.

    Raises:
        DetbakeError: Its runtime does not survive a fork.
    """
    if not (isinstance(inherited, Reopenable) and inherited.survives_fork):
        raise DetbakeError(
            f"a Detector on {inherited.description} cannot be used in a forked child; create it in the child, and "
            'start that with multiprocessing\'s "spawn" method'
        )
    return inherited


def _keep_inherited_runners() -> None:
    for owner, runner_of in _owners.items():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(runner_of(owner)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_keep_inherited_runners)
