"""A sweep: many launches of one payload, each on the next place that falls free.

    Sweep.supervise ──> a thread per running trial ──> Runner ──> the trial's folder

All that a trial leaves is in its folder, so a sweep is read in the same way wherever it is supervised.
"""

from __future__ import annotations

import contextlib
import dataclasses
import queue
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbddp._cluster import fork_server
from nbddp._compat.debug_log import log
from nbddp._protocol.channel import Channel
from nbddp._run.description import Description
from nbddp._run.job import Job
from nbddp._run.status import State, Status
from nbddp._storage.folder import RunFolder, SweepFolder
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.observers import Observer
from nbddp._supervisor.plan import FolderOptions, Options
from nbddp._supervisor.runner import Outcome, Runner, RunRequest, Verdict
from nbddp._supervisor.supervisor import TICK, Supervisor

FIRST_FEW = 3  # trials that end the sweep by all failing alike


class Trial:
    """What a trial's ranks may ask. This one has its values in the payload; a study's has more to say."""

    def __init__(self, index: int, params: dict[str, Any]) -> None:
        self.index, self.params = index, params  # as JSON has them
        self.value: Any = None  # what rank 0 returned, if that is a number, or several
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


class Source:
    def begin(self, index: int, params: dict[str, Any]) -> Trial | None:
        """None if there is nothing left to try."""
        return Trial(index, params)


@dataclass
class Sweep:
    folder: str
    facts: dict[str, Any]  # of sweep.json
    request: RunRequest  # of each trial, but for its place
    places: list[Options]
    source: Source = field(default_factory=Source)
    observers: Sequence[Observer] = ()  # of every trial

    def run(self, kernel: Channel, fds: Sequence[int], interrupts: Interrupts) -> None:
        """In a detached process."""
        kernel.send("started")
        kernel.close()
        with contextlib.closing(SweepFolder(self.folder).take_lock(fds[1])) as folder:
            _Scheduler(self, folder, fds[0], interrupts).supervise()
            self.request.plan.options.cluster.close()
            fork_server.end()

    def supervise(self, folder: SweepFolder, payload: int, interrupts: Interrupts) -> None:
        with contextlib.closing(folder):
            _Scheduler(self, folder, payload, interrupts).supervise()


class _Scheduler:
    def __init__(self, sweep: Sweep, folder: SweepFolder, payload: int, interrupts: Interrupts) -> None:
        self._sweep, self._folder, self._payload, self._interrupts = sweep, folder, payload, interrupts
        self._waiting = [index for index, each in enumerate(sweep.facts["trials"]) if not each["kept"]][::-1]
        self._first_few = self._waiting[-FIRST_FEW:] if len(self._waiting) == len(sweep.facts["trials"]) else []
        self._free: queue.SimpleQueue[Options] = queue.SimpleQueue()
        self._running: dict[threading.Thread, Interrupts] = {}
        self._causes: dict[int, object] = {}  # of the trials that failed
        self._fault: str | None = None  # nbddp's own, or the study's
        for place in sweep.places:
            self._free.put(place)

    def supervise(self) -> None:
        facts, began = self._sweep.facts, time.monotonic()
        try:
            while self._waiting and not self._must_stop():
                with contextlib.suppress(queue.Empty):
                    self._start(self._free.get(timeout=TICK))
                self._running = {thread: own for thread, own in self._running.items() if thread.is_alive()}
        except Exception as error:
            self._note_fault(error)
        for thread in self._running:
            while thread.is_alive():
                self._must_stop()
                thread.join(TICK)
        self._sweep.request.plan.options.claim.release()
        with contextlib.suppress(OSError):  # it then reads as failed
            self._folder.write_info({**facts, **self._verdict(), "seconds": time.monotonic() - began})

    def _note_fault(self, error: Exception) -> None:
        log.debug("the sweep cannot go on", exc_info=error)
        self._fault = self._fault or f"The sweep could not go on: {type(error).__name__}: {error}"

    def _have_failed_alike(self) -> bool:
        causes = [self._causes.get(index) for index in self._first_few]
        return bool(causes) and causes[0] is not None and all(each == causes[0] for each in causes)

    def _must_stop(self) -> bool:
        """It also tells the running trials."""
        if self._folder.is_gone() and (moved := self._folder.moved()) is not None:
            self._folder = moved
        self._interrupts.insist(self._folder.stops_asked(self._sweep.facts["id"]))
        count = max(self._interrupts.count, int(self._have_failed_alike()))
        for own in self._running.values():
            own.insist(count)
        return bool(count or self._fault)

    def _verdict(self) -> dict[str, Any]:
        if self._fault is not None:
            return {"status": "failed", "outcome": self._fault}
        if self._have_failed_alike():
            count = len(self._first_few)
            who = "The only trial failed" if count == 1 else f"The first {count} trials all failed in this way"
            return {"status": "failed", "outcome": f"{who}, so the sweep has ended.", "blamed": min(self._first_few)}
        return {"status": "stopped" if self._interrupts.count else "finished"}

    def _start(self, place: Options) -> None:
        if self._must_stop():
            return
        index = self._waiting.pop()
        if (trial := self._sweep.source.begin(index, self._sweep.facts["trials"][index]["params"])) is None:
            return self._waiting.clear()
        own = Interrupts(in_background=True)
        thread = threading.Thread(target=self._lead, args=(trial, place, own), name="nbddp-trial", daemon=True)
        self._running[thread] = own
        thread.start()

    def _lead(self, trial: Trial, place: Options, interrupts: Interrupts) -> None:
        sweep, is_released = self._sweep, False
        description = Description(sweep.facts["title"], place.where, place.size, place.gpus, (), in_background=True)
        request = sweep.request._replace(plan=sweep.request.plan._replace(options=place))

        def on_end(outcome: Outcome) -> None:
            nonlocal is_released
            trial.end(supervisor.status.state)
            if supervisor.status.state == "failed":
                self._causes[trial.index] = _cause(outcome)
            # Ranks that have returned take no more of the cores, but they hold their GPU's memory to the end.
            if is_released := bool(place.gpus is None and place.cluster._is_this_machine and outcome.returned):
                self._free.put(place)

        try:
            supervisor = Supervisor(
                Job(description, Status(place.size, request.call.seed)), interrupts, *sweep.observers
            )
            try:
                self._open_folder(supervisor, trial)
            except Exception:
                trial.end("failed")
                raise
            with contextlib.closing(_TrialRunner(supervisor, request, self._payload, trial)) as runner:
                if (crash := runner.run(on_end).crash) is not None:
                    raise crash
        except Exception as error:
            self._note_fault(error)
        finally:
            if not is_released:
                self._free.put(place)

    def _open_folder(self, supervisor: Supervisor, trial: Trial) -> None:
        facts = self._sweep.facts
        folder = RunFolder(self._folder.path / facts["trials"][trial.index]["folder"])
        goes_on = type(trial) is Trial and folder.checkpoints.last.exists()
        supervisor.open_folder(FolderOptions(str(folder.path), resume=goes_on, overwrite=not goes_on, is_needed=True))
        supervisor.recorder.add_facts(sweep=facts["id"], params=trial.params, detached=facts["detached"])


class _TrialRunner(Runner):
    def __init__(self, supervisor: Supervisor, request: RunRequest, payload: int, trial: Trial) -> None:
        super().__init__(supervisor, request, payload)
        self._trial, supervisor.answerer = trial, trial.answer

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
