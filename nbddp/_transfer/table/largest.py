"""What a slow transfer shows: how far it is, and which variables take the time."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from torch import nn

from nbddp._transfer.state import code, slots
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry, bytes_in, held_by
from nbddp._transfer.table.rows import Rows

PATIENCE = 0.3  # seconds, after which a job is first drawn
_EVERY = 0.1
_MOST_NAMED = 3
_ITEM = 200  # bytes of a tensor that take as long as an item of a container


class Shown(NamedTuple):
    done: int
    total: int | None  # not known while the objects are being looked at
    text: str
    closed: bool = False


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 1 << 30 else f"{count / 2**20:.0f} MiB"


def largest(table: Rows, variables: Mapping[str, Any], sent: Iterable[Entry]) -> str:
    """As `opt (9 MiB), rows (100,000 items)`. What two hold counts for a model, or else the smaller."""
    left, found = set(sent), []
    held = {name: held_by(table.entries_of([value])) for name, value in variables.items()}
    for name in sorted(held, key=lambda name: (not issubclass(type(variables[name]), nn.Module), len(held[name]))):
        own = left.intersection(held[name])
        left -= own
        nbytes = bytes_in(own)
        items = sum(len(entry.obj) for entry in own if entry.layout is not None)
        hidden = sum(entry.look.size for entry in own if entry.look and isinstance(entry.kind, kinds.Opaque))
        if (weight := max(nbytes + hidden, items * _ITEM)) >= 1 << 20:
            amount = size(weight) if weight == nbytes + hidden else f"{items:,} items"
            found.append((weight, f"{slots.shown(name).rpartition(' -> ')[2]} ({amount})"))
    return ", ".join(text for _, text in sorted(found, reverse=True)[:_MOST_NAMED])


class Meter:
    """Tells `show` nothing of a transfer that is quick, and that costs it next to nothing."""

    def __init__(self, show: Callable[[Shown], None], clock: Callable[[], float] = time.monotonic) -> None:
        self._has_shown = False
        self._show, self._clock = show, clock
        self._due = clock() + PATIENCE
        self._name: Callable[[], str] = str
        self._names: str | None = None
        self._reading = ""

    def _is_due(self) -> bool:
        if self._clock() < self._due:
            return False
        self._due, self._has_shown = self._clock() + _EVERY, True
        return True

    def looking_at(self, obj: Any) -> None:
        if self._is_due():
            names = (name for name, value in code.namespace().copy().items() if value is obj and name[0] != "_")
            self._reading = next(names, self._reading)
            self._show(Shown(0, None, f"looking at {self._reading or 'the variables'}"))

    def close(self) -> None:
        self._name = str
        if self._has_shown:
            self._show(Shown(1, 1, "", closed=True))

    def name_with(self, name: Callable[[], str]) -> None:
        self._name, self._names = name, None

    def written(self, done: int, total: int) -> None:
        if self._is_due():
            self._names = self._name() if self._names is None else self._names
            self._show(Shown(done, total, ": ".join(filter(None, [f"{size(done)} of {size(total)}", self._names]))))
