"""This process's place among those that torchrun has started."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import NamedTuple

import psutil
import torch.distributed as dist

_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


class Member(NamedTuple):
    """The defaults are those of a script that runs without torchrun."""

    rank: int = 0
    local_rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def node(self) -> int:
        return self.rank // self.local_size

    @property
    def nodes(self) -> int:
        return self.size // self.local_size


def current() -> Member | None:
    """None unless torchrun has started this process. Schedulers set `RANK` for a notebook's server too."""
    if not all(name in os.environ for name in (*_VARIABLES, "TORCHELASTIC_RUN_ID")) or "NBDDP_RANK_OF" in os.environ:
        return None
    member = Member(*(int(os.environ[name]) for name in _VARIABLES))
    if member.size != member.local_size * int(os.environ.get("GROUP_WORLD_SIZE", member.nodes)):
        raise ValueError("nbddp needs as many ranks on each node. Give torchrun the same --nproc-per-node on all.")
    return member


def restarts() -> int:
    """How often torchrun has started the script again."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


@functools.cache
def store(member: Member) -> dist.Store:
    """The store in which the processes meet. torchrun's own outlasts a restart, with the keys of earlier attempts."""
    if member.size == 1:
        return dist.HashStore()
    shared, _, _ = next(dist.rendezvous("env://"))
    return dist.PrefixStore(f"nbddp-{restarts()}", shared)


def has_limited_threads() -> bool:
    """Whether OMP_NUM_THREADS is the 1 that torchrun sets where the user has set nothing."""
    with contextlib.suppress(psutil.Error):
        # This gives the variables that the parent was started with, and not those that it has set since.
        return os.environ.get("OMP_NUM_THREADS") == "1" and "OMP_NUM_THREADS" not in psutil.Process().parent().environ()  # type: ignore[union-attr]
    return False
