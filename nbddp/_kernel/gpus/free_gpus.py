"""`devices="free"`: claims GPUs that no other process uses, and waits until there are enough."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from typing import NamedTuple

from nbddp._compat.interruptible import uninterrupted
from nbddp._devices import claims, nvidia, visible
from nbddp._kernel.gpus import gpu_holders
from nbddp._supervisor.plan import Options

_EVERY = 0.5  # seconds
_SAY_EVERY = 30.0  # at most, and only after a change
_TURN_WAIT = 2.0  # for another kernel to choose, which may be suspended


class Taken(NamedTuple):
    names: dict[int, str]  # UUIDs, by index among the visible ones; so the ranks get the very GPUs that were checked
    claim: claims.Claim


def candidates(least: int) -> list[str]:
    """Raises if no wait would give that many."""
    names = visible.devices()
    if least > len(names):
        has = f"only {len(names)} {'is' if len(names) == 1 else 'are'} visible" if names else "none is visible"
        advice = "Lower nprocs" if names else 'Use devices="cpu", or leave it out'
        raise ValueError(f'devices="free" needs {least} GPU{"s" if least > 1 else ""}, but {has}. {advice}.')
    return names


def choose(wanted: Options) -> Options:
    """The caller releases their claim. Options that ask for no free GPUs stay as they are."""
    if not wanted.least_free:
        return wanted
    names, claim = take(wanted.least_free, wanted.nprocs)
    return dataclasses.replace(
        wanted, nprocs=len(names), local_gpus=tuple(names), gpu_names=tuple(names.values()), least_free=0, claim=claim
    )


def take(least: int, most: int, *, in_groups_of: int = 1) -> Taken:
    names = candidates(least)
    said: list[str] = []
    said_at, tried_at = -_SAY_EVERY, time.monotonic()
    try:
        while True:
            found = None
            with claims.turn() as may_choose:
                if may_choose or time.monotonic() > tried_at + _TURN_WAIT:
                    found, tried_at = _try(names, least, most), time.monotonic()
            if isinstance(found, Taken):
                return _whole_groups(found, in_groups_of)
            if found is not None and found != said and (not said or time.monotonic() > said_at + _SAY_EVERY):
                said, said_at = found, time.monotonic()
                wanted = f"{least} free GPU{'s' if least > 1 else ''}"
                lines = f"nbddp: Waiting for {wanted}. Interrupt to give up.", *found
                with uninterrupted():
                    print(*lines, sep="\n  ", file=sys.stderr, flush=True)
            time.sleep(0.01 if found is None else _EVERY)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Gave up waiting for free GPUs. Nothing was started.") from None


def _whole_groups(taken: Taken, size: int) -> Taken:
    while len(taken.names) % size:
        taken.names.popitem()
        os.close(taken.claim.fds.pop())
    return taken


def _try(names: list[str], least: int, most: int) -> Taken | list[str]:
    """Or a line on each GPU that is held."""
    gpus = [nvidia.occupancy(name) for name in names]
    known = [gpu for gpu in gpus if gpu is not None]
    if len(known) < len(gpus):
        raise RuntimeError(
            'devices="free" asks NVIDIA\'s NVML who uses each GPU, and gets no answer here. List the GPUs, as in '
            "devices=[0, 1]."
        )
    taken, held = Taken({}, claims.Claim()), []
    for index, gpu in enumerate(known):
        holders = [f"{gpu_holders.name_of(pid)}, {size / 2**30:.1f} GiB" for pid, size in gpu.processes.items()]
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
