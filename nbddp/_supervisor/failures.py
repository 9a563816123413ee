"""Which of the ranks' failures came first, and the error that the notebook gets for it."""

from __future__ import annotations

import re
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from nbddp._cluster.base import Ranks
from nbddp._kernel.returns import gpu_holders, remote_errors
from nbddp._protocol import messages
from nbddp._run import rank_status
from nbddp._run.run import RunState
from nbddp._supervisor.reply import Reply
from nbddp._transfer.table.object_table import ObjectTable

_CAUSE_WAIT = 1.0  # seconds for which a lost connection waits for the failure that explains it
_DEATH_WAIT = 60.0  # and while a rank has no heartbeat: a cluster is slow to declare a node dead
_SILENT_AFTER = 0.6
_MISMATCH = re.compile(
    r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match|collective mismatch"
)  # gloo's


class Stranded(NamedTuple):
    """A failure that no rank reports, as when one has finished and another waits for it."""

    explanation: str


class Failures:
    def __init__(self, ranks: Ranks, state: RunState) -> None:
        self._ranks = ranks
        self._state = state
        self._all: list[Reply] = []
        self._first_at = 0.0

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, failure: Reply) -> None:
        """A `Raised` or a `RankExited`."""
        self._first_at = self._first_at or time.monotonic()
        self._all.append(failure)
        if (view := self._state.ranks[failure.rank]).is_running:
            view.state = "died" if failure.segment is None else "failed"

    def clear(self) -> None:
        self._all.clear()

    def fatal(self) -> Reply | None:
        """One after which its rank cannot go on."""
        return next((failure for failure in self._all if getattr(failure.message, "fatal", True)), None)

    def with_broken_devices(self) -> set[int]:
        return {failure.rank for failure in self._all if getattr(failure.message, "broke_device", False)}

    def lost_a_connection(self) -> bool:
        return any(getattr(failure.message, "from_peer", False) for failure in self._all)

    def first(self, *, settled: bool = False) -> Reply | None:
        """The failure to report, once that is certain. `settled` says that no other can follow."""
        # A death comes with no time, but nothing that a peer raises can kill a rank. A peer's death can abort one.
        deaths = [each for each in self._all if isinstance(each.message, messages.RankExited)]
        deaths.sort(key=lambda each: each.message.code == -signal.SIGABRT)
        raised = sorted((each for each in self._all if each not in deaths), key=lambda each: each.message.at)
        causes = [each for each in raised if not each.message.from_peer] + deaths
        views = self._state.ranks
        if causes and self._shows_a_mismatch(causes[0]):
            return self._mismatch(causes[0].rank, settled)
        if causes:
            # A rank says that its code has ended before it says why, and its exception may be slow to send.
            told = {each.rank for each in self._all}
            untold = any(view.state == "failed" and rank not in told for rank, view in enumerate(views))
            return None if untold and time.monotonic() < self._first_at + _CAUSE_WAIT else causes[0]
        return self._lost_connection(raised, settled) if raised else self._deadlock()

    def _shows_a_mismatch(self, failure: Reply) -> bool:
        if isinstance(failure.message, messages.Raised):
            return _MISMATCH.search(failure.message.error.text) is not None
        printed = "".join(self._state.output.get(failure.rank, [])[-20:])
        return failure.message.code == -signal.SIGABRT and _MISMATCH.search(printed) is not None

    def _mismatch(self, rank: int, settled: bool) -> Reply | None:
        """Once the other ranks have had the time to say where they are."""
        views, told = self._state.ranks, {each.rank: each.message for each in self._all}
        if not settled and len(told) < len(views) and time.monotonic() < self._first_at + _CAUSE_WAIT:
            return None
        stacks = {at: view.stack for at, view in enumerate(views)}
        stacks.update(
            {at: remote_errors.stack_of(each.error) for at, each in told.items() if isinstance(each, messages.Raised)}
        )
        explanation = f"{rank_status.MISMATCH}: {rank_status.in_collectives(stacks)}.\n{rank_status.MISMATCH_ADVICE}"
        return Reply(rank, Stranded(explanation), None)

    def _deadlock(self) -> Reply | None:
        views = self._state.ranks
        if (pair := rank_status.alone_at_checkpoint(views)) is not None:
            caller, absent = pair
            explanation = (
                f"rank {caller} called {views[caller].collective(views)}, and rank {absent} did not. Call it on "
                f"all ranks, not under `if rank == 0`.\nNow {rank_status.whereabouts(views)}."
            )
            return Reply(caller, Stranded(explanation), None)
        pair = rank_status.stranded(views) if self._state.phase != "stopping" else None
        return pair and self._stranded(pair[0], rank_status.whereabouts(views))

    def _lost_connection(self, raised: list[Reply], settled: bool) -> Reply | None:
        """All that was raised so far may follow from a failure that is yet to be reported."""
        views, now, reported = self._state.ranks, time.monotonic(), {each.rank for each in raised}
        unheard = [view for rank, view in enumerate(views) if view.state != "finished" and rank not in reported]
        silent = any(view.is_running and now > view.heard + _SILENT_AFTER and not view.dump for view in unheard)
        if unheard and not settled and now < self._first_at + (_DEATH_WAIT if silent else _CAUSE_WAIT):
            return None
        for rank, view in enumerate(views):
            # It destroyed its process group as it finished, which cut the other off.
            if view.state == "finished" and views[raised[0].rank].is_ahead_of(view):
                return self._stranded(rank, f"rank {raised[0].rank} lost its connection")
        return raised[0]

    def _stranded(self, finished: int, where: str) -> Reply:
        heartbeat = self._state.ranks[finished].heartbeat
        steps = (
            f", after {heartbeat.iterations:,} optimizer steps,"
            if heartbeat is not None and heartbeat.iterations
            else ""
        )
        explanation = (
            f"rank {finished} has finished{steps} while another still waits for it and can never go on: {where}.\n"
            "Most often the data is uneven, and one rank ran out of batches first: give all the same number, as "
            "nbddp.loader and DistributedSampler do. Or else a collective runs on some ranks only."
        )
        return Reply(finished, Stranded(explanation), None)

    def _worker_error(self, failure: Reply) -> remote_errors.WorkerError:
        if isinstance(failure.message, Stranded):
            return remote_errors.WorkerError(failure.message.explanation, failure.rank)
        output = "".join(self._state.output.get(failure.rank, ()))
        return remote_errors.death(failure.message, output, self._state.ranks[failure.rank].dump)

    def error_for(
        self, failure: Reply, table: ObjectTable, idle_on: Callable[[int], dict[int, int]] = lambda _: {}
    ) -> BaseException:
        """`idle_on` gives the memory that other ranks of this kernel hold on a GPU, by process id."""
        message = failure.message
        if failure.segment is None:
            return self._worker_error(failure)
        error = remote_errors.raised(message.error, failure.rank, self._ranks.size, table, failure.segment)
        if message.gpu is not None:
            seats = self._ranks.seats
            pids = {rank: pid for rank, pid in self._ranks.pids.items() if seats[rank] == seats[failure.rank]}
            here = seats[failure.rank].home is None
            gpu = self._state.gpus[failure.rank] if self._state.gpus else 0
            error.add_note(gpu_holders.explain(message.gpu, gpu, failure.rank, pids, idle_on(gpu), here=here))
        return error

    def log_text(self, failure: Reply) -> str:
        if isinstance(failure.message, messages.Raised):
            return f"rank {failure.rank} raised\n{remote_errors.as_text(failure.message.error)}"
        return str(self._worker_error(failure))

    def summary_of(self, failure: Reply) -> str:
        """In a line, without loading anything of the user's, so any thread may ask."""
        if isinstance(failure.message, messages.Raised):
            error = failure.message.error
            return f"rank {failure.rank} raised {error.type_name}: {error.text}".splitlines()[0]
        return str(self._worker_error(failure)).splitlines()[0]
