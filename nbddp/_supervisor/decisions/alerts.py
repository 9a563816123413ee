"""The ranks' warnings and errors, shown once each, with the ranks that gave them."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from nbddp._run import places
from nbddp._run.status import Clock

_WAIT = 1.0  # seconds for the other ranks to give the same one
_MOST = 10_000
# What C code and child processes write to stderr, such as torch's "[W1224 ...]" and NCCL's "WARN".
_ALARMING = re.compile(r"error|warn|fail|fatal|^(\[rank\d+\]:)?\[[WE]\d", re.IGNORECASE)


@dataclass
class _Alert:
    text: str
    at: float
    ranks: set[int] = field(default_factory=set)


class Alerts:
    def __init__(self, size: int, shown: Collection[int], clock: Clock) -> None:
        self._size, self._shown, self._clock = size, shown, clock
        self._waiting: dict[str, _Alert] = {}
        self._said: dict[str, set[int]] = {}
        self._partial: dict[int, str] = {}

    def hear(self, rank: int, key: str, text: str) -> bool:
        """False if a rank that is shown repeats itself, which is then its ordinary output."""
        known = self._said.get(key)
        ranks = self._waiting.setdefault(key, _Alert(text, self._clock())).ranks if known is None else known
        repeated = rank in ranks
        ranks.add(rank)
        return not (repeated and rank in self._shown)

    def hear_stderr(self, rank: int, text: str) -> None:
        *lines, rest = (self._partial.get(rank, "") + text).split("\n")
        self._partial[rank] = rest[-1000:]
        for line in filter(_ALARMING.search, lines):
            key = re.sub(r"\d+", "", line)  # times, ranks and process ids
            if rank in self._shown:
                self._waiting.pop(key, None)
                self._remember(key, {rank})
            else:
                self.hear(rank, key, line + "\n")

    def due(self, *, last: bool = False) -> list[str]:
        texts, now = [], self._clock()
        for key, alert in list(self._waiting.items()):
            if last or len(alert.ranks) == self._size or now > alert.at + _WAIT:
                self._remember(key, self._waiting.pop(key).ranks)
                texts.append((f"[{places.name_ranks(alert.ranks)}] " if self._size > 1 else "") + alert.text)
        return texts

    def _remember(self, key: str, ranks: set[int]) -> None:
        self._said[key] = ranks
        if len(self._said) > _MOST:
            del self._said[next(iter(self._said))]
