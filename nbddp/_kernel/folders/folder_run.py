"""A run that was opened from its folder. While it is live, a thread follows it: by its socket, or else by its files."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import platform
import sys
import threading
import time
import weakref
from typing import Any

from nbddp._cluster import whereabouts
from nbddp._cluster.ssh import mirror
from nbddp._compat import interruptible
from nbddp._kernel.folders import reading, running, stored_errors
from nbddp._kernel.folders.output_cursor import OutputCursor
from nbddp._protocol.channel import Channel
from nbddp._run.goal import Goal, TrialInfo
from nbddp._run.job import Control, Job, waiting_for_a_run
from nbddp._run.result import Lost, Result
from nbddp._run.run import Run
from nbddp._run.status import Status
from nbddp._run.summary import Summary
from nbddp._storage import files, provenance
from nbddp._storage.folder import RunFolder
from nbddp._supervisor.observers import Observers
from nbddp._supervisor.recording.progress_file import ProgressReader
from nbddp._supervisor.watching import registry
from nbddp._supervisor.watching.follower import Follower

_FIRST_ANSWER = 2.0  # seconds, after which the files are read meanwhile
_FILES_EVERY = 0.25
_REPLACED = "another run has taken its folder"


def open_run(folder: RunFolder, params: dict[str, Any] | None = None) -> Run:
    """Its metrics and its output are read when they are needed."""
    facts, is_live = reading.facts_of(folder)
    job = Job(*reading.describe(folder, facts, is_live=is_live), params=params or facts.get("params", {}))
    if "sweep" in facts:
        job.trial = TrialInfo(facts.get("number"), Goal.of(facts))
    job.control = control = FolderRun(job, facts, has_params=bool(params))
    run = Run(job)
    weakref.finalize(run, control.let_go)
    return run


class FolderRun(Control):
    is_collected = True

    def __init__(self, job: Job, facts: reading.Facts, *, has_params: bool) -> None:
        self.facts = facts
        self.observers = Observers()
        self._job, self._has_params = job, has_params
        self._lock = threading.RLock()
        self._over = threading.Event()
        self._watcher = interruptible.Task("nbddp-watcher")
        self._crash: Exception | None = None  # of that thread
        self._follower: Follower | None = None
        self._output = OutputCursor()
        self._tail: reading.Tail | None = None
        self._progress: ProgressReader | None = None
        self._is_loaded = self._has_answered = self._is_foreign = self._is_dropped = False
        self._stops = self._notes_said = 0
        self._summary: Summary | None = None
        if job.status.state != "running":
            self._over.set()

    @property
    def _folder(self) -> RunFolder:
        assert self._job.status.folder is not None
        return self._job.status.folder

    @property
    def is_pruned(self) -> bool:
        return bool(self.facts.get("pruned"))

    def let_go(self) -> None:
        self._is_dropped = True

    def status(self, job: Job, *, whole: bool) -> Status:
        with self._lock:  # or `rest` could replace it in between
            self._look(whole=whole)
            return job.status

    def _look(self, *, whole: bool) -> None:
        with self._lock:
            if not self._is_loaded and (whole or not self._over.is_set()):
                self._load()

    @interruptible.uninterrupted()
    def _load(self) -> None:
        self._is_loaded = True
        if self._over.is_set():
            return reading.read_ended(self._job.status, self.facts) if self._is_still_there() else None
        self._connect()
        deadline = time.monotonic() + _FIRST_ANSWER
        while self._follower is not None and not self._has_answered and time.monotonic() < deadline:
            self._pull()
        if not self._has_answered:
            self._read_files()
        if not self._over.is_set():
            self._output.advance(self._job.status)
            self._watcher.start(self._follow)

    def rest(self) -> None:
        """Hundreds of trials must not fill the kernel."""
        with self._lock:
            if "sweep" in self.facts and self._over.is_set() and self._is_loaded and self._is_still_there():
                self._job.status, self._is_loaded = reading.describe(self._folder, self.facts, is_live=False)[1], False

    def _follow(self) -> None:
        try:
            while not self._over.is_set() and not (self._is_dropped and self._job.display is None):
                self._connect()
                self._pull() if self._follower is not None else time.sleep(_FILES_EVERY)
                if not self._has_answered:
                    self._read_files()
                if text := self._output.advance(self._job.status):
                    self.observers.tell(operator.methodcaller("write", 0, "stdout", text))
                self.observers.refresh()
        except Exception as error:
            self._crash = error
            name = running.name_of(self._job)
            error.add_note(f"It was raised in following the run. nbddp.load_run({name!r}) opens it anew.")
            reading.end(self._job.status, reading.unreadable(self.facts, error))
            self._over.set()
        finally:
            if self._follower is not None:
                self._follower.close()
            self.observers.close()

    def _connect(self) -> None:
        if self._follower is None and not self._is_foreign:
            with contextlib.suppress(OSError):
                if (connection := registry.connect(self.facts.get("id"))) is not None:
                    self._follower = Follower(self._job.status, Channel(connection))
                    self._follower.stop(self._stops)

    def _pull(self) -> None:
        follower, job = self._follower, self._job
        assert follower is not None
        for update in follower.pull(_FILES_EVERY, eagerly=not self._has_answered):
            self._has_answered = True
            job.description = dataclasses.replace(update.description, in_background=True)
            self._take(update.facts)
            if update.state != "running":
                follower.conclude(update)
                self._over.set()
        if not follower.is_open:
            self._follower, self._is_foreign = None, follower.is_foreign
            if self._has_answered and not self._over.is_set():  # it was killed, and only its files are left
                self._has_answered, self._tail, self._progress = False, None, None
                with contextlib.suppress(OSError):
                    if job.status.folder is not None:
                        job.status = reading.describe(self._folder, self.facts, is_live=True)[1]

    def _read_files(self) -> None:
        status = self._job.status
        try:
            facts, is_live = reading.facts_of(self._folder)
        except (OSError, ValueError) as error:
            if self._follower is not None:
                return
            facts, is_live = reading.unreadable(self.facts, error), False
        if self.facts["status"] == "running" and facts.get("id") != self.facts.get("id"):
            facts, is_live = {**self.facts, "status": "failed", "outcome": f"It has ended, and {_REPLACED}."}, False
        else:
            self._tail = self._tail or reading.Tail(status)
            self._tail.read()
        if facts.get("ranks", 0) > len(status.ranks):  # it had not started
            self._job.description = reading.begin(status, facts)
        if is_live and whereabouts.of(self._folder.path, facts) is not None:
            self._progress = self._progress or ProgressReader(status)
            self._progress.read(facts.get("waits_for", ""))
        self._take(facts)
        if not is_live:
            reading.end(status, facts)
            self._over.set()

    def _take(self, facts: reading.Facts) -> None:
        self.facts = facts
        if not self._has_params:
            self._job.params = facts.get("params", {})

    def new_notes(self) -> list[str]:
        """The warnings that no cell may have shown."""
        notes = self.facts.get("notes", []) if self.facts.get("detached") or "sweep" in self.facts else []
        new, self._notes_said = notes[self._notes_said :], len(notes)
        return list(map(str, new))

    def _is_still_there(self) -> bool:
        return files.read_json(self._folder.info_file).get("id") == self.facts.get("id")

    def summary(self, job: Job, *, cheaply: bool = False) -> Summary:
        if self._summary is not None:
            return self._summary
        is_over, counted = self._over.is_set(), None
        if is_over and "result" in self.facts and self.facts["result"].get("summary") is not False:
            stored = reading.summary(self._folder, self.facts)
            last, curves = stored.get("last", {}), stored.get("curves", {})
        elif is_over and cheaply and not self._is_loaded and reading.is_long(self._folder):
            return Summary({}, self.facts.get("steps", 0), None, {})
        else:
            self._look(whole=True)
            last, counted, _, curves = super().summary(job)
        steps = self.facts.get("steps") or (super().summary(job).steps if counted is None else counted)
        summary = Summary(last, steps, self.facts.get("value", self.facts.get("reported")), curves)
        if is_over:
            self._summary = summary
            self.rest()
        return summary

    def states(self, job: Job) -> Result:
        """Read anew each time, from a mapping of the file, so that the kernel keeps none."""
        self._look(whole=False)
        if not self._is_still_there() and self._over.is_set():
            return Result(weights=Lost(f"its folder is gone, or {_REPLACED}"))
        mirror.fetch(self._folder.path, self.facts)
        return reading.states(self._folder, self.facts)

    def provenance(self, job: Job) -> provenance.Provenance:
        if not self._is_still_there():
            return provenance.Provenance(why_none=f"its folder is gone, or {_REPLACED}")
        found = provenance.read(self._folder.path)
        return found if found.source or self._over.is_set() else provenance.Provenance(why_none="it has yet to start")

    def fetch_checkpoints(self) -> None:
        mirror.fetch(self._folder.path, self.facts, "checkpoints")

    def value(self, job: Job, rank: int) -> Any:
        self._look(whole=False)
        if rank in job.result.values or "result" not in self.facts:
            return job.result.values.get(rank)
        if not self._is_still_there():
            return Lost(f"its folder is gone, or {_REPLACED}", "loaded")
        mirror.fetch(self._folder.path, self.facts, "result/value")
        value = reading.value(self._folder, self.facts, rank)
        if not isinstance(value, Lost) and "sweep" not in self.facts:
            job.result.values[rank] = value
        return value

    def error(self) -> BaseException:
        return self._crash or stored_errors.error_of(self._folder, self.facts)

    def error_text(self) -> str:
        """With its traceback, in the notebook's words."""
        return str(files.read_json(self._folder.result.error).get("text") or self.error())

    def check_reach(self) -> None:
        self._look(whole=False)
        if not self._over.is_set() and not self._has_answered:
            host = self.facts.get("host", platform.node())
            why = (
                "it is another user's, is suspended, or has another nbddp"
                if host == platform.node()
                else f"it is on {host}"
            )
            raise RuntimeError(
                f"This run's ranks cannot be seen from here: {why}. Its metrics and output still keep up."
            )

    def peek(self) -> Result | None:
        self.check_reach()
        if (follower := self._follower) is not None and (result := follower.peek()) is not None:
            return result
        interruptible.wait(self._over)  # for what it stores
        return None

    def await_end(self) -> None:
        self._look(whole=False)
        interruptible.wait(self._over)

    def wait(self, timeout: float | None) -> None:
        self._look(whole=False)
        self._keep_in_touch()
        waiting_for_a_run(self._over, timeout)
        self._fetch_result()
        for note in self.new_notes():
            print(f"nbddp: {note}", file=sys.stderr)
        if self._job.status.state == "failed":
            raise self.error()

    def _fetch_result(self) -> None:
        mirror.fetch(self._folder.path, self.facts)

    def _keep_in_touch(self) -> None:
        """Raises for a copy of a live run on a host, if nothing keeps that copy up."""
        if not self._over.is_set() and mirror.of(self._folder.path, self.facts) is not None:
            mirror.reconnect(self._folder.path)

    def _ask_to_stop(self, count: int) -> None:
        self._look(whole=False)
        self._keep_in_touch()
        self._stops = max(self._stops, count)
        if (follower := self._follower) is not None:
            follower.stop(count)
        elif not self._over.is_set():
            self._leave_a_stop_request(count)

    def _leave_a_stop_request(self, count: int) -> None:
        self._folder.ask_to_stop(self.facts.get("id", ""), count)
        whereabouts.cancel_if_pending(self._folder.path, self.facts)

    def press_stop(self) -> None:
        kills = self._job.status.phase == "stopping"
        if kills and (follower := self._follower) is not None:
            return follower.press_stop()
        self._ask_to_stop(2 if kills else 1)

    def stop(self) -> None:
        self._ask_to_stop(1)
        try:
            interruptible.wait(self._over)
        except KeyboardInterrupt:
            self._ask_to_stop(2)
            raise KeyboardInterrupt("The ranks are killed.") from None
