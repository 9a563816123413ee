"""What this rank uses of the machine."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import resource
from typing import Any

import torch

from nbddp._protocol import messages
from nbddp._rank import context


def _gpu() -> torch.device | None:
    return context.current.device if context.current is not None and context.current.device.type == "cuda" else None


def memory() -> tuple[int, int]:
    """Bytes resident in the CPU's memory, shared pages included; and bytes that torch holds on the GPU."""
    try:
        fd = os.open("/proc/self/statm", os.O_RDONLY)  # cheaper than a file object, and each cell asks twice
        sizes = os.read(fd, 200)
        os.close(fd)
        resident = int(sizes.split()[1]) * mmap.PAGESIZE
    except OSError:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS has only the peak, in bytes
    return resident, 0 if _gpu() is None else torch.cuda.memory_reserved(_gpu())


def now() -> messages.Usage:
    resident, on_gpu = memory()
    if _gpu() is None:
        return messages.Usage(resident)
    return messages.Usage(resident, on_gpu, getattr(_ask_nvml("nvmlDeviceGetUtilizationRates"), "gpu", None))


def gpu_memory() -> messages.GpuMemory | None:
    if _gpu() is None:
        return None
    try:
        free, total = torch.cuda.mem_get_info(_gpu())
    except RuntimeError:  # there was not even room for a context
        return None
    processes = _ask_nvml("nvmlDeviceGetComputeRunningProcesses") or ()
    held = {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory}
    return messages.GpuMemory(total, free, torch.cuda.memory_reserved(_gpu()), held)


@functools.cache
def _nvml() -> tuple[Any, Any] | None:
    """The library, and its handle on this rank's GPU. It numbers GPUs in its own way, so this goes by UUID."""
    try:
        import pynvml
    except ImportError:
        return None
    for kind in ("GPU", "MIG"):
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"{kind}-{torch.cuda.get_device_properties(_gpu()).uuid}")
    return None


def _ask_nvml(question: str) -> Any:
    """None where it has no answer, as under ROCm, or for the load of a MIG slice."""
    if (found := _nvml()) is not None:
        with contextlib.suppress(found[0].NVMLError):
            return getattr(found[0], question)(found[1])
    return None
