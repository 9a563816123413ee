"""NCCL's environment: what it needs to work on this machine, and what to say when it does not. It imports no torch."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from nbddp._devices import nvidia

INTERFACE = "NCCL_SOCKET_IFNAME"
CHOOSING_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
READ_AFTER_FORK = (*CHOOSING_DEVICES, "TORCH_NCCL_")  # so a change needs no new fork server
ADVICE = {  # by a pattern in the error's text
    r"/dev/shm/nccl-": "NCCL ran out of /dev/shm, through which GPUs with no direct link talk. Enlarge it "
    "(--shm-size=8g in Docker), or pass backend='gloo', which needs none of it. From NCCL 2.24 on, leave "
    "NCCL_SHM_DISABLE unset, since sockets then need more of /dev/shm, not less.",
    r"ncclSystemError|ncclUnhandledCudaError": "For the cause, run it again with env={'NCCL_DEBUG': 'INFO'} (in a "
    "cell, --env NCCL_DEBUG=INFO). `python -m nbddp doctor` checks this machine.",
}
DOCTORS_ADVICE = (
    "Run this again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, the machine's GPU-to-GPU copies are broken, as "
    "with IOMMU or ACS on: keep it set, or use backend='gloo'."
)
_SHM = "/dev/shm"
_SHM_PER_GPU = 128 << 20  # bytes; NCCL takes about 10 MB for each channel to each neighbour
_FIRST_WITH_CUMEM = (2, 24)  # of NCCL: it shares host memory through the driver, and its sockets take 32 MiB a rank
_FIRST_CUDA_WITH_CUMEM = (12, 6)  # of the driver
# A rank has started its device and its process group, which read these, before the user's code runs.
_READ_AT_START = (
    *("NCCL_", "TORCH_NCCL_", *CHOOSING_DEVICES, "CUDA_LAUNCH_BLOCKING"),
    *("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF"),
)


class Workaround(NamedTuple):
    env: dict[str, str]  # empty if no variable helps
    why: str

    @property
    def note(self) -> str:
        settings = " and ".join(f"{name}={value}" for name, value in self.env.items())
        return f"{self.why} The ranks have {settings}." if settings else self.why


def workarounds(gpus: Sequence[str]) -> list[Workaround]:
    """What ranks on these GPUs of this machine need."""
    if len(gpus) < 2:
        return []
    found = []
    if os.path.isdir(_SHM) and (free := shutil.disk_usage(_SHM).free) < _SHM_PER_GPU * len(gpus):
        found += _for_little_shm(free, version(), nvidia.cuda_version())
    if nvidia.claims_links_that_it_lacks(gpus):
        why = "With this driver NCCL hangs on RTX 40 cards unless peer-to-peer is off."
        found.append(Workaround({"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}, why))
    return found


def _for_little_shm(free: int, nccl: tuple[int, int] | None, cuda: tuple[int, int] | None) -> list[Workaround]:
    """With a version that is not known, nothing is set."""
    little = f"/dev/shm has {free >> 20} MiB free"
    if nccl is not None and nccl < _FIRST_WITH_CUMEM:
        why = f"{little}, too little for this NCCL, so GPUs with no direct link talk through sockets."
        return [Workaround({"NCCL_SHM_DISABLE": "1"}, f"{why} That is slower; in Docker, --shm-size=8g avoids it.")]
    if cuda is not None and cuda < _FIRST_CUDA_WITH_CUMEM:
        why = f"{little}, and with a driver older than CUDA 12.6, GPUs with no direct link may run out of it."
        return [Workaround({}, f"{why} If they do, pass --shm-size=8g to Docker, or use backend='gloo'.")]
    return []


def apart_from(given: Collection[str], needed: Sequence[Workaround]) -> list[Workaround]:
    """Without the variables that the user has set. Each of the others is still needed."""
    found = []
    for workaround in needed:
        env = {name: value for name, value in workaround.env.items() if name not in given}
        if env or not workaround.env:
            found.append(workaround._replace(env=env))
    return found


def version() -> tuple[int, int] | None:
    """Of the NCCL that torch has loaded or would load. Asking starts no driver."""
    if (loaded := _version_of_library(os.RTLD_NOLOAD)) is not None:
        return loaded
    for package in ("nvidia-nccl-cu13", "nvidia-nccl-cu12", "nvidia-nccl-cu11"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            major, minor, *_ = importlib.metadata.version(package).split(".")
            return int(major), int(minor)
    return _version_of_library(ctypes.DEFAULT_MODE)


def _version_of_library(mode: int) -> tuple[int, int] | None:
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", mode).ncclGetVersion(ctypes.byref(number))
    except (OSError, AttributeError):
        return None
    return number.value // 10000, number.value % 10000 // 100


def read_at_start(env: Mapping[str, str]) -> dict[str, str | None]:
    return {name: env.get(name) for name in list(env) if name.startswith(_READ_AT_START)}
