"""Who this rank is. It is all that the training helpers know of the rank."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch

from nbddp._rank.ddp import note_built, refit, release, take_rank_zeros_values
from nbddp._transfer.wrappers import Transparent, inner_of, local_of, unwrap

__all__ = [
    "Context",
    "Transparent",
    "current",
    "inner_of",
    "local_of",
    "note_built",
    "refit",
    "release",
    "take_rank_zeros_values",
    "unwrap",
]


@dataclass
class Context:
    rank: int
    local_rank: int
    world_size: int
    local_world_size: int
    device: torch.device
    seed: int  # the run's, the same on all ranks
    pid: int = field(default_factory=os.getpid)  # loader workers inherit the context, and have another
    steps: int = 0  # of all optimizers
    logged: deque[tuple[str, int, float, float]] = field(default_factory=deque)  # name, step, value and time
    # The same with a tensor that is still on its way from the GPU, and the event that marks its arrival.
    in_flight: deque[tuple[str, int, Any, float, Any]] = field(default_factory=deque)
    next_step: dict[str, int] = field(default_factory=dict)

    def land(self, *, wait: bool) -> None:
        """For the job's own thread: asking about an event from another would break a CUDA graph's capture."""
        while self.in_flight and (wait or self.in_flight[0][4].query()):
            name, step, value, when, arrived = self.in_flight.popleft()
            arrived.synchronize()
            self.logged.append((name, step, float(value), when))


current: Context | None = None
