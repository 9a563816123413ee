"""A sweep as the notebook has it: pack once, have the trials supervised, and read them from their folders."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from nbddp._kernel import arguments, packing
from nbddp._kernel.capture import log_records, surroundings
from nbddp._kernel.experiments import grid, sweep_folder
from nbddp._kernel.experiments.study import StudySource
from nbddp._kernel.folders.folder_sweep import FolderSweep
from nbddp._protocol import messages
from nbddp._run.description import Description
from nbddp._run.errors import WorkerError
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.runs import Runs
from nbddp._run.status import Status
from nbddp._storage.folder import SweepFolder
from nbddp._supervisor import detaching, trackers
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.supervisor import TICK, Supervisor
from nbddp._supervisor.sweeping import Sweep


class View(Protocol):
    def note(self, text: str) -> None: ...

    def start(self) -> None:
        """It follows the sweep from a thread."""

    def close(self) -> None: ...


class Wishes(NamedTuple):
    watch: Callable[[Job], Observer]  # for the packing
    view: Callable[[FolderSweep], View]
    folder: FolderOptions
    background: bool
    detach: bool
    max_restarts: int
    log_to: Sequence[trackers.Target]


def sweep(fn: Any, trials: Any, count: int, pool: Options, places: list[Options], wishes: Wishes) -> Runs:
    """`trials` are spelled out, or a study."""
    listed, title = None if grid.is_study(trials) else trials, arguments.name_of(fn)
    call = packing.Invocation(
        packing.OnRanks("nbddp._training.trials:run"), (fn, listed), {}, {title: fn, "trials": listed}
    )
    job = Job(Description(f"Sending {title}", pool.where, 0, is_cell=True), Status(0))
    taken: list[tuple[SweepFolder, dict[str, Any]]] = []

    def settle_seed() -> int:
        taken.append(sweep_folder.take(wishes.folder, title))
        cleanup.callback(taken[0][0].close)
        return surroundings.draw_seed(taken[0][1].get("seed") if pool.seed is None else pool.seed)

    with Interrupts() as keyboard, contextlib.ExitStack() as cleanup:
        cleanup.callback(pool.claim.release)
        keys = [f"study-{index}" for index in range(count)] if listed is None else grid.keys(listed)
        sender = Supervisor(job, keyboard, wishes.watch(job))
        try:
            packed = packing.pack(call, pool, sender, cleanup, settle_seed, max_restarts=wishes.max_restarts)
        except Interrupted as error:
            raise Interrupted(str(error), runs=Runs()) from None
        sender.end("finished")
        sender.observers.close()
        (folder, earlier), plan, payload = taken[0], packed.plan, packed.sent.segment.fd
        params = [{name: grid.for_json(each) for name, each in trial.items()} for trial in listed or [{}] * count]
        more = {"title": title, "seed": packed.seed, "detached": wishes.detach, "where": _where(pool, places)}
        if listed is None:
            more["directions"] = [each.name.lower() for each in trials.directions]
        facts = sweep_folder.lay_out(folder, earlier, keys, params, **more)
        order = messages.Call(packed.span, packed.seed, stores=True, sends_back=False)
        work = Sweep(str(folder.path), facts, plan, places, order, wishes.log_to)
        watched = FolderSweep(folder, listed or ())
        view = watched.view = wishes.view(watched)
        for note in packed.notes:
            view.note(note)
        if wishes.detach:
            _detach(work, payload, folder, keyboard)
        else:
            work.source = work.source if listed is not None else StudySource(trials)
            work.observers = [log_records.Handlers()]
            _start_thread(work, payload, folder, watched, cleanup.pop_all())
        view.start()
        told = 0
        while (keyboard.count or not (wishes.background or wishes.detach)) and not watched.is_over_within(TICK):
            if keyboard.count > told:
                watched.interrupt(told := keyboard.count)
    runs = Runs._of(watched)
    if keyboard.count:
        view.close()
        done = sum(run.status == "finished" for run in runs)
        raise Interrupted(
            f"Stopped with {done} of {count} trials finished. This exception's .runs has them, as does "
            f"nbddp.list_runs({str(folder.path)!r}). With that run_dir, resume=True goes on.",
            runs=runs,
        )
    return runs if wishes.background or wishes.detach else runs.wait()


def _where(pool: Options, places: list[Options]) -> str:
    ranks = f"{places[0].size} rank{'s' if places[0].size > 1 else ''}"
    used = dict.fromkeys(gpu for place in places for gpu in place.gpus or ())
    devices = f"GPU{'s' if len(used) > 1 else ''} {', '.join(map(str, used))}" if used else "the CPU"
    return f"{len(places)} at a time, {ranks} each, on {devices if pool.cluster._is_this_machine else 'Ray'}"


def _detach(work: Sweep, payload: int, folder: SweepFolder, keyboard: Interrupts) -> None:
    plan, work.plan = work.plan, detaching.for_another_process(work.plan)
    work.places = [dataclasses.replace(each, cluster=work.plan.options.cluster) for each in work.places]
    with contextlib.closing(detaching.detach(work, plan, [payload, folder.lock], keyboard.check)) as channel:
        folder.close()
        if channel.receive() is None:
            raise WorkerError("The sweep's process could not be started. Set NBDDP_LOG=nbddp.log to see why.")


def _start_thread(
    work: Sweep, payload: int, folder: SweepFolder, watched: FolderSweep, cleanup: contextlib.ExitStack
) -> None:
    interrupts, over = Interrupts(in_background=True), threading.Event()
    watched.interrupt, watched.over = interrupts.insist, over

    def supervise() -> None:
        try:
            with cleanup:
                work.supervise(folder, payload, interrupts)
        finally:
            over.set()

    threading.Thread(target=supervise, name="nbddp-sweep", daemon=True).start()
