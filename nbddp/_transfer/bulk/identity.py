"""Whether two sequences hold the very same objects. Comparing their pointers as memory touches none of the objects."""

from __future__ import annotations

import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Sequence
from typing import Any

_WORD = ctypes.sizeof(ctypes.c_void_p)
_WORTH_IT = 128  # items
_memcmp = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)


def same_objects(now: Sequence[Any], then: Sequence[Any]) -> bool:
    return len(now) == len(then) and is_at(now, then, 0, len(then))


def is_at(now: Sequence[Any], then: Sequence[Any], start: int, count: int) -> bool:
    """Whether `now` is `then[start : start + count]`. Another thread may change `now`, but not `then`."""
    if len(now) != count or start + count > len(then):
        return False
    if count < _WORTH_IT or not {type(now), type(then)} <= {list, tuple} or not _knows_the_layout():
        return all(map(operator.is_, now, then[start : start + count]))
    return _compare(now, then, start, count)


def _items_of(sequence: Sequence[Any]) -> ctypes.c_void_p:
    if type(sequence) is tuple:
        return ctypes.c_void_p(id(sequence) + tuple.__basicsize__)
    return ctypes.c_void_p.from_address(id(sequence) + object.__basicsize__ + _WORD)  # read when it is passed


def _compare(now: Sequence[Any], then: Sequence[Any], start: int, count: int) -> bool:
    arguments = _items_of(now), (_items_of(then).value or 0) + start * _WORD, count * _WORD
    # No bytecode runs between these two steps, so no thread can shorten the list in between.
    steps = itertools.chain(map(operator.ne, map(len, [now]), [count]), itertools.starmap(_memcmp, [arguments]))
    return not any(steps)


@functools.cache
def _knows_the_layout() -> bool:
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        return False
    items = [object(), object()]
    return _compare(items, tuple(items), 0, 2) and not _compare(items, (items[0], None), 0, 2)
