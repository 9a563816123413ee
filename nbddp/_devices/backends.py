"""Process-group backends: which one a device takes, and what differs between those of the CPU and of devices."""

from __future__ import annotations

import contextlib
import pickle
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbddp._compat import internals
from nbddp._devices import accelerator

_ON_THE_CPU = ("gloo", "mpi", "ucc", "fake")
_NCCL_TIMEOUT = timedelta(minutes=10)  # torch's default


def for_devices(*, remote: bool = False) -> str:
    """For ranks that each have a device. The notebook's torch may be a CPU build where a cluster's is not."""
    kind = accelerator.kind_on_a_cluster() if remote else accelerator.kind() or "cuda"
    name = str(dist.Backend.default_device_backend_map.get(kind, "gloo"))
    return name if remote or dist.is_backend_available(name) else "gloo"


def needs_own_device(backend: str) -> bool:
    """As NCCL does. Such a backend takes only device tensors, and queues its collectives on a stream."""
    return any(part.rpartition(":")[2] not in _ON_THE_CPU for part in str(backend).lower().split(","))


def is_nccl(backend: str) -> bool:
    return "nccl" in str(backend).lower()


def device_for(tensor_device: torch.device) -> torch.device:
    """Where a tensor must be for a collective of the default group."""
    takes_any = not needs_own_device(dist.get_backend()) or "cpu:" in dist.get_backend()
    return tensor_device if takes_any else accelerator.current()


def group_options(backend: str, device: torch.device) -> dict[str, Any]:
    """With `device_id`, NCCL starts at once, and a barrier need not guess the device."""
    return {"device_id": device} if backend == "nccl" and accelerator.is_device(device) else {}


def default_timeout(backend: str) -> timedelta:
    return _NCCL_TIMEOUT if backend == "nccl" else dist.default_pg_timeout


def environment(backend: str, *, deterministic: bool) -> dict[str, str]:
    """A rank's defaults."""
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}  # as under torchrun
    if is_nccl(backend):
        env["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "0"  # torch's default from 2.7.1; before, `device_id` could hang
        if torch.__version__ < "2.7":  # later, the flight recorder is on, and the variable has another name
            env["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"
    if deterministic:
        env["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    return env


def flight_record(backend: str) -> list[dict[str, Any]]:
    """The latest collectives, oldest first. Empty if this torch does not tell. Any thread may ask."""
    c10d = internals.find(torch, "_C._distributed_c10d")
    with contextlib.suppress(TypeError, LookupError, RuntimeError):  # no such function, or another form of it
        if not is_nccl(backend):
            return list(pickle.loads(internals.find(c10d, "_dump_fr_trace")(True, False, False))["entries"])
        accelerator.select_in_thread()  # the recorder queries events
        name = internals.find(dist.group.WORLD, "_get_backend")(accelerator.current()).name()
        if name == "nccl":
            return list(pickle.loads(internals.find(c10d, "_dump_nccl_trace")(True, False, True))["entries"])
        dump = internals.find(c10d, "_dump_fr_trace")(True, False, True, backend=name)  # "nccl2" has its own
        return list(pickle.loads(dump)["entries"])
    return []


def abort(group: Any) -> None:
    """Let a device's collectives end unfinished. For a thread of its own, since it may wait for another group's."""
    accelerator.select_in_thread()
    backend_for = internals.find(group, "_get_backend")  # in torch 2.6 the group itself has no abort
    with contextlib.suppress(AttributeError, RuntimeError):  # the kernel kills a rank that stays stuck
        (group if backend_for is None else backend_for(accelerator.current())).abort()


def way_to_discard(backend: str) -> Any:
    """What ends a broken group where `destroy_process_group` would wait for its collectives, or None."""
    return internals.find(distributed_c10d, "_abort_process_group") if is_nccl(backend) else None
