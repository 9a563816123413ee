"""A sweep: many jobs over one packing. The kernel reads their results from their folders."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from nbddp._compat import interruptible
from nbddp._jobs import collectors
from nbddp._jobs.preparation import PreparedJob, prepare
from nbddp._jobs.spec import JobSpec
from nbddp._kernel.capture import log_records
from nbddp._kernel.experiments import grid, sweep_folder
from nbddp._kernel.experiments.study import StudySource
from nbddp._kernel.folders.folder_sweep import FolderSweep
from nbddp._run.errors import WorkerError
from nbddp._run.interrupted import Interrupted
from nbddp._run.runs import Runs
from nbddp._storage.folder import SweepFolder
from nbddp._supervisor import detaching
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.plan import Options
from nbddp._supervisor.supervisor import TICK
from nbddp._supervisor.sweeping import Sweep


class View(Protocol):
    def note(self, text: str) -> None: ...

    def start(self) -> None:
        """Follow the sweep from a thread."""

    def close(self) -> None: ...


def submit(spec: JobSpec, trials: Any, count: int, places: list[Options], show: Callable[[FolderSweep], View]) -> Runs:
    """Run `count` trials, which are spelled out or a study, each on the next of `places` that falls free."""
    listed = None if grid.is_study(trials) else trials
    keys = [f"study-{index}" for index in range(count)] if listed is None else grid.keys(listed)
    taken: list[tuple[SweepFolder, dict[str, Any]]] = []

    def take_folder(cleanup: contextlib.ExitStack) -> int | None:
        taken.append(sweep_folder.take(spec.folder, spec.title))
        cleanup.callback(taken[0][0].close)
        return taken[0][1].get("seed")

    try:
        with prepare(spec, take_folder=take_folder) as job:
            keyboard, (folder, earlier) = job.supervisor.interrupts, taken[0]
            job.supervisor.end("finished")
            job.supervisor.observers.close()
            params = [{name: grid.for_json(each) for name, each in trial.items()} for trial in listed or [{}] * count]
            more = {"title": spec.title, "seed": job.request.call.seed, "detached": spec.executor == "detached"}
            if listed is None:
                more["directions"] = [each.name.lower() for each in trials.directions]
            facts = sweep_folder.lay_out(folder, earlier, keys, params, where=_where(places), **more)
            request = job.request._replace(call=collectors.stored(job.request.call), for_debugger=False)
            work = Sweep(str(folder.path), facts, request, places)
            if listed is None:
                work.source = StudySource(trials)
            watched = FolderSweep(folder, listed or ())
            view = watched.view = show(watched)
            for note in job.notes:
                view.note(note)
            if spec.executor == "detached":
                _detach(job, work, folder)
            else:
                _start_thread(job, work, folder, watched)
            view.start()
            while (keyboard.count or spec.executor == "foreground") and not watched.is_over_within(TICK):
                if keyboard.count:
                    watched.interrupt(keyboard.count)
    except Interrupted as error:
        raise Interrupted(str(error), runs=Runs()) from None
    runs = Runs._of(watched)
    if keyboard.count:
        view.close()
        done = sum(run.status == "finished" for run in runs)
        raise Interrupted(
            f"Stopped with {done} of {count} trials finished. This exception's .runs has them, as does "
            f"nbddp.list_runs({str(watched.path)!r}). With that run_dir, resume=True goes on.",
            runs=runs,
        )
    return runs.wait() if spec.executor == "foreground" else runs


def _where(places: list[Options]) -> str:
    ranks = f"{places[0].size} rank{'s' if places[0].size > 1 else ''}"
    used = dict.fromkeys(gpu for place in places for gpu in place.gpus or ())
    devices = f"GPU{'s' if len(used) > 1 else ''} {', '.join(map(str, used))}" if used else "the CPU"
    return f"{len(places)} at a time, {ranks} each, on {devices if places[0].cluster._is_this_machine else 'Ray'}"


def _detach(job: PreparedJob, work: Sweep, folder: SweepFolder) -> None:
    work.request = detaching.for_another_process(work.request)
    work.places = [dataclasses.replace(each, cluster=work.request.plan.options.cluster) for each in work.places]
    fds, waiting = [job.sent.segment.fd, folder.lock], job.supervisor.interrupts.check
    with contextlib.closing(detaching.detach(work, job.request.plan, fds, waiting)) as channel:
        folder.close()
        if channel.receive() is None:
            raise WorkerError("The sweep's process could not be started. Set NBDDP_LOG=nbddp.log to see why.")


def _start_thread(job: PreparedJob, work: Sweep, folder: SweepFolder, watched: FolderSweep) -> None:
    interrupts, cleanup = Interrupts(in_background=True), job.cleanup.pop_all()
    work.observers = [log_records.Handlers()]
    watched.interrupt, watched.task = interrupts.insist, interruptible.Task("nbddp-sweep")

    def supervise() -> None:
        with cleanup:
            work.supervise(folder, job.sent.segment.fd, interrupts)

    watched.task.start(supervise)
