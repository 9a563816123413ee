"""The executor of a run that is detached to another machine."""

from __future__ import annotations

import contextlib
import operator
import time
from typing import Any

from nbddp._cluster import whereabouts
from nbddp._cluster.fork_server import StartError
from nbddp._cluster.ssh import mirror
from nbddp._jobs.background import Background
from nbddp._jobs.collectors import WriteBack
from nbddp._jobs.handing_over import Handover
from nbddp._jobs.preparation import PreparedJob
from nbddp._kernel.folders import reading, stored_errors
from nbddp._kernel.folders.folder_run import open_run
from nbddp._run.interrupted import Interrupted
from nbddp._run.job import Job
from nbddp._run.result import Result
from nbddp._run.run import Run
from nbddp._storage.folder import RunFolder
from nbddp._supervisor import detaching, elsewhere
from nbddp._supervisor.recording.progress_file import ProgressReader
from nbddp._supervisor.runner import Outcome, RunRequest

_EVERY = 0.2  # seconds between two looks at the folder
_RETRY = 5.0


class FarRun(Background):
    """A background job that a batch job or an SSH host supervises. The kernel's thread follows its folder."""

    def __init__(self, job: PreparedJob, collector: WriteBack) -> None:
        super().__init__(job, collector)
        assert self._status.folder is not None
        self._job, self._folder = job, RunFolder(self._status.folder.path)
        self._handover = Handover(job.spec.options.cluster, self._folder.path)
        self._tail, self._progress = reading.Tail(self._status), ProgressReader(self._status)
        self._facts: dict[str, Any] = {}
        self._is_live = True
        self._stops_sent = self._notes_said = 0
        self._texts_shown: dict[int, int] = {}
        self._stored: Run | None = None  # if the outcome could not be had

    def hand_over(self, request: RunRequest, run: Run) -> None:
        """Return once the job is in Slurm's queue, or its ranks on the hosts have it. If not, raise why not."""
        supervisor, keyboard = self._supervisor, self._keyboard
        try:
            with keyboard.raising():
                self._submit(request)
        except BaseException as error:
            if is_stop := isinstance(error, KeyboardInterrupt):
                supervisor.end("stopped", "Stopped before the run was detached.")
            else:
                supervisor.end("failed", f"{type(error).__name__}: {error}")
            self._folder.write_ending({**self._facts, "status": self._status.state, "outcome": self._status.outcome})
            with self._cleanup:
                supervisor.observers.close()
            raise (Interrupted(run._job.outcome, run) if is_stop else error) from None
        finally:
            del self._job
        awaits_ranks = self._handover.starts_at_once
        while self._is_live and (keyboard.count or (awaits_ranks and self._status.phase == "starting")):
            self._interrupts.insist(keyboard.count)
            self._look()
            time.sleep(_EVERY / 4)
        had_no_ranks = self._facts["status"] == "failed" and self._status.phase == "starting"
        has_started = not keyboard.count and not had_no_ranks
        if has_started:
            supervisor.observers.note(self._handover.note)
        self.start(self._follow)
        if not has_started:
            self.wait(None)
            raise Interrupted(run._job.outcome, run)

    def _submit(self, request: RunRequest) -> None:
        supervisor, description, held = self._supervisor, self._supervisor.job.description, self._status.folder
        assert held is not None
        supervisor.recorder.add_facts(detached=True)
        handed = supervisor.recorder.hand_over()
        self._notes_said = len(handed.facts.get("notes", ()))
        self._facts = {**handed.facts, "title": description.title, "status": "running", "seed": self._status.seed}
        self._facts.update(ranks=description.size, where=description.where, started=time.time())
        with contextlib.closing(held):
            held.write_info(self._facts)
            self._tail.skip()
            work = elsewhere.Launch(description, self._status.seed, handed, detaching.for_another_process(request))
            continues = self._job.spec.folder.resume is True
            self._handover.submit(work, request.plan, self._job.sent.segment.fd, continues=continues)

    def _follow(self) -> Outcome:
        while self._is_live:
            self._look()
            time.sleep(_EVERY * self._is_live)
        outcome = self._outcome_or_none()
        try:
            self._handover.finish()
        except (OSError, StartError) as error:
            self._supervisor.observers.note(f"{self._folder.path} does not have the run's result yet: {error}")
        reading.end(self._status, self._facts)
        if outcome is not None:
            return outcome
        self._stored = open_run(self._folder) if self._folder.info_file.exists() else None
        if self._facts.get("result", {}).get("states") is True and self._status.state != "failed":
            self._supervisor.observers.note(
                "The run could not keep its changes for this kernel, so the notebook's objects are as they were. "
                "run.load_into(model=model) loads what it has stored."
            )
        failure: Any = stored_errors.error_of(self._folder, self._facts) if self._status.state == "failed" else None
        return Outcome(why_no_weights="it did not get far enough", error=failure)

    def _outcome_or_none(self) -> Outcome | None:
        while True:
            try:
                return self._handover.take_outcome(self._cleanup)
            except (StartError, ConnectionError) as error:
                self._progress.read(f"The run has ended, and its result cannot be fetched yet: {error}")
                self._supervisor.observers.refresh()
                time.sleep(_RETRY)

    def _look(self) -> None:
        folder, observers = self._folder, self._supervisor.observers
        try:
            if self._interrupts.count > self._stops_sent:
                folder.ask_to_stop(self._facts["id"], count := self._interrupts.count)
                whereabouts.cancel_if_pending(folder.path, self._facts)
                self._stops_sent = count
        except OSError as error:
            self._stops_sent = self._interrupts.count
            observers.note(f"The run could not be asked to stop: {error}")
        try:
            facts, is_live = reading.facts_of(folder)
        except (OSError, ValueError) as error:
            facts, is_live = reading.unreadable(self._facts, error), False
        if facts.get("id") != self._facts["id"]:
            facts, is_live = reading.unreadable(self._facts, OSError("another run has taken its folder.")), False
        else:
            self._tail.read()
            self._progress.read(facts.get("waits_for", ""))
        self._facts, self._is_live = facts, is_live
        self._handover.keep_waiting()
        self._pass_on_news()

    def _pass_on_news(self) -> None:
        observers = self._supervisor.observers
        for rank in self._supervisor.job.description.shown:
            texts = self._status.output.get(rank, [])
            if text := "".join(texts[self._texts_shown.get(rank, 0) :]):
                observers.tell(operator.methodcaller("write", rank, "stdout", text))
            self._texts_shown[rank] = len(texts)
        notes = self._facts.get("notes", [])
        for note in notes[self._notes_said :]:
            observers.note(note)
        self._notes_said = max(self._notes_said, len(notes))
        observers.refresh()

    def wait(self, timeout: float | None) -> None:
        mirror.reconnect(self._folder.path)
        super().wait(timeout)

    def stop(self) -> None:
        mirror.reconnect(self._folder.path)
        super().stop()

    def peek(self) -> Result | None:
        if self._status.state == "running":
            raise RuntimeError("This run is on another machine, so it cannot be peeked at. Load run.checkpoints.last.")
        return None

    def fetch_checkpoints(self) -> None:
        mirror.fetch(self._folder.path, self._facts, "checkpoints")

    def states(self, job: Job) -> Result:
        if self._stored is None:
            return super().states(job)
        return self._stored._job.control.states(self._stored._job)

    def value(self, job: Job, rank: int) -> Any:
        if self._stored is None:
            return super().value(job, rank)
        return self._stored._job.control.value(self._stored._job, rank)
