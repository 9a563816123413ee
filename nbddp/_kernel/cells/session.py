"""The ranks that stay between `%%ddp` cells."""

from __future__ import annotations

import time
from collections.abc import Collection

from nbddp._cluster.base import Ranks
from nbddp._kernel.capture import surroundings
from nbddp._kernel.cells.notebook_replica import NotebookReplica
from nbddp._kernel.cells.remote_weights import RemoteWeights
from nbddp._kernel.options import Options
from nbddp._protocol import messages
from nbddp._supervisor.interrupts import Interrupts
from nbddp._supervisor.supervisor import Supervisor

_EXIT_WAIT = 6.0


class Session:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.replica = NotebookReplica(options.size)
        self.ranks: Ranks | None = None
        self.seed = 0
        self.has_shards = False  # on any rank, so all must help one that sends a variable
        self.remote_weights = RemoteWeights()
        self.has_mentioned_keep = False
        self.memory = [(0, 0)] * options.size
        self.with_frames: list[int] = []  # the ranks that can debug the last cell; the one that was blamed is first
        self._surroundings: messages.Surroundings | None = None

    def has_died(self) -> bool:
        """Between cells. What idle ranks printed is dropped."""
        if self.ranks is None:
            return False
        self.ranks.poll(0)
        return len(self.ranks.alive) < self.ranks.size

    def tidy(self, assigned: set[str]) -> None:
        forget = self.replica.tidy(assigned)
        if forget is not None and self.ranks is not None:
            with Interrupts():  # the cell is over, and half a message would be the ranks' end
                for rank in self.ranks.alive:
                    self.ranks.send(rank, forget)

    def close(self, *, gently: bool) -> None:
        self.remote_weights.store = lambda: None
        if self.ranks is None:
            return self.options.claim.release()
        try:
            if gently:
                for rank in self.ranks.alive:
                    self.ranks.send(rank, messages.Exit())
                deadline = time.monotonic() + _EXIT_WAIT
                while self.ranks.alive and time.monotonic() < deadline:
                    self.ranks.poll(0.1)
        finally:
            self.ranks.close()
            self.options.claim.release()

    def started(self, supervisor: Supervisor, imports: Collection[str]) -> Ranks:
        if self.ranks is None:
            plan = surroundings.plan(self.options, imports)
            self._surroundings, self.ranks = plan.surroundings, supervisor.start_ranks(plan)
        return self.ranks

    def new_surroundings(self, now: messages.Surroundings | None = None) -> messages.Surroundings | None:
        old, self._surroundings = self._surroundings, now or surroundings.read(self.options)
        return None if old == self._surroundings else self._surroundings
