"""`parallel_map` as the notebook has it: one launch, whose ranks ask for their work."""

from __future__ import annotations

import contextlib
import math
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils import data

from nbddp._kernel import arguments, packing
from nbddp._kernel.capture import log_records, sending, surroundings
from nbddp._kernel.cells.manager import cells
from nbddp._kernel.gpus import free_gpus
from nbddp._kernel.returns.results import Results
from nbddp._protocol import messages
from nbddp._run import run as runs
from nbddp._run.description import Description
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.status import Status
from nbddp._supervisor.handing_out import Dealer
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.launching import Launch
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.supervisor import Supervisor
from nbddp._transfer.joining import joined

_KEPT = "nbddp.last_run().value has the {:,} results that were finished, by index."


def indexable(items: Any) -> Any:
    """An iterator is read to its end."""
    if isinstance(items, (str, bytes, Mapping)):
        raise TypeError(f"items is a {type(items).__name__}. Give a list of what the function is to get.")
    has_index = hasattr(type(items), "__len__") and hasattr(type(items), "__getitem__")
    if has_index and not isinstance(items, (data.IterableDataset, deque)):
        return items
    if not isinstance(items, Iterable):
        raise TypeError(
            f"items must be a sequence, tensor, array, DataFrame, data set or iterator, not {type(items).__name__}."
        )
    return list(items)


def count_of(items: Any, batch_size: int | None) -> int:
    return math.ceil(len(items) / (batch_size or 1))


def parallel_map(
    fn: Any, items: Any, batch_size: int | None, cat: bool, options: Options, watch: Callable[[Job], Observer]
) -> Any:
    title, count = arguments.name_of(fn), count_of(items, batch_size)
    options = free_gpus.choose(options)
    job = Job(Description(title, options.where, options.size, options.gpus), Status(options.size))
    dealer = Dealer(job.status, count, options.size, "it" if batch_size is None else "batch")
    call = packing.Invocation(
        packing.OnRanks("nbddp._training.mapping:run"), (fn, items, batch_size), {}, {title: fn, "items": items}
    )

    def settle_seed() -> int:
        supervisor.open_folder(FolderOptions(), lambda _: surroundings.draw_seed(options.seed))
        return job.status.seed

    with Interrupts() as interrupts, contextlib.ExitStack() as cleanup:
        cleanup.callback(options.claim.release)
        supervisor = Supervisor(job, interrupts, watch(job), log_records.Handlers())
        supervisor.answerer = dealer.answer
        cleanup.enter_context(sending.starting_ranks(supervisor, options))
        packed = packing.pack(call, options, supervisor, cleanup, settle_seed)
        run = runs.begin(job)
        for note in packed.notes:
            supervisor.observers.note(note)
        order = messages.Call(packed.span, packed.seed, sends_back=False)
        launch = Launch(supervisor, packed.plan, order, packed.sent.segment.fd, for_debugger="IPython" in sys.modules)
        with contextlib.closing(launch), contextlib.closing(supervisor.observers):
            launch.supervise()
            launch.wind_down()
            finished = job.result.values[0] = dealer.results()
            failure, launch.outcome.returned, launch.outcome.with_weights = launch.outcome.failure, {}, None
            launch.outcome.why_no_weights = "a map brings back only its results"
            error = Results(job, packed.sent, options, supervisor.observers.note, cells.idle_on).conclude(
                launch.outcome
            )
    if error is not None:
        if failure is not None and failure.raised is None and failure.rank in dealer.held:
            start, end = dealer.held[failure.rank]
            unit = "item" if batch_size is None else "batch"
            error.add_note(f"The rank was at {unit} {start}{f' or one up to {end - 1}' if end > start + 1 else ''}.")
        error.add_note(_KEPT.format(len(finished)))
        raise error
    if interrupts.count or len(finished) < count:
        raise Interrupted(f"Stopped. {_KEPT.format(len(finished))}", run)
    results = list(finished.values())
    try:
        job.result.values[0] = joined(results) if cat else results
    except (TypeError, ValueError, RuntimeError) as misfit:
        misfit.add_note(_KEPT.format(len(finished)))
        raise
    return job.result.values[0]
