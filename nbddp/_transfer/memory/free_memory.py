"""How much more memory this process can take before it, or a neighbour, is killed."""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import os
import re
import resource
import sys
from pathlib import Path

_M_MMAP_THRESHOLD, _GLIBCS_FIRST_THRESHOLD = -3, 128 << 10
_CGROUPS = Path("/sys/fs/cgroup")
_FILES = (  # of cgroup versions 2 and 1: the folder, the limit, the use, and the lines of memory.stat that can be freed
    ("", "memory.max", "memory.current", "(?:in)?active_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file"),
)


def free() -> float:
    """In bytes, within the machine and each cgroup above this process. Infinite where the system does not tell."""
    room = math.inf
    with contextlib.suppress(OSError):
        sizes = re.findall(r"(?:MemAvailable|SwapFree): +(\d+) kB", Path("/proc/meminfo").read_text())
        room = 1024 * sum(map(int, sizes)) or room
        own = {Path(line.rpartition(":")[2].lstrip("/")) for line in Path("/proc/self/cgroup").read_text().splitlines()}
        for group in {each for path in own for each in (path, *path.parents)}:
            for controller, limit, use, cache in _FILES:
                with contextlib.suppress(OSError, ValueError):  # no such cgroup, or no limit
                    folder = _CGROUPS / controller / group
                    left = int((folder / limit).read_text()) - int((folder / use).read_text())
                    left += sum(
                        map(int, re.findall(rf"^{cache} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE))
                    )
                    room = min(room, left)
    return room


def _sizes() -> tuple[int, int]:
    """This process's address space and its resident memory, in bytes. Zeros where the system does not tell."""
    with contextlib.suppress(OSError):
        total, resident = Path("/proc/self/statm").read_text().split()[:2]
        return int(total) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE
    return 0, 0


def used() -> int:
    return _sizes()[1]


def addressable() -> float:
    """The bytes that `ulimit -v` still allows."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return math.inf if limit == resource.RLIM_INFINITY else limit - _sizes()[0]


def fits(size: int) -> bool:
    return size < 64 << 20 or size < 0.95 * free()


def check(size: int) -> None:
    if not fits(size):
        raise MemoryError(
            f"Sending this takes {size / 2**30:.1f} GiB of memory for a copy, and {free() / 2**30:.1f} GiB are free. "
            "Keep large data in files that the function opens, or in a numpy.memmap, which is not copied."
        )


def give_back_large_blocks() -> None:
    """From now on, each is mapped by itself and unmapped when it is freed, at the price of its page faults.

    In its heap, glibc cannot fit an aligned block into the hole that one of the same size has left. So a loop that
    gathers and frees layer after layer grows to several times what it holds.
    """
    if "MALLOC_MMAP_THRESHOLD_" not in os.environ and sys.platform == "linux":
        getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)(_M_MMAP_THRESHOLD, _GLIBCS_FIRST_THRESHOLD)


def give_back() -> None:
    """What has been freed in the middle of glibc's heap stays with the process until then."""
    if (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)) is not None:
        trim(0)
