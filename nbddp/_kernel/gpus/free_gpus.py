"""`devices="free"`: claims GPUs that no other process uses, and waits until there are enough."""

from __future__ import annotations

import dataclasses
import os
import sys
import time
from collections.abc import Callable
from typing import TypeVar

from nbddp._cluster.ssh.ssh_cluster import SSHCluster
from nbddp._compat.interruptible import uninterrupted
from nbddp._devices import claims, vacancies, visible
from nbddp._devices.vacancies import Taken
from nbddp._kernel.gpus import gpu_holders
from nbddp._supervisor.plan import Options

_EVERY = 0.5  # seconds
_SAY_EVERY = 30.0  # at most, and only after a change
_TURN_WAIT = 2.0  # for another kernel to choose, which may be suspended

_T = TypeVar("_T")


def candidates(least: int, cluster: SSHCluster | None = None) -> int:
    """How many GPUs there are, on each host of a cluster. Raises if no wait would give that many."""
    count = len(visible.devices()) if cluster is None else cluster._gpus_per_node()
    if least > count:
        has = f"only {count} {'is' if count == 1 else 'are'} visible" if count else "none is visible"
        advice = "Lower nprocs" if count else 'Use devices="cpu", or leave it out'
        raise ValueError(f'devices="free" needs {least} GPU{"s" if least > 1 else ""}, but {has}. {advice}.')
    return count


def choose(wanted: Options) -> Options:
    """The caller releases their claim. Options that ask for no free GPUs stay as they are."""
    if not wanted.least_free:
        return wanted
    claimed: tuple[tuple[str, ...], ...] = ()
    if isinstance(cluster := wanted.cluster, SSHCluster):
        by_host, claim = _await(wanted.least_free, lambda: _try_on_all_hosts(cluster, wanted.least_free, wanted.nprocs))
        names, claimed = by_host[0], tuple(tuple(each.values()) for each in by_host)
    else:
        taken = take(wanted.least_free, wanted.nprocs)
        names, claim = taken.names, taken.claim
    chosen = dataclasses.replace(wanted, nprocs=len(names), local_gpus=tuple(names), gpu_names=tuple(names.values()))
    return dataclasses.replace(chosen, least_free=0, claim=claim, claimed=claimed)


def take(least: int, most: int, *, in_groups_of: int = 1) -> Taken:
    candidates(least)
    names, tried_at = visible.devices(), time.monotonic()

    def attempt() -> Taken | list[str] | None:
        nonlocal tried_at
        with claims.turn() as may_choose:
            if not may_choose and time.monotonic() <= tried_at + _TURN_WAIT:
                return None
            found, tried_at = vacancies.try_to_take(names, least, most, gpu_holders.name_of), time.monotonic()
        return found

    return _whole_groups(_await(least, attempt), in_groups_of)


def take_for_trials(cluster: SSHCluster, size: int, most: int) -> tuple[list[dict[int, str]], claims.Claim]:
    """Each host's free GPUs, in up to `most` groups of `size` in all. It waits until there is one group."""

    def attempt() -> tuple[list[dict[int, str]], claims.Claim] | list[str]:
        by_host, held, claim = list[dict[int, str]](), list[str](), claims.Claim()
        for node in range(cluster.nodes):
            left = size * most - sum(len(each) // size * size for each in by_host)
            found = cluster._claim_free(node, size, left, claim) if left else {}
            by_host.append(found if isinstance(found, dict) else {})
            held += [] if isinstance(found, dict) else found
        return (by_host, claim) if any(by_host) else held

    return _await(size, attempt)


def _try_on_all_hosts(
    cluster: SSHCluster, least: int, most: int
) -> tuple[list[dict[int, str]], claims.Claim] | list[str]:
    """Equally many on each. It keeps none unless it gets all, or two kernels could wait for each other."""
    by_host, claim = list[dict[int, str]](), claims.Claim()
    for node in range(cluster.nodes):
        found = cluster._claim_free(node, least, most, claim)
        if isinstance(found, list) or (by_host and len(found) < most):
            claim.release()
            return found if isinstance(found, list) else _try_on_all_hosts(cluster, least, len(found))
        by_host.append(found)
        most = len(found)
    return by_host, claim


def _await(least: int, attempt: Callable[[], _T | list[str] | None]) -> _T:
    """An attempt that fails gives a line on each GPU that is held, or None if it is not its turn."""
    said: list[str] = []
    said_at = -_SAY_EVERY
    try:
        while (found := attempt()) is None or isinstance(found, list):
            if found is not None and found != said and (not said or time.monotonic() > said_at + _SAY_EVERY):
                said, said_at = found, time.monotonic()
                wanted = f"{least} free GPU{'s' if least > 1 else ''}"
                lines = f"nbddp: Waiting for {wanted}. Interrupt to give up.", *found
                with uninterrupted():
                    print(*lines, sep="\n  ", file=sys.stderr, flush=True)
            time.sleep(0.01 if found is None else _EVERY)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Gave up waiting for free GPUs. Nothing was started.") from None
    return found


def _whole_groups(taken: Taken, size: int) -> Taken:
    while len(taken.names) % size:
        taken.names.popitem()
        os.close(taken.claim.fds.pop())
    return taken
