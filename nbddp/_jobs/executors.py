"""Where a job's supervisor runs: in this thread, in another, or in a process that outlives the kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import operator

from nbddp._cluster.torchrun.torchrun_ranks import TorchrunCluster
from nbddp._jobs import handing_over, under_torchrun
from nbddp._jobs.background import Background
from nbddp._jobs.collectors import WriteBack
from nbddp._jobs.far_runs import FarRun
from nbddp._jobs.preparation import PreparedJob, prepare
from nbddp._jobs.spec import JobSpec
from nbddp._kernel.folders import reading
from nbddp._kernel.gpus import free_gpus
from nbddp._run import run as runs
from nbddp._run.errors import WorkerError
from nbddp._run.interrupted import Interrupted
from nbddp._run.result import Result
from nbddp._run.run import Run
from nbddp._run.run_table import short_path
from nbddp._storage import files
from nbddp._supervisor import detaching
from nbddp._supervisor.runner import Outcome, Runner, RunRequest
from nbddp._supervisor.supervisor import TICK
from nbddp._supervisor.watching.follower import Follower


def submit(spec: JobSpec, collector: WriteBack) -> Run:
    """Prepare a job, and have its executor run it. In the foreground, this returns once the result is collected."""
    if isinstance(spec.options.cluster, TorchrunCluster):
        return under_torchrun.submit(spec, collector)
    handing_over.catch_up(spec)
    folder = dataclasses.replace(spec.folder, is_needed=spec.executor == "detached")
    spec = dataclasses.replace(spec, options=free_gpus.choose(spec.options), folder=folder)
    with prepare(spec, watch_changes=collector.in_place and spec.executor != "foreground") as job:
        run = runs.begin(job.supervisor.job)
        for note in job.notes:
            job.supervisor.observers.note(note)
        request = job.request._replace(call=collector.attach(job))
        if spec.executor == "foreground":
            _run_here(job, request, collector, run)
        elif spec.executor == "background":
            runner = _runner(job, request)
            Background(job, collector).start(runner.run)
        elif handing_over.is_needed(spec.options.cluster):
            FarRun(job, collector).hand_over(request, run)
        else:
            Detached(job, collector).hand_over(request, run)
    return run


def _runner(job: PreparedJob, request: RunRequest) -> Runner:
    return job.cleanup.enter_context(contextlib.closing(Runner(job.supervisor, request, job.sent.segment.fd)))


def _run_here(job: PreparedJob, request: RunRequest, collector: WriteBack, run: Run) -> None:
    errors: list[BaseException | None] = []
    outcome = _runner(job, request).run(on_end=lambda outcome: errors.append(collector.collect(outcome)))
    error = next(filter(None, errors), outcome.error)
    if error is not None:
        raise error
    if job.supervisor.interrupts.count or outcome.eviction or not collector.is_complete:
        raise collector.interruption(run)


class Detached(Background):
    """A background job whose supervisor is in another process. The kernel's thread only follows it."""

    def __init__(self, job: PreparedJob, collector: WriteBack) -> None:
        super().__init__(job, collector)
        self._payload = job.sent.segment.fd
        self._follower: Follower | None = None
        self._ended: Outcome | None = None
        self._stops_sent = 0

    def hand_over(self, request: RunRequest, run: Run) -> None:
        """Return once the ranks have the job. If they never get it, raise why not."""
        has_started = self._detach(request)
        self.start(self._follow)
        if not has_started:
            self.wait(None)
            raise Interrupted(run._job.outcome, run)

    def _detach(self, request: RunRequest) -> bool:
        supervisor, folder, keyboard = self._supervisor, self._status.folder, self._keyboard
        assert folder is not None
        try:
            work = detaching.DetachedJob.of(supervisor, request)
            channel = detaching.detach(work, request.plan, [self._payload, folder.lock], keyboard.check)
        except KeyboardInterrupt:
            supervisor.end("stopped", "Stopped before the run was detached.")
            self._ended = Outcome()
            return False
        except Exception as error:
            supervisor.end("failed", f"{type(error).__name__}: {error}")
            self._ended = Outcome(error=error)
            return False
        folder.close()
        self._follower = self._cleanup.enter_context(contextlib.closing(Follower(self._status, channel)))
        while self._ended is None and (self._status.phase == "starting" or keyboard.count):
            self._interrupts.insist(keyboard.count)
            self._pull(eagerly=True)
        if self._ended is not None and (keyboard.count or (self._ended.error and not self._ended.returned)):
            return False
        where = short_path(folder.path)
        supervisor.observers.note(
            f"This run is detached, in {where}. nbddp.load_run({where!r}) opens it from any kernel."
        )
        return True

    def _follow(self) -> Outcome:
        while self._ended is None:
            self._pull(eagerly=False)
        return self._ended

    def _pull(self, *, eagerly: bool) -> None:
        follower, observers = self._follower, self._supervisor.observers
        assert follower is not None
        if self._interrupts.count > self._stops_sent:
            follower.stop(self._interrupts.count)
            self._stops_sent = self._interrupts.count
        for update in follower.pull(TICK / 2, eagerly=eagerly):
            for method, arguments in update.events:
                observers.tell(operator.methodcaller(method, *arguments))
            if update.state != "running":
                self._ended = update.outcome or self._lost()
                follower.conclude(update)
        if self._ended is None and not follower.is_open:
            self._ended = self._lost()
            self._supervisor.end("failed", str(self._ended.error))
        observers.refresh()

    def _lost(self) -> Outcome:
        """The outcome of a run whose process has gone without a last word."""
        folder = self._status.folder
        assert folder is not None
        state, why = reading.ending({"status": "running", **files.read_json(folder.info_file), "detached": True})
        if state != "failed" or not why:
            why = f"This kernel lost touch with the run. nbddp.load_run({str(folder.path)!r}) has what it stored."
        return Outcome(why_no_weights="its supervising process was lost", error=WorkerError(why))

    def peek(self) -> Result | None:
        return None if self._follower is None else self._follower.peek()
