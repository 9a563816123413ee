"""The items of a map, and the reading of an iterator that may have no end."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from torch.utils import data

from nbddp._transfer.memory import free_memory

MOST_FROM_AN_ITERATOR = 10_000_000
_PER_RESULT = 100  # bytes that the kernel needs for each at least


def read_at_most(values: Iterable[Any], most: int, what: str, advice: str) -> list[Any]:
    """Read up to `most` values. Raises ValueError once they take half of the free memory.

    The other half is for their copy. `what` names the argument in the message.
    """
    found: list[Any] = []
    iterator = iter(values)
    used, room = free_memory.used(), math.inf
    while len(found) < most:
        wanted = min(len(found) // 8 + 1, most - len(found))  # so it overshoots the memory by an eighth at most
        before = len(found)
        found += itertools.islice(iterator, wanted)
        if len(found) < before + wanted:
            break
        if (taken := free_memory.used() - used) > 32 << 20:
            room = min(room, taken + min(free_memory.free(), free_memory.addressable()))
            if taken > room / 2:
                count = len(found)
                found.clear()  # or the traceback would keep them
                raise ValueError(
                    f"{what} has not ended after {count:,} values, which take {taken / 2**30:.1f} GiB, half of the "
                    f"free memory. {advice}"
                )
    return found


def count_calls(items: Any, batch_size: int | None) -> int:
    """How often a map calls its function. Raises if that many results can never be held."""
    count = -(-len(items) // (batch_size or 1))
    if not free_memory.fits(count * _PER_RESULT):
        raise ValueError(
            f"items would give {count:,} results, for which the free memory is too small. Give a batch_size, or map "
            "a part at a time."
        )
    return count


def indexable(items: Any) -> Any:
    """Give the items in a form that has a length and an index. An iterator is read to its end."""
    if isinstance(items, (str, bytes, Mapping)):
        raise TypeError(f"items is a {type(items).__name__}. Give a list of what the function is to get.")
    has_index = hasattr(type(items), "__len__") and hasattr(type(items), "__getitem__")
    if has_index and not isinstance(items, (data.IterableDataset, deque)):
        return items
    if not isinstance(items, Iterable):
        raise TypeError(
            f"items must be a sequence, tensor, array, DataFrame, data set or iterator, not {type(items).__name__}."
        )
    advice = (
        "An iterator is read to its end first. Cut it with itertools.islice, or give a data set or a list of paths, "
        "which the ranks read themselves."
    )
    found = read_at_most(items, MOST_FROM_AN_ITERATOR + 1, "items", advice)
    if len(found) > MOST_FROM_AN_ITERATOR:
        found.clear()
        raise ValueError(f"items has not ended after {MOST_FROM_AN_ITERATOR:,} values. {advice}")
    return found
