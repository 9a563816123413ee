"""What the magics do with the session: run a cell, pull, push, describe and debug."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from nbddp._kernel.capture import log_records, placeholder, sending, surroundings
from nbddp._kernel.cells.exchange import Exchange, RanksLost
from nbddp._kernel.cells.manager import cells, refuse_spread
from nbddp._kernel.cells.session import Session
from nbddp._kernel.cells.sync_state import Needs, Shipment
from nbddp._protocol import messages
from nbddp._run import places
from nbddp._run import run as runs
from nbddp._run.description import Description
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.result import Lost
from nbddp._run.status import State, Status
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions
from nbddp._supervisor.supervisor import Supervisor
from nbddp._supervisor.trackers import Target
from nbddp._supervisor.watching.service import Service
from nbddp._transfer.payload import CellCode
from nbddp._transfer.state import code
from nbddp._transfer.table import delta

_T = TypeVar("_T")
Watch = Callable[[Job], Observer]


def _job(title: str, session: Session, shown: Collection[int] = (0,)) -> Job:
    where = session.options
    description = Description(title, where.where, where.size, where.gpus, shown, is_cell=True)
    return Job(description, Status(where.size, session.seed))


def run_cell(
    session: Session,
    cell: CellCode,
    needs: Needs,
    *,
    seed: int | None,
    shown: Collection[int],
    keep: Collection[str],
    folder: FolderOptions,
    watch: Watch,
    log_to: Sequence[Target] = (),
) -> Observer:
    """Gives the cell's display."""
    is_new, job = session.ranks is None, _job("%%ddp", session, shown)

    def seed_for(resumed: int | None) -> int:
        nonlocal seed
        if is_new or seed is not None or resumed is not None:
            seed = session.seed = surroundings.draw_seed(resumed if seed is None else seed)
        return session.seed

    with Interrupts() as interrupts, delta.Outbox(session.sync.table) as outbox, contextlib.ExitStack() as cleanup:
        supervisor = Supervisor(job, interrupts, display := watch(job), log_records.Handlers())
        if is_new:
            cleanup.enter_context(sending.starting_ranks(supervisor, session.options))
        with sending.showing_progress(supervisor, outbox):
            shipment = session.sync.prepare(needs)
            notes = cells.adopt_orphans(shipment, needs)
            refuse_spread(shipment)
            cell = dataclasses.replace(cell, preamble=shipment.preamble, imports=_submodules(cell, shipment))
            spans = session.sync.pack(shipment, outbox, cell)
            supervisor.open_folder(cells.folder_for(folder), seed_for)
            next_steps = supervisor.recorder.next_steps() if is_new else {}
            supervisor.recorder.begin_attempt(session.options)
        run = runs.begin(job)
        supervisor.track(log_to)
        supervisor.observers.add(Service(supervisor))
        session.sync.kept.names.update(keep)
        with contextlib.closing(supervisor.observers):
            for note in (*cells.news, *notes, *(surroundings.opening_notes(session.options) if is_new else ())):
                supervisor.observers.note(note)
            cells.news.clear()
            try:
                action = functools.partial(
                    Exchange.run, shipment=shipment, outbox=outbox, spans=spans, seed=seed, next_steps=next_steps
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


def _submodules(cell: CellCode, shipment: Shipment) -> list[str]:
    words = frozenset().union(*(code.uses(part).words for part in (cell.body, cell.last) if part is not None))
    modules = [value for value in shipment.survey.names.values() if issubclass(type(value), types.ModuleType)]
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


def _ask(watch: Watch, action: Callable[[Exchange], _T]) -> _T:
    """An exchange that is no run."""
    session = cells.current()
    if session is None or session.ranks is None:
        raise RuntimeError(" ".join([*cells.news, "No ranks are up. Run a %%ddp cell first."]))
    job = _job("%ddp", session)
    with Interrupts() as interrupts:
        return _exchange(session, Supervisor(job, interrupts, watch(job), log_records.Handlers()), action)


def pull(name: str, steps: Sequence[tuple[bool, Any]], rank: int, watch: Watch) -> Any:
    """Gives the value of a part."""
    if (session := cells.current()) is not None and not 0 <= rank < session.options.size:
        raise ValueError(f"There is no rank {rank}: the ranks are 0 to {session.options.size - 1}.")
    cells.tidy()
    if steps:
        part = _ask(watch, lambda exchange: exchange.copy_of_part(name, steps, rank))
        if isinstance(part, Lost):
            raise RuntimeError(f"That part of {name} cannot be pulled: {part.why}")
        placeholder.add_part(code.namespace().get(name), steps, part)
        return part
    why = _ask(watch, lambda exchange: exchange.pull(name, rank))
    if why is not None:
        raise RuntimeError(f"{name} cannot be pulled: {why}")
    return None


def push(name: str, watch: Watch) -> None:
    if name not in code.namespace():
        raise NameError(f"The notebook has no variable {name!r} to push.")
    cells.tidy()
    cells.forget_orphans(name)
    session = cells.current()
    if session is None or session.ranks is None:
        return  # the next cell that uses it sends it
    if name in session.sync.placeholders() and not session.sync.restore_older(name):
        raise RuntimeError(f"The notebook has no value of {name} to push: it is only on the ranks.")
    session.sync.kept.names.discard(name)
    shipment = session.sync.prepare(Needs([name]), push=True)
    with delta.Outbox(session.sync.table) as outbox:
        spans = session.sync.pack(shipment, outbox, None)
        error = _ask(watch, lambda exchange: exchange.run(shipment, outbox, spans, None, is_push=True))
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
