"""A launch as the notebook has it: pack the call, have it supervised, and bring the results in."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from nbddp._kernel import arguments
from nbddp._kernel.background import Background
from nbddp._kernel.capture import log_records, sending, surroundings
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.returns import writeback
from nbddp._kernel.returns.results import Results, Sent
from nbddp._protocol import messages
from nbddp._run import run as runs
from nbddp._run.description import Description
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.run import Run
from nbddp._run.status import Status
from nbddp._supervisor import trackers
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.launching import Launch, Outcome
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.supervisor import Supervisor
from nbddp._transfer.table import delta
from nbddp._transfer.table.object_table import ObjectTable


class Wishes(NamedTuple):
    """What the user asked of a launch, apart from its ranks."""

    watch: Callable[[Job], Observer]
    folder: FolderOptions
    pass_rank: bool = False
    in_place: bool = True
    bring_back: bool | Sequence[str] = False
    background: bool = False
    max_restarts: int = 0
    log_to: Sequence[trackers.Target] = ()


def launch(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, wishes: Wishes
) -> Run:
    roots = arguments.check_call(fn, args, kwargs, pass_rank=wishes.pass_rank)
    title, background = arguments.name_of(fn), wishes.background
    description = Description(title, options.where, options.size, options.gpus, in_background=background)
    job = Job(description, Status(options.size, options.seed or 0))
    table = ObjectTable(in_kernel=True, watch=background and wishes.in_place)
    with Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
        cleanup.callback(table.clear)
        outbox, display, notes = cleanup.enter_context(delta.Outbox(table)), wishes.watch(job), list[str]()
        supervisor = Supervisor(job, interrupts, display, log_records.Handlers())
        with sending.showing_progress(supervisor, outbox):
            payload, span = sending.pack_call(outbox, table, fn, args, kwargs, roots, wishes.bring_back, notes)
            writeback.refuse_spread(payload.models)
            cells.refuse_older_values(entry.obj for entry in table.entries())
            supervisor.open_folder(
                wishes.folder, lambda resumed: surroundings.draw_seed(resumed if options.seed is None else options.seed)
            )
            plan = surroundings.plan(options, job.status.seed, outbox.imports, wishes.max_restarts)
        run = runs.begin(job)
        for note in (*notes, *surroundings.opening_notes(options), *cells.notes_for_a_launch()):
            supervisor.observers.note(note)
        supervisor.track(wishes.log_to)
        if background:
            supervisor.interrupts = Interrupts(in_background=True, count=interrupts.count)
        call = messages.Call(span, wishes.pass_rank, wishes.in_place)
        launch = Launch(supervisor, plan, call, outbox.segment.fd, for_debugger="IPython" in sys.modules)
        cleanup.callback(outbox.segment.trim)
        cleanup.callback(launch.close)
        results = Results(job, Sent(payload, table, outbox.segment), options, supervisor.observers.note, cells.idle_on)
        if background:
            control = Background(supervisor, results, cleanup.pop_all())
            control.start(job, lambda: _to_the_end(launch))
            return run
        with contextlib.closing(supervisor.observers):
            launch.supervise()
            error = results.conclude(launch.outcome)  # while the ranks exit
            launch.wind_down()
    if error is not None:
        raise error
    if interrupts.count:
        raise Interrupted(job.outcome or "The job had just finished, and its results are in.", run)
    return run


def _to_the_end(launch: Launch) -> Outcome:
    launch.supervise()
    launch.wind_down()
    return launch.outcome
