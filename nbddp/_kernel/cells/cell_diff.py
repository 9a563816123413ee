"""Finds what the live ranks lack for a cell, and refuses a cell whose variables cannot be sent."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from nbddp._kernel.capture import carried, sending, stale_ids
from nbddp._sync import placeholder
from nbddp._sync.placeholder import stands_for
from nbddp._sync.rank_keys import RankKeys
from nbddp._sync.replica import ChangeSet, Replica
from nbddp._sync.variable_states import Newest, VariableStates
from nbddp._transfer.state import slots
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry, Survey, below, held_by


@dataclass
class Needs:
    """The variables that a cell mentions."""

    reads: Collection[str]  # before it assigns them
    guesses: Collection[str] = ()  # sent if they can be, such as those in the text of a magic
    stores: Collection[str] = ()
    codes: Collection[Any] = ()


class CellDiff:
    """For one cell or push. It only reads the variables' states."""

    def __init__(self, replica: Replica, states: VariableStates, rank_keys: RankKeys) -> None:
        self.notes: list[str] = []
        self._replica, self._table = replica, replica.table
        self._states, self._stale = states, states.stale_keys()
        self._rank_keys = rank_keys

    def for_cell(self, needs: Needs, hidden: carried.HiddenVariables) -> ChangeSet:
        table = self._table
        table.resting = self._states.unread_memory()
        try:
            survey = self._survey(needs)
            if names := hidden.refresh(table, Survey(list(survey.entries)), self.notes):
                survey.merge(self._survey(Needs(names)))
        finally:
            table.resting = ()
        self.notes += stale_ids.notes(table, survey, {}, needs.codes)
        return self._diff(survey, ())

    def for_push(self, needs: Needs) -> ChangeSet:
        """The notebook's values go whether they changed or not."""
        return self._diff(self._survey(needs), needs.reads)

    def _diff(self, survey: Survey, pushed: Collection[str]) -> ChangeSet:
        rebind = set()
        for name, entries in self._closures(survey, pushed).items():
            if name in pushed:
                self._table.touch(held_by(entries[:1]))
                rebind.add(name)
            elif conflicts := [each for each in entries if each.dirty and each.key in self._stale]:
                raise RuntimeError(self._conflict(self._stale[conflicts[0].key]))
            elif self._is_uneven(name, entries) and (path := _leading_to_changes(entries)) is not None:
                # A rank's own containers may not lead to the object that changed, and its other parts may differ.
                whole = held_by(entries[:1]) if self._states[name].differs else []
                self._table.touch(each for each in dict.fromkeys([*path, *whole]) if self._can_replace(each))
                rebind.add(name)
        own = (name for name, value in survey.names.items() if not stands_for(name, value))
        return self._replica.diff(survey, [name for name in own if name in rebind or self._replica.must_be_sent(name)])

    def _closures(self, survey: Survey, pushed: Collection[str]) -> dict[str, list[Entry]]:
        """With no blocks in what may be sent again although it is unchanged, since a block cannot change in place."""
        while True:
            self._table.follow_splits(survey)
            self._rank_keys.follow_splits()
            closures = {name: self._closure(name, value) for name, value in survey.names.items()}
            blocks = {
                entry: None
                for name, entries in closures.items()
                if name in pushed or (self._is_uneven(name, entries) and any(each.dirty for each in entries))
                for entry in entries
                if entry.kind is kinds.BULK and entry.shared
            }
            if not blocks:
                return closures
            self._table.singly(blocks)

    def _can_replace(self, entry: Entry) -> bool:
        return entry.key not in self._stale and entry.kind is not kinds.WRAPPER and entry.error is None

    def _survey(self, needs: Needs) -> Survey:
        table = self._table
        survey = table.survey((), needs.reads)
        sending.add_names_looked_up(table, survey, needs.codes, [], needs.guesses)
        seen: set[str] = set()
        while waiting := [name for name, value in survey.names.items() if stands_for(name, value) and name not in seen]:
            seen.update(waiting)
            reads = [read for name in waiting for read in survey.names[name]._nbddp_stays.reads]
            survey.merge(table.survey([entry.obj for entry in self._replica.held(waiting)], reads))

        for name, value in list(survey.names.items()):
            lost = stands_for(name, value) and name not in self._replica
            broken = [entry for entry in self._closure(name, value) if entry.error is not None]
            if (lost or broken) and name in needs.stores:
                del survey.names[name]  # such as last cell's `f`, where this one opens a file of its own
            elif lost:
                raise NameError(placeholder.explanation(value))
            elif broken:
                roots = {root: survey.names[root] for root in needs.reads if root in survey.names}
                sending.refuse_unsendable(table, roots or {name: value}, broken)
        wanted = [entry for item in survey.names.items() for entry in self._closure(*item)[:1]]
        survey.entries = below([*wanted, *self._replica.held(seen)])
        return survey

    def _closure(self, name: str, value: Any) -> list[Entry]:
        return below(self._replica.held([name]) if stands_for(name, value) else self._table.entries_of([value]))

    def _is_uneven(self, name: str, entries: list[Entry]) -> bool:
        return name in self._replica and (self._states[name].differs or any(self._rank_keys.lacking(entries)))

    def _conflict(self, name: str) -> str:
        if self._states[name].newest is Newest.HERE:
            return (
                f"{slots.shown(name)} was changed here, and on the ranks it has gained a part that cannot be sent. "
                f"`%ddp push {name}` gives the ranks the notebook's."
            )
        return (
            f"{name} was changed both here and on the ranks, where its newer value stayed. Choose one: "
            f"`%ddp pull {name}` takes the ranks' value, and `%ddp push {name}` the notebook's."
        )


def _leading_to_changes(entries: list[Entry]) -> list[Entry] | None:
    """The unchanged holders of changed objects, up to the variable. None if nothing changed."""
    found = [entry for entry in entries if entry.dirty]
    if not found:
        return None
    holders: dict[Entry, list[Entry]] = {}
    for entry in entries:
        for child in entry.children:
            holders.setdefault(child, []).append(entry)
    seen = set(found)
    for entry in found:
        fresh = [holder for holder in dict.fromkeys(holders.get(entry, ())) if holder not in seen]
        seen.update(fresh)
        found += fresh
    return [entry for entry in found if not entry.dirty and entry.kind is not kinds.WRAPPER]
