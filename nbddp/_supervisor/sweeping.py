"""A sweep: many launches of one payload, each on the next place that falls free.

    Sweep.supervise ──> a thread per running trial ──> Runner ──> the trial's folder

All that a trial leaves is in its folder, so a sweep is read in the same way wherever it is supervised.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import queue
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbddp._cluster import fork_server
from nbddp._compat import interruptible
from nbddp._compat.debug_log import log
from nbddp._protocol.channel import Channel
from nbddp._run import goal
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.status import State, Status
from nbddp._storage.folder import SweepFolder
from nbddp._storage.provenance import SweepProvenance
from nbddp._supervisor.decisions.giving_up import EarlyStop
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.recording.progress_file import ProgressWriter
from nbddp._supervisor.recording.sweep_recorder import SweepRecorder
from nbddp._supervisor.runner import Outcome, Runner, RunRequest, Verdict
from nbddp._supervisor.supervisor import TICK, Supervisor
from nbddp._supervisor.watching.sweep_service import SweepService


class Trial:
    """What a trial's ranks may ask. This one has its values in the payload; a study's has more to say."""

    def __init__(self, index: int, params: dict[str, Any]) -> None:
        self.index, self.params = index, params  # as JSON has them
        self.number = index  # that it is shown by
        self.value: Any = None  # what rank 0 returned, if that is a number, or the numbers in its list or dict
        self.reported: float | None = None  # the last that a study was told while the trial ran
        self.is_pruned = False

    def answer(self, rank: int, question: tuple[Any, ...]) -> Any:
        match question:
            case ("value", value):
                self.value = value
            case ("pruned",):
                self.is_pruned = True
        return self.index

    def complaint(self) -> Exception | None:
        """About what it returned."""

    def end(self, state: State) -> None:
        """Before the next trial begins in its place."""

    def postpone(self) -> None:
        """In place of `end`, if the disk and not the trial was at fault. A resume runs it again."""


class Source:
    def begin(self, index: int, params: dict[str, Any]) -> Trial | None:
        """None if there is nothing left to try."""
        return Trial(index, params)

    def close(self) -> None:
        """Once all trials have ended."""


@dataclass
class Sweep:
    """A sweep that the kernel has prepared. Without a study it can be sent to another process."""

    folder: str
    facts: dict[str, Any]  # of sweep.json
    request: RunRequest  # of each trial, but for its place
    places: list[Options]
    probes: list[int] | None  # see `EarlyStop`
    source: Source = field(default_factory=Source)
    observers: Sequence[Observer] = ()  # of every trial
    shows_progress: bool = False  # in the trials' folders, for watchers on other machines
    provenance: SweepProvenance = field(default_factory=SweepProvenance)

    def run(self, kernel: Channel, fds: Sequence[int], interrupts: Interrupts) -> None:
        """Supervise it in a detached process."""

        def release() -> None:
            self.request.plan.options.cluster.close()
            fork_server.end()

        self.supervise(kernel, SweepFolder(self.folder).take_lock(fds[1]), fds[0], interrupts, release)

    def supervise(
        self, kernel: Channel, folder: SweepFolder, payload: int, interrupts: Interrupts, release: Callable[[], object]
    ) -> None:
        """Run the trials, and then `release`, before the watchers hear of the end. Raises what ended it early."""
        began = time.monotonic()
        recorder = SweepRecorder(folder, self.facts, self.request.plan.surroundings.cwd)
        with contextlib.closing(SweepService(self.facts, interrupts, kernel)) as service:
            scheduler = _Scheduler(self, recorder, service, payload, interrupts)
            try:
                with contextlib.closing(self.source):
                    scheduler.run()
            except BaseException as error:
                scheduler.fault = error
            finally:
                self.request.plan.options.claim.release()
                recorder.close({**scheduler.ending(), "seconds": time.monotonic() - began})
                release()
                service.refresh(recorder.news())
        if scheduler.fault is not None:
            raise scheduler.fault


class _Scheduler:
    def __init__(
        self, sweep: Sweep, recorder: SweepRecorder, service: SweepService, payload: int, interrupts: Interrupts
    ) -> None:
        self.fault: BaseException | None = None  # nbddp's own, the disk's or the study's
        self._sweep, self._recorder, self._service = sweep, recorder, service
        self._payload, self._interrupts = payload, interrupts
        trials = sweep.facts["trials"]
        self._waiting = [index for index, each in enumerate(trials) if not each["kept"]][::-1]
        self._early_stop = EarlyStop(len(trials), sweep.probes, has_results=len(self._waiting) < len(trials))
        self._running: dict[interruptible.Task, Interrupts] = {}
        self._eviction = ""
        self._free = list(sweep.places)[::-1]
        self._events: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()  # for this thread, from the trials'

    def run(self) -> None:
        while self._step():
            with contextlib.suppress(queue.Empty):
                self._events.get(timeout=TICK)()

    def _step(self) -> bool:
        """Pass on any stop, and start the trials that can start. Says whether there is anything to wait for."""
        try:
            self._service.refresh(self._recorder.news())
            self._interrupts.insist(self._recorder.stops_asked())
            for own in self._running.values():
                own.insist(self._interrupts.count)
            if not self._waiting and not self._running and self._may_start():
                self._waiting = self._lost_trials()
            while self._waiting and self._free and self._may_start():
                self._start(self._early_stop.take_next(self._waiting))
        except Exception as error:
            self._note_fault(error)
        return bool(self._running)

    def _may_start(self) -> bool:
        return not (self._interrupts.count or self.fault or self._eviction or self._early_stop.is_hopeless)

    def _lost_trials(self) -> list[int]:
        """The trials whose results were deleted with the sweep's folder. A study has been told its own."""
        self._recorder.folder()
        if not self._recorder.was_deleted or self._sweep.probes is None:
            return []
        self._recorder.was_deleted = False
        everyone = reversed(range(len(self._sweep.facts["trials"])))
        return [index for index in everyone if not self._recorder.trial_folder(index).info_file.exists()]

    def _note_fault(self, error: BaseException) -> None:
        log.debug("the sweep cannot go on", exc_info=error)
        self.fault = self.fault or error

    def ending(self) -> dict[str, Any]:
        """The facts that say how the sweep has ended."""
        if self.fault is not None:
            why = f"{type(self.fault).__name__}: {self.fault}".rstrip(".")
            outcome = f"The sweep could not go on: {why}. resume=True runs the trials that are not done."
            return {"status": "failed", "outcome": outcome}
        if self._eviction:
            return {"status": "stopped", "outcome": f"{self._eviction} resume=True runs the trials that are not done."}
        if self._early_stop.is_hopeless or (self._early_stop.have_all_failed and not self._waiting):
            return {"status": "failed", "outcome": self._early_stop.explanation(), "blamed": 0}
        return {"status": "stopped" if self._interrupts.count else "finished"}

    def _start(self, index: int) -> None:
        if (trial := self._sweep.source.begin(index, self._sweep.facts["trials"][index]["params"])) is None:
            return self._waiting.clear()
        task, place, own = interruptible.Task("nbddp-trial"), self._free.pop(), Interrupts(in_background=True)
        task.start(lambda: self._lead(task, trial, place, own))
        self._running[task] = own

    def _lead(self, task: interruptible.Task, trial: Trial, place: Options, interrupts: Interrupts) -> None:
        """Run one trial, in its own thread."""
        sweep, post, is_released = self._sweep, self._events.put, False
        description = Description(sweep.facts["title"], place.where, place.size, place.gpus, (), in_background=True)
        status = Status(place.size, sweep.request.call.seed)

        def on_end(outcome: Outcome) -> None:
            nonlocal is_released
            if isinstance(outcome.error, OSError):
                trial.postpone()
            else:
                trial.end(status.state)
            if outcome.eviction:  # with no restart left, so no later trial may queue for new nodes either
                self._eviction = outcome.eviction
            cause = _cause(outcome) if status.state == "failed" else None
            post(lambda: self._early_stop.record(trial.index, cause, trial.params))
            # Ranks that have returned take no more of the cores, but they hold their GPU's memory to the end.
            if is_released := bool(place.gpus is None and place.cluster._is_this_machine and outcome.returned):
                post(lambda: self._free.append(place))

        try:
            supervisor = Supervisor(Job(description, status), interrupts, *sweep.observers)
            if sweep.shows_progress:
                supervisor.observers.add(ProgressWriter(status))
            supervisor.job.provenance = sweep.provenance.of_trial(trial.index)
            self._open_folder(supervisor, trial)
            request = sweep.request._replace(plan=sweep.request.plan._replace(options=place))
            with contextlib.closing(_TrialRunner(supervisor, request, self._payload, trial)) as runner:
                if (crash := runner.run(on_end).crash) is not None:
                    raise crash
        except BaseException as error:
            post(functools.partial(self._note_fault, error))
        finally:
            if not is_released:
                post(lambda: self._free.append(place))
            post(lambda: self._running.pop(task))

    def _open_folder(self, supervisor: Supervisor, trial: Trial) -> None:
        facts, is_repeatable = self._sweep.facts, self._sweep.probes is not None  # a study's has new values each time
        supervisor.recorder.home = functools.partial(self._recorder.trial_folder, trial.index)
        try:
            folder = self._recorder.trial_folder(trial.index)
            goes_on = is_repeatable and folder.checkpoints.last.exists()
            asked = FolderOptions(str(folder.path), goes_on, not goes_on, keeps_result=is_repeatable, is_needed=True)
            supervisor.open_folder(asked)
        except Exception:
            trial.postpone()
            raise
        supervisor.recorder.add_facts(sweep=facts["id"], params=trial.params, detached=facts["detached"])
        supervisor.recorder.add_facts(number=trial.number, **{name: facts.get(name) for name in goal.FACTS})


