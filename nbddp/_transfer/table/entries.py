"""The rows of a `ObjectTable`, and walks over what they hold."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbddp._transfer.bulk.block import Block
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.kinds import Kind, Look

CODE = (kinds.CLASS, kinds.FUNCTION)


class Entry:
    __slots__ = (
        *("children", "dirty", "error", "holders", "key", "kind", "layout", "look", "obj"),
        *("replaced_at", "shared", "synced_at"),
    )

    def __init__(self, obj: Any, key: int, kind: Kind) -> None:
        self.obj = obj
        self.key = key
        self.kind = kind
        self.look: Look | None = None
        self.children: Sequence[Entry] = ()
        self.layout: list[Block | None] | None = None  # of a long container: the block, if any, of each run of items
        self.holders = 0  # the entries and the variables that hold it
        self.shared = False  # the other side has an object under this key
        self.dirty = False  # it changed since both sides last agreed
        self.error: opaque.CannotPickle | None = None
        self.synced_at = 0
        self.replaced_at = -1  # when it last changed in a way that needs its holders sent again


def bytes_in(entries: Iterable[Entry]) -> int:
    """Of tensors and arrays."""
    return sum(entry.obj.nbytes for entry in entries if entry.kind is kinds.BYTES or entry.kind is kinds.BULK)


@dataclass
class Survey:
    """What some roots reach."""

    entries: list[Entry] = field(default_factory=list)
    names: dict[str, Any] = field(default_factory=dict)  # the variables, with their values
    guesses: set[str] = field(default_factory=set)  # those of them that the code may look up, and does not name
    of_modules: set[str] = field(default_factory=set)  # those that only the notebook's changes to modules lead to

    def merge(self, other: Survey) -> None:
        self.entries = list(dict.fromkeys([*self.entries, *other.entries]))
        self.names.update(other.names)


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Making many objects in a row would set off one useless collection after another."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def below(starts: Iterable[Entry], enter: Callable[[Entry], bool] = lambda _: True) -> list[Entry]:
    """The entries that `starts` hold, themselves included, as of the last survey."""
    found = dict.fromkeys(filter(enter, starts))
    order = list(found)
    for entry in order:
        for child in entry.children:
            if child not in found and enter(child):
                found[child] = None
                order.append(child)
    return order


def held_by(starts: Iterable[Entry]) -> list[Entry]:
    """The data that these objects hold, as opposed to their classes and functions and what those hold."""
    return below(starts, lambda entry: entry.kind not in CODE)
