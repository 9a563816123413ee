"""A sweep as its folder has it. The kernel that started it reads it in the same way as any other."""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbddp._cluster import whereabouts
from nbddp._cluster.ssh import mirror
from nbddp._compat import interruptible
from nbddp._kernel.folders import reading
from nbddp._kernel.folders.folder_run import FolderRun, open_run
from nbddp._protocol.channel import Channel
from nbddp._run.errors import WorkerError
from nbddp._run.goal import Goal, TrialInfo
from nbddp._run.run import Run
from nbddp._run.status import State
from nbddp._storage import files
from nbddp._storage.folder import RunFolder, SweepFolder
from nbddp._supervisor.watching import registry, updates

_EVERY = 0.1  # seconds between two looks at a sweep of another process
_ANSWER_WAIT = 2.0  # seconds


class FolderSweep:
    def __init__(self, folder: SweepFolder, params: Sequence[dict[str, Any]] = ()) -> None:
        """`params` are the trials' own values, where the folder has only their text."""
        self.facts, self._is_live = reading.facts_of(folder)
        self.view: Any = None  # the notebook's, while that is live
        self.task: interruptible.Task | None = None  # if it is supervised in this process
        self._folder, self._params = SweepFolder(folder.path), params
        self._runs: dict[int, Run] = {}
        self._lock = threading.RLock()
        self._channel: Channel | None = None

    @classmethod
    def open(cls, path: Path) -> FolderSweep:
        """Open a sweep that any process may have started."""
        sweep = cls(SweepFolder(path))
        with contextlib.suppress(OSError):  # its files are then followed
            if sweep._is_live and (connection := registry.connect(sweep.facts.get("id"))) is not None:
                sweep.follow(Channel(connection))
        return sweep

    def follow(self, channel: Channel) -> None:
        """Hear from the sweep itself. That also works when its folder is moved, deleted or full."""
        self._channel = channel
        weakref.finalize(self, channel.close)

    @property
    def path(self) -> Path:
        with self._lock:
            self._hear()
            if self._channel is not None and not self._folder.info_file.exists():  # it may just have been moved
                self._channel.send((updates.NEXT,))
                self._channel.wait(_ANSWER_WAIT)
                self._hear()
            return self._folder.path

    def _hear(self) -> None:
        """Take what the sweep has said: where its folder is, and how it has ended."""
        if self._channel is None:
            return
        for (path, changes), _ in self._channel.drain():
            if changes["moves"] != self.facts.get("moves", 0):
                for run in self._runs.values():
                    if (old := run._job.status.folder) is not None:
                        reading.relocate(run._job.status, Path(path, old.path.name))
                self._runs = {}  # they may have missed their files meanwhile, or be run again
            self._folder, self.facts = SweepFolder(path), {**self.facts, **changes}
        if self._channel.ended:
            self._channel.close()
            self._channel, self._is_live = None, self.facts["status"] == "running"

    def ending(self) -> tuple[State, str]:
        with self._lock:
            is_in_thread = self.task is not None and not self.task.over.is_set()
            self._hear()
            if is_in_thread:
                return "running", ""
            if self._is_live and self._channel is None:
                self._read_facts()
            return ("running", "") if self._is_live else reading.ending(self.facts)

    def _read_facts(self) -> None:
        if self.task is not None and self.task.error is not None:  # so badly that it could not say so itself
            outcome = f"nbddp itself failed: {type(self.task.error).__name__}: {self.task.error}"
            self.facts, self._is_live = {**self.facts, "status": "failed", "outcome": outcome}, False
            return
        try:
            facts, is_live = reading.facts_of(self._folder)
        except (OSError, ValueError) as error:
            facts, is_live = reading.unreadable(self.facts, error), False
        if facts.get("id") != self.facts["id"]:
            outcome = "It has ended, and another sweep has taken its folder."
            facts, is_live = {**self.facts, "status": "failed", "outcome": outcome}, False
        if facts.get("requeues") != self.facts.get("requeues"):  # its unfinished trials are new runs
            self._runs = {}
        self.facts, self._is_live = facts, is_live

    def interrupt(self, count: int) -> None:
        """Ask the sweep to stop, as by so many interrupts. It returns at once."""
        with self._lock:
            if self.ending()[0] != "running":
                return
            if self._channel is not None:
                self._channel.send((updates.STOP, count))
            elif self._is_live:
                self._keep_in_touch()
                self._folder.ask_to_stop(self.facts["id"], count)
                whereabouts.cancel_if_pending(self._folder.path, self.facts)

    def _keep_in_touch(self) -> None:
        """Raises for a copy of a live sweep on a host, if nothing keeps that copy up."""
        if self._is_live and mirror.of(self._folder.path, self.facts) is not None:
            mirror.reconnect(self._folder.path)

    def by_index(self) -> dict[int, Run]:
        """The trials that have begun."""
        with self._lock:
            folder = self.path
            for index, trial in enumerate(self.facts["trials"]):
                if index not in self._runs:
                    with contextlib.suppress(OSError, ValueError):
                        self._open(index, trial, folder)
            return dict(sorted(self._runs.items()))

    def _open(self, index: int, trial: dict[str, Any], folder: Path) -> None:
        path = folder / Path(trial["folder"]).name
        theirs = files.read_json(path / "run.json").get("sweep")
        if theirs is not None and (trial["kept"] or theirs == self.facts["id"]):
            run = open_run(RunFolder(path), self._params[index] if self._params else None)
            if "directions" in self.facts:  # a study gives the number and the values
                run._job.trial = TrialInfo(index if run.number is None else run.number, Goal.of(self.facts))
            else:
                run._job.trial = TrialInfo(index, Goal.of(self.facts), trial["params"])
            self._runs[index] = run

    def runs(self) -> list[Run]:
        return list(self.by_index().values())

    def is_over_within(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while self.ending()[0] == "running":
            if (left := deadline - time.monotonic()) <= 0:
                return False
            pause = min(_EVERY, left)
            if self.task is None:
                time.sleep(pause)
            else:
                interruptible.wait(self.task.over, pause)
        for run in self.runs():  # their watchers may not have heard yet
            control_of(run).await_end()
        return True

    def wait(self, timeout: float | None) -> None:
        self._keep_in_touch()
        try:
            is_over = self.is_over_within(timeout)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The sweep goes on. runs.wait() waits again, and runs.stop() stops it.") from None
        if not is_over:
            raise TimeoutError(f"The sweep is still going after {timeout} s. Wait again, or call runs.stop().")
        if self.view is not None:
            self.view.close()
        mirror.fetch(self._folder.path, self.facts)
        state, outcome = self.ending()
        if self.task is not None and (crash := self.task.error) is not None:
            if outcome and outcome not in getattr(crash, "__notes__", ()):
                crash.add_note(outcome)
            raise crash
        if state == "failed":
            blamed = self.by_index().get(self.facts.get("blamed", -1))
            error = WorkerError(outcome) if blamed is None else control_of(blamed).error()
            if blamed is not None:
                error.add_note(outcome)
            raise error

    def stop(self) -> None:
        self.interrupt(1)
        try:
            self.is_over_within(None)
        except KeyboardInterrupt:
            self.interrupt(2)
            raise KeyboardInterrupt("The running trials are killed.") from None


def control_of(run: Run) -> FolderRun:
    assert isinstance(run._job.control, FolderRun)
    return run._job.control
