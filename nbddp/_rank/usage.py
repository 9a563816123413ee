"""What this rank uses of the machine."""

from __future__ import annotations

import mmap
import os
import resource

import torch

from nbddp._devices import accelerator, nvidia
from nbddp._protocol import messages
from nbddp._rank import context


def _device() -> torch.device:
    return accelerator.CPU if context.current is None else context.current.device


def memory() -> tuple[int, int]:
    """Bytes resident in the CPU's memory, shared pages included; and bytes that torch holds on the GPU."""
    try:
        fd = os.open("/proc/self/statm", os.O_RDONLY)  # cheaper than a file object, and each cell asks twice
        sizes = os.read(fd, 200)
        os.close(fd)
        resident = int(sizes.split()[1]) * mmap.PAGESIZE
    except OSError:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS has only the peak, in bytes
    return resident, accelerator.reserved(_device())


def now() -> messages.Usage:
    resident, on_gpu = memory()
    if _device() == accelerator.CPU:
        return messages.Usage(resident)
    return messages.Usage(resident, on_gpu, nvidia.load(_device()))


def gpu_peak() -> int:
    """The most that this rank has needed of its device."""
    return max(accelerator.peak(_device()), accelerator.reserved(_device()))


def gpu_memory() -> messages.GpuMemory | None:
    if _device() == accelerator.CPU:
        return None
    try:
        free, total = accelerator.free_and_total(_device())
    except RuntimeError:  # there was not even room for a context
        return None
    return messages.GpuMemory(total, free, accelerator.reserved(_device()), nvidia.memory_by_process(_device()))
