"""The first stage of every job: what it needs goes into a segment, and its folder and its seed are settled."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from nbddp._cluster import fork_server
from nbddp._cluster.local import ThisMachine
from nbddp._devices import random_streams
from nbddp._devices.random_states import Streams
from nbddp._jobs import sources
from nbddp._jobs.spec import JobSpec
from nbddp._kernel import origins
from nbddp._kernel.capture import log_records, sending, surroundings
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.returns import writeback
from nbddp._kernel.returns.results import Sent
from nbddp._protocol import messages
from nbddp._run import run as runs
from nbddp._run.description import Description
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._storage.provenance import SweepProvenance
from nbddp._supervisor import sending_bar
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.runner import RunRequest
from nbddp._supervisor.supervisor import Supervisor
from nbddp._transfer.table import delta
from nbddp._transfer.table.largest import Meter
from nbddp._transfer.table.object_table import ObjectTable


class PreparedJob(NamedTuple):
    """A function that is ready to be sent to ranks, any number of times."""

    spec: JobSpec
    supervisor: Supervisor
    cleanup: contextlib.ExitStack  # an executor whose job outlives the cell takes it over
    sent: Sent
    request: RunRequest
    notes: list[str]
    provenance: SweepProvenance  # of which a job that is no sweep has only the common part


@contextlib.contextmanager
def prepare(
    spec: JobSpec,
    *,
    watch_changes: bool = False,
    take_folder: Callable[[contextlib.ExitStack], int | None] | None = None,
) -> Iterator[PreparedJob]:
    """Pack the spec's call. The folder is taken last, so that a call which is refused changes nothing.

    watch_changes: note what the notebook does to the sent objects from now on.
    take_folder: for a sweep, which starts no ranks itself. It gives the seed of the sweep that is resumed, if any.
    """
    assert spec.call is not None
    options, notes = spec.options, list[str]()
    description = Description(f"Sending {spec.title}", options.where, 0, is_cell=True) if take_folder else None
    with supervising(spec, description) as supervisor, contextlib.ExitStack() as cleanup:
        cleanup.callback(options.claim.release)
        if take_folder is None and spec.executor != "detached":
            start_ranks_ahead(spec, supervisor, cleanup)
        table = ObjectTable(in_kernel=True, watch=watch_changes)
        cleanup.callback(table.clear)
        outbox = cleanup.enter_context(delta.Outbox(table))
        with packing(supervisor, outbox):
            fn, args, kwargs, roots, bring_back, pass_rank = spec.call
            payload, survey = sending.survey_call(table, fn, args, kwargs, roots, bring_back, notes)
            span = sending.pack_call(outbox, table, payload, survey)
            writeback.refuse_spread(payload.models)
            cells.refuse_older_values(entry.obj for entry in table.entries())
            resumed = supervisor.open_folder(spec.folder) if take_folder is None else take_folder(cleanup)
            streams = notebooks_streams(spec) if take_folder is None else None
            seed = settle_seed(spec, supervisor, resumed)
            plan = surroundings.plan(options, outbox.imports, spec.max_restarts)
            provenance = sources.of_call(spec, table, payload, survey, seed, plan.surroundings)
        supervisor.job.provenance = provenance.common
        cleanup.callback(outbox.segment.trim)
        notes += (*surroundings.opening_notes(options), *cells.notes_for_a_launch())
        notes += origins.notes_on_earlier_runs(supervisor.job.description.origin)
        call = messages.Call(span, seed, pass_rank, spec.independent, spec.auto, streams)
        request = RunRequest(plan, call, spec.log_to, "IPython" in sys.modules)
        yield PreparedJob(spec, supervisor, cleanup, Sent(payload, table, outbox.segment), request, notes, provenance)


@contextlib.contextmanager
def supervising(spec: JobSpec, description: Description | None = None, seed: int = 0) -> Iterator[Supervisor]:
    """Give a new job's supervisor, with its display. Within the block it counts the kernel's interrupts."""
    description = dataclasses.replace(description or spec.describe(), origin=origins.current())
    job = Job(description, Status(description.size, spec.options.seed or seed))
    with Interrupts() as interrupts:
        yield Supervisor(job, interrupts, spec.watch(job), log_records.Handlers(), _RandomStreams())


def start_ranks_ahead(spec: JobSpec, supervisor: Supervisor, cleanup: contextlib.ExitStack) -> None:
    """Start the ranks before the packing, if that needs no wait. `cleanup` kills those that are never taken."""
    cleanup.callback(supervisor.ahead.close)
    if isinstance(spec.options.cluster, ThisMachine) and fork_server.is_ready_for(()):
        with sending.notebook_lock:
            plan = surroundings.plan(spec.options, (), spec.max_restarts)
        supervisor.ahead.start(plan, supervisor.waiting)


@contextlib.contextmanager
def packing(supervisor: Supervisor, outbox: delta.Outbox) -> Iterator[None]:
    """Hold the notebook's lock, and show a bar. A job that is refused in the block is no run, and `last_run` stays."""
    interrupts = supervisor.interrupts
    supervisor.sending()
    try:
        with contextlib.ExitStack() as bar, interrupts.raising(), sending.notebook_lock:
            bar.callback(outbox.show_on, None)
            outbox.show_on(Meter(lambda shown: sending_bar.show(supervisor, *shown)))
            interrupts.check()
            yield
        interrupts.check()  # one that landed in a finalizer was swallowed
    except BaseException:
        outcome = "Stopped while sending. The notebook's objects are as they were." if interrupts.count else ""
        supervisor.end("stopped" if outcome else "failed", outcome)
        supervisor.observers.close()
        if interrupts.count:
            raise Interrupted(outcome, runs.begin(supervisor.job)) from None
        raise
    supervisor.packed()


def notebooks_streams(spec: JobSpec) -> Streams | None:
    """The state of the kernel's random generators, if the job is to go on with them as a plain cell would."""
    goes_on = spec.auto and spec.executor == "foreground" and spec.options.seed is None and not spec.folder.resume
    return random_streams.read() if goes_on else None


class _RandomStreams(Observer):
    label = "Updating the random generators"

    def drawn_to(self, message: messages.DrawnTo) -> None:
        random_streams.write(message.streams)


def settle_seed(spec: JobSpec, supervisor: Supervisor, resumed: int | None) -> int:
    """Set the job's seed: the user's, or that of the run which is resumed, or one from the notebook's generator."""
    seed = resumed if spec.options.seed is None else spec.options.seed
    if seed is None:
        seed = int(torch.randint(2**31 - 1, (), device="cpu"))
    supervisor.set_seed(seed)
    return seed
