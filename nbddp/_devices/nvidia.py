"""What only NVIDIA's libraries tell. Importing this loads neither them nor torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

_FIRST_SOUND_DRIVER = (550, 40, 7)


def driver_started() -> bool:
    # torch.cuda.is_initialized() stays False after torch.cuda.is_available() has started the driver.
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


def has_nvml() -> bool:
    try:
        return bool(ctypes.CDLL("libnvidia-ml.so.1").nvmlInit_v2() == 0)  # torch would print a warning
    except (OSError, AttributeError):
        return False


@functools.cache
def _nvml() -> Any:
    if not has_nvml():
        return None
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml
    return None


def _ask(question: str, *arguments: Any) -> Any:
    """None where NVML has no answer, as under ROCm, or for the load of a MIG slice."""
    if (nvml := _nvml()) is not None and None not in arguments:
        with contextlib.suppress(nvml.NVMLError):
            return getattr(nvml, question)(*arguments)
    return None


@functools.cache
def _handle(device: torch.device) -> Any:
    """NVML numbers GPUs in its own way, so this goes by UUID."""
    import torch

    if device.type != "cuda" or _nvml() is None:
        return None
    uuid = torch.cuda.get_device_properties(device).uuid
    return _named(f"GPU-{uuid}") or _named(f"MIG-{uuid}")


def _named(name: str) -> Any:
    if name.isdecimal():
        return _ask("nvmlDeviceGetHandleByIndex", int(name))
    return _ask("nvmlDeviceGetHandleByUUID", name.encode())  # older bindings take and give bytes


def load(device: torch.device) -> int | None:
    """In percent."""
    return getattr(_ask("nvmlDeviceGetUtilizationRates", _handle(device)), "gpu", None)


def memory_by_process(device: torch.device) -> dict[int, int]:
    processes = _ask("nvmlDeviceGetComputeRunningProcesses", _handle(device)) or ()
    return {each.pid: each.usedGpuMemory for each in processes if each.usedGpuMemory}


def claims_links_that_it_lacks(gpus: Sequence[str]) -> bool:
    """RTX 40 cards have no peer-to-peer, and older drivers say that they do. `gpus` are indices or UUIDs."""
    driver = tuple(map(int, re.findall(r"\d+", str(_ask("nvmlSystemGetDriverVersion")))))
    if not driver or driver >= _FIRST_SOUND_DRIVER:
        return False
    return any("RTX 40" in str(_ask("nvmlDeviceGetName", _named(each))) for each in gpus)


class Occupancy(NamedTuple):
    uuid: str
    model: str
    processes: dict[int, int]  # those that compute on it, with their bytes


def occupancy(name: str) -> Occupancy | None:
    """`name` is an index or a UUID. None if NVML cannot tell."""
    handle = _named(name)
    uuid, processes = _ask("nvmlDeviceGetUUID", handle), _ask("nvmlDeviceGetComputeRunningProcesses", handle)
    if uuid is None or processes is None:
        return None
    sizes = {each.pid: each.usedGpuMemory or 0 for each in processes}
    return Occupancy(os.fsdecode(uuid), str(_ask("nvmlDeviceGetName", handle)), sizes)
