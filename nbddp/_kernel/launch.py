"""A launch as the notebook has it: pack the call, have it supervised, and bring the results in."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from nbddp._kernel import arguments, packing
from nbddp._kernel.background import Background
from nbddp._kernel.capture import log_records, sending, surroundings
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.detached import Detached
from nbddp._kernel.gpus import free_gpus
from nbddp._kernel.returns.results import Results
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


class Wishes(NamedTuple):
    """What the user asked of a launch, apart from its ranks."""

    watch: Callable[[Job], Observer]
    folder: FolderOptions
    pass_rank: bool = False
    in_place: bool = True
    bring_back: bool | Sequence[str] = False
    background: bool = False
    detach: bool = False
    shown: Collection[int] = (0,)  # the ranks whose output appears in the cell
    max_restarts: int = 0
    log_to: Sequence[trackers.Target] = ()


def launch(
    fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, wishes: Wishes
) -> Run:
    roots = arguments.check_call(fn, args, kwargs, launcher="spawn" if wishes.pass_rank else "notebook_launch")
    options, in_background = free_gpus.choose(options), wishes.background or wishes.detach
    description = Description(
        arguments.name_of(fn), options.where, options.size, options.gpus, wishes.shown, in_background=in_background
    )
    job = Job(description, Status(options.size, options.seed or 0))

    def settle_seed() -> int:
        asked = dataclasses.replace(wishes.folder, is_needed=wishes.detach)
        supervisor.open_folder(
            asked, lambda resumed: surroundings.draw_seed(resumed if options.seed is None else options.seed)
        )
        return job.status.seed

    with Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
        cleanup.callback(options.claim.release)
        supervisor = Supervisor(job, interrupts, wishes.watch(job), log_records.Handlers())
        if not wishes.detach:
            cleanup.enter_context(sending.starting_ranks(supervisor, options, wishes.max_restarts))
        sent, span, seed, plan, notes = packing.pack(
            packing.Invocation(fn, args, kwargs, roots, wishes.bring_back),
            options,
            supervisor,
            cleanup,
            settle_seed,
            watch=in_background and wishes.in_place,
            max_restarts=wishes.max_restarts,
        )
        cleanup.callback(sent.segment.trim)
        run = runs.begin(job)
        for note in notes:
            supervisor.observers.note(note)
        if in_background:
            supervisor.interrupts = Interrupts(in_background=True, count=interrupts.count)
        call = messages.Call(span, seed, wishes.pass_rank, wishes.in_place, stores=wishes.detach)
        results = Results(job, sent, options, supervisor.observers.note, cells.idle_on)
        if wishes.detach:
            detached = Detached(supervisor, results, cleanup.pop_all())
            has_started = detached.hand_over(plan, call, sent.segment.fd, wishes.log_to, interrupts)
            detached.start(job, detached.follow)
            if has_started:
                return run
            detached.wait(None)  # which raises why not
            raise Interrupted(job.outcome, run)
        supervisor.track(wishes.log_to)
        launch = Launch(supervisor, plan, call, sent.segment.fd, for_debugger="IPython" in sys.modules)
        cleanup.callback(launch.close)
        if in_background:
            Background(supervisor, results, cleanup.pop_all()).start(job, lambda: _to_the_end(launch))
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
