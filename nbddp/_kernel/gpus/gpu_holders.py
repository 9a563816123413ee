"""Who holds the memory of a GPU that a rank ran out of."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nbddp._devices import accelerator, nvidia, visible
from nbddp._protocol.messages import GpuMemory
from nbddp._supervisor.watching import registry

_KERNEL = "this notebook's kernel (move its models to the CPU or delete them, then empty torch's cache)"
_IDLE = "the %%ddp ranks (`%ddp stop` frees it)"


def explain(
    memory: GpuMemory, gpu: int, rank: int, pids: Mapping[int, int], idle: Mapping[int, int], *, here: bool
) -> str:
    """`idle` has the bytes of each idle %%ddp rank, by process id. `here` says that the GPU is in this machine."""
    idle = idle if here else {}
    names = {
        os.getpid() if here else 0: _KERNEL,
        **dict.fromkeys(idle, _IDLE),
        **{pid: f"rank {at}" for at, pid in pids.items()},
    }
    held = dict(memory.processes)
    if pids.get(rank) not in held:  # in a container the driver gives the ids of the machine outside, or none
        in_kernel = accelerator.reserved(accelerator.at(gpu)) if here and accelerator.is_in_use() else 0
        held = {pids.get(rank, 0): memory.own, os.getpid(): in_kernel, **idle}
    sizes: dict[str, int] = {}
    for pid, size in held.items():
        name = names.get(pid) or (name_of(pid) if here else f"process {pid}")
        sizes[name] = sizes.get(name, 0) + size
    sizes["other processes and the driver"] = memory.total - memory.free - sum(sizes.values())
    lines = [
        f"  {size / 2**30:6.1f} GiB  {name}"
        for name, size in sorted(sizes.items(), key=lambda item: -item[1])
        if size >= 2**26
    ]
    own_names = visible.devices()[gpu : gpu + 1] if here else []
    own_names += filter(None, [nvidia.uuid_of(name) for name in own_names])  # as devices="free" names it
    for run in _detached():
        if set(own_names) & set(run["gpus"]) and not {*held, *pids.values()} & set(run["pids"]):
            lines.append(f"Among the others is {_describe(run)}.")
    return "\n".join(
        [f"GPU {gpu} has {memory.total / 2**30:.1f} GiB, of which {memory.free / 2**30:.1f} are free:", *lines]
    )


def _detached() -> list[dict[str, Any]]:
    with contextlib.suppress(OSError):
        return registry.detached_runs()
    return []


def _describe(run: dict[str, Any]) -> str:
    return f"the detached run in {run['folder']} (nbddp.load_run of that folder has stop())"


def name_of(pid: int) -> str:
    for run in _detached():
        if pid in run["pids"]:
            return _describe(run)
    with contextlib.suppress(OSError):
        return f"process {pid} ({Path(f'/proc/{pid}/comm').read_text().strip()})"
    return f"process {pid}"
