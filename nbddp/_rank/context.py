"""Who this rank is. It is all that the training helpers know of the rank."""

from __future__ import annotations

import os
import random
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Protocol

import torch

from nbddp._rank.ddp import broadcast_values, note_built, refit, release
from nbddp._storage.checkpoints import Standing

__all__ = ["Context", "Journal", "Shelf", "broadcast_values", "current", "note_built", "refit", "release"]


class Shelf(Protocol):
    """Where `save` and `restore` find the run's folder."""

    def standing(self) -> Standing: ...

    def store(self, write: Callable[[BinaryIO], None], *, is_best: bool) -> None: ...

    def fetch(self, which: str) -> dict[str, Any] | None: ...

    def flush_metrics(self) -> None: ...

    def rewind(self, times: dict[int, float]) -> None: ...

    def note(self, text: str) -> None: ...


@dataclass
class Journal:
    """What was logged and is not yet sent."""

    logged: deque[tuple[str, int, float, float]] = field(default_factory=deque)  # name, step, value and time
    # The same with a tensor that is still on its way from the GPU, and the event that marks its arrival.
    in_flight: deque[tuple[str, int, Any, float, Any]] = field(default_factory=deque)
    next_step: dict[str, int] = field(default_factory=dict)

    def add(self, name: str, step: int | None, value: Any, arrived: Any = None) -> None:
        at = self.next_step.get(name, 0) if step is None else step
        self.next_step[name] = at + 1
        if arrived is None:
            self.logged.append((name, at, value, time.time()))
        else:
            self.in_flight.append((name, at, value, time.time(), arrived))

    def land(self, *, wait: bool) -> None:
        """For the job's own thread: asking about an event from another would break a CUDA graph's capture."""
        while self.in_flight and (wait or self.in_flight[0][4].query()):
            name, step, value, when, arrived = self.in_flight.popleft()
            arrived.synchronize()
            self.logged.append((name, step, float(value), when))

    def take(self) -> list[tuple[str, int, float, float]]:
        return [self.logged.popleft() for _ in range(len(self.logged))]


@dataclass
class Context:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: torch.device
    seed: int  # the run's, the same on all ranks
    shelf: Shelf
    pid: int = field(default_factory=os.getpid)  # loader workers inherit the context, and have another
    job: int = 0  # the number of the cell, the same on all ranks
    steps: int = 0  # of all optimizers
    journal: Journal = field(default_factory=Journal)


current: Context | None = None


def seed_the_cpu(number: int) -> None:
    random.seed(number)
    torch.default_generator.manual_seed(number)  # torch.manual_seed spends milliseconds on absent devices
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(number % 2**32)


def select_device() -> None:
    """For a thread of nbddp's. A new thread is on GPU 0, where its first CUDA call would leave a context."""
    if current is not None and current.device.type == "cuda":
        torch.cuda.set_device(current.device)
