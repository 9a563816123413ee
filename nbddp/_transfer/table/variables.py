"""The variables that the kernel and the ranks agreed on, as one side last saw them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nbddp._transfer.state import code
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.object_table import ObjectTable

_MISSING = object()


class _Agreed(NamedTuple):
    value: Any
    held: list[Entry]
    at: int


class Variables:
    def __init__(self, table: ObjectTable) -> None:
        self._table = table
        self._agreed: dict[str, _Agreed] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._agreed

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._agreed))

    def agree(self, name: str, held: Iterable[Entry] | None = None) -> None:
        """Take the variable's value as agreed. Its entry, or the `held` ones, then stay in the table."""
        value = code.namespace()[name]
        entries = self._table.entries_of([value]) if held is None else list(held)
        for entry in entries:
            self._table.hold(entry)
        self.forget(name)
        self._agreed[name] = _Agreed(value, entries, self._table.clock)

    def forget(self, name: str) -> None:
        for entry in self._agreed.pop(name).held if name in self._agreed else ():
            self._table.release(entry)

    def let_go(self) -> None:
        """Of the values that were taken out of the table. Their variables count as assigned."""
        for name, agreed in self._agreed.items():
            if any(entry.obj is None for entry in agreed.held):
                self._agreed[name] = _Agreed(object(), [], agreed.at)

    def held(self, names: Iterable[str]) -> list[Entry]:
        return [entry for name in names if name in self._agreed for entry in self._agreed[name].held]

    def is_rebound(self, name: str) -> bool:
        """Assigned or deleted since."""
        agreed = self._agreed.get(name)
        return code.namespace().get(name, _MISSING) is not (_MISSING if agreed is None else agreed.value)

    def must_be_sent(self, name: str) -> bool:
        """Rebound, or changed in a way that the other side cannot follow in place. Survey it first."""
        if self.is_rebound(name):
            return True
        entry = self._table.entry_of(self._agreed[name].value)
        return entry is not None and entry.replaced_at > self._agreed[name].at
