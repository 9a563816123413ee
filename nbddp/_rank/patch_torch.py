"""Patches to torch, in ranks only, so that code which manages the process group itself keeps working."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbddp._rank.group import World

_init = dist.init_process_group
_destroy = dist.destroy_process_group
_INIT_SIGNATURE = inspect.signature(_init)


def install(world: World) -> None:
    @functools.wraps(_init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        # The group is up already, and a second call would raise. The caller's address is ignored:
        # a fixed port would collide with another kernel's, and would listen on every interface.
        options = _INIT_SIGNATURE.bind(*args, **kwargs).arguments
        for name, actual in (("rank", world.rank), ("world_size", world.size)):
            if options.pop(name, -1) not in (-1, actual):
                raise ValueError(
                    f"init_process_group was given a {name} that does not fit this launch, in which this is "
                    f"rank {world.rank} of {world.size}. Leave it out, or change nprocs."
                )
        backend = options.pop("backend", None)
        for name in ("init_method", "store"):
            options.pop(name, None)
        if dist.is_initialized():
            is_plain = all(options.get(name) is None for name in ("timeout", "pg_options"))
            if is_plain and (backend is None or str(backend).lower() == dist.get_backend()):
                return
            _destroy()
        world.start(backend, **options)

    @functools.wraps(_destroy)
    def destroy_process_group(group: Any = None) -> None:
        # In a `finally` after an error this can hang, and it breaks the peers' connections before the
        # error is reported, so that they would seem to have failed first.
        if sys.exception() is None:
            _destroy(group)

    for module in (dist, distributed_c10d):
        vars(module).update(init_process_group=init_process_group, destroy_process_group=destroy_process_group)
