"""What this process may use."""

import ctypes
import math
import os
import sys
from contextlib import suppress
from pathlib import Path

CGROUP = Path("/sys/fs/cgroup")


def allowed_cores() -> int:
    """Those that the process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_cores() -> int:
    """Those that the process may run on, or fewer if its container has a quota."""
    cores = allowed_cores()
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup versions 2 and 1
        with suppress(OSError, ValueError):  # no such cgroup, or "max"
            quota, period = (int(word) for name in files for word in (CGROUP / name).read_text().split())
            return min(cores, math.ceil(quota / period)) if quota > 0 else cores
    return cores


def has_nvidia_driver() -> bool:
    """Whether NVIDIA's driver library can be loaded. There may still be no GPU."""
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True
