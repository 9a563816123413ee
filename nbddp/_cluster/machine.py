"""Facts about this machine."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from pathlib import Path


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or no quota
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


@functools.cache
def boot_id() -> str | None:
    """It changes when the machine restarts."""
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return None


def oom_kills() -> int:
    """How many processes of this cgroup were killed for lack of memory. 0 where the system does not tell."""
    count = 0
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            name = {"": "memory.events", "memory": "memory.oom_control"}.get(controllers)
            with contextlib.suppress(OSError):
                text = Path("/sys/fs/cgroup", controllers, group.lstrip("/"), name).read_text() if name else ""
                count += sum(map(int, re.findall(r"^oom_kill (\d+)", text, re.MULTILINE)))
    return count
