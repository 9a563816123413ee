"""What this rank uses of the machine."""

from __future__ import annotations

import mmap
import resource

import torch

from nbddp._rank import context


def memory() -> tuple[int, int]:
    """Bytes resident in the CPU's memory, shared pages included; and bytes that torch holds on the GPU."""
    try:
        with open("/proc/self/statm", "rb") as sizes:
            resident = int(sizes.read().split()[1]) * mmap.PAGESIZE
    except FileNotFoundError:
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # macOS has only the peak, in bytes
    on_gpu = context.current is not None and context.current.device.type == "cuda"
    return resident, torch.cuda.memory_reserved(context.current.device) if context.current and on_gpu else 0
