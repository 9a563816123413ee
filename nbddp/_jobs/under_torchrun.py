"""The executor of a job whose ranks are the script's own processes.

Rank 0's process packs the job and supervises it from a thread, while the main thread of every process is a rank. So all
ranks start from rank 0's objects, as they would from a notebook's. Afterwards the others get its result.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import itertools
import os
import pickle
import pkgutil
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

import torch

from nbddp._cluster.fork_server import StartError
from nbddp._cluster.torchrun import meeting, membership
from nbddp._cluster.torchrun.membership import Member
from nbddp._cluster.torchrun.torchrun_ranks import TorchrunCluster
from nbddp._compat import interruptible
from nbddp._jobs.collectors import WriteBack
from nbddp._jobs.preparation import PreparedJob, prepare
from nbddp._jobs.spec import JobSpec
from nbddp._kernel import options
from nbddp._kernel.capture import sending
from nbddp._protocol import messages
from nbddp._protocol.channel import Channel
from nbddp._run import loading_into
from nbddp._run import run as runs
from nbddp._run.errors import WorkerError
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.result import Lost, Result
from nbddp._run.run import Run
from nbddp._storage.stored_tensors import ON_DISK, StoredTensor
from nbddp._supervisor.plan import Options
from nbddp._supervisor.runner import Runner, RunRequest
from nbddp._transfer import state_dicts, values
from nbddp._transfer.memory.segment import Segment
from nbddp._transfer.state import code
from nbddp._transfer.table.object_table import ObjectTable

_launches = itertools.count()


def resolve(member: Member, nprocs: Any = None, devices: Any = None, *, cluster: Any = None, **more: Any) -> Options:
    """As `options.resolve`, for the ranks that there are."""
    if cluster is not None:
        raise ValueError("Under torchrun the ranks are torchrun's. Leave out cluster, or run this with plain python.")
    if nprocs not in (None, member.local_size, member.size):
        where = " on each node" if member.nodes > 1 else ""
        raise ValueError(
            f"nprocs={nprocs!r}, but torchrun has started {member.local_size} processes{where}. Leave nprocs out, or "
            f"give torchrun --nproc-per-node={nprocs}."
        )
    wanted = options.resolve(member.local_size, None if str(devices) == "free" else devices, **more)
    return dataclasses.replace(wanted, cluster=TorchrunCluster(member))


def submit(spec: JobSpec, collector: WriteBack) -> Run:
    """Run the job to its end. Every process calls this, and gets the same `Run` or the same error."""
    cluster = spec.options.cluster
    assert isinstance(cluster, TorchrunCluster)
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("Under torchrun a launch needs the main thread, which becomes the rank. Call it from there.")
    try:
        with meeting.meet(cluster.member, next(_launches)) as met:
            if cluster.member.rank:
                return _follow(spec, collector, cluster.member, met.own)
            cluster.channels.update(met.ranks)
            return _Leader(spec, collector, cluster, met.own).lead()
    except StartError as error:
        raise WorkerError(str(error)) from None


def _attend(member: Member, channel: Channel, on_signal: Callable[[], object]) -> bool:
    attend = pkgutil.resolve_name("nbddp._rank.resident:attend")  # by name, since it is of the ranks' side
    return bool(attend(channel, membership.store(member), on_signal))


class _Leader:
    def __init__(self, spec: JobSpec, collector: WriteBack, cluster: TorchrunCluster, own: Channel) -> None:
        self._asked_for = spec.executor
        folder = dataclasses.replace(spec.folder, is_needed=spec.folder.is_needed or spec.executor == "detached")
        self._spec = dataclasses.replace(spec, executor="foreground", shown=(), folder=folder)  # ranks print directly
        self._collector, self._cluster, self._own = collector, cluster, own
        self._run: Run | None = None
        self._brought: list[str] = []
        self._has_dismissed = False

    def lead(self) -> Run:
        try:
            with prepare(self._spec) as job:
                run = self._run = runs.begin(job.supervisor.job)
                self._run_to_the_end(job, run)
        except BaseException as error:
            self._conclude(error)
            raise
        self._conclude(None)
        return run

    def _request(self, job: PreparedJob) -> RunRequest:
        call, plan = self._collector.attach(job), job.request.plan
        # Each process has its own environment, so the ranks need to be told only which variables are set.
        env = dict.fromkeys(plan.surroundings.env, "")
        if membership.has_limited_threads():
            env.pop("OMP_NUM_THREADS")  # a launch's count of threads gives a launch's numbers
        plan = plan._replace(surroundings=dataclasses.replace(plan.surroundings, env=env), authkey=b"")
        call = dataclasses.replace(call, stores=call.stores or self._asked_for == "detached")
        return job.request._replace(plan=plan, call=call, for_debugger=False)

    def _run_to_the_end(self, job: PreparedJob, run: Run) -> None:
        supervisor, collector, task = job.supervisor, self._collector, interruptible.Task("nbddp-supervisor")
        if self._asked_for != "foreground":
            job.notes.append("Under torchrun the script's processes are the ranks, so the launch returns at its end.")
        for note in job.notes:
            supervisor.observers.note(note)
        self._brought = list(job.sent.payload.brought)
        runner = Runner(supervisor, self._request(job), job.sent.segment.fd)
        job.cleanup.callback(runner.close)

        def supervise() -> None:
            try:
                runner.run()
            finally:
                self._dismiss()
            if 0 in self._cluster.lost:  # so this process will never raise
                why = supervisor.status.outcome or "The job was ended."
                print(f"nbddp: {why} Rank 0 does not leave the job, so its process ends.", file=sys.stderr, flush=True)
                os._exit(1)

        task.start(supervise)
        _attend(self._cluster.member, self._own, supervisor.interrupts.add)
        interruptible.wait(task.over)
        if (error := collector.collect(runner.outcome) or runner.outcome.error or task.error) is not None:
            raise error
        if supervisor.interrupts.count or not collector.is_complete:
            raise collector.interruption(run)

    def _dismiss(self) -> None:
        if not self._has_dismissed:
            self._has_dismissed = True
            for channel in self._cluster.channels.values():
                channel.send(messages.Dismiss())

    def _conclude(self, error: BaseException | None) -> None:
        """Give the other processes the result, and wait until they have it."""
        self._dismiss()
        cluster = self._cluster
        others = [channel for rank, channel in cluster.channels.items() if rank and rank not in cluster.lost]
        if not others:
            return
        with Segment() as segment:
            with open(segment.fd, "wb", closefd=False) as file:
                values.save(self._for_the_others(error), file)
            for channel in others:
                channel.send(messages.Dismiss(), [segment.fd])
            for channel in others:
                while (late := channel.receive()) is not None:
                    for fd in late[1]:
                        os.close(fd)

    def _for_the_others(self, error: BaseException | None) -> dict[str, Any]:
        """Whatever may not load there is pickled apart."""
        content: dict[str, Any] = {}
        if error is not None:
            content["traceback"] = "".join(traceback.format_exception(error))
            content["error"] = str(error) if isinstance(error, Interrupted) else _apart(error)
        if self._run is not None:
            job, namespace = self._run._job, code.namespace()
            content["job"] = job.description, copy.copy(job.status), job.provenance
            content["result"] = dataclasses.replace(job.result, values={})
            content["values"] = {rank: _apart(value) for rank, value in job.result.values.items()}
            data = (name for name in self._brought if name in namespace and not callable(namespace[name]))
            content["brought"] = {name: _apart(namespace[name]) for name in data if job.result.addendum}
        return content


def _apart(value: Any) -> bytes | Lost:
    try:
        return values.dumps(value)
    except Exception as error:
        return Lost(f"only rank 0's process has it ({type(error).__name__}: {error})")


def _loaded(packed: bytes | Lost) -> Any:
    try:
        return packed if isinstance(packed, Lost) else pickle.loads(packed)
    except Exception as error:
        return Lost(f"only rank 0's process has it ({type(error).__name__}: {error})", "loaded")


def _follow(spec: JobSpec, collector: WriteBack, member: Member, channel: Channel) -> Run:
    if not _attend(member, channel, tuple) or (received := channel.receive()) is None:
        raise WorkerError("Rank 0's process has ended in the middle of the launch. torchrun says how.", 0)
    with Segment(received[1][0]) as segment:
        content = torch.load(f"/dev/fd/{segment.fd}", map_location="cpu", mmap=True, weights_only=False)
    run = None
    if "job" in content:
        description, status, provenance = content["job"]
        found = {rank: _loaded(each) for rank, each in content["values"].items()}
        result = dataclasses.replace(content["result"], values=found)
        run = runs.begin(Job(description, status, result, provenance=provenance))
        if collector.in_place and result.addendum:
            _update(spec, result, {name: _loaded(each) for name, each in content["brought"].items()}, member)
    if "error" not in content:
        assert run is not None
        return run
    if isinstance(content["error"], str):
        raise Interrupted(content["error"], run)
    if not isinstance(error := _loaded(content["error"]), BaseException):
        error = WorkerError("The launch has failed.")
    # torchrun ends all processes as soon as one fails, and this one may be the first.
    error.add_note(f"In rank 0's process:\n{content['traceback']}")
    raise error


def _update(spec: JobSpec, result: Result, brought: dict[str, Any], member: Member) -> None:
    """Give this process's objects the states that rank 0's now have."""
    assert spec.call is not None and not isinstance(result.weights, Lost)
    table, namespace, call = ObjectTable(in_kernel=True, watch=False), code.namespace(), spec.call
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(table.clear)
        payload, _ = sending.survey_call(table, call.fn, call.args, call.kwargs, call.roots, False, [])
    objects = {**payload.companions, **payload.models}
    for name, obj in objects.items():
        try:
            if name in result.weights and any(each.is_meta for each in obj.parameters()):
                _point_to_the_disk(obj, result.weights[name])
            elif name in result.weights or name in result.others:
                loading_into.load({name: obj}, result.weights, result.trained, result.others)
        except Exception as error:
            print(f"nbddp: In rank {member.rank}'s process {name} is as it was before. {error}", file=sys.stderr)
    for name, value in brought.items():
        own = namespace.get(name)
        if isinstance(value, Lost) or any(own is each for each in objects.values()):
            continue
        if type(own) is type(value) and isinstance(own, (list, dict)):
            loading_into.load({name: own}, {}, (), {name: value})
        else:
            namespace[name] = value


@torch.no_grad()
def _point_to_the_disk(model: torch.nn.Module, state: dict[str, Any]) -> None:
    for key, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_meta:
            state_dicts.fill(tensor, state[key])
        elif isinstance(state[key], StoredTensor):
            vars(tensor)[ON_DISK] = state[key]
