"""How a job is going. Only these methods change it, and only the job's supervisor calls them."""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Iterable
from typing import Literal

from nbddp._protocol import messages
from nbddp._run.images import Images
from nbddp._run.metrics import Metrics, Record
from nbddp._run.rank_status import RankStatus
from nbddp._storage.folder import RunFolder

Clock = Callable[[], float]
State = Literal["running", "finished", "stopped", "failed"]
Phase = Literal["sending", "starting", "running", "stopping"]


class Status:
    def __init__(self, size: int, seed: int = 0, clock: Clock = time.monotonic) -> None:
        self.clock = clock
        self.seed = seed
        self.run_id = uuid.uuid4().hex  # by which watchers find a run that began without a folder
        self.state: State = "running"
        self.phase: Phase = "starting"  # while it is running
        self.hang: str | None = None  # where the ranks are while they make no progress, or what they wait for
        self.allocation = ""  # of a scheduler, with the time that is left
        self.outcome = ""  # why it failed, or how it stopped
        self.folder: RunFolder | None = None
        self.started = clock()
        self.ended: float | None = None
        self.ranks = [RankStatus(clock) for _ in range(size)]
        self.bars: dict[int, messages.Bar] = {}
        self.metrics = Metrics()
        self.images = Images()
        self.output: dict[int, list[str]] = {}

    @property
    def elapsed(self) -> float:
        return (self.clock() if self.ended is None else self.ended) - self.started

    def enter(self, phase: Phase) -> None:
        self.phase = phase

    def set_seed(self, seed: int) -> None:
        self.seed = seed

    def set_folder(self, folder: RunFolder) -> None:
        self.folder = folder

    def set_hang(self, text: str | None) -> None:
        self.hang = text

    def set_allocation(self, text: str) -> None:
        self.allocation = text

    def add_output(self, rank: int, text: str) -> None:
        self.output.setdefault(rank, []).append(text)

    def add_progress(self, rank: int, bars: Iterable[messages.Bar], records: Iterable[Record]) -> None:
        self.metrics._add(rank, records)
        for bar in bars:
            self.bars[bar.id] = bar
            if bar.closed and not bar.leave:
                del self.bars[bar.id]

    def restart(self) -> None:
        self.phase, self.bars, self.hang, self.allocation = "starting", {}, None, ""
        self.ranks = [RankStatus(self.clock) for _ in self.ranks]

    def end(self, state: State, outcome: str = "") -> None:
        self.ended, self.outcome, self.hang = self.clock(), outcome, None
        for rank in self.ranks:
            rank.end_as("ended")
        self.state = state  # last, since another thread may take it for the sign that all is set
