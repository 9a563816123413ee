"""`SlurmCluster`."""

from __future__ import annotations

import copy
import dataclasses
import functools
import os
import sys
import weakref
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import NoReturn

from nbddp._cluster.base import Request, Waiting
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.nodes import bootstrap, detached_files, handshake, reservations
from nbddp._cluster.nodes.node import gpus_of, results
from nbddp._cluster.nodes.remote_cluster import Place, RemoteCluster, TrialPlace, check_nodes, check_seconds
from nbddp._cluster.slurm import allocation, job_settings
from nbddp._cluster.slurm import slurm_commands as slurm
from nbddp._cluster.slurm.allocation import Allocation
from nbddp._cluster.slurm.job_settings import Demand, JobSettings
from nbddp._cluster.slurm.slurm_commands import JobId


class SlurmCluster(RemoteCluster):
    """Nodes from Slurm: `notebook_launch(fn, nprocs=4, cluster=SlurmCluster(nodes=2, time="2:00:00"))`.

    In a cell it is `%%ddp 4 --cluster NAME`. `nprocs` is per node, and the job asks for that many GPUs on each.
    The first launch queues, and later ones reuse its allocation until `close()`, `idle` or the kernel's end.
    Inside an allocation, and with no option for a new job, it uses that one's nodes and never cancels it.

    nodes: how many. Default: 1, or all of the notebook's own allocation.
    time, partition, account, qos, constraint: as for sbatch. Default: Slurm's.
    gpu: the kind of GPU, such as "a100".
    cpus, memory: for each node, as in cpus=16 and memory="64G". Default: a task for each rank, and Slurm's memory.
    setup: lines for bash to run on each node before Python, such as "module load cuda".
    python: the nodes' Python. Default: the notebook's.
    idle: seconds without a run after which the allocation is given back.
    margin: seconds before the time limit at which a run stops. Default: a tenth of the limit, from 15 to 300.
    timeout: seconds of silence after which a node counts as lost.
    options: any other long option of sbatch, as in mail_type="END" or exclusive=True.
    """

    __module__ = "nbddp"

    def __init__(
        self,
        nodes: int | None = None,
        *,
        time: str | int | timedelta | None = None,
        partition: str | None = None,
        account: str | None = None,
        qos: str | None = None,
        constraint: str | None = None,
        gpu: str | None = None,
        cpus: int | None = None,
        memory: str | None = None,
        setup: str | Sequence[str] = (),
        python: str | os.PathLike[str] | None = None,
        idle: float = reservations.IDLE,
        margin: float | None = None,
        timeout: float = 30.0,
        **options: str | int | os.PathLike[str] | None,
    ) -> None:
        named = {"time": time, "partition": partition, "account": account, "qos": qos, "constraint": constraint}
        checked = job_settings.check_options({**named, "mem": memory, **options})
        gpu, cpus = job_settings.check_gpu(gpu), job_settings.check_cpus(cpus, checked)
        if python is not None and (not isinstance(python, (str, os.PathLike)) or not os.fspath(python)):
            raise TypeError(f'python must be a path, such as "~/venv/bin/python", not {python!r}.')
        self.nodes = 1 if nodes is None else check_nodes(nodes)
        self._limits = (
            check_seconds("idle", idle),
            None if margin is None else check_seconds("margin", margin),
            check_seconds("timeout", timeout, 1),
        )
        lines, program = job_settings.check_setup(setup), os.fspath(python or sys.executable)
        slurm.check_installed()
        self._borrowed: JobId | None = None  # the allocation that this process runs in
        self._is_for_a_batch_job = False
        if not checked and gpu is None and cpus is None and (number := os.environ.get("SLURM_JOB_ID", "")).isdecimal():
            found = slurm.info(JobId(number))  # the variable may have outlived its job, as under tmux
            if found is not None and found.state == "RUNNING" and self.nodes <= found.nodes:
                self._borrowed, self.nodes = JobId(number), nodes or found.nodes
        self._settings = JobSettings(self.nodes, checked, gpu, cpus, lines, program)
        _in_use[id(self)] = self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SlurmCluster) and (self._settings, self._borrowed) == (
            other._settings,
            other._borrowed,
        )

    def __hash__(self) -> int:
        return hash(self._settings)

    def __repr__(self) -> str:
        options = {name.replace("-", "_"): True if value is None else value for name, value in self._settings.options}
        given = {"nodes": self.nodes, **options, "gpu": self._settings.gpu, "cpus": self._settings.cpus}
        return f"SlurmCluster({', '.join(f'{name}={value!r}' for name, value in given.items() if value is not None)})"

    @property
    def job_id(self) -> str | None:
        """Slurm's id of the allocation that is held now, if there is one."""
        job = self._borrowed or next((each.job for each in self._held() if each.is_usable()), None)
        return None if job is None else job.number

    def close(self) -> None:
        """Give the allocation back. If ranks are up in it, that happens when they end. The cluster stays usable."""
        held = self._held()
        for each in reservations.retire(lambda each: each in held):
            if isinstance(each, Allocation) and each.demand is not None:
                print(
                    f"nbddp: Ranks are still up in Slurm job {each.job}, and it is given back when they end. "
                    "`%ddp stop` or run.stop() ends them.",
                    file=sys.stderr,
                )

    def _held(self) -> list[Allocation]:
        return list(filter(self._is_own, reservations.held(Allocation)))

    def _is_own(self, held: Allocation) -> bool:
        return held.key == self._settings and (held.demand is None) == (self._borrowed is not None)

    def _where(self, node: int | None = None) -> str:
        return f"{self.nodes} Slurm nodes" if self.nodes > 1 and node is None else "1 Slurm node"

    def _gpus_per_node(self) -> int:
        """Without `nprocs`, a new job asks for one: more would cost quota that nobody has asked to spend."""
        if self._borrowed is not None:
            return self._borrowed_gpus()
        if held := [each.demand.gpus for each in self._held() if each.demand and each.demand.gpus and each.is_usable()]:
            return max(held)
        if self._settings.gpu is not None or self._settings.names_its_gpus:
            return 1
        partition = self._settings.option("partition") or os.environ.get("SBATCH_PARTITION")
        return int(_has_gpus(partition, self._settings.option("clusters")))

    def _borrowed_gpus(self) -> int:
        """Only the nodes can tell: Slurm counts a job's GPUs only where its accounting is set up for that."""
        places = self._reserve(Request(1, [], {}, dict(os.environ), [], False), lambda _: None, None)
        try:
            results([node.ready for _, node in places])
            return min(map(len, gpus_of([node for _, node in places])))
        finally:
            places[0][0].give_back()

    def _for_trials(self, nprocs: int, gpus: int | None, most: int | None, count: int) -> list[TrialPlace]:
        if self._borrowed is not None and gpus is not None:
            slots = self._borrowed_gpus() // nprocs
        elif self._borrowed is not None:
            slots = most or (slurm.info(self._borrowed) or _gone(self._borrowed)).cpus // self.nodes // nprocs
        elif gpus is not None:
            slots = most or self._gpus_per_node() // nprocs
        else:
            slots = most or (self._settings.cpus or 1) // nprocs
        return self._shares(slots, most, count)

    def _reserve(self, request: Request, waiting: Waiting, node: int | None) -> list[Place]:
        settings, demand = self._settings, Demand.of(request)
        if self._is_for_a_batch_job and request.is_restart and allocation.latest and allocation.latest.eviction:
            _queue_again(allocation.latest.job)
        with reservations.one_at_a_time(settings, waiting, lambda: allocation.pending.get(settings)):
            held = reservations.reuse(Allocation, settings, lambda each: self._is_own(each) and each.fits(demand))
            if held is None:
                held = Allocation(settings, *self._limits)
                if self._borrowed is None:
                    reservations.retire(_is_forsaken)
                    held.queue(request, waiting)
                else:
                    held.borrow(self._borrowed, request, can_queue_again=self._is_for_a_batch_job)
                allocation.latest = reservations.add(held)
            held.idle = self._limits[0]
        return [(held, each) for each in (held.nodes if node is None else [held.nodes[node]])]

    # Detached runs

    @property
    def _detaches_to_a_batch_job(self) -> bool:
        return self._borrowed is None

    def _for_another_process(self) -> SlurmCluster:
        held = self._held()
        reservations.retire(lambda each: each in held and not each.users)  # the new job may need just those nodes
        other = copy.copy(self)
        other._is_for_a_batch_job = self._borrowed is None
        return other

    def _submit(self, folder: Path, run_id: str, request: Request, *, requeues: bool) -> JobId:
        """Submit the batch job that runs the work in this folder."""
        code, log = folder / detached_files.CODE, str(folder / detached_files.LOG).replace("%", "%%")
        bootstrap.unpack(handshake.own_code()[1], str(code))
        defaults = {"requeue" if requeues else "no_requeue": None, "output": log, "open_mode": "append"}
        defaults["comment"] = f"nbddp-{run_id}"
        script = self._settings.script(detached_files.command("", code, folder)[1:])
        shell = f"#!/bin/bash{' --login' if self._settings.setup else ''}\n"
        return slurm.submit(self._settings.arguments(Demand.of(request), **defaults), shell + script, request.inherited)

    def _arrive(self) -> None:
        """In the batch job, whose script has already run the set-up lines."""
        self._borrowed = JobId(os.environ["SLURM_JOB_ID"])
        self._settings = dataclasses.replace(self._settings, setup=(), python=sys.executable)


_in_use: weakref.WeakValueDictionary[int, SlurmCluster] = weakref.WeakValueDictionary()
_has_gpus = functools.cache(slurm.has_gpus)


def _is_forsaken(held: reservations.Reservation) -> bool:
    """As when the cell that makes the cluster was changed and run again. The old job could keep the new one waiting."""
    return isinstance(held, Allocation) and not held.users and not any(each._is_own(held) for each in _in_use.values())


def _gone(job: JobId) -> NoReturn:
    raise StartError(f"Slurm no longer knows job {job}.")


def _queue_again(job: JobId) -> NoReturn:
    """In a batch job. The next process finds the run's folder as a crash leaves it."""
    try:
        slurm.run("scontrol", "requeue", job.number)
    except slurm.SlurmError as error:
        if (found := slurm.info(job)) is None or found.state == "RUNNING":  # or else Slurm is already at it
            raise StartError(f"Slurm does not put job {job} back into the queue: {error}") from None
    os._exit(0)
