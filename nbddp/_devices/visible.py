"""Which devices this process may use, told without starting the CUDA driver in it."""

from __future__ import annotations

import functools
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence

import torch

from nbddp._compat import internals
from nbddp._devices import accelerator, nvidia

_ASK_THE_DRIVER = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
print(count.value if driver.cuInit(0) == 0 == driver.cuDeviceGetCount(ctypes.byref(count)) else 0)
"""
_ASK_TORCH = "import torch; print(torch.accelerator.device_count())"


def variables(env: Mapping[str, str], *, remote: bool = False) -> list[str]:
    """Those that choose the devices in this environment. The first one wins."""
    traits = accelerator.TRAITS.get(accelerator.kind_on_a_cluster()) if remote else accelerator.traits()
    names = () if traits is None else traits.visibility
    return [name for name in names if name in env or name == names[-1]]


def devices() -> list[str]:
    """Each as its variable names it, by index or by UUID. They follow the variable, even once a device is in use."""
    if accelerator.kind() is None:
        return []
    names = variables(os.environ)
    if not names:
        return list(map(str, range(accelerator.count())))
    listed = os.environ.get(names[0])
    if listed is not None and listed.strip() in ("", "-1"):
        return []
    count = _count(listed, os.environ.get("ROCR_VISIBLE_DEVICES"))
    return list(map(str, range(count))) if listed is None else listed.replace(" ", "").split(",")[:count]


def showing_only(chosen: Sequence[str], env: Mapping[str, str], *, remote: bool = False) -> dict[str, str]:
    """The variables that leave a rank these devices. Empty for a kind of accelerator that has none."""
    return dict.fromkeys(variables(env, remote=remote), ",".join(chosen))


@functools.cache
def _count(*_: str | None) -> int:
    """The arguments are the cache's key: each way of counting reads the variables itself."""
    is_nvidia = accelerator.kind() == "cuda" and not torch.version.hip
    if not is_nvidia and not accelerator.is_in_use():
        return accelerator.count()
    # torch.cuda.device_count() asks NVML too, but starts the driver when NVML fails, as it does for MIG.
    if (
        is_nvidia
        and nvidia.has_nvml()
        and (count := internals.find(torch.cuda, "_device_count_nvml", lambda: -1)()) >= 0
    ):
        return int(count)
    command = ["-ISc", _ASK_THE_DRIVER] if is_nvidia else ["-c", _ASK_TORCH]
    child = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=False)
    return int(child.stdout) if child.returncode == 0 else 0


def why_none() -> tuple[str, str, bool] | None:
    """On a machine with an NVIDIA driver: what hides its GPUs, the remedy, and whether that is a fault."""
    if not os.path.exists("/dev/nvidiactl"):
        return None
    if accelerator.kind() != "cuda":
        return "There is an NVIDIA driver, but this torch is for the CPU.", "Install a CUDA build of torch.", True
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={listed!r} leaves none visible.", "Unset it, to use the GPUs.", False
    return "There is an NVIDIA driver, but CUDA finds no GPU.", "See whether nvidia-smi works.", True


def platform() -> str:
    """As in "CUDA 12.4"."""
    versions = {"ROCm": torch.version.hip, "CUDA": torch.version.cuda}
    known = (f"{name} {version}" for name, version in versions.items() if version and accelerator.kind() == "cuda")
    return next(known, str(accelerator.kind()).upper())
