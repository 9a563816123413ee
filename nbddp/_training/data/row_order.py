"""Remembers which rows the latest passes gave this rank, so that `gather` can put them in the data's order."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nbddp._training.data.feeds import Layout

_MOST_PASSES = 4


@dataclass(eq=False)
class Served:
    """One pass on one rank."""

    layout: Layout
    loader: tuple[Any, ...]  # the same on all ranks
    is_unbatched: bool
    may_gather_in_loop: bool
    evaluates: bool = False
    rows: list[int] = field(default_factory=list)  # by step
    repeats: dict[int, int] = field(default_factory=dict)  # by step, how many of its last rows are
    was_left_out: bool = False  # a helper has seen that the batch is one of repeats
    was_gathered: bool = False

    def lengths(self, *, by_batch: bool) -> list[int]:
        return [min(1, rows) for rows in self.rows] if by_batch else self.rows


in_loop: Served | None = None  # the pass whose batch the loop has
_finished: deque[Served] = deque(maxlen=_MOST_PASSES)  # the latest first


def note_finished(served: Served) -> None:
    """Earlier passes whose results were gathered are dropped, or a later gather might fit one of them by chance."""
    for earlier in [each for each in _finished if each.was_gathered]:
        _finished.remove(earlier)
    _finished.appendleft(served)


def forget() -> None:
    """What is gathered after more training is unlikely to be of the earlier passes."""
    _finished.clear()


def finished() -> list[Served]:
    return [] if in_loop is not None else list(_finished)


def is_at_a_repeat() -> bool:
    """Whether the loop has a batch only so that this rank takes part in its collectives, and no training follows."""
    if in_loop is None or not in_loop.rows or (torch.is_grad_enabled() and not in_loop.evaluates):
        return False
    is_repeat = in_loop.repeats.get(len(in_loop.rows) - 1) == in_loop.rows[-1]
    in_loop.was_left_out |= is_repeat
    return is_repeat


def note_gather(*, cat: bool) -> None:
    for served in _finished if in_loop is None else [in_loop]:
        served.was_gathered |= cat or in_loop is not None
    if cat and in_loop is not None and not in_loop.may_gather_in_loop and len(in_loop.rows) == 2:
        in_loop.may_gather_in_loop = True
        warnings.warn(
            "nbddp did not see this gather when the loop began, and gave each rank one block of the data. Each sample "
            "comes once, but the steps' results are not in the data's order. Gather after the loop, or call "
            "nbddp.gather in the body of the `for` itself.",
            stacklevel=3,
        )


def places(everyones: Sequence[Sequence[Served]], lengths: Sequence[int], holds_batches: bool) -> list[int] | None:
    """The places in the ranks' joined parts at which one process's rows lie, in order.

    None if the parts are not as long as a pass was on each rank, with an entry for each row or for each batch.
    """
    for first in everyones[0]:
        for by_batch in (False, True) if holds_batches or first.is_unbatched else (False,):
            passes = [
                next((each for each in own if _fits(each, first, length, by_batch)), None)
                for own, length in zip(everyones, lengths, strict=True)
            ]
            if passes[0] is first and None not in passes:
                return _places([each for each in passes if each is not None], by_batch)
    return None


def _fits(served: Served, first: Served, length: int, by_batch: bool) -> bool:
    is_alike = (served.layout, served.loader) == (first.layout, first.loader)
    return is_alike and sum(served.lengths(by_batch=by_batch)) == length


def _places(passes: list[Served], by_batch: bool) -> list[int] | None:
    layout = passes[0].layout
    if layout in (Layout.BLOCKS, Layout.OWN) and not any(each.repeats for each in passes):
        return None
    keys, kept = [], []
    with torch.device("cpu"):
        widest = max(max(each.rows, default=1) for each in passes)
        for rank, served in enumerate(passes):
            lengths = torch.tensor(served.lengths(by_batch=by_batch), dtype=torch.int64)
            step = torch.repeat_interleave(lengths)
            row = torch.arange(len(step)) - (lengths.cumsum(0) - lengths)[step]
            real = torch.tensor(served.rows, dtype=torch.int64)
            for at, count in served.repeats.items():
                real[at] -= count
            kept.append(row < real[step])
            if layout is Layout.INTERLEAVED and not by_batch and not served.is_unbatched:
                keys.append((step * widest + row) * len(passes) + rank)
            elif layout in (Layout.INTERLEAVED, Layout.BY_STEP):
                keys.append((step * len(passes) + rank) * widest + row)
            else:
                keys.append(torch.zeros_like(step))
        order = torch.cat(keys).argsort(stable=True)
        return order[torch.cat(kept)[order]].tolist()
