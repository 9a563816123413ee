"""One side's record of what it shares with the other: objects, and the variables that lead to them.

    changes = replica.diff(survey)  ── a delta ──>  other.accept(delivery), once that is applied
    replica.commit(changes)                         or else replica.rollback()

Outside the object table, nothing else marks an object as shared or as agreed.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbddp._transfer.state import code
from nbddp._transfer.table.delta import Delivery
from nbddp._transfer.table.entries import Entry, Survey
from nbddp._transfer.table.object_table import ObjectTable

_MISSING = object()


@dataclass
class ChangeSet:
    """What the other side needs in order to match a survey."""

    survey: Survey
    bindings: dict[str, Any] = field(default_factory=dict)  # the variables to assign
    updates: list[Entry] = field(default_factory=list)  # the shared objects to change in place
    withheld: Collection[Entry] = ()  # these are not sent, and so go on counting as changed
    new: list[Entry] = field(default_factory=list)  # what goes whole; known once the delta is packed


class _Agreed(NamedTuple):
    value: Any
    held: list[Entry]
    at: int


class Replica:
    """As a collection, it has the names of the variables that both sides have agreed on."""

    def __init__(self, table: ObjectTable) -> None:
        self.table = table
        self._agreed: dict[str, _Agreed] = {}
        # Of the last commit. Its entries would keep their objects alive.
        self._updated_keys: list[int] = []
        self._new_keys: list[int] = []

    def __contains__(self, name: object) -> bool:
        return name in self._agreed

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._agreed))

    def diff(self, survey: Survey, names: Iterable[str], *, withheld: Collection[Entry] = ()) -> ChangeSet:
        """Give the survey's changes, with the variables in `names` assigned. This changes nothing."""
        updates = [entry for entry in survey.entries if entry.dirty and entry.shared and entry not in withheld]
        return ChangeSet(survey, {name: survey.names[name] for name in names}, updates, withheld)

    def commit(self, changes: ChangeSet) -> None:
        """The other side has these changes, or is taken to have them until `rollback`."""
        withheld = changes.withheld
        self.table.agree(each for each in changes.survey.entries if not (each in withheld and each.shared))
        for entry in changes.new:
            entry.shared = True
        for name in changes.bindings:
            self.agree(name)
        self._updated_keys = [entry.key for entry in changes.updates]
        self._new_keys = [entry.key for entry in changes.new]

    def rollback(self) -> None:
        """The other side could not load the last commit. Its objects will be in the next diff again."""
        for entry in filter(None, map(self.table.entry_for, self._updated_keys)):
            entry.dirty = entry.shared = True
        for entry in filter(None, map(self.table.entry_for, self._new_keys)):
            entry.dirty = entry.shared = False
        self._updated_keys, self._new_keys = [], []

    def accept(self, delivery: Delivery) -> None:
        """Record a delivery that has been applied, so that none of it counts as a change of this side's."""
        delivery.enter()
        for name in delivery.bindings:
            self.agree(name)

    def overlook(self, entries: Iterable[Entry]) -> None:
        """Count these, as last surveyed, as unchanged, since they got their values from the other side."""
        self.table.agree(entries)

    def unshare(self, keys: Iterable[int]) -> None:
        """The other side has dropped these objects."""
        self.table.make_single(single := set(keys))
        for entry in filter(None, map(self.table.entry_for, single)):
            entry.shared = False

    def agree(self, name: str, held: Iterable[Entry] | None = None) -> None:
        """Take the variable's value as agreed. Its entry, or the `held` ones, then stay in the table."""
        value = code.namespace().get(name, _MISSING)
        entries = self.table.entries_of([value]) if held is None else list(held)
        for entry in entries:
            self.table.hold(entry)
        self.forget(name)
        self._agreed[name] = _Agreed(value, entries, self.table.clock)

    def forget(self, name: str) -> None:
        if name in self._agreed:
            for entry in self._agreed.pop(name).held:
                self.table.release(entry)

    def clear(self) -> None:
        self._agreed = {}
        self.table.clear()

    def let_go(self) -> None:
        """Drop the values that were taken out of the table. Their variables count as assigned."""
        for name, agreed in self._agreed.items():
            if any(entry.obj is None for entry in agreed.held):
                self._agreed[name] = _Agreed(object(), [], agreed.at)

    def held(self, names: Iterable[str]) -> list[Entry]:
        return [entry for name in names if name in self._agreed for entry in self._agreed[name].held]

    def is_rebound(self, name: str) -> bool:
        """Whether the variable was assigned or deleted since it was agreed."""
        agreed = self._agreed.get(name)
        return code.namespace().get(name, _MISSING) is not (_MISSING if agreed is None else agreed.value)

    def must_be_sent(self, name: str) -> bool:
        """Whether it is rebound, or changed in a way that the other side cannot follow in place. Survey it first."""
        if self.is_rebound(name):
            return True
        entry = self.table.entry_of(self._agreed[name].value)
        return entry is not None and entry.replaced_at > self._agreed[name].at
