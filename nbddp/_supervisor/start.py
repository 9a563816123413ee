"""Starts a group of ranks and tells each who it is."""

from __future__ import annotations

import multiprocessing
import os
import sys
import uuid
import warnings
from collections.abc import Collection, Iterable
from typing import NamedTuple

import torch

from nbddp._cluster import fork_server
from nbddp._cluster.base import Ranks, Request, Seat
from nbddp._compat import internals
from nbddp._devices import backends, nccl, visible
from nbddp._kernel.capture import log_records, module_sources, user_modules
from nbddp._kernel.options import Options
from nbddp._kernel.returns.remote_errors import WorkerError
from nbddp._protocol import messages
from nbddp._run.run import RunState
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.supervisor import Watcher
from nbddp._transfer.state import library_settings, settings

_said: set[str] = set()  # the notes that a kernel gets once
_last_environment: tuple[dict[object, object], dict[str, str]] = {}, {}


class Plan(NamedTuple):
    """All that ranks start from, as it was when the user launched."""

    options: Options
    seed: int
    surroundings: messages.Surroundings
    imports: Collection[str]  # that the job will make, as far as the kernel can tell
    max_restarts: int = 0
    restarts: int = 0  # so far


def opening_notes(options: Options) -> list[str]:
    notes = [options.note] if options.note else []
    if edited := user_modules.edited():
        notes.append(
            f"{', '.join(edited)} changed on disk after the kernel imported {'it' if len(edited) == 1 else 'them'}. "
            "The ranks use the new version; the kernel has the older one until you reload it."
        )
    if lost := internals.lost_features(torch):
        notes += _unless_said([f"With torch {torch.__version__}, nbddp does without {'; '.join(lost)}. Upgrade nbddp."])
    if options.deterministic:
        notes += _unless_said(["deterministic=True makes runs repeatable, but can slow training down."])
    return notes


def _unless_said(notes: Iterable[str]) -> list[str]:
    new = [note for note in dict.fromkeys(notes) if note not in _said]
    _said.update(new)
    return new


def draw_seed(given: int | None) -> int:
    return int(torch.randint(2**31 - 1, (), device="cpu")) if given is None else given


def surroundings(options: Options) -> messages.Surroundings:
    filters = [
        (action, _pattern(message), f"{category.__module__}.{category.__qualname__}", _pattern(module), line)
        for action, message, category, module, line in warnings.filters
        if isinstance(category, type)
    ]
    return messages.Surroundings(
        cwd=os.getcwd(),
        cwd_inode=os.stat(os.curdir).st_ino if options.cluster._is_this_machine else 0,
        path=[os.fspath(entry) for entry in sys.path],
        argv=list(sys.argv),
        env=_environment(),
        torch_settings=settings.read(),
        warning_filters=filters,
        modules=user_modules.describe() if options.cluster._is_this_machine else module_sources.with_sources(),
        library_settings=library_settings.read(),
        log_levels=log_records.levels(),
        handled_loggers=log_records.handled(),
    )


def _environment() -> dict[str, str]:
    """Decoding it takes as long as the rest of this, so that is done only after a change."""
    global _last_environment
    if (raw := dict(vars(os.environ).get("_data") or os.environ)) != _last_environment[0]:
        _last_environment = raw, dict(os.environ)
    return dict(_last_environment[1])


def _pattern(pattern: object) -> str:
    return str(getattr(pattern, "pattern", pattern) or "")


def start_ranks(plan: Plan, state: RunState, interrupts: Interrupts, watcher: Watcher) -> Ranks:
    def waiting(why: str | None) -> None:
        interrupts.check()
        state.hang = why
        watcher.refresh()

    options = plan.options
    gpus = list(options.gpu_names)
    try:
        request = Request(
            options.nprocs, gpus, options.env, plan.surroundings.env, list(plan.imports), plan.restarts > 0
        )
        ranks = options.cluster._start(request, waiting)
    except fork_server.StartError as error:
        raise WorkerError(str(error)) from None
    try:
        state.hang, run_id = None, uuid.uuid4().hex
        for note in _unless_said(each.note for seat in ranks.seats for each in _workarounds(plan, seat)):
            watcher.note(note)
        for rank in range(ranks.size):
            ranks.send(rank, _setup(plan, rank, ranks.seats[rank], run_id))
    except BaseException:
        ranks.close()
        raise
    return ranks


def _workarounds(plan: Plan, seat: Seat) -> list[nccl.Workaround]:
    given = {*(plan.surroundings if seat.home is None else seat.home).env, *plan.options.env}
    return [each for each in seat.workarounds if backends.is_nccl(plan.options.backend) and given.isdisjoint(each.env)]


def _setup(plan: Plan, rank: int, seat: Seat, run_id: str) -> messages.Setup:
    options, around = plan.options, seat.adapt(plan.surroundings)
    local_rank, given = rank % options.nprocs, {**around.env, **options.env}
    threads = (
        None if any(name in given for name in fork_server.THREAD_VARIABLES) else max(1, seat.cores // options.nprocs)
    )
    shown = visible.showing_only(seat.gpus, given)
    gpu = None if options.local_gpus is None else options.local_gpus[local_rank]
    if options.local_gpus is not None and shown:
        gpu = list(dict.fromkeys(options.local_gpus)).index(options.local_gpus[local_rank])
    env = {**_defaults(options, threads, given), **seat.network, **_torchrun_env(plan, rank, run_id), **options.env}
    for workaround in _workarounds(plan, seat):
        env.update(workaround.env)
    return messages.Setup(
        rank=rank,
        local_rank=local_rank,
        world_size=options.size,
        gpu=gpu,
        backend=options.backend,
        timeout=options.timeout,
        seed=plan.seed,
        deterministic=options.deterministic,
        threads=threads,
        env={**env, **shown},
        surroundings=around,
        authkey=bytes(multiprocessing.current_process().authkey) if seat.home is None else None,
    )


def _defaults(options: Options, threads: int | None, given: dict[str, str]) -> dict[str, str]:
    """Variables that give way to the user's own."""
    env = {"PYTHONHASHSEED": "0", **backends.environment(options.backend, deterministic=options.deterministic)}
    if threads is not None:
        env["OMP_NUM_THREADS"] = str(threads)
    if options.gpus is None:
        env["ACCELERATE_USE_CPU"] = "true"  # or accelerate trains each rank alone, without a word
    return {name: value for name, value in env.items() if name not in given}


def _torchrun_env(plan: Plan, rank: int, run_id: str) -> dict[str, str]:
    options = plan.options
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(options.size)),
        "LOCAL_RANK": str(rank % options.nprocs),
        "LOCAL_WORLD_SIZE": str(options.nprocs),
        "GROUP_RANK": str(rank // options.nprocs),
        "GROUP_WORLD_SIZE": str(options.cluster.nodes),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(plan.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(plan.max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "True",  # whoever opens the store again joins it as a client
        "NBDDP_RANK_OF": str(os.getpid()),
        "MPLBACKEND": "agg",
    }
