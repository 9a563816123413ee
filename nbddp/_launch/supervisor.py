"""Listens to the ranks while a job runs: records their progress, and decides which failure came first."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from nbddp._cluster.local import Event, LocalRanks
from nbddp._launch import errors
from nbddp._launch.run import RunState
from nbddp._protocol import messages
from nbddp._transfer.mirror import Mirror
from nbddp._transfer.segment import Segment

TICK = 0.1
_CAUSE_WAIT = 1.0  # seconds for which a lost connection waits for the failure that explains it


class Watcher(Protocol):
    """The display. It reads the run's state when it is refreshed."""

    def refresh(self) -> None: ...

    def write(self, rank: int, stream: str, text: str) -> None: ...

    def note(self, text: str) -> None: ...

    def remark(self, text: str) -> None: ...

    def show(self, rank: int, output: messages.Show) -> None: ...

    def close(self) -> None: ...


class Reply(NamedTuple):
    rank: int
    message: Any
    segment: Segment | None


class Supervisor:
    def __init__(self, ranks: LocalRanks, state: RunState, watcher: Watcher) -> None:
        self.ranks = ranks
        self.state = state
        self.watcher = watcher
        self.failures: list[Reply] = []
        self._replies: list[Reply] = []
        self._segments = contextlib.ExitStack()
        self._first_failure_at = 0.0

    def close(self) -> None:
        self._segments.close()

    def listen(self, timeout: float = TICK) -> None:
        self.record(self.ranks.poll(timeout))
        self.watcher.refresh()

    def record(self, events: list[Event]) -> None:
        for rank, message, fd in events:
            segment = None if fd is None else self._segments.enter_context(Segment(fd))
            match message:
                case messages.Output(stream, text):
                    self.state.output.setdefault(rank, []).append(text)
                    if rank in self.state.shown:
                        self.watcher.write(rank, stream, text)
                case messages.Show():
                    self.watcher.show(rank, message)
                    self.ranks.send(rank, messages.Shown())
                case messages.Note(text):
                    self.watcher.note(text)
                case messages.Progress(bars, metrics):
                    self.state.metrics._add(rank, metrics)
                    for bar in bars:
                        self.state.bars[bar.id] = bar
                        if bar.closed and not bar.leave:
                            del self.state.bars[bar.id]
                case messages.Raised() | messages.RankExited():
                    self._first_failure_at = self._first_failure_at or time.monotonic()
                    self.failures.append(Reply(rank, message, segment))
                case _:
                    self._replies.append(Reply(rank, message, segment))

    def replies(self, kind: type) -> dict[int, Reply]:
        return {reply.rank: reply for reply in self._replies if isinstance(reply.message, kind)}

    def take(self, kind: type) -> dict[int, Reply]:
        replies = self.replies(kind)
        self._replies = [reply for reply in self._replies if not isinstance(reply.message, kind)]
        return replies

    def send(self, message: object, ranks: Iterable[int] | None = None) -> None:
        for rank in list(self.ranks.alive if ranks is None else ranks):
            self.ranks.send(rank, message)

    def ticks(self, seconds: float) -> Iterator[None]:
        """Listen until the caller stops iterating, or the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            yield
            if (left := deadline - time.monotonic()) <= 0:
                return
            self.listen(min(TICK, left))

    def has_fatal_failure(self) -> bool:
        return any(getattr(failure.message, "fatal", True) for failure in self.failures)

    def lost_a_connection(self) -> bool:
        return any(getattr(failure.message, "from_peer", False) for failure in self.failures)

    def first_failure(self, *, settled: bool = False) -> Reply | None:
        """The failure to report, once that is certain. `settled` says that no other can follow."""
        # A death comes with no time, but nothing that a peer raises can kill a rank.
        deaths = [each for each in self.failures if isinstance(each.message, messages.RankExited)]
        raised = sorted((each for each in self.failures if each not in deaths), key=lambda each: each.message.at)
        causes = [each for each in raised if not each.message.from_peer] + deaths
        if causes:
            return causes[0]
        everyone = settled or len(raised) == self.ranks.size
        return raised[0] if raised and (everyone or time.monotonic() > self._first_failure_at + _CAUSE_WAIT) else None

    def error_for(self, failure: Reply, mirror: Mirror) -> BaseException:
        if failure.segment is None:
            return errors.death(failure.message, "".join(self.state.output.get(failure.rank, ())))
        return errors.raised(failure.message.error, failure.rank, self.ranks.size, mirror, failure.segment)
