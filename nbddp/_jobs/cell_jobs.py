"""What the magics do with the session: run a cell, pull, push, describe and debug."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from torch import nn

from nbddp._jobs import preparation, sources
from nbddp._jobs.spec import JobSpec, Watch
from nbddp._kernel import origins
from nbddp._kernel.capture import surroundings
from nbddp._kernel.cells.cell_diff import Needs
from nbddp._kernel.cells.exchange import Exchange, RanksLost
from nbddp._kernel.cells.manager import cells, refuse_spread
from nbddp._kernel.cells.notebook_replica import CellInputs
from nbddp._kernel.cells.session import Session
from nbddp._protocol import messages
from nbddp._run import places
from nbddp._run import run as runs
from nbddp._run.interrupted import Interrupted
from nbddp._run.result import Lost
from nbddp._run.status import State
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.watching.service import Service
from nbddp._sync import placeholder
from nbddp._transfer.memory import free_memory
from nbddp._transfer.payload import CellCode
from nbddp._transfer.state import code, slots
from nbddp._transfer.table import delta

_T = TypeVar("_T")


def run_cell(spec: JobSpec, session: Session, cell: CellCode, needs: Needs, keep: Collection[str]) -> Any:
    """Run a cell on the session's ranks, and give its display. Ranks that are up are seeded only if asked."""
    is_new, seed = session.ranks is None, None
    with (
        preparation.supervising(spec, seed=session.seed) as supervisor,
        delta.Outbox(session.replica.table) as outbox,
        contextlib.ExitStack() as cleanup,
    ):
        display = supervisor.job.display
        if is_new:
            preparation.start_ranks_ahead(dataclasses.replace(spec, options=session.options), supervisor, cleanup)
        with preparation.packing(supervisor, outbox):
            inputs = session.replica.diff(needs)
            notes = cells.adopt_orphans(inputs, needs)
            refuse_spread(inputs)
            imports = _submodules(cell, inputs)
            cell = dataclasses.replace(cell, preamble=inputs.preamble, imports=imports, independent=spec.independent)
            spans = session.replica.pack(inputs, outbox, cell)
            resumed = supervisor.open_folder(cells.folder_for(spec.folder))
            if is_new or spec.options.seed is not None or resumed is not None:
                seed = session.seed = preparation.settle_seed(spec, supervisor, resumed)
            around, table = surroundings.read(session.options), session.replica.table
            supervisor.job.provenance = sources.of_cell(spec, table, inputs, cell, needs, session.seed, around)
            next_steps = supervisor.recorder.next_steps() if is_new else {}
            supervisor.recorder.begin_attempt(session.options)
        run = runs.begin(supervisor.job)
        supervisor.track(spec.log_to)
        supervisor.observers.add(Service(supervisor))
        session.replica.keep(keep)
        with contextlib.closing(supervisor.observers):
            for note in (*cells.news, *notes, *(surroundings.opening_notes(session.options) if is_new else ())):
                supervisor.observers.note(note)
            for note in origins.notes_on_earlier_runs(supervisor.job.description.origin):
                supervisor.observers.note(note)
            cells.news.clear()
            try:
                action = functools.partial(
                    Exchange.run,
                    inputs=inputs,
                    outbox=outbox,
                    spans=spans,
                    seed=seed,
                    next_steps=next_steps,
                    around=None if is_new else around,
                )
                error = _exchange(session, supervisor, action, outbox.imports)
            except BaseException as lost:
                error = lost
            if type(error) is Interrupted or (isinstance(error, KeyboardInterrupt) and not supervisor.last_failure):
                error = Interrupted(str(error) or "Stopped before the ranks were done.", run)
                supervisor.end("stopped", str(error))
            else:
                state: State = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
                supervisor.end("finished" if error is None else state, supervisor.last_failure)
            cells.folder = supervisor.recorder.going_on()
    if error is not None:
        raise error
    return display


def _submodules(cell: CellCode, inputs: CellInputs) -> list[str]:
    words = frozenset().union(*(code.uses(part).words for part in (cell.body, cell.last) if part is not None))
    modules = [value for value in inputs.changes.survey.names.values() if issubclass(type(value), types.ModuleType)]
    return sorted({name for each in modules for name in code.submodules(each, words)})


def _exchange(
    session: Session, supervisor: Supervisor, action: Callable[[Exchange], _T], imports: Collection[str] = ()
) -> _T:
    """Starts the ranks if need be, and ends the session if the exchange does not run its course."""
    try:
        supervisor.attach(session.started(supervisor, imports))
        return action(Exchange(session, supervisor))
    except BaseException as raised:
        error = raised.error if isinstance(raised, RanksLost) else raised
    finally:
        supervisor.release()
    if session.ranks is not None:
        losses = cells.end(died=True)
        cells.news.append(f"These are new ranks, since the last ones were lost. {losses}".strip())
        supervisor.observers.note(f"The ranks have ended, and this cell's changes with them. {losses}".strip())
    raise error


