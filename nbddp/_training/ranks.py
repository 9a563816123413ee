"""Who this process is."""

from __future__ import annotations

import atexit
import os
import sys
import time

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, backends
from nbddp._rank import context


def _under_torchrun() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"))


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    """This process's rank, from 0 to `world_size() - 1`. It is 0 outside a launch."""
    if context.current is not None:
        return context.current.rank
    return dist.get_rank() if _has_group() else int(os.environ["RANK"]) if _under_torchrun() else 0


def world_size() -> int:
    """The number of ranks. It is 1 outside a launch."""
    if context.current is not None:
        return context.current.world_size
    return dist.get_world_size() if _has_group() else int(os.environ["WORLD_SIZE"]) if _under_torchrun() else 1


def team() -> tuple[int, int]:
    """This rank's place among those that share its data and its gradients, and their number.

    In a map and with auto=True, each is by itself.
    """
    return (0, 1) if context.current is not None and context.current.has_all_the_data else (rank(), world_size())


def local_rank() -> int:
    """This process's rank among those on its machine."""
    if context.current is not None:
        return context.current.local_rank
    return int(os.environ.get("LOCAL_RANK", rank())) if world_size() > 1 else 0


def local_world_size() -> int:
    if context.current is not None:
        return context.current.local_world_size
    return int(os.environ.get("LOCAL_WORLD_SIZE", world_size())) if world_size() > 1 else 1


def is_main() -> bool:
    """Whether this is rank 0, the one whose output and results the notebook gets."""
    return rank() == 0


def device() -> torch.device:
    """This rank's device. Outside a launch it is the current GPU if there is one, or else the CPU."""
    if context.current is not None:
        return context.current.device
    if not _under_torchrun():
        return accelerator.current()
    fits = accelerator.count() and (accelerator.traits().has_collectives or world_size() == 1)
    return accelerator.at(local_rank() if fits else None)


def join_group() -> bool:
    """Whether there is a process group. Under torchrun, this sets it up if nobody has."""
    if not _has_group() and _under_torchrun():
        if context.current is not None:
            dist.init_process_group()  # the job destroyed the launch's group
        else:
            accelerator.select(own := device())
            backend = backends.for_devices() if own != accelerator.CPU else "gloo"
            dist.init_process_group(backend, **backends.group_options(backend, own))
            atexit.register(_leave_group)
    return _has_group()


def _leave_group() -> None:
    if _has_group() and not hasattr(sys, "last_value"):  # after an error, destroying it can hang
        dist.destroy_process_group()
    # gloo's threads need the GIL to free their last collective, and abort the process if Python has ended by then.
    # While a DDP wrapper lives, nothing can join them.
    time.sleep(0.2)


def scale_lr(lr: float, batch_size: int, base: int = 256) -> float:
    """Scale a learning rate tuned for a batch of `base` to the global batch, `batch_size` on each rank."""
    if batch_size <= 0 or base <= 0:
        raise ValueError(f"batch_size and base must be above 0, not {batch_size} and {base}.")
    return lr * batch_size * team()[1] / base
