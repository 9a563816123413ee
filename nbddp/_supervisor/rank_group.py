"""A job's ranks, with the replies of theirs that outlive the moment of arrival."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Generic, NamedTuple, TypeVar

from nbddp._cluster.base import Ranks
from nbddp._compat.debug_log import log
from nbddp._protocol import messages
from nbddp._transfer.memory.segment import Segment

_M = TypeVar("_M", covariant=True)
_Kind = TypeVar("_Kind", bound=messages.FromRank)


class Reply(NamedTuple, Generic[_M]):
    rank: int
    message: _M
    segment: Segment | None = None

    @property
    def memory(self) -> Segment:
        """For a message that always comes with a segment."""
        assert self.segment is not None
        return self.segment


class RankGroup:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._replies: list[Reply[messages.FromRank]] = []
        self._segments = contextlib.ExitStack()

    def send(self, message: messages.Order, to: Iterable[int] | None = None, fd: int | None = None) -> None:
        """By default to all that are alive. It never waits."""
        for rank in list(self.ranks.alive if to is None else to):
            log.debug("to rank %d: %s", rank, type(message).__name__)
            self.ranks.send(rank, message, fd)

    def hold(self, segment: Segment | None) -> None:
        """Until `close`."""
        if segment is not None:
            self._segments.enter_context(segment)

    def add(self, reply: Reply[messages.FromRank]) -> None:
        self._replies.append(reply)

    def replies(self, kind: type[_Kind]) -> dict[int, Reply[_Kind]]:
        """Each rank's latest."""
        return {rank: Reply(rank, each, segment) for rank, each, segment in self._replies if isinstance(each, kind)}

    def take(self, kind: type[_Kind]) -> dict[int, Reply[_Kind]]:
        replies = self.replies(kind)
        self._replies = [reply for reply in self._replies if not isinstance(reply.message, kind)]
        return replies

    def close(self) -> None:
        self._segments.close()
