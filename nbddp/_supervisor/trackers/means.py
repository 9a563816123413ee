"""Decides when the ranks' mean at a step is final, since a tracker cannot take a value back.

Any rank may log any name, or never, and a rank may log twice at one step. So a step is final once every rank has
logged a later one, or once nothing has come for it while all ranks went on training.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from nbddp._run.metrics import Record
from nbddp._run.rank_status import RankStatus

_QUIET = 2.0  # seconds; a value on a device arrives late
_LONGEST = 30.0  # for ranks that take no optimizer steps


class Point(NamedTuple):
    step: int
    values: dict[str, float]
    time: float


@dataclass(slots=True)
class _Open:
    logged: dict[str, list[tuple[int, float]]] = field(default_factory=dict)  # by name: ranks and values
    stale: set[str] = field(default_factory=set)  # the names whose values are an earlier attempt's
    time: float = 0.0
    heard: float | None = None  # set at the first look after the latest value, as is the next
    iterations: int = 0


class Means:
    def __init__(self, size: int) -> None:
        self.late: tuple[str, int] | None = None  # the first value that came after its step had gone out
        self._size = size
        self._open: dict[int, _Open] = {}  # by step
        self._reached: dict[str, list[float]] = {}  # by name and rank, the highest step
        self._given: dict[str, int] = {}
        self._given_earlier: dict[str, int] = {}

    def restart(self) -> None:
        """New ranks will repeat some steps. Those that have gone out stay as they are."""
        self._reached, self._given_earlier = {}, dict(self._given)
        for entry in self._open.values():
            entry.stale, entry.heard = set(entry.logged), math.inf

    def add(self, rank: int, records: Iterable[Record]) -> None:
        for name, step, value, when in records:
            reached = self._reached.get(name) or self._reached.setdefault(name, [-math.inf] * self._size)
            reached[rank] = max(reached[rank], step)
            if step <= self._given.get(name, -math.inf):
                if step > self._given_earlier.get(name, -math.inf):
                    self.late = self.late or (name, step)
                continue
            entry = self._open.get(step) or self._open.setdefault(step, _Open())
            if name in entry.stale:
                entry.stale.remove(name)
                del entry.logged[name]
            entry.logged.setdefault(name, []).append((rank, value))
            entry.time, entry.heard = when, None

    def final(self, now: float, ranks: Sequence[RankStatus]) -> list[Point]:
        counts = [0 if view.heartbeat is None else view.heartbeat.iterations for view in ranks]
        slowest = min((count for count, view in zip(counts, ranks, strict=True) if view.is_running), default=math.inf)
        passed = {name: min(steps) for name, steps in self._reached.items()}
        points, held = [], set[str]()
        for step, entry in sorted(self._open.items(), key=itemgetter(0)):
            if entry.heard is None or (entry.heard == math.inf and max(counts)):
                entry.heard, entry.iterations = now, max(counts)
            is_final = now > entry.heard + (_QUIET if slowest > entry.iterations + 1 else _LONGEST)
            is_final = is_final or all(passed.get(name, -math.inf) > step for name in entry.logged)
            if is_final and held.isdisjoint(entry.logged):
                points.append(self._close(step))
            else:
                held.update(entry.logged)
        return points

    def rest(self) -> list[Point]:
        return [self._close(step) for step in sorted(self._open)]

    def _close(self, step: int) -> Point:
        entry = self._open.pop(step)
        self._given.update(dict.fromkeys(entry.logged, step))
        self._given_earlier.update(dict.fromkeys(entry.stale, step))
        # Summed in the order of the ranks, as `run.metrics` does.
        ordered = {name: sorted(logged, key=itemgetter(0)) for name, logged in entry.logged.items()}
        means = {name: sum(value for _, value in logged) / len(logged) for name, logged in ordered.items()}
        return Point(step, means, entry.time)
