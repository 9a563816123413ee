"""Takes all ranks through equally many steps, where their sources may end at different lengths.

It begins once the loop has shown that its ranks wait for each other, so one rank may still look at a loader alone.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from nbddp._devices import accelerator, backends, object_collectives
from nbddp._training import ranks
from nbddp._training.data.feeds import Feed, Step


def together(feed: Feed, begins: Callable[[], bool], *, hands_over: bool) -> Iterator[Step]:
    """The feed's steps. `begins` is asked after each, and must first say yes after the same one on all ranks.

    A rank that has run out repeats its last batch. With `hands_over` it gets another rank's while there are any.
    """
    stock = _Stock(feed)
    for last in feed.steps:
        stock.drawn += 1
        yield last
        if begins():
            yield from _in_lockstep(stock, last, hands_over)
            return


def _in_lockstep(stock: _Stock, last: Step, hands_over: bool) -> Iterator[Step]:
    while max(counts := stock.counts_of_all()) > 0:
        for _ in range(min(counts)):
            yield (last := stock.take())
        if min(counts) == 0:
            got = _hand_over(stock) if hands_over else None
            if got is None and counts[ranks.rank()]:
                got = stock.take()
            yield (last := Step(last.batch, last.rows, last.rows) if got is None else got)


def _hand_over(stock: _Stock) -> Step | None:
    """A collective. The ranks that have no batch get one each from those that have most."""
    stock.fill(ranks.world_size())
    counts, rank = _of_all(len(stock.loaded)), ranks.rank()
    sent = {}
    for taker in [each for each, count in enumerate(counts) if count == 0]:
        giver = counts.index(max(counts))
        if counts[giver] > 1:
            counts[giver] -= 1
            if giver == rank:
                sent[taker] = stock.take()._replace(trimmed=None)
    return next((each[rank] for each in object_collectives.gather(sent) if rank in each), None)


class _Stock:
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self.loaded: deque[Step] = deque()
        self.drawn = feed.skipped

    def fill(self, count: int) -> None:
        while len(self.loaded) < count and (step := next(self._feed.steps, None)) is not None:
            self.loaded.append(step)
            self.drawn += 1

    def take(self) -> Step:
        self.fill(self._feed.read_ahead + 1 if self._feed.read_ahead > 1 else 1)
        return self.loaded.popleft()

    def counts_of_all(self) -> list[int]:
        """A collective. How many more batches each rank is sure to have."""
        if self._feed.count is None:
            self.fill(self._feed.read_ahead)
        return _of_all(len(self.loaded) + max(0, (self._feed.count or 0) - self.drawn))


def _of_all(count: int) -> list[int]:
    counts = torch.zeros(ranks.world_size(), dtype=torch.int64, device=backends.device_for(accelerator.CPU))
    counts[ranks.rank()] = count
    dist.all_reduce(counts)
    return counts.tolist()
