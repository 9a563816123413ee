"""Ranks that start while their job is still being packed. On GPUs, they need seconds for the driver and NCCL."""

from __future__ import annotations

import contextlib

from nbddp._cluster import fork_server
from nbddp._cluster.base import Ranks, Waiting
from nbddp._compat.debug_log import log
from nbddp._supervisor import start
from nbddp._supervisor.plan import Plan


class RanksAhead:
    def __init__(self) -> None:
        self._started: tuple[Plan, Ranks] | None = None

    def start(self, plan: Plan, waiting: Waiting) -> None:
        """Whatever prevents it will be met again, and reported, once the job is packed."""
        with contextlib.suppress(Exception, KeyboardInterrupt):
            self._started = plan, start.start_ranks(plan, waiting)

    def take(self, plan: Plan) -> Ranks | None:
        """Only if they are what starting now would give. Packing runs the user's code, which may change anything."""
        if self._started is None:
            return None
        first, ranks = self._started
        if first._replace(imports=plan.imports) == plan and fork_server.is_ready_for(plan.imports):
            self._started = None
            ranks.preload(list(plan.imports))
            return ranks
        log.debug("the ranks that were started ahead do not fit the job")
        self.close()
        return None

    def close(self) -> None:
        started, self._started = self._started, None
        if started is not None:
            started[1].close()