class _TrialRunner(Runner):
    def __init__(self, supervisor: Supervisor, request: RunRequest, payload: int, trial: Trial) -> None:
        super().__init__(supervisor, request, payload)
        self._trial, supervisor.answerer = trial, self._answer

    def _answer(self, rank: int, question: tuple[Any, ...]) -> Any:
        if question == ("metric",):
            return self.supervisor.recorder.facts["metric"]
        answer = self._trial.answer(rank, question)
        if self._trial.reported is not None:  # it stands for the score of a trial that has not finished
            self.supervisor.recorder.add_facts(reported=self._trial.reported)
        return answer

    def _review(self, verdict: Verdict) -> Verdict:
        trial, recorder = self._trial, self.supervisor.recorder
        if trial.is_pruned:  # also where one rank raised that, and left the others waiting
            self.outcome.failure = None
            recorder.add_facts(pruned=True)
            return "stopped", "Pruned."
        if verdict[0] == "finished":
            if (error := trial.complaint()) is not None:
                self.outcome.error = error
                return "failed", str(error)
            recorder.add_facts(value=trial.value)
        return verdict


def _cause(outcome: Outcome) -> object:
    """What two failures have in common if they are alike."""
    if outcome.failure is None:
        return type(outcome.error)
    if outcome.failure.raised is None:
        return outcome.failure.summary.split(maxsplit=2)[-1]  # without the rank
    error = outcome.failure.raised.message.error
    return error.type_name, [dataclasses.astuple(frame) for frame in error.frames[-1:]]
