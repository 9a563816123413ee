"""One try at claiming GPUs that no other process uses. It needs no torch, so a node's agent can make it too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from nbddp._devices import claims, nvidia


@dataclasses.dataclass
class Taken:
    names: dict[int, str]  # UUIDs, by index among the visible ones; so the ranks get the very GPUs that were checked
    claim: claims.Claim


def try_to_take(names: list[str], least: int, most: int, name_of: Callable[[int], str]) -> Taken | list[str]:
    """Gives a line on each GPU that is held, if too few are free. `name_of` describes a process."""
    gpus = [nvidia.occupancy(name) for name in names]
    known = [gpu for gpu in gpus if gpu is not None]
    if len(known) < len(gpus):
        raise RuntimeError(
            'devices="free" asks NVIDIA\'s NVML who uses each GPU, and gets no answer here. List the GPUs, as in '
            "devices=[0, 1]."
        )
    taken, held = Taken({}, claims.Claim()), []
    for index, gpu in enumerate(known):
        holders = [f"{name_of(pid)}, {size / 2**30:.1f} GiB" for pid, size in gpu.processes.items()]
        if gpu.unlisted:
            holders.append(f"processes out of sight, as in other containers, {gpu.unlisted / 2**30:.1f} GiB")
        if holders:
            held.append(f"GPU {index}: {'; '.join(holders)}")
        elif len(taken.names) < most and taken.claim.take(gpu.uuid):
            taken.names[index] = gpu.uuid
        else:
            held.append(f"GPU {index}: claimed by another run, or by %%ddp ranks")
    if len(taken.names) >= least:
        return taken
    taken.claim.release()
    return held
