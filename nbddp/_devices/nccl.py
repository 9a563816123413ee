"""NCCL's environment: what it needs to work on this machine, and what to say when it does not. It imports no torch."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from nbddp._devices import nvidia

INTERFACE = "NCCL_SOCKET_IFNAME"
CHOOSING_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
READ_AFTER_FORK = (*CHOOSING_DEVICES, "TORCH_NCCL_")  # so a change needs no new fork server
ADVICE = {  # by a pattern in the error's text
    r"/dev/shm/nccl-": "NCCL ran out of /dev/shm, through which GPUs with no direct link talk. Enlarge it "
    "(--shm-size=8g in Docker), or pass env={'NCCL_SHM_DISABLE': '1'} (in a cell, --env NCCL_SHM_DISABLE=1). "
    "backend='gloo' needs none of it.",
    r"ncclSystemError|ncclUnhandledCudaError": "For the cause, run it again with env={'NCCL_DEBUG': 'INFO'} (in a "
    "cell, --env NCCL_DEBUG=INFO). `python -m nbddp doctor` checks this machine.",
}
DOCTORS_ADVICE = (
    "Run this again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 helps, the machine's GPU-to-GPU copies are broken, as "
    "with IOMMU or ACS on: keep it set, or use backend='gloo'."
)
_SHM = "/dev/shm"
_SHM_PER_GPU = 128 << 20  # bytes; NCCL takes about 10 MB for each channel to each neighbour
# A rank has started its device and its process group, which read these, before the user's code runs.
_READ_AT_START = ("NCCL_", "TORCH_NCCL_", *CHOOSING_DEVICES, "CUDA_LAUNCH_BLOCKING", "PYTORCH_CUDA_ALLOC_CONF")


class Workaround(NamedTuple):
    env: dict[str, str]
    note: str


def workarounds(gpus: Sequence[str]) -> list[Workaround]:
    """For ranks on these GPUs of this machine. The user's own value of any of its variables switches one off."""
    found = []
    if len(gpus) > 1 and os.path.isdir(_SHM) and (free := shutil.disk_usage(_SHM).free) < _SHM_PER_GPU * len(gpus):
        note = (
            f"/dev/shm has {free >> 20} MiB free, too little for NCCL, so GPUs with no direct link talk through "
            "sockets (NCCL_SHM_DISABLE=1). That is slower; in Docker, --shm-size=8g avoids it."
        )
        found.append(Workaround({"NCCL_SHM_DISABLE": "1"}, note))
    if len(gpus) > 1 and nvidia.claims_links_that_it_lacks(gpus):
        note = (
            "With this driver NCCL hangs on RTX 40 cards unless peer-to-peer is off, so the ranks have "
            "NCCL_P2P_DISABLE=1 and NCCL_IB_DISABLE=1."
        )
        found.append(Workaround({"NCCL_P2P_DISABLE": "1", "NCCL_IB_DISABLE": "1"}, note))
    return found


def read_at_start(env: Mapping[str, str]) -> dict[str, str | None]:
    return {name: env.get(name) for name in list(env) if name.startswith(_READ_AT_START)}
