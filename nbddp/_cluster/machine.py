"""This machine's GPUs and cores, counted without starting the CUDA driver in this process.

torch is imported where it is used, since a Ray node needs only the cores.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from nbddp._transfer import internals

_ASK_THE_DRIVER = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(count.value if driver.cuInit(0) == 0 == driver.cuDeviceGetCount(ctypes.byref(count)) else 0)
"""


def visibility_variables(env: Mapping[str, str]) -> list[str]:
    """Those that choose the GPUs. The first one wins."""
    import torch

    on_rocm = torch.version.hip and "HIP_VISIBLE_DEVICES" in env
    return ["HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"] if on_rocm else ["CUDA_VISIBLE_DEVICES"]


def visible_gpus() -> list[str]:
    """Each visible GPU as CUDA_VISIBLE_DEVICES names it: by index or by UUID."""
    import torch

    listed = os.environ.get(visibility_variables(os.environ)[0])
    if not torch.backends.cuda.is_built() or (listed is not None and listed.strip() in ("", "-1")):
        return []
    count = _gpu_count(listed, os.environ.get("ROCR_VISIBLE_DEVICES"))
    return [str(index) for index in range(count)] if listed is None else listed.replace(" ", "").split(",")[:count]


@functools.cache
def _gpu_count(*variables: str | None) -> int:
    """`variables` are the cache's key: each way of counting reads them itself."""
    import torch

    if torch.version.hip:
        return torch.cuda.device_count()
    # torch.cuda.device_count() asks NVML too, but starts the driver when NVML fails, as it does for MIG.
    count: int = internals.find(torch.cuda, "_device_count_nvml", lambda: -1)() if _has_nvml() else -1
    if count >= 0:
        return count
    child = subprocess.run([sys.executable, "-ISc", _ASK_THE_DRIVER], capture_output=True, text=True, check=False)
    return int(child.stdout) if child.returncode == 0 else 0


def _has_nvml() -> bool:
    try:
        return bool(ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0)  # torch would print a warning
    except (OSError, AttributeError):
        return False


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # no such cgroup, or no quota
            quota, period = map(int, " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files).split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