def _ask(watch: Watch, action: Callable[[Exchange], _T], title: str = "%ddp") -> _T:
    """An exchange that is no run."""
    session = cells.current()
    if session is None or session.ranks is None:
        raise RuntimeError(" ".join([*cells.news, "No ranks are up. Run a %%ddp cell first."]))
    with (
        preparation.supervising(JobSpec(title, session.options, watch), seed=session.seed) as supervisor,
        contextlib.closing(supervisor.observers),
    ):
        state: State = "failed"
        supervisor.sending()
        supervisor.expect_no_progress()
        try:
            answer, state = _exchange(session, supervisor, action), "finished"
        finally:
            supervisor.end(state)
    return answer


def bring(name: str, watch: Watch) -> None:
    """Pull a variable that the notebook is about to use, or whose ranks are to end. `--keep` goes on holding for it."""
    assigns = placeholder.stands_for(name, code.namespace().get(name))

    def action(exchange: Exchange) -> tuple[str | None, int]:
        return exchange.pull(name, 0, assigns=assigns), exchange.interrupts.count

    why, interrupts = _ask(watch, action, f"Bringing {slots.shown(name)}")
    if why is not None:
        raise RuntimeError(f"The newer value of {name} cannot be brought from the ranks: {why}")
    if interrupts:
        raise KeyboardInterrupt


def store_shards(watch: Watch) -> None:
    """Have the ranks write to disk what the notebook has on the meta device."""
    cells.tidy()
    _ask(watch, lambda exchange: exchange.collect_shards(stores=True), "Writing the sharded weights to disk")


def pull(name: str, steps: Sequence[tuple[bool, Any]], rank: int, watch: Watch) -> Any:
    """Bring a variable into the notebook or, with `steps`, give the value of a part of it."""
    if (session := cells.current()) is not None and not 0 <= rank < session.options.size:
        raise ValueError(f"There is no rank {rank}: the ranks are 0 to {session.options.size - 1}.")
    cells.tidy()
    if steps:
        part = _ask(watch, lambda exchange: exchange.copy_of_part(name, steps, rank))
        if isinstance(part, Lost):
            raise RuntimeError(f"That part of {name} cannot be pulled: {part.why}")
        placeholder.add_part(code.namespace().get(name), steps, part)
        return part
    why = _ask(watch, lambda exchange: exchange.pull(name, rank), f"Bringing {name}")
    if why is None and rank == 0 and session is not None and session.has_shards:  # it may be on the meta device
        _check_room_for(name)
        _ask(watch, lambda exchange: exchange.collect_shards(brings=[name]), f"Bringing {name}")
        why = _ask(watch, lambda exchange: exchange.pull(name, rank), f"Bringing {name}")
    if why is not None:
        raise RuntimeError(f"{name} cannot be pulled: {why}")
    if session is not None and rank == 0:
        session.replica.keep([name], wanted=False)
    return None


def _check_room_for(name: str) -> None:
    model: Any = code.namespace().get(name)
    size = sum(each.nbytes for each in model.parameters() if each.is_meta) if issubclass(type(model), nn.Module) else 0
    if not free_memory.fits(2 * size):  # with its copy on the way
        raise MemoryError(
            f"Pulling {name} takes {size / 2**29:.1f} GiB, and {free_memory.free() / 2**30:.1f} GiB are free. "
            "nbddp.last_run().weights reads a tensor at a time, and nbddp.save_weights in a %%ddp cell exports them."
        )


def push(name: str, watch: Watch) -> None:
    if name not in code.namespace():
        raise NameError(f"The notebook has no variable {name!r} to push.")
    cells.tidy()
    cells.forget_orphans(name)
    session = cells.current()
    if session is None or session.ranks is None:
        return  # the next cell that uses it sends it
    if not session.replica.restore_older(name):
        raise RuntimeError(f"The notebook has no value of {name} to push: it is only on the ranks.")
    session.replica.keep([name], wanted=False)
    inputs = session.replica.diff(Needs([name]), push=True)
    with delta.Outbox(session.replica.table) as outbox:
        spans = session.replica.pack(inputs, outbox, None)
        error = _ask(watch, lambda exchange: exchange.run(inputs, outbox, spans, None, is_push=True))
    if error is not None:
        raise error


def describe(watch: Watch) -> list[messages.Description]:
    cells.tidy()
    return _ask(watch, Exchange.describe)


def debug(rank: int | None, watch: Watch) -> None:
    failed = session.with_frames if (session := cells.current()) is not None else []
    if not failed:
        raise RuntimeError(
            "There are no failed frames to debug: the last run raised no exception, or its ranks died or ran out of "
            "memory. To stop in running code, put breakpoint() there."
        )
    if rank not in (None, *failed):
        raise ValueError(f"Rank {rank} raised no exception; {places.name_ranks(failed)} did.")
    _ask(watch, lambda exchange: exchange.debug(failed[0] if rank is None else rank))
