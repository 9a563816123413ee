"""Ends the job on ranks that are still running it: between two iterations if they can, and else where they are."""

from __future__ import annotations

import math

from nbddp._cluster.base import Eviction
from nbddp._protocol import messages
from nbddp._run import places
from nbddp._run.job import Job
from nbddp._supervisor.decisions import liveness
from nbddp._supervisor.rank_group import RankGroup

_PATIENCE = 5.0  # seconds for the ranks to reach a place between iterations
_SAME_ERROR_WAIT = 0.3  # after one rank's error, for the others to meet it themselves
_UNBLOCK_AFTER = 0.3
_CHECK_WAIT = 3.0
_GIVE_UP_AFTER = 5.0


class Stopping:
    def __init__(self, group: RankGroup, job: Job, *, hold: bool = True, eviction: Eviction | None = None) -> None:
        """With an `eviction`, nobody is waiting at a keyboard, so the ranks get half of the time that is left."""
        patience = _PATIENCE if eviction is None else max(_PATIENCE, eviction.seconds / 2)
        self.eviction = eviction
        self.unblocked = False
        self.too_early = False  # no rank had begun the user's code
        self._group = group
        self._views, self._clock = job.status.ranks, job.status.clock
        self._on_devices = job.description.gpus is not None
        self._holding = hold
        self._force_at = self._clock() + patience
        self._forced_at = math.inf
        self._checked_at: float | None = None
        self._why = f"The ranks reached no place between two iterations within {patience:.0f} s"
        self._where = ""
        job.status.enter("stopping")
        if self._holding:
            group.send(messages.Hold())

    def after_failure(self) -> None:
        """The other ranks will reach no place between iterations."""
        self._force_at = min(self._force_at, self._clock() + _SAME_ERROR_WAIT)

    def postpone(self) -> None:
        """While a rank's answers wait behind a checkpoint or a result on their way from a node."""
        now = self._clock()
        self._force_at = max(self._force_at, now + _PATIENCE)
        self._forced_at = max(self._forced_at, now - _UNBLOCK_AFTER)

    def defeat(self) -> str | None:
        """What to tell the user, once not even force has stopped some rank."""
        stuck = [rank for rank, view in enumerate(self._views) if view.is_running]
        if stuck and self._clock() > self._forced_at + _GIVE_UP_AFTER:
            return f"Could not stop {places.name_ranks(stuck)}, so all were killed."
        return None

    def advance(self) -> None:
        group, now = self._group, self._clock()
        positions = [reply.message for reply in group.replies(messages.Position).values()]
        if self._holding and len(positions) == len(self._views):
            self._release(max(position.count for position in positions))
            self.too_early = not any(position.begun for position in positions)
            if not any(position.iterates for position in positions):
                self._force_at, self._why = now, "The job had no optimizer and had drawn no batch"
        if not any(view.is_running for view in self._views):
            return
        if self._forced_at == math.inf:
            left_waiting = liveness.stranded(self._views) is not None
            if now >= self._force_at or left_waiting:
                self._why = "The ranks did not stop at the same place" if left_waiting else self._why
                self._forced_at, self._where = now, liveness.whereabouts(self._views)
                self._release((0, 0))
                group.send(messages.Interrupt(unblock=False))
        elif now >= self._forced_at + _UNBLOCK_AFTER and not self.unblocked and self._last_steps_are_known(now):
            self.unblocked, self._forced_at = True, now - _UNBLOCK_AFTER
            if self._checked_at is not None:
                for view in self._views:
                    view.note_abort(self._checked_at)
            group.send(messages.Interrupt(unblock=True))

    def _last_steps_are_known(self, now: float) -> bool:
        if not self._on_devices:
            return True
        if self._checked_at is None:
            self._checked_at = now
            self._group.send(messages.CheckLastStep())
        answered = all(self._views[rank].step_checked >= self._checked_at for rank in self._group.ranks.alive)
        return answered or now > self._checked_at + _CHECK_WAIT

    def _release(self, count: tuple[int, int]) -> None:
        if self._holding:
            self._holding = False
            self._group.send(messages.StopAt(count))

    def report(self) -> str:
        """How it went, once all ranks have ended."""
        return self._how() if self.eviction is None else f"{self.eviction.why} {self._how()}"

    def _how(self) -> str:
        forced = [rank for rank, view in enumerate(self._views) if view.state == "interrupted"]
        if forced:
            if len(forced) == len(self._views):
                who = "they were"
            else:
                who = f"{places.name_ranks(forced)} {'were' if len(forced) > 1 else 'was'}"
            was_seen = " line " in self._where
            return f"{self._why}, so {who} interrupted on the spot{f' ({self._where})' if was_seen else ''}."
        if all(view.state == "finished" for view in self._views):
            return "The job had just finished."
        count = self._views[0].heartbeat.iterations if self._views[0].heartbeat is not None else 0
        return f"Stopped between two iterations, after {count:,} optimizer step{'s' if count != 1 else ''}."
