"""A sweep as its folder has it. The kernel that started it reads it in the same way as any other."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nbddp._compat import interruptible
from nbddp._kernel.folders import reading
from nbddp._kernel.folders.folder_run import FolderRun, open_run
from nbddp._run.errors import WorkerError
from nbddp._run.run import Run
from nbddp._run.status import State
from nbddp._storage import files
from nbddp._storage.folder import RunFolder, SweepFolder

_EVERY = 0.1  # seconds between two looks at a sweep of another process


class FolderSweep:
    def __init__(self, folder: SweepFolder, params: Sequence[dict[str, Any]] = ()) -> None:
        """`params` are the trials' own values, where the folder has only their text."""
        self.facts, self._is_live = reading.facts_of(folder)
        self.view: Any = None  # the notebook's, while that is live
        self.task: interruptible.Task | None = None  # if it is supervised in this process
        self.interrupt: Callable[[int], None] = lambda count: folder.ask_to_stop(self.facts["id"], count)
        self._folder, self._params = folder, params
        self._runs: dict[int, Run] = {}
        self._lock = threading.RLock()

    @property
    def path(self) -> Path:
        return self._folder.path

    def ending(self) -> tuple[State, str]:
        with self._lock:
            if self._is_live and (self.task is None or self.task.over.is_set()):
                try:
                    facts, is_live = reading.facts_of(self._folder)
                except (OSError, ValueError) as error:
                    facts, is_live = reading.unreadable(self.facts, error), False
                is_same = facts["id"] == self.facts["id"]
                self.facts, self._is_live = facts if is_same else self.facts, is_live and is_same
            return ("running", "") if self._is_live else reading.ending(self.facts)

    def by_index(self) -> dict[int, Run]:
        """The trials that have begun."""
        with self._lock:
            for index, trial in enumerate(self.facts["trials"]):
                if index not in self._runs:
                    with contextlib.suppress(OSError, ValueError):
                        self._open(index, trial)
            return dict(sorted(self._runs.items()))

    def _open(self, index: int, trial: dict[str, Any]) -> None:
        path = self.path / Path(trial["folder"]).name
        theirs = files.read_json(path / "run.json").get("sweep")
        if theirs is not None and (trial["kept"] or theirs == self.facts["id"]):
            self._runs[index] = open_run(RunFolder(path), self._params[index] if self._params else None)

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
        try:
            is_over = self.is_over_within(timeout)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("The sweep goes on. runs.wait() waits again, and runs.stop() stops it.") from None
        if not is_over:
            raise TimeoutError(f"The sweep is still going after {timeout} s. Wait again, or call runs.stop().")
        if self.view is not None:
            self.view.close()
        if self.task is not None and self.task.error is not None:
            raise self.task.error
        state, outcome = self.ending()
        if state == "failed":
            blamed = self.by_index().get(self.facts.get("blamed", -1))
            error = WorkerError(outcome) if blamed is None else control_of(blamed).error()
            if blamed is not None:
                error.add_note(outcome)
            raise error

    def stop(self) -> None:
        if self.ending()[0] == "running":
            self.interrupt(1)
        try:
            self.is_over_within(None)
        except KeyboardInterrupt:
            self.interrupt(2)
            raise KeyboardInterrupt("The running trials are killed.") from None


def control_of(run: Run) -> FolderRun:
    assert isinstance(run._job.control, FolderRun)
    return run._job.control
