"""A sweep: many jobs over one packing. The kernel reads their results from their folders."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Protocol

from nbddp._cluster.nodes.remote_cluster import Share
from nbddp._compat import interruptible
from nbddp._jobs import collectors, handing_over
from nbddp._jobs.preparation import PreparedJob, prepare
from nbddp._jobs.spec import JobSpec
from nbddp._kernel.capture import log_records
from nbddp._kernel.experiments import grid, study
from nbddp._kernel.experiments.sweep_folder import Layout
from nbddp._kernel.folders.folder_sweep import FolderSweep
from nbddp._protocol.channel import Channel
from nbddp._run.errors import WorkerError
from nbddp._run.interrupted import Interrupted
from nbddp._run.runs import Runs
from nbddp._storage.folder import SweepFolder
from nbddp._supervisor import detaching
from nbddp._supervisor.decisions.giving_up import choose_probes
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.plan import Options
from nbddp._supervisor.supervisor import TICK
from nbddp._supervisor.sweeping import Sweep


class View(Protocol):
    def note(self, text: str) -> None: ...

    def start(self) -> None:
        """Follow the sweep from a thread."""

    def close(self) -> None: ...


def submit(
    spec: JobSpec,
    fn: Callable[..., Any],
    trials: Any,
    count: int,
    places: list[Options],
    show: Callable[[FolderSweep], View],
    *,
    allow_code_change: bool,
    metric: str | None,
    mode: str | None,
) -> Runs:
    """Run `count` trials, which are spelled out or a study, each on the next of `places` that falls free."""
    handing_over.catch_up(spec)
    listed = None if grid.is_study(trials) else trials
    layout = Layout(spec.title, fn, listed, count, metric=metric, mode=mode)

    def take_folder(cleanup: contextlib.ExitStack) -> int | None:
        return layout.take(spec.folder, spec.options.seed, cleanup, allow_code_change=allow_code_change)

    try:
        with prepare(spec, take_folder=take_folder) as job:
            keyboard, folder = job.supervisor.interrupts, layout.folder
            job.supervisor.end("finished")
            job.supervisor.observers.close()
            more = {"seed": job.request.call.seed, "detached": spec.executor == "detached", "where": _where(places)}
            more["origin"] = job.supervisor.job.description.origin
            more.update(study.facts_about(trials) if listed is None else {}, foreground=spec.executor == "foreground")
            request = job.request._replace(call=collectors.stored(job.request.call), for_debugger=False)
            if listed is None:
                work = Sweep(str(folder.path), layout.write(**more), request, places, None, study.StudySource(trials))
            else:
                work = Sweep(str(folder.path), layout.write(**more), request, places, choose_probes(layout.digests))
            work.provenance = job.provenance
            watched = FolderSweep(folder, listed or ())
            view = watched.view = show(watched)
            for note in (*job.notes, *layout.notes):
                view.note(note)
            if spec.executor == "detached":
                _detach(job, work, folder, watched)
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
    if isinstance(share := places[0].cluster, Share):
        devices = "Ray" if share.node is None else f"{devices} of {share.whole._where()}"
    return f"{len(places)} at a time, {ranks} each, on {devices}"


def _detach(job: PreparedJob, work: Sweep, folder: SweepFolder, watched: FolderSweep) -> None:
    work.request = detaching.for_another_process(work.request)
    work.places = [dataclasses.replace(each, cluster=each.cluster._for_another_process()) for each in work.places]
    try:
        if handing_over.is_needed(job.spec.options.cluster):
            return _hand_over(job, work, folder, watched)
        fds = [job.sent.segment.fd, folder.lock]
        channel = detaching.detach(work, job.request.plan, fds, job.supervisor.interrupts.check)
        if channel.receive() is None:
            channel.close()
            raise WorkerError("The sweep's process could not be started. Set NBDDP_LOG=nbddp.log to see why.")
    except BaseException as error:
        state = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        folder.write_ending({**work.facts, "status": state, "outcome": f"It was never detached. {error}".strip()})
        raise
    folder.close()
    watched.follow(channel)


def _hand_over(job: PreparedJob, work: Sweep, folder: SweepFolder, watched: FolderSweep) -> None:
    """To another machine. The sweep is then followed through its files."""
    handover = handing_over.Handover(job.spec.options.cluster, folder.path)
    with job.supervisor.interrupts.raising():
        handover.submit(work, job.request.plan, job.sent.segment.fd, continues=bool(job.spec.folder.resume))
    folder.close()
    watched.view.note(handover.note)


def _start_thread(job: PreparedJob, work: Sweep, folder: SweepFolder, watched: FolderSweep) -> None:
    ours, theirs = Channel.pair()
    work.observers, cleanup = [log_records.Handlers()], job.cleanup.pop_all()
    watched.follow(ours)
    watched.task = interruptible.Task("nbddp-sweep")

    def supervise() -> None:
        with cleanup:
            work.supervise(Channel.from_fd(theirs), folder, job.sent.segment.fd, Interrupts(in_background=True), tuple)

    watched.task.start(supervise)
