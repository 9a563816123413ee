"""Cuts one process's order into one rank's batches. Its units are indices, or with a `size` of 1, whole batches."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nbddp._training.data.feeds import even_parts


class Cut(NamedTuple):
    units: list[Any]
    repeats: int = 0  # of the last ones


class Share(NamedTuple):
    rank: int
    ranks: int
    size: int  # units in a batch
    drop_last: bool

    def steps(self, length: int) -> int:
        return (math.floor if self.drop_last else math.ceil)(length / (self.ranks * self.size))

    def kept(self, length: int) -> int:
        return min(length, self.steps(length) * self.ranks * self.size)


def interleaved(order: Iterable[Any], share: Share, *, pads: bool = True) -> Iterator[Cut]:
    """For training: the ranks' batches at one step are together one process's batch. The order may be endless.

    All ranks get equally many units. Those that are lacking are the order's first ones again.
    """
    rank, ranks, size, drop_last = share
    units, first = iter(order), None
    while turn := list(itertools.islice(units, ranks * size)):
        first = first or turn[:ranks]
        own = turn[rank::ranks]
        if len(turn) < ranks * size and drop_last:
            return
        if pads and len(own) * ranks < len(turn):
            yield Cut([*own, first[(rank - len(turn) % ranks) % len(first)]], 1)
        elif own:
            yield Cut(own)


def in_blocks(order: Sequence[Any], share: Share, *, evenly: bool) -> Iterator[Cut]:
    """Each unit once, and rank 0 has the first ones.

    With `evenly`, a rank that would be a batch short makes two of its last, if that has two units.
    """
    block = even_parts(share.kept(len(order)), share.ranks)[share.rank]
    starts = list(block[:: share.size])
    if evenly and len(starts) < share.steps(len(order)) <= len(block):
        starts.append(starts[-1] + share.size // 2)
    for start, end in itertools.pairwise([*starts, block.stop]):
        yield Cut(list(order[start:end]))


def by_step(order: Sequence[Any], share: Share) -> Iterator[Cut]:
    """Each unit once, and each step has the next ones. A last step too short for all borrows from the one before."""
    length = share.kept(len(order))
    starts = list(range(0, length, share.ranks * share.size))
    if len(starts) > 1 and length - starts[-2] >= 2 * share.ranks:
        starts[-1] = min(starts[-1], length - share.ranks)
    for start, end in itertools.pairwise([*starts, length]):
        if own := even_parts(end - start, share.ranks)[share.rank]:
            yield Cut(list(order[start + own.start : start + own.stop]))
