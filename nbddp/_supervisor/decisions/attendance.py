"""Answers the ranks' roll calls: whether all of them come to the same place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from nbddp._protocol import messages
from nbddp._run import places
from nbddp._run.rank_status import RankStatus
from nbddp._supervisor.decisions import liveness

_BLOCKED_FOR = 2.0  # seconds in a wait that has no count to compare
# A rank takes these words for a lost connection, which is a consequence and is not reported.
_GIVEN_UP = "Connection closed by peer: the job has failed or was stopped"


class Attendance:
    def __init__(self, views: Sequence[RankStatus]) -> None:
        self._views = views
        self._waiting: dict[int, messages.RollCall] = {}
        self._asked_at: dict[int, float] = {}
        self._from_main: dict[Any, Any] = {}

    def hear(self, rank: int, call: messages.RollCall) -> None:
        if call.main_only and rank == 0:
            self._from_main[call.key] = call.facts
        else:
            self._waiting[rank], self._asked_at[rank] = call, self._views[rank].clock()

    def answers(self, *, has_failed: bool) -> dict[int, messages.Answer]:
        """Those that are due, by rank."""
        self._waiting = {rank: call for rank, call in self._waiting.items() if self._views[rank].is_running}
        if not self._waiting:
            return {}
        is_cut_short = has_failed or any(not view.is_running and view.state != "finished" for view in self._views)
        due = {}
        for rank, call in self._waiting.items():
            if is_cut_short:
                due[rank] = messages.Answer(refusal=RuntimeError(_GIVEN_UP))
            elif (answer := self._answer(call, self._asked_at[rank])) is not None:
                due[rank] = answer
        if not due and len(self._waiting) == len(self._views):
            # Each waits for another. What only one rank does is most often rank 0's.
            first = self._waiting[0].key
            due = {rank: messages.Answer() for rank, call in self._waiting.items() if call.key == first}
        for rank in due:
            del self._waiting[rank]
        return due

    def _answer(self, call: messages.RollCall, asked_at: float) -> messages.Answer | None:
        if call.main_only:
            if call.key in self._from_main:
                return messages.Answer([self._from_main[call.key]])
            missing = [0]
        else:
            here = {rank: each for rank, each in self._waiting.items() if each.key == call.key}
            missing = [rank for rank in range(len(self._views)) if rank not in here]
            if not missing:
                return messages.Answer([here[rank].facts for rank in sorted(here)])
        is_in_vain = any(_is_elsewhere(self._views[rank], call, asked_at) for rank in missing)
        return messages.Answer() if is_in_vain else None


def _is_elsewhere(view: RankStatus, call: messages.RollCall, asked_at: float) -> bool:
    """Whether a rank has gone past the caller's place.

    Its heartbeat may be old. Its counts then err towards no, but its stack may show a wait that the caller has ended.
    """
    beat = view.heartbeat
    if not view.is_running or view.meetings > call.meetings:
        return True
    if beat is None:
        return False
    for group, count in call.collectives.items():
        if beat.collectives.get(group, 0) - beat.sends.get(group, 0) > count:
            return True
    waits_in = places.collective(view.stack)
    if call.collectives and waits_in not in (*liveness.NEEDS_A_PEER, "init_process_group"):
        return False
    return waits_in is not None and view.has_run_since(max(view.moved + _BLOCKED_FOR, asked_at))
