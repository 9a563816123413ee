"""Turns a copy of the fork server into a rank that sees what the notebook sees."""

from __future__ import annotations

import builtins
import dataclasses
import functools
import multiprocessing
import os
import sys
import types
import warnings
from collections.abc import Collection
from typing import cast

import torch

from nbddp._compat import debug_log
from nbddp._compat.debug_log import log
from nbddp._devices import accelerator, flags
from nbddp._protocol import messages
from nbddp._rank import context, imports
from nbddp._rank.display import rich_output
from nbddp._rank.distributed import group, seeding
from nbddp._rank.distributed.stores import Stores
from nbddp._rank.link import Link
from nbddp._rank.loop.training_loop import Loop
from nbddp._rank.patches import (
    patch_accelerate,
    patch_agreement,
    patch_alerts,
    patch_fsdp,
    patch_graphs,
    patch_lightning,
    patch_multiprocessing,
    patch_prompts,
    patch_tcp_store,
    patch_torch,
    patch_tqdm,
    patch_transformers,
    patch_waits,
)
from nbddp._rank.remote_disk import RemoteDisk
from nbddp._rank.remote_store import RemoteStore
from nbddp._storage import disk
from nbddp._transfer.state import library_settings, settings


def set_up(setup: messages.Setup, stores: Stores, link: Link, loop: Loop) -> group.World:
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    sys.modules["__main__"] = main
    imports.install()
    if setup.authkey is not None:
        multiprocessing.current_process().authkey = setup.authkey
    patch_alerts.install(link)

    env = {**setup.surroundings.env, **setup.env}
    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env.items() - os.environ.items())
    accelerator.select(device := accelerator.at(setup.gpu))
    adopt(setup.surroundings)
    debug_log.switch(f"rank {setup.rank}")
    log.debug("on %s; joining %d ranks over %s", device, setup.world_size, setup.backend)
    if setup.threads is not None:
        torch.set_num_threads(setup.threads)
    if setup.deterministic:
        flags.make_deterministic()
    enter_context(setup, device, link, loop)

    patch_tqdm.install(link)
    rich_output.install(link, shows=setup.rank == 0)
    patch_prompts.install(link, loop)
    patch_tcp_store.install(stores)
    world = group.World(setup, stores)
    world.start()
    log.debug("the process group is up")
    patch_for_training(world, link, loop)
    return world


def enter_context(setup: messages.Setup, device: torch.device, link: Link, loop: Loop) -> context.Context:
    disk.current = RemoteDisk(link)
    local_size = int(os.environ["LOCAL_WORLD_SIZE"])
    rank = context.Context(setup.rank, setup.local_rank, setup.world_size, local_size, device, RemoteStore(link))
    rank.reclaim, rank.send = loop.reclaimer.reclaim, link.send
    rank.note_sharded_pass = loop.diagnostics.fed_sharded
    rank.ask = lambda question: link.ask(messages.Ask(question))
    rank.tell = lambda news: link.send(messages.Ask(news, waits=False))
    context.current = rank
    return rank


def patch_for_training(world: group.World, link: Link, loop: Loop) -> None:
    """All the patches that a job's numbers and metrics depend on, as opposed to those for the notebook's sake."""
    patch_multiprocessing.install()
    for framework in (patch_accelerate, patch_lightning, patch_transformers):
        framework.install(link)
    patch_waits.install(loop.timer, world.size)
    patch_torch.install(world, loop)
    patch_fsdp.install(loop.timer)
    patch_agreement.install(world, link, loop.diagnostics)
    patch_graphs.install(loop)


def adopt(surroundings: messages.Surroundings) -> None:
    os.chdir(surroundings.cwd)
    sys.path[:] = surroundings.path
    sys.argv[:] = surroundings.argv
    imports.use(surroundings.modules)
    for (topic, key), value in surroundings.library_settings.items():
        write = functools.partial(library_settings.write, topic, key, value)
        imports.after_import(library_settings.library_of(topic), write)
    settings.write(surroundings.torch_settings)
    patch_alerts.set_levels(surroundings.log_levels)
    patch_alerts.handled_loggers[:] = surroundings.handled_loggers
    for action, message, category, module, line in reversed(surroundings.warning_filters):
        warnings.filterwarnings(action, message, _warning_class(category), module, line)  # type: ignore[arg-type]


class _MatchesByName(type):
    def __subclasscheck__(cls, other: type) -> bool:
        return any(f"{base.__module__}.{base.__qualname__}" == cls.__name__ for base in other.__mro__)


def _warning_class(path: str) -> type[Warning]:
    """The class or, if it may yet be sent, imported or defined anew, a stand-in that filters take for it."""
    owner, _, name = path.rpartition(".")
    is_settled = owner != "__main__" and not imports.is_users(owner)
    found = getattr(sys.modules.get(owner), name, None) if is_settled else None
    return found or cast(type[Warning], _MatchesByName(path, (Warning,), {}))


def follow(old: messages.Surroundings, new: messages.Surroundings, fixed: Collection[str]) -> None:
    """Take over what the notebook changed between two cells, and keep what the cells changed here."""
    for name in (old.env.keys() | new.env.keys()).difference(fixed):
        if name not in new.env:
            os.environ.pop(name, None)
        elif new.env[name] != old.env.get(name):
            os.environ[name] = new.env[name]
    stays = (new.cwd, new.cwd_inode) == (old.cwd, old.cwd_inode) and os.stat(os.curdir).st_nlink > 0
    changed = dataclasses.replace(
        new,
        cwd=os.curdir if stays else new.cwd,
        path=[*new.path, *(entry for entry in sys.path if entry not in old.path and entry not in new.path)],
        torch_settings={
            key: value for key, value in new.torch_settings.items() if value != old.torch_settings.get(key)
        },
        library_settings={
            key: new.library_settings.get(key)
            for key in {**old.library_settings, **new.library_settings}
            if new.library_settings.get(key) != old.library_settings.get(key)
        },
        warning_filters=[each for each in new.warning_filters if each not in old.warning_filters],
        log_levels=dict(new.log_levels.items() - old.log_levels.items()),
    )
    adopt(changed)


def seed() -> None:
    """Forked ranks start with one and the same random state."""
    assert context.current is not None
    value = context.current.seed + context.current.rank
    context.seed_the_cpu(value)
    accelerator.seed(context.current.device, value)
    seeding.note(None)
