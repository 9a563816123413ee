"""Who this rank is. It is all that the training helpers know of the rank."""

from __future__ import annotations

import contextlib
import os
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Protocol

import torch

from nbddp._devices import scalars
from nbddp._storage.checkpoint_files import Standing
from nbddp._storage.shard_folders import Place


class CheckpointStore(Protocol):
    """Where `save` and `restore` find the run's folder."""

    def standing(self) -> Standing: ...

    def place(self, kind: str, folder: str = "") -> Place | None:
        """A new folder for large tensors, of a kind that `messages.AskPlace` names. None if nobody answers."""

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None: ...

    def fetch(self, which: str) -> dict[str, Any] | None: ...

    def flush_metrics(self) -> None: ...

    def rewind(self, times: dict[int, float]) -> None: ...

    def note(self, text: str) -> None: ...


@dataclass
class Journal:
    """What was logged and is not yet sent."""

    logged: deque[tuple[str, int, float, float]] = field(default_factory=deque)  # name, step, value and time
    next_step: dict[str, int] = field(default_factory=dict)
    _in_flight: deque[tuple[str, int, scalars.Scalar, float]] = field(default_factory=deque)  # from a device
    _slots: scalars.Slots = field(default_factory=scalars.Slots)
    _landing: threading.RLock = field(default_factory=threading.RLock)

    def add(self, name: str, step: int | None, value: float | torch.Tensor) -> None:
        """A tensor is on a device, and is not waited for."""
        at = self.next_step.get(name, 0) if step is None else step
        self.next_step[name] = at + 1
        if isinstance(value, float):
            self.logged.append((name, at, value, time.time()))
            return
        if len(self._in_flight) >= scalars.SLOTS - 1:
            self.land(wait=False)
            self.land(wait=len(self._in_flight) >= scalars.SLOTS - 1)
        self._in_flight.append((name, at, self._slots.fetch(value), time.time()))

    def land(self, *, wait: bool) -> None:
        """Only the job's own thread may wait."""
        for _, _, scalar, _ in self._in_flight.copy() if wait else ():
            scalar.wait()
        with self._landing:
            while self._in_flight and (wait or self._in_flight[0][2].has_arrived):
                name, step, scalar, when = self._in_flight.popleft()
                self.logged.append((name, step, float(scalar), when))

    def take(self) -> list[tuple[str, int, float, float]]:
        self.land(wait=False)
        return [self.logged.popleft() for _ in range(len(self.logged))]


@dataclass
class Context:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: torch.device
    checkpoint_store: CheckpointStore
    seed: int = 0  # the run's, the same on all ranks; it comes with the job
    pid: int = field(default_factory=os.getpid)  # loader workers inherit the context, and have another
    job: int = 0  # the number of the cell, the same on all ranks
    steps: int = 0  # of all optimizers
    journal: Journal = field(default_factory=Journal)
    waits_in: str | None = None  # the helper of nbddp's that the job is in, if all ranks must call that
    awaits_all: bool = False  # at its start, which no rank leaves before all have come
    meetings: int = 0  # how many such starts it has come to in this job
    pauses: int = 0  # how often the job has entered such a helper; a step with a save in it is not timed
    send: Callable[[Any], object] = id  # a message, to the supervisor
    reclaim: Callable[[], object] = tuple  # frees the device memory of models that the job has dropped
    note_sharded_pass: Callable[[Any], object] = id  # gets the model's inputs
    ask: Callable[[Any], Any] = id  # the sweep or the map that this job is part of
    tell: Callable[[Any], object] = id  # the same, with no answer
    # For a function's job. They let a checkpoint say which of its models were trained, and a resume count those.
    is_trained: Callable[[torch.nn.Module], bool] | None = None
    note_restored: Callable[[list[torch.nn.Module]], object] = id
    is_alone: bool = False  # in a map, where no rank waits for another
    is_mirrored: bool = False  # with auto=True, where all ranks run one process's program
    _done: list[Callable[[], object]] = field(default_factory=list)

    @property
    def has_all_the_data(self) -> bool:
        """Whether the helpers act as in one process."""
        return self.is_alone or self.is_mirrored

    def set_up(self, function: Callable[[], object]) -> None:
        """Run a function under `rank_setup`, unless it has run here."""
        if not any(function is each for each in self._done):
            function()
            self._done.append(function)


current: Context | None = None


@contextlib.contextmanager
def waiting(helper: str | None = None, *, for_all: bool = False) -> Iterator[None]:
    """For the heartbeat, by which the supervisor names a hang, and sees a helper that only some ranks call."""
    if (rank := current) is None:
        yield
        return
    before = rank.waits_in, rank.awaits_all
    rank.pauses += 1
    rank.meetings += for_all
    rank.waits_in, rank.awaits_all = helper or rank.waits_in, for_all
    try:
        yield
    finally:
        rank.waits_in, rank.awaits_all = before


def seed_the_cpu(number: int) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)  # torch.manual_seed spends milliseconds on absent devices
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number % 2**32)
