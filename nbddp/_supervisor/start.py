"""Starts a group of ranks and tells each who it is."""

from __future__ import annotations

import os
import secrets
import uuid
from collections.abc import Iterable

from nbddp._cluster import fork_server
from nbddp._cluster.base import Ranks, Request, Seat, Waiting
from nbddp._devices import backends, nccl, visible
from nbddp._protocol import messages
from nbddp._run.errors import WorkerError
from nbddp._supervisor.plan import Options, Plan

_said: set[str] = set()  # the notes that a kernel gets once


def unless_said(notes: Iterable[str]) -> list[str]:
    new = [note for note in dict.fromkeys(notes) if note not in _said]
    _said.update(new)
    return new


def request_for(plan: Plan) -> Request:
    options, around = plan.options, plan.surroundings
    return Request(
        options.nprocs,
        list(options.gpu_names),
        options.env,
        around.env,
        list(plan.imports),
        plan.restarts > 0,
        options.side_by_side,
        options.claimed,
        around.cwd,
    )


def start_ranks(plan: Plan, waiting: Waiting) -> Ranks:
    try:
        ranks = plan.options.cluster._start(request_for(plan), waiting)
    except fork_server.StartError as error:
        raise WorkerError(str(error)) from None
    try:
        run_id, secret = uuid.uuid4().hex, secrets.token_bytes()
        for rank in range(ranks.size):
            ranks.send(rank, _setup(plan, rank, ranks.seats[rank], run_id, secret))
    except BaseException:
        ranks.close()
        raise
    return ranks


def notes_on(plan: Plan, ranks: Ranks) -> list[str]:
    return unless_said(each.note for seat in ranks.seats for each in _workarounds(plan, seat))


def _workarounds(plan: Plan, seat: Seat) -> list[nccl.Workaround]:
    given = {*(plan.surroundings if seat.home is None else seat.home).env, *plan.options.env}
    return nccl.apart_from(given, seat.workarounds) if backends.is_nccl(plan.options.backend) else []


def _setup(plan: Plan, rank: int, seat: Seat, run_id: str, secret: bytes) -> messages.Setup:
    options, around = plan.options, seat.adapt(plan.surroundings)
    local_rank, given = rank % options.nprocs, {**around.env, **options.env}
    threads = (
        None
        if any(name in given for name in fork_server.THREAD_VARIABLES)
        else max(1, seat.cores // (options.nprocs * options.side_by_side))
    )
    shown = {} if seat.is_resident else visible.showing_only(seat.gpus, given, remote=seat.home is not None)
    as_torchrun = _torchrun_env(plan, rank, run_id)
    if seat.is_resident:
        as_torchrun = {name: value for name, value in as_torchrun.items() if name not in around.env}
    gpu = None if options.local_gpus is None else options.local_gpus[local_rank]
    if options.local_gpus is not None and shown:
        gpu = list(dict.fromkeys(options.local_gpus)).index(options.local_gpus[local_rank])
    env = {**_defaults(options, threads, given), **seat.network, **as_torchrun, **options.env}
    for workaround in _workarounds(plan, seat):
        env.update(workaround.env)
    return messages.Setup(
        rank=rank,
        local_rank=local_rank,
        world_size=options.size,
        gpu=gpu,
        backend=options.backend,
        timeout=options.timeout,
        deterministic=options.deterministic,
        threads=threads,
        env={**env, **shown},
        surroundings=around,
        authkey=plan.authkey if seat.home is None else None,
        store_address=seat.store_address,
        secret=secret,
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
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # no agent listens on MASTER_PORT: see `patch_tcp_store.py`
        "NBDDP_RANK_OF": str(os.getpid()),
        "MPLBACKEND": "agg",
    }
