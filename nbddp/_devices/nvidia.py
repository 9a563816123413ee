"""What only NVIDIA's libraries tell. Importing this loads neither them nor torch."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch

REQUIREMENT = {"pynvml": "nvidia-ml-py"}  # the module, and the name to install
_FIRST_SOUND_DRIVER = (550, 40, 7)
_RTX_40 = re.compile(r"RTX 40[5-9]0")  # not the RTX 4000, which is of another family
_IDLE = 64 << 20  # bytes; an idle GPU shows a few MiB in use, and the smallest context about 100
_LARGEST_CONTEXT = 1 << 30  # bytes that a process holds beyond torch's allocator
_RESERVED = 0.04  # at most this share of a GPU's memory is the driver's own
_LIST_UUIDS = """
import ctypes, uuid
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert driver.cuInit(0) == 0 == driver.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    assert driver.cuDeviceGet(ctypes.byref(device), index) == 0 == driver.cuDeviceGetUuid(found, device)
    print(f"GPU-{uuid.UUID(bytes=found.raw)}")
"""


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
    """The handle of the GPU that has this name in CUDA_VISIBLE_DEVICES: an index or a UUID."""
    if name.isdecimal():
        in_cudas_order = _uuids_if_mixed(os.environ.get("CUDA_DEVICE_ORDER"))
        if int(name) >= len(in_cudas_order):
            return _ask("nvmlDeviceGetHandleByIndex", int(name))
        name = in_cudas_order[int(name)]
    return _ask("nvmlDeviceGetHandleByUUID", name.encode())  # older bindings take and give bytes


@functools.cache
def _uuids_if_mixed(order: str | None) -> list[str]:
    """All GPUs by CUDA's index, or none if NVML's is the same. NVML goes by bus, and CUDA puts the fastest model first.

    A child asks, since that starts the driver.
    """
    handles = [_ask("nvmlDeviceGetHandleByIndex", index) for index in range(_ask("nvmlDeviceGetCount") or 0)]
    if order == "PCI_BUS_ID" or len({_ask("nvmlDeviceGetName", handle) for handle in handles}) < 2:
        return []
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    child = subprocess.run([sys.executable, "-ISc", _LIST_UUIDS], env=env, capture_output=True, text=True, check=False)
    return child.stdout.split() if child.returncode == 0 else []


def uuid_of(name: str) -> str | None:
    """`name` is an index or a UUID. None if NVML cannot tell."""
    uuid = _ask("nvmlDeviceGetUUID", _named(name))
    return None if uuid is None else os.fsdecode(uuid)


def cuda_version() -> tuple[int, int] | None:
    """The latest CUDA that the driver supports."""
    number = _ask("nvmlSystemGetCudaDriverVersion")
    return None if number is None else (number // 1000, number % 1000 // 10)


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
    return any(_RTX_40.search(str(_ask("nvmlDeviceGetName", _named(each)))) for each in gpus)


class Occupancy(NamedTuple):
    uuid: str
    processes: dict[int, int]  # others that compute on it, with their bytes
    unlisted: int  # bytes in use by processes that NVML does not list, as those of other containers


def occupancy(name: str) -> Occupancy | None:
    """Who uses a GPU, beside this process and the desktop. `name` is an index or a UUID. None if NVML cannot tell."""
    handle, uuid = _named(name), uuid_of(name)
    computing = _ask("nvmlDeviceGetComputeRunningProcesses", handle)
    if uuid is None or computing is None:
        return None
    drawing = _ask("nvmlDeviceGetGraphicsRunningProcesses", handle) or []
    listed = {each.pid: each.usedGpuMemory or 0 for each in (*drawing, *computing)}
    unlisted = _used(handle) - sum(listed.values())
    if not listed.get(os.getpid()):
        unlisted -= _most_held_here(uuid)
    others = {each.pid: listed[each.pid] for each in computing if each.pid != os.getpid()}
    return Occupancy(uuid, others, unlisted if unlisted > _IDLE else 0)


def _used(handle: Any) -> int:
    """Bytes that processes hold. Only the second form of the answer tells them from what the driver keeps."""
    if (memory := _ask("nvmlDeviceGetMemoryInfo", handle, getattr(_nvml(), "nvmlMemory_v2", None))) is not None:
        return int(memory.used)
    memory = _ask("nvmlDeviceGetMemoryInfo", handle)
    return 0 if memory is None else int(memory.used - _RESERVED * memory.total)


def _most_held_here(uuid: str) -> int:
    """Bytes of this process, for where NVML does not tell them."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    for index in range(torch.cuda.device_count()):
        if torch.cuda.max_memory_reserved(index) and uuid == f"GPU-{torch.cuda.get_device_properties(index).uuid}":
            return int(torch.cuda.memory_reserved(index)) + _LARGEST_CONTEXT
    return 0
