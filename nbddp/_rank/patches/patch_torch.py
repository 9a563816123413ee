"""Patches to torch, in ranks only, each with its reason."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import os
import shutil
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.distributed import device_mesh, distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import dataloader

from nbddp._compat import internals
from nbddp._devices import accelerator, backends
from nbddp._rank import context
from nbddp._rank.distributed import ddp
from nbddp._rank.distributed.group import World
from nbddp._rank.loop.training_loop import Loop
from nbddp._rank.patches.patching import after, before, compiles_one_graph
from nbddp._transfer.memory import pages, tensors, workers

_init = dist.init_process_group
_destroy = dist.destroy_process_group
_AMPLE = 1 << 30  # bytes of /dev/shm
_INIT_SIGNATURE = inspect.signature(_init)


def install(world: World, loop: Loop) -> None:
    _patch_process_group(world)
    _patch_ddp()
    _patch_new_group(world)
    _patch_sends(world)
    _patch_training(loop)
    _patch_loader_workers()
    _patch_resizing()
    if accelerator.current() != accelerator.CPU:
        _patch_for_the_device(loop)


def _patch_process_group(world: World) -> None:
    """Code that manages the process group itself keeps working."""

    @functools.wraps(_init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        if context.current is None:  # in a script under torchrun, between two launches
            return _init(*args, **kwargs)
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
            world.collectives()  # the last counts tell a peer that still waits from one that is merely slow
            _destroy(group)

    for module in (dist, distributed_c10d):
        vars(module).update(init_process_group=init_process_group, destroy_process_group=destroy_process_group)


def _patch_ddp() -> None:
    """A wrapper can be rebuilt only if its arguments are known, and DDP keeps few of them."""
    init = DistributedDataParallel.__init__
    names = list(inspect.signature(init).parameters)[2:]

    @functools.wraps(init)
    def recording_init(self: DistributedDataParallel, module: Any, *args: Any, **kwargs: Any) -> None:
        while isinstance(module, DistributedDataParallel):  # a cell with `model = DDP(model)`, run again
            module = module.module
        init(self, module, *args, **kwargs)
        ddp.note_built(self, {**dict(zip(names, args, strict=False)), **kwargs})

    DistributedDataParallel.__init__ = recording_init  # type: ignore[method-assign]


def _patch_new_group(world: World) -> None:
    """Only closing its sockets frees a rank from a gloo collective, and gloo does not say which they are."""
    new_group = dist.new_group

    @functools.wraps(new_group)
    def noting_new_group(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(new_group).bind(*args, **kwargs).arguments
        backend, default = str(given.get("backend") or world.backend).lower(), dist.group.WORLD
        with world.making_a_group(backend), contextlib.ExitStack() as afterwards:
            # Given a `device_id`, torch splits the default communicator. In these cases only some ranks would.
            if default is not None and (not backends.is_nccl(backend) or given.get("use_local_synchronization")):
                afterwards.callback(setattr, default, "bound_device_id", default.bound_device_id)
                default.bound_device_id = None
            return new_group(*args, **kwargs)

    for module in (dist, distributed_c10d, device_mesh):
        vars(module).update(new_group=noting_new_group)


def _patch_sends(world: World) -> None:
    """Its counts of collectives show that a rank is stranded, and sends would falsify them."""
    for name in ("send", "recv", "recv_anysource"):
        before(dist.ProcessGroup, name, lambda group, *_, **__: world.note_send(group))


def _patch_training(loop: Loop) -> None:
    """Stopping between iterations and noticing silent mistakes need to see the loop, and torch has one hook for it."""

    @torch.compiler.assume_constant_result
    def meet_while_compiling(cls: type[torch.optim.Optimizer]) -> bool:
        """Only a constant can be passed, so this takes all optimizers of the class."""
        for optimizer in [each for each in gc.get_objects() if type(each) is cls]:
            loop.models.before_step(optimizer)
        return True

    # These three are compiled with their caller, so they ask only what the compiler can follow.
    def stepping(optimizer: Any, *_: Any) -> None:
        if is_compiling() and compiles_one_graph():
            meet_while_compiling(type(optimizer))
            loop.note_unseen_step(optimizer)
        else:
            before_step(optimizer)

    def stepped(optimizer: Any, *_: Any) -> None:
        if is_compiling() and compiles_one_graph():
            return
        if loop.wants_after_step:  # leaving the compiler's reach costs more than all else here
            after_step(optimizer)

    def forwarding(*args: Any, **kwargs: Any) -> None:
        if not (is_compiling() and compiles_one_graph()):
            on_forward(*args, **kwargs)

    before_step, after_step, on_forward = map(
        torch.compiler.disable, (loop.before_step, loop.after_step, loop.on_forward)
    )
    register_optimizer_step_pre_hook(stepping)
    register_optimizer_step_post_hook(stepped)
    after(internals.find(dataloader, "_BaseDataLoaderIter"), "__next__", loop.on_batch)
    after(torch.optim.Optimizer, "__init__", lambda *_, **__: loop.on_optimizer_made())
    after(DistributedDataParallel, "_pre_forward", forwarding)


def _patch_resizing() -> None:
    """A large tensor from the notebook is mapped, and such memory cannot grow. So it gets its own first."""

    def unmap(tensor: torch.Tensor, *_: Any, **__: Any) -> None:
        if pages.mappings and tensors.is_dense(tensor) and tensor.is_cpu and pages.is_mapped(tensor.data_ptr()):
            own = tensor.untyped_storage().clone()
            tensor.data = tensor.new_empty(0).set_(own, tensor.storage_offset(), tensor.shape, tensor.stride())

    for name in ("resize_", "resize_as_"):
        before(torch.Tensor, name, torch.compiler.disable(unmap))


def _patch_for_the_device(loop: Loop) -> None:
    """At these places a job drops what is large, or is about to need the room. See `reclaiming.py`."""
    reclaimer, collect = loop.reclaimer, gc.collect
    prune, reclaim = torch.compiler.disable(reclaimer.prune), torch.compiler.disable(reclaimer.reclaim)

    def zeroed(owner: Any, *_: Any, **__: Any) -> None:
        if not is_compiling():  # it is not worth a break in the graph
            prune(once_for=owner)

    def forwarding(wrapper: Any, *_: Any, **__: Any) -> None:
        if not (is_compiling() and compiles_one_graph()):
            reclaim(once_for=wrapper)

    @functools.wraps(collect)
    def collect_ours_too(*args: Any, **kwargs: Any) -> int:
        return reclaimer.reclaim() + collect(*args, **kwargs)

    gc.collect = collect_ours_too
    for cls in (torch.optim.Optimizer, torch.nn.Module):
        after(cls, "zero_grad", zeroed)
    after(torch.optim.Optimizer, "load_state_dict", lambda *_, **__: prune())
    before(DistributedDataParallel, "__init__", lambda *_, **__: reclaimer.reclaim())
    after(DistributedDataParallel, "_pre_forward", forwarding)


def _patch_loader_workers() -> None:
    """With the 64 MB of /dev/shm that a container has by default, a worker dies or its batch never arrives."""
    module = internals.find(dataloader, "_utils.worker")
    worker_loop = internals.find(module, "_worker_loop")
    if worker_loop is None or not os.path.isdir("/dev/shm") or shutil.disk_usage("/dev/shm").total >= _AMPLE:
        return

    @functools.wraps(worker_loop)
    def without_dev_shm(*args: Any, **kwargs: Any) -> None:
        workers.avoid_dev_shm()
        worker_loop(*args, **kwargs)

    vars(module)["_worker_loop"] = without_dev_shm
