"""Hands a map's items to the ranks that ask, in stretches that grow while they are quick, and keeps the results."""

from __future__ import annotations

import pickle
from typing import Any

from tqdm import tqdm

from nbddp._protocol import messages
from nbddp._run.status import Status

_AIM = 0.1  # seconds for a stretch: long beside a question's round trip, and short beside an uneven end
_BAR = -2  # its id, which no rank's bar has

Report = tuple[
    int, int, bytes, float
]  # the first index, the count, the pickled results, and the seconds that they took


class Dealer:
    def __init__(self, status: Status, count: int, ranks: int, unit: str) -> None:
        self.held: dict[int, tuple[int, int]] = {}  # the stretch that each rank works on
        self._status, self._count, self._ranks, self._unit = status, count, ranks, unit
        self._open = [(0, count)] if count else []  # the lowest is last
        self._done: dict[int, tuple[int, bytes]] = {}  # by first index
        self._finished = 0
        self._began: float | None = None

    def answer(self, rank: int, question: tuple[str, Report | None]) -> tuple[int, int] | None:
        """An empty stretch asks the rank to come again, since another may yet hand some of its own back."""
        kind, report = question
        size = 1
        if report is not None:
            start, count, results, seconds = report
            self._take(start, count, results)
            size = min(4 * count, int(count * _AIM / max(seconds, 1e-6)))
        if kind != "next":
            return None
        if report is not None and start + count < (end := self.held[rank][1]):
            self._open = sorted([*self._open, (start + count, end)], reverse=True)
        self.held.pop(rank, None)
        self._show()
        if not self._open:
            return (0, 0) if any(end > start + 1 for start, end in self.held.values()) else None
        start, end = self._open.pop()
        left = end - start + sum(last - first for first, last in self._open)
        until = min(end, start + max(1, min(size, left // (2 * self._ranks))))
        if until < end:
            self._open.append((until, end))
        self.held[rank] = start, until
        return start, until

    def _take(self, start: int, count: int, results: bytes) -> None:
        """A rank that is ending may send a stretch again."""
        if count > (had := self._done.get(start, (0,))[0]):
            self._done[start], self._finished = (count, results), self._finished + count - had

    def _show(self) -> None:
        now = self._status.clock()
        self._began = now if self._began is None else self._began
        meter = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
        stats = tqdm.format_meter(self._finished, self._count, now - self._began, unit=self._unit, bar_format=meter)
        bar = messages.Bar(_BAR, "", self._finished, self._count, stats, closed=self._finished == self._count)
        self._status.add_progress(0, [bar], ())

    def results(self) -> dict[int, Any]:
        """By index, in order. It loads them, which may run the user's code."""
        self._show()
        found: dict[int, Any] = {}
        for start in sorted(self._done):
            found.update(enumerate(pickle.loads(self._done.pop(start)[1]), start))
        return found
