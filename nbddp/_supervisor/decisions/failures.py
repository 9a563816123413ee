"""Which of the ranks' failures came first."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from nbddp._cluster.base import Ranks
from nbddp._protocol import messages
from nbddp._run.job import Job
from nbddp._run.value_texts import plural
from nbddp._supervisor.decisions import causes, liveness
from nbddp._supervisor.rank_group import Reply

_CAUSE_WAIT = 1.0  # seconds for which a lost connection waits for the failure that explains it
_DEATH_WAIT = 60.0  # and while a rank has no heartbeat: a cluster is slow to declare a node dead
_SILENT_AFTER = 0.6
_MISMATCH = re.compile(
    r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match|collective mismatch"
)  # gloo's


class Failure(NamedTuple):
    rank: int
    size: int
    summary: str  # one line
    text: str
    raised: Reply[messages.Raised] | None  # unless the rank died or is stranded
    # For saying who holds its GPU's memory:
    gpu: int
    pids: dict[int, int]  # of the ranks on its machine
    is_here: bool
    is_a_mistake: bool = False  # in the job's code, which another attempt would make again


class Failures:
    def __init__(self, ranks: Ranks, job: Job) -> None:
        self._ranks = ranks
        self._gpus = job.description.gpus
        self._status = job.status
        self._explained: set[int] = set()  # the ranks whose failure has arrived, also before a `clear`
        self.clear()

    def clear(self) -> None:
        self._raised: list[Reply[messages.Raised]] = []
        self._deaths: list[messages.RankExited] = []
        self._first_at = 0.0
        self.mistake: str | None = None

    def __bool__(self) -> bool:
        return bool(self._raised or self._deaths or self.mistake)

    def add_mistake(self, text: str) -> None:
        """The ranks' evidence shows one. What fails afterwards is its consequence."""
        if not self:
            self.mistake = text

    def add_error(self, raised: Reply[messages.Raised]) -> None:
        self._note(raised.rank, "failed")
        self._raised = sorted([*self._raised, raised], key=lambda each: each.message.at)

    def add_death(self, death: messages.RankExited) -> None:
        self._note(death.rank, "died")
        # A death comes with no time, but nothing that a peer raises can kill a rank. A peer's death can abort one.
        self._deaths = sorted([*self._deaths, death], key=lambda each: each.code == -signal.SIGABRT)

    def _note(self, rank: int, state: str) -> None:
        if not self:
            self._first_at = self._status.clock()
        self._status.ranks[rank].end_as(state)
        self._explained.add(rank)

    def _may_wait(self, seconds: float) -> bool:
        return self._status.clock() < self._first_at + seconds

    def _told(self) -> set[int]:
        return {*(each.rank for each in self._raised), *(each.rank for each in self._deaths)}

    def _awaits_an_exception(self) -> bool:
        """A rank says that its code has failed before it says why, and its exception may be slow to send."""
        now, views = self._status.clock(), enumerate(self._status.ranks)
        return any(
            view.state == "failed" and rank not in self._explained and now < view.heard + self._patience()
            for rank, view in views
        )

    def _patience(self) -> float:
        """For a cause that is likely to come. A user who has interrupted wants the kernel back."""
        return _CAUSE_WAIT if self._status.phase == "stopping" else _DEATH_WAIT

    def fatal(self) -> Failure | None:
        """One after which its rank cannot go on."""
        if self._deaths:
            return self._of_death(self._deaths[0])
        return next((self._of_error(each) for each in self._raised if each.message.fatal), None)

    def with_broken_devices(self) -> set[int]:
        return {each.rank for each in self._raised if each.message.broke_device}

    def lost_a_connection(self) -> bool:
        return any(each.message.from_peer for each in self._raised)

    def first(self, *, settled: bool = False) -> Failure | None:
        """The failure to report, once that is certain. `settled` says that no other can follow."""
        if self.mistake is not None:
            return self._failure(0, self.mistake)._replace(is_a_mistake=True)
        if own := next((each for each in self._raised if not each.message.from_peer), None):
            rank, is_mismatch = own.rank, _MISMATCH.search(own.message.error.text)
        elif self._deaths:
            rank, code = self._deaths[0].rank, self._deaths[0].code
            printed = "".join(self._status.output.get(rank, [])[-20:])
            is_mismatch = _MISMATCH.search(printed) if code == -signal.SIGABRT else None
        elif not settled and self._awaits_an_exception():
            return None  # what the others met since is its consequence
        else:
            return self._lost_connection(settled) if self._raised else self._deadlock()
        if is_mismatch:
            return self._mismatch(rank, settled)
        if self._awaits_an_exception() and self._may_wait(_CAUSE_WAIT):
            return None
        return self._of_error(own) if own else self._of_death(self._deaths[0])

    def _mismatch(self, rank: int, settled: bool) -> Failure | None:
        """Once the other ranks have had the time to say where they are."""
        views = self._status.ranks
        if not settled and len(self._told()) < len(views) and self._may_wait(_CAUSE_WAIT):
            return None
        stacks = {at: view.stack for at, view in enumerate(views)}
        stacks.update({each.rank: causes.stack_of(each.message.error) for each in self._raised})
        where = liveness.in_collectives(stacks)
        return self._failure(rank, f"{liveness.MISMATCH}: {where}.\n{liveness.MISMATCH_ADVICE}")

    def _deadlock(self) -> Failure | None:
        views = self._status.ranks
        if (pair := liveness.alone_at_checkpoint(views)) is not None:
            caller, absent = pair
            explanation = (
                f"rank {caller} called {views[caller].collective(views)}, and rank {absent} did not. Call it on "
                f"all ranks, not under `if rank == 0`.\nNow {liveness.whereabouts(views)}."
            )
            return self._failure(caller, explanation)
        if self._status.phase == "stopping":
            return None
        if liveness.are_deadlocked(views):
            return self._failure(0, f"{liveness.MISMATCH}: {liveness.whereabouts(views)}.\n{liveness.MISMATCH_ADVICE}")
        pair = liveness.stranded(views)
        return self._stranded(pair[0], liveness.whereabouts(views)) if pair else None

    def _lost_connection(self, settled: bool) -> Failure | None:
        """All that was raised so far may follow from a failure that is yet to be reported."""
        views, now, reported = self._status.ranks, self._status.clock(), self._told()
        unheard = [view for rank, view in enumerate(views) if view.state != "finished" and rank not in reported]
        silent = any(view.is_running and now > view.heard + _SILENT_AFTER and not view.dump for view in unheard)
        if unheard and not settled and self._may_wait(self._patience() if silent else _CAUSE_WAIT):
            return None
        for rank, view in enumerate(views):
            # It destroyed its process group as it finished, which cut the other off.
            if view.state == "finished" and views[self._raised[0].rank].is_ahead_of(view):
                return self._stranded(rank, f"rank {self._raised[0].rank} lost its connection")
        return self._of_error(self._raised[0])

    def _stranded(self, finished: int, where: str) -> Failure:
        heartbeat = self._status.ranks[finished].heartbeat
        steps = (
            f", after {plural(heartbeat.iterations, 'optimizer step')},"
            if heartbeat is not None and heartbeat.iterations
            else ""
        )
        explanation = (
            f"rank {finished} has finished{steps} while another still waits for it and can never go on: {where}.\n"
            "Most often the data is uneven, and one rank ran out of batches first: give all the same number, as "
            "nbddp.loader and DistributedSampler do. Or else a collective runs on some ranks only."
        )
        return self._failure(finished, explanation)

    def _of_death(self, death: messages.RankExited) -> Failure:
        output = "".join(self._status.output.get(death.rank, ()))
        return self._failure(death.rank, causes.death(death, output, self._status.ranks[death.rank].dump))

    def _of_error(self, raised: Reply[messages.Raised]) -> Failure:
        rank, error = raised.rank, raised.message.error
        summary = f"rank {rank} raised {error.type_name}: {error.text}".splitlines()[0]
        failure = self._failure(rank, f"rank {rank} raised\n{causes.as_text(error)}")
        return failure._replace(summary=summary, raised=raised)

    def _failure(self, rank: int, text: str) -> Failure:
        seats, gpu = self._ranks.seats, self._gpus[rank] if self._gpus else 0
        pids = {other: pid for other, pid in self._ranks.pids.items() if seats[other] == seats[rank]}
        return Failure(rank, len(seats), text.splitlines()[0], text, None, gpu, pids, seats[rank].home is None)
