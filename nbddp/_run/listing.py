"""What `list_runs` found: runs and whole sweeps, those that were live first, and then the newest."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

from nbddp._run.run import Run
from nbddp._run.status import State


class Sweep(Protocol):
    """How `Runs` reads a sweep, and acts on it."""

    facts: dict[str, Any]  # of sweep.json

    @property
    def path(self) -> Path: ...

    def runs(self) -> list[Run]: ...

    def ending(self) -> tuple[State, str]: ...

    def interrupt(self, count: int) -> None: ...

    def is_over_within(self, timeout: float | None) -> bool: ...

    def wait(self, timeout: float | None) -> None: ...

    def stop(self) -> None: ...


class ListedSweep:
    """One row of a listing. If the sweep is live, the trials that begin later are in it too."""

    def __init__(self, sweep: Sweep) -> None:
        self.sweep, self.was_live = sweep, sweep.ending()[0] == "running"
        self.others: list[Run] = []  # in its folder: of an earlier grid, or waiting to be run again
        self._trials = sweep.runs()

    def trials(self) -> list[Run]:
        return self.sweep.runs() if self.was_live else self._trials

    def runs(self) -> list[Run]:
        """Newest first."""
        trials = self.trials()
        folders = {_folder_name(trial) for trial in trials}  # a resume may since have run some of the others again
        others = (run for run in self.others if _folder_name(run) not in folders)
        return sorted([*trials, *others], key=lambda run: -run._job.status.started)

    @property
    def age(self) -> float:
        return float(time.time() - self.sweep.facts.get("started", 0.0))


Entry = Run | ListedSweep


def in_order(entries: Iterable[Entry]) -> list[Entry]:
    """It is settled once, so that an index that the table showed stays good when a run ends."""
    return sorted(entries, key=lambda each: (not is_live(each), age_of(each)))


def is_live(entry: Entry) -> bool:
    return entry.was_live if isinstance(entry, ListedSweep) else entry._job.status.state == "running"


def age_of(entry: Entry) -> float:
    return entry.age if isinstance(entry, ListedSweep) else entry._job.status.clock() - entry._job.status.started


def runs_in(entries: Sequence[Entry]) -> list[Run]:
    return [run for each in entries for run in (each.runs() if isinstance(each, ListedSweep) else [each])]


def _folder_name(run: Run) -> str | None:
    folder = run._job.status.folder
    return None if folder is None else folder.path.name
