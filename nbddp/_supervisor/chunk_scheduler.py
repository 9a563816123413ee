"""Hands a map's items to the ranks that ask, in chunks that grow while they are quick, and keeps the results."""

from __future__ import annotations

from collections.abc import Iterator

from tqdm import tqdm

from nbddp._protocol import messages
from nbddp._protocol.chunks import ChunkResult
from nbddp._run.status import Status

_AIM = 0.1  # seconds for a chunk: long beside a question's round trip, and short beside an uneven end
_BAR = -2  # its id, which no rank's bar has


class ChunkScheduler:
    def __init__(self, status: Status, count: int, ranks: int, unit: str) -> None:
        self.held: dict[int, tuple[int, int]] = {}  # the chunk that each rank works on
        self._status, self._count, self._ranks, self._unit = status, count, ranks, unit
        self._open = [(0, count)] if count else []  # the lowest is last
        self._done: dict[int, ChunkResult] = {}  # by first index
        self._finished = 0
        self._began: float | None = None

    def answer(self, rank: int, question: tuple[str, ChunkResult | None]) -> tuple[int, int] | None:
        """Take a rank's results, and give it its next chunk, or None at the end.

        An empty chunk asks the rank to come again, since another may yet hand some of its own back.
        """
        kind, report = question
        size = 1
        if report is not None:
            self._take(report)
            size = min(4 * report.size, int(report.size * _AIM / max(report.seconds, 1e-6)))
        if kind != "next":
            return None
        if report is not None and report.start + report.size < (end := self.held[rank][1]):
            self._open = sorted([*self._open, (report.start + report.size, end)], reverse=True)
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

    def _take(self, report: ChunkResult) -> None:
        had = self._done[report.start].size if report.start in self._done else 0  # a rank that ends may send it again
        if report.size > had:
            self._done[report.start] = report
            self._finished += report.size - had

    def _show(self) -> None:
        now = self._status.clock()
        self._began = now if self._began is None else self._began
        meter = "{n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
        stats = tqdm.format_meter(self._finished, self._count, now - self._began, unit=self._unit, bar_format=meter)
        bar = messages.Bar(_BAR, "", self._finished, self._count, stats, closed=self._finished == self._count)
        self._status.add_progress(0, [bar], ())

    def take_results(self) -> Iterator[ChunkResult]:
        """Give the finished chunks in order, and let go of each."""
        self._show()
        for start in sorted(self._done):
            yield self._done.pop(start)
