"""What the magics do: this kernel's one session, started, replaced and ended as the cells ask."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

from torch import nn

from nbddp._kernel import options
from nbddp._kernel.capture import placeholder, sending
from nbddp._kernel.cells.exchange import Exchange, RanksLost
from nbddp._kernel.cells.session import Session
from nbddp._kernel.cells.sync_state import Needs, Shipment, SyncState
from nbddp._kernel.options import FolderOptions
from nbddp._kernel.returns import writeback
from nbddp._kernel.returns.remote_errors import Interrupted
from nbddp._protocol import messages
from nbddp._run import places
from nbddp._run import run as runs
from nbddp._run.run import RunState
from nbddp._supervisor import start
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.recorder import Recorder, check_folder
from nbddp._supervisor.supervisor import Supervisor, Watcher
from nbddp._transfer.payload import CellCode
from nbddp._transfer.state import code, slots
from nbddp._transfer.table import delta

_T = TypeVar("_T")
Watch = Callable[[RunState], Watcher]

_session: Session | None = None
_given: dict[str, Any] = {}  # the options that the last ranks were started with
_folder: list[FolderOptions] = []  # that of the last cell, if it had one; later cells go on in it
_news: list[str] = []  # for the next cell to say
_assigned: set[str] = set()  # by plain cells since the last sweep, even if to the same object
# Rank 0's copy of each variable that differed between ranks that are gone, and whether they died.
_orphans: dict[str, tuple[Any, bool]] = {}


def current() -> Session | None:
    """The live session, after noticing if it has died."""
    if _session is not None and _session.has_died():
        _news.append(f"A rank died between cells. {_end(died=True)}".strip())
    return _session


def watched_names() -> set[str]:
    """The variables for which assigning the very same object is a change."""
    return {*_orphans, *(_session.sync.differing | _session.sync.wrapped if _session is not None else ())}


def note_assigned(*names: str) -> None:
    _assigned.update(names)


def sweep() -> None:
    """After each cell: free what the notebook has replaced, here and on the ranks."""
    for name, (value, _) in list(_orphans.items()):
        if name in _assigned or code.namespace().get(name, _orphans) is not value:
            del _orphans[name]
    if _session is not None:
        _session.sweep(_assigned)
    _assigned.clear()


def notes_for_a_launch() -> list[str]:
    session = _session  # not `current`, which would take the messages of a cell that runs in another thread
    if session is None or session.ranks is None or not session.ranks.alive:
        return []
    on_cpu, on_gpu = (sum(sizes) for sizes in zip(*session.memory, strict=True))
    held = f"{on_gpu / 2**30:.1f} GiB of GPU memory" if session.options.gpus else f"{on_cpu / 2**30:.1f} GiB of memory"
    return [f"The %%ddp ranks are still up, and hold {held}. `%ddp stop` frees it."]


def refuse_older_values(objects: Iterable[Any]) -> None:
    """For a launch, which may reach by another name what has a newer value on the ranks."""
    if _session is not None and (names := _session.sync.newer_on_ranks(objects)):
        raise RuntimeError(
            f"This launch uses {names[0]}, whose newer value stayed on the %%ddp ranks. Choose one: "
            f"`%ddp pull {names[0]}` takes the ranks' value, and `%ddp push {names[0]}` the notebook's."
        )


def stop() -> str:
    """End the ranks, and say what went with them."""
    _given.clear()
    _folder.clear()
    said = "No ranks are up." if current() is None else f"The ranks have ended. {_end(died=False)}"
    said, _news[:] = " ".join([*_news, said]), []
    return said.strip()


def _end(*, died: bool) -> str:
    global _session
    assert _session is not None
    session, _session = _session, None
    session.close(gently=not died)
    namespace, sync = code.namespace(), session.sync
    lost, outdated = sync.close()
    differed = sorted(name for name in sync.differing if name not in lost and not name.startswith("_"))
    _orphans.update({name: (namespace[name], died) for name in differed if name in namespace})
    losses = (
        (lost, "Lost, since only the ranks had them"),
        (differed, "Lost except for rank 0's, since they differed between ranks"),
        (outdated, "Back at the notebook's older value"),
        (sorted(map(slots.shown, sync.wrapped)), "Bare models now, so wrap them again"),
    )
    # A model that was a wrapper would train on without DDP, which is as wrong as a stale value.
    _orphans.update({name: (namespace[name], died) for name in sync.wrapped if name in namespace})
    return " ".join(f"{what}: {', '.join(names)}." for names, what in losses if names)


def resolve(given: dict[str, Any]) -> tuple[dict[str, Any], options.Options]:
    """Options that a cell leaves out stay as the last ranks had them, as far as they still fit."""
    kept = dict(_given)
    if isinstance(given.get("devices"), list):
        kept.pop("nprocs", None)
    if isinstance(kept.get("devices"), list) and given.get("nprocs") not in (None, len(kept["devices"])):
        del kept["devices"]
    merged = {**kept, **given}
    return merged, options.resolve(**merged)


def session_for(
    given: dict[str, Any], wanted: options.Options, needs: Needs, folder: FolderOptions, *, fresh: bool
) -> Session:
    global _session
    sweep()
    session = current()
    restarts = session is not None and (fresh or session.options != wanted)
    if session is not None and session.ranks is not None and restarts:
        _check_before_restarting(needs, folder if fresh else _folder_for(folder))
    if fresh:
        _folder.clear()
    if session is not None and restarts:
        why = "as asked" if fresh else f"as the cell asks for other ones ({wanted.where})"
        started, losses = session.ranks is not None, _end(died=False)
        _news.extend([f"Restarting the ranks, {why}. {losses}".strip()] if started else [])
    _given.clear()
    _given.update(given)
    _session = _session or Session(wanted)
    return _session


def _folder_for(asked: FolderOptions) -> FolderOptions:
    return _folder[0] if asked == FolderOptions() and _folder else asked


def _check_before_restarting(needs: Needs, folder: FolderOptions) -> None:
    """A cell that is refused must leave the old ranks up."""
    check_folder(folder, is_cell=True)
    trial = SyncState(1)
    trial.table.watch = False
    with sending.notebook_lock, contextlib.ExitStack() as afterwards:
        afterwards.callback(trial.table.clear)
        _refuse_spread(trial.prepare(needs, push=True))  # which leaves the hidden variables alone


def _refuse_spread(shipment: Shipment) -> None:
    writeback.refuse_spread({name: each for name, each in shipment.bindings.items() if isinstance(each, nn.Module)})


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
) -> Watcher:
    is_new, where = session.ranks is None, session.options
    state = RunState("%%ddp", where.where, where.size, session.seed, where.gpus, shown, is_cell=True)
    watcher = watch(state)
    recorder = Recorder(state, where, watcher.note)
    with Interrupts() as interrupts, delta.Outbox(session.sync.table) as outbox, contextlib.closing(recorder):
        with sending.showing_progress(state, outbox, watcher, interrupts), sending.notebook_lock:
            shipment = session.sync.prepare(needs)
            notes = _check_orphans(shipment, needs)
            _refuse_spread(shipment)
            cell = dataclasses.replace(cell, preamble=shipment.preamble, imports=_submodules(cell, shipment))
            spans = session.sync.pack(shipment, outbox, cell)
            resumed = recorder.open(_folder_for(folder))
            next_steps = recorder.next_steps() if is_new else {}
            if is_new or seed is not None or resumed is not None:
                seed = state.seed = session.seed = start.draw_seed(resumed if seed is None else seed)
            recorder.begin_attempt()
        run = runs.begin(state)
        session.sync.kept.names.update(keep)
        with contextlib.closing(watcher):
            for note in (*_news, *notes, *(start.opening_notes(where) if is_new else ())):
                watcher.note(note)
            _news.clear()
            try:
                action = functools.partial(
                    Exchange.run, shipment=shipment, outbox=outbox, spans=spans, seed=seed, next_steps=next_steps
                )
                error = _exchange(session, state, watcher, interrupts, recorder, action, outbox.imports)
            except BaseException as lost:
                error = lost
            if type(error) is Interrupted or (isinstance(error, KeyboardInterrupt) and not state.outcome):
                error = Interrupted(str(error) or "Stopped before the ranks were done.", run)
                state.outcome = str(error)
            state.end(_status_after(error), state.outcome)
            _folder[:] = (
                [] if state.folder is None else [FolderOptions(str(state.folder.path), goes_on=recorder.run_id)]
            )
    if error is not None:
        raise error
    return watcher


def _submodules(cell: CellCode, shipment: Shipment) -> list[str]:
    words = frozenset().union(*(code.uses(part).words for part in (cell.body, cell.last) if part is not None))
    modules = [value for value in shipment.survey.names.values() if issubclass(type(value), types.ModuleType)]
    return sorted({name for each in modules for name in code.submodules(each, words)})


def _status_after(error: BaseException | None) -> runs.Status:
    return "finished" if error is None else "stopped" if isinstance(error, KeyboardInterrupt) else "failed"


def _check_orphans(shipment: Shipment, needs: Needs) -> list[str]:
    notes = list(shipment.notes)
    if shipment.overwritten:
        notes.append(f"All ranks now have the notebook's {', '.join(shipment.overwritten)}, since it was changed here.")
    orphans = [name for name in shipment.bindings if name in _orphans and name not in needs.stores]
    if refused := [name for name in orphans if _orphans[name][1]]:
        raise RuntimeError(
            f"Each rank had its own {', '.join(refused)}, and that was lost when a rank died. Run the cell that "
            f"made it again, or give all ranks the notebook's with `%ddp push {refused[0]}`."
        )
    if orphans:
        notes.append(f"All ranks get the notebook's {', '.join(orphans)}. The earlier ranks each had their own.")
    for name in {*orphans, *needs.stores} & _orphans.keys():
        del _orphans[name]
    return notes


def _exchange(
    session: Session,
    state: RunState,
    watcher: Watcher,
    interrupts: Interrupts,
    recorder: Recorder,
    action: Callable[[Exchange], _T],
    imports: Collection[str] = (),
) -> _T:
    """Starts the ranks if need be, and ends the session if the exchange does not run its course."""
    try:
        ranks = session.started(state, watcher, interrupts, imports)
        with contextlib.closing(Supervisor(ranks, state, watcher, interrupts, recorder)) as supervisor:
            try:
                return action(Exchange(session, supervisor, interrupts))
            finally:
                supervisor.say_alerts(last=True)
    except BaseException as raised:
        error = raised.error if isinstance(raised, RanksLost) else raised
    if session.ranks is not None:
        losses = _end(died=True)
        _news.append(f"These are new ranks, since the last ones were lost. {losses}".strip())
        watcher.note(f"The ranks have ended, and this cell's changes with them. {losses}".strip())
    raise error


def _ask(watch: Watch, action: Callable[[Exchange], _T], *, is_packed: bool = False) -> _T:
    """An exchange that is no run. A sweep would drop what `is_packed` for it, since no variable holds that yet."""
    if not is_packed:
        sweep()
    session = current()
    if session is None or session.ranks is None:
        raise RuntimeError(" ".join([*_news, "No ranks are up. Run a %%ddp cell first."]))
    where = session.options
    state = RunState("%ddp", where.where, where.size, session.seed, where.gpus, is_cell=True)
    watcher = watch(state)
    recorder = Recorder(state, where, watcher.note)
    with Interrupts() as interrupts:
        return _exchange(session, state, watcher, interrupts, recorder, action)


def pull(name: str, steps: Sequence[tuple[bool, Any]], rank: int, watch: Watch) -> Any:
    """Gives the value of a part."""
    if (session := current()) is not None and not 0 <= rank < session.options.size:
        raise ValueError(f"There is no rank {rank}: the ranks are 0 to {session.options.size - 1}.")
    if steps:
        part = _ask(watch, lambda exchange: exchange.copy_of_part(name, steps, rank))
        if isinstance(part, runs.Lost):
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
    sweep()
    _orphans.pop(name, None)
    session = current()
    if session is None or session.ranks is None:
        return  # the next cell that uses it sends it
    if name in session.sync.placeholders() and not session.sync.restore_older(name):
        raise RuntimeError(f"The notebook has no value of {name} to push: it is only on the ranks.")
    session.sync.kept.names.discard(name)
    shipment = session.sync.prepare(Needs([name]), push=True)
    with delta.Outbox(session.sync.table) as outbox:
        spans = session.sync.pack(shipment, outbox, None)
        error = _ask(watch, lambda exchange: exchange.run(shipment, outbox, spans, None, is_push=True), is_packed=True)
    if error is not None:
        raise error


def describe(watch: Watch) -> list[messages.Description]:
    return _ask(watch, Exchange.describe)


def debug(rank: int | None, watch: Watch) -> None:
    failed = session.with_frames if (session := current()) is not None else []
    if not failed:
        raise RuntimeError(
            "There are no failed frames to debug: the last run raised no exception, or its ranks died or ran out of "
            "memory. To stop in running code, put breakpoint() there."
        )
    if rank not in (None, *failed):
        raise ValueError(f"Rank {rank} raised no exception; {places.name_ranks(failed)} did.")
    _ask(watch, lambda exchange: exchange.debug(failed[0] if rank is None else rank))


def idle_on(gpu: int) -> dict[int, int]:
    """The bytes that each live rank holds on one of the kernel's GPUs, by process id."""
    if _session is None or _session.ranks is None or not _session.options.cluster._is_this_machine:
        return {}
    gpus, pids = _session.options.gpus or (), _session.ranks.pids
    return {pids[rank]: _session.memory[rank][1] for rank, own in enumerate(gpus) if own == gpu and rank in pids}
