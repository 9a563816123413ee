"""Patches to torch, in ranks only, by which a sampled step sees how long it waits. Other steps pass through."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from nbddp._compat import internals
from nbddp._devices import accelerator
from nbddp._rank.loop.timing import Cause, StepTimer

# With NCCL these may queue their work in the job's own stream, and leave no `Work` to wait for.
_COLLECTIVES = (
    *("allreduce", "allgather", "_allgather_base", "all_gather_single", "broadcast", "barrier", "reduce", "gather"),
    *("scatter", "reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "alltoall", "alltoall_base"),
    "all_to_all_single",
)


def install(timer: StepTimer, size: int) -> None:
    def time(cls: Any, name: str, cause: Cause, shield: Callable[[Any], Any] = torch.compiler.disable) -> None:
        if (method := internals.find(cls, name)) is None:
            return

        @functools.wraps(method)
        def timed(self: Any, *args: Any, **kwargs: Any) -> Any:
            if (sample := timer.sample) is None or not sample.begin_wait(cause, self):
                return method(self, *args, **kwargs)
            try:
                return method(self, *args, **kwargs)
            finally:
                sample.end_wait(cause)

        setattr(cls, name, shield(timed))

    # Unshielded, since a dataset may call compiled code.
    time(internals.find(dataloader, "_BaseDataLoaderIter"), "__next__", "data", lambda timed: timed)
    if size == 1:
        return
    # The ranks wait for a straggler at their first meeting, which may be a gather of the loss or BatchNorm's buffers.
    time(dist.Work, "wait", "ranks")
    time(DistributedDataParallel, "_distributed_broadcast_coalesced", "ranks")
    for name in _COLLECTIVES if accelerator.current() != accelerator.CPU else ():
        time(dist.ProcessGroup, name, "ranks")
