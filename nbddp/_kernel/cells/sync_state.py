"""The kernel's record of what the live ranks have: what to send for a cell, and how to take its changes."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from nbddp._devices import accelerator
from nbddp._kernel.capture import carried, history, placeholder, rewrapping, sending, stale_ids
from nbddp._kernel.capture.placeholder import NOTHING, Placeholder
from nbddp._kernel.cells.kept import Kept
from nbddp._kernel.options import Options
from nbddp._kernel.returns import writeback
from nbddp._protocol import messages
from nbddp._transfer.bulk.block import MOST_NODES, Block
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.payload import Preamble
from nbddp._transfer.state import code, settings, slots
from nbddp._transfer.table import delta, kinds
from nbddp._transfer.table.entries import Entry, Survey, below, held_by
from nbddp._transfer.table.object_table import ObjectTable
from nbddp._transfer.table.variables import Variables


@dataclass
class Needs:
    """The variables that a cell mentions."""

    reads: Collection[str]  # before it assigns them
    guesses: Collection[str] = ()  # in the text of a magic: sent if they can be
    stores: Collection[str] = ()
    codes: Collection[Any] = ()


@dataclass
class Shipment:
    survey: Survey
    bindings: dict[str, Any]
    updates: list[Entry]
    preamble: Preamble
    notes: list[str]
    overwritten: list[str]  # variables that differed between the ranks until now
    sent: dict[int, list[Entry]]  # what each rank gets whole


class SyncState:
    def __init__(self, size: int) -> None:
        self.table = ObjectTable(in_kernel=True)
        self.differing: set[str] = set()  # variables whose value is not the same on all ranks
        self.wrapped: set[str] = set()  # variables that are a wrapper there and the bare model here
        self.behind: dict[int, str] = {}  # objects whose newer value stayed on the ranks, and a name for each
        self.kept = Kept()
        self.hidden = carried.HiddenVariables()
        self._cache_clears = history.current().cache_clears
        self._replaced: dict[str, Any] = {}  # the notebook's own value, where a variable has another rank's for now
        self._up_to_date: set[str] = set()  # sharded models that are behind in form only
        self._variables = Variables(self.table)
        self._lacking: list[set[int]] = [set() for _ in range(size)]  # keys that a rank does not know
        self._extra: list[set[int]] = [set() for _ in range(size)]  # keys that it knows and we do not

    def placeholders(self) -> dict[str, Placeholder]:
        namespace = code.namespace()
        return {name: namespace[name] for name in self._variables if _is_placeholder(name, namespace.get(name))}

    def newer_on_ranks(self, objects: Iterable[Any]) -> list[str]:
        """The variables that stayed there with a newer value of any of these."""
        each_alone = (one for obj in objects for one in (obj.contents() if type(obj) is Block else [obj]))
        entries = self.table.entries_of(each_alone) if self.behind else ()
        return sorted({self.behind.get(entry.key, "") for entry in entries} & self.placeholders().keys())

    def tidy(self, assigned: Collection[str] = ()) -> messages.Forget | None:
        """Let go of the variables that the notebook has assigned or deleted. The ranks must do the same."""
        names = [name for name in self._variables if name in assigned or self._variables.is_rebound(name)]
        names += [name for name in self.differing if name not in self._variables and name in code.namespace()]
        for name in names:
            self._variables.forget(name)
        self.differing.difference_update(names)
        self.wrapped.difference_update(names)
        self.kept.names.difference_update(names)
        rewrapping.forget_variables(names)
        self._replaced = {name: each for name, each in self._replaced.items() if name not in names}
        self.table.collect()
        self._follow_splits()
        keys, self.table.dropped, self.table.added = self.table.dropped, set(), set()
        for key in keys:
            self.behind.pop(key, None)
        for lacking, extra in zip(self._lacking, self._extra, strict=True):
            extra |= keys - lacking  # until the rank says that it dropped them too
            lacking -= keys
        return messages.Forget(names, list(keys)) if names or keys else None

    def prepare(self, needs: Needs, *, push: bool = False) -> Shipment:
        """Raises if the cell cannot run. With `push`, the notebook's values go whether they changed or not."""
        table = self.table
        table.round += 1
        notes: list[str] = []
        table.resting = () if push else self.kept.unchanged_memory()
        try:
            survey = self._survey(needs)
            if not push and (hidden := self.hidden.refresh(table, Survey(list(survey.entries)), notes)):
                survey.merge(self._survey(Needs(hidden)))
        finally:
            table.resting = ()
        notes += () if push else stale_ids.notes(table, survey, {}, needs.codes)
        closures = self._closures(survey, needs.reads if push else ())
        rebind = set()
        for name, entries in closures.items():
            if push and name in needs.reads:
                table.touch(held_by(entries[:1]))
                rebind.add(name)
            elif any(entry.dirty and entry.key in self.behind for entry in entries):
                self._refuse_conflict(entries)
            elif self._is_uneven(name, entries) and (path := _leading_to_changes(entries)) is not None:
                # A rank's own containers may not lead to the object that changed, and its other parts may differ.
                whole = held_by(entries[:1]) if name in self.differing else []
                table.touch(each for each in dict.fromkeys([*path, *whole]) if self._can_replace(each))
                rebind.add(name)
        bindings = {
            name: value
            for name, value in survey.names.items()
            if not _is_placeholder(name, value) and (name in rebind or self._variables.must_be_sent(name))
        }
        updates = [entry for entry in survey.entries if entry.dirty and entry.shared]
        clears, self._cache_clears = self._cache_clears, history.current().cache_clears
        to_wrap = rewrapping.attributes(entry.obj for entry in survey.entries if not entry.shared)
        preamble = Preamble(carried.imports(), to_wrap, clears != self._cache_clears)
        overwritten = sorted(map(slots.shown, self.differing & bindings.keys()))
        return Shipment(survey, bindings, updates, preamble, notes, overwritten, {})

    def _closures(self, survey: Survey, pushed: Collection[str]) -> dict[str, list[Entry]]:
        """With no blocks in what may be sent again although it is unchanged, since a block cannot change in place."""
        while True:
            self.table.follow_splits(survey)
            self._follow_splits()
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
            self.table.singly(blocks)

    def _follow_splits(self) -> None:
        for keys in (*self._lacking, *self._extra):
            self.table.make_single(keys)

    def _can_replace(self, entry: Entry) -> bool:
        return entry.key not in self.behind and entry.kind is not kinds.WRAPPER and entry.error is None

    def _survey(self, needs: Needs) -> Survey:
        table = self.table
        survey = table.survey((), needs.reads)
        sending.add_names_looked_up(table, survey, needs.codes, [], needs.guesses)
        seen: set[str] = set()
        while waiting := [
            name for name, value in survey.names.items() if _is_placeholder(name, value) and name not in seen
        ]:
            seen.update(waiting)
            reads = [read for name in waiting for read in survey.names[name]._nbddp_stays.reads]
            survey.merge(table.survey([entry.obj for entry in self._variables.held(waiting)], reads))

        for name, value in list(survey.names.items()):
            lost = _is_placeholder(name, value) and name not in self._variables
            broken = [entry for entry in self._closure(name, value) if entry.error is not None]
            if (lost or broken) and name in needs.stores:
                del survey.names[name]  # such as last cell's `f`, where this one opens a file of its own
            elif lost:
                raise NameError(placeholder.explanation(value))
            elif broken:
                roots = {root: survey.names[root] for root in needs.reads if root in survey.names}
                sending.refuse_unsendable(table, roots or {name: value}, broken)
        wanted = [entry for item in survey.names.items() for entry in self._closure(*item)[:1]]
        survey.entries = below([*wanted, *self._variables.held(seen)])
        return survey

    def _closure(self, name: str, value: Any) -> list[Entry]:
        return below(self._variables.held([name]) if _is_placeholder(name, value) else self.table.entries_of([value]))

    def _is_uneven(self, name: str, entries: list[Entry]) -> bool:
        if name not in self._variables:
            return False
        return name in self.differing or any(
            entry.key in lacking for lacking in self._lacking if lacking for entry in entries
        )

    def _refuse_conflict(self, entries: list[Entry]) -> None:
        name = next(self.behind[entry.key] for entry in entries if entry.dirty and entry.key in self.behind)
        if name not in self.placeholders():
            raise RuntimeError(
                f"{slots.shown(name)} was changed here, and on the ranks it has gained a part that cannot be sent. "
                f"`%ddp push {name}` gives the ranks the notebook's."
            )
        raise RuntimeError(
            f"{name} was changed both here and on the ranks, where its newer value stayed. Choose one: "
            f"`%ddp pull {name}` takes the ranks' value, and `%ddp push {name}` the notebook's."
        )

    def pack(self, shipment: Shipment, outbox: delta.Outbox, value: Any) -> list[Span]:
        """A delta for each rank. They are one and the same unless a rank lacks something."""
        reached = {entry.key for entry in shipment.survey.entries}
        packed: dict[frozenset[int], tuple[Span, list[Entry]]] = {}
        spans = []
        for rank, all_lacking in enumerate(self._lacking):
            lacking = frozenset(all_lacking & reached)
            if lacking not in packed:

                def has(entry: Entry, lacking: frozenset[int] = lacking) -> bool:
                    return entry.shared and entry.key not in lacking

                updates = list(filter(has, shipment.updates))
                new = outbox.new_entries(shipment.bindings.values(), updates, has)
                outbox.expect(shipment.survey.names, [*updates, *new])
                span = sending.pack(outbox, value, bindings=shipment.bindings, updates=updates, new=new, has=has)
                packed[lacking] = span, new
            span, shipment.sent[rank] = packed[lacking]
            spans.append(span)
        return spans

    def commit(self, shipment: Shipment) -> None:
        """The ranks have loaded their deltas."""
        for rank, new in shipment.sent.items():
            for entry in new:
                entry.shared = True
                self._lacking[rank].discard(entry.key)
        for entry in shipment.updates:
            self.behind.pop(entry.key, None)
        self.table.agree(shipment.survey.entries)
        for name in shipment.bindings:
            self._variables.agree(name)
            self._replaced.pop(name, None)
        self.differing.difference_update(shipment.bindings)

    def note_keys(self, rank: int, changes: messages.Changes) -> None:
        for entry in filter(None, map(self.table.entry_for, changes.moved)):
            entry.obj.moved_on_ranks = True
        for keys in (changes.added, changes.dropped):
            self.table.make_single(keys)
        self._lacking[rank] |= {key for key in changes.dropped - changes.added if self.table.entry_for(key)}
        self._follow_splits()
        self._extra[rank] |= changes.added
        self._extra[rank] -= changes.dropped | {key & ~MOST_NODES for key in changes.dropped}

    def compare(self, reports: list[messages.Changes]) -> list[str]:
        """Note which of the variables that a cell changed now differ between the ranks, and give those."""
        differ = []
        for name in sorted({name for report in reports for name in report.digests}):
            if len({report.digests.get(name, "unchanged") for report in reports}) > 1:
                self.differing.add(name)
                weights = {report.weight_digests.get(name) for report in reports}
                differ += [name] if None in weights or len(weights) > 1 else []
            else:
                self.differing.discard(name)
        return differ

    def take(self, changes: messages.Changes, segment: Segment, ranks: Options) -> list[str]:
        """Bring rank 0's changes into the notebook: all of them or, if this raises, none. Gives lines to show."""
        if not isinstance(changes.delta, tuple):
            raise ValueError(changes.delta)
        table = self.table
        delivery = delta.unpack(table, segment, changes.delta, copy=True)
        may_move = delivery.loader.new_memory and (ranks.gpus is not None or accelerator.is_in_use())
        owners = [entry.obj for entry in table.entries() if kinds.is_stateful(type(entry.obj))] if may_move else []
        notes = writeback.apply(delivery, owners, ranks, changes.gpu_peak)
        delivery.enter()
        settings.write(delivery.value or {})
        for lacking, extra in zip(self._lacking, self._extra, strict=True):
            # A rank that has a block has its nodes.
            lacking.update(key for key in delivery.new[0] if key not in extra and key & ~MOST_NODES not in extra)
            extra.difference_update(delivery.new[0])
        for entry, _ in delivery.updates:
            self.behind.pop(entry.key, None)
        self.behind.update(changes.withheld)
        for key in changes.withheld:
            table.entry_for(key)  # which splits its block
        self._up_to_date.difference_update(name for name in changes.withheld.values() if changes.weights is not None)
        for name in delivery.bindings:
            self._variables.agree(name)
        self.wrapped = self.wrapped.difference(delivery.bindings).union(changes.wrapped)
        rewrapping.forget_variables(delivery.bindings)
        rewrapping.note_variables(changes.wrapped)
        for key, attribute, options in changes.wrapped_in:
            if (holder := table.entry_for(key)) is not None:
                rewrapping.note_attribute(holder.obj, attribute, options)
        for name in self._replaced.keys() & changes.digests.keys():
            own = self._replaced.pop(name)
            if name not in delivery.bindings and name in code.namespace():
                code.namespace()[name] = own  # which has just taken rank 0's changes
                self._variables.agree(name)
        return notes

    def watch_kept(self) -> None:
        """After a cell."""
        self.kept.watch(held_by(self._variables.held(self.kept.names)))

    def release_kept(self, name: str) -> None:
        """The notebook and the ranks have the same value of it again."""
        self.kept.names.discard(name)
        for entry in below(self._variables.held([name])):
            self.behind.pop(entry.key, None)
        self.watch_kept()

    def take_weights(self, name: str, weights: dict[str, Any]) -> str | None:
        """Of a model that stays sharded on the ranks. Gives the reason if the notebook's cannot take them."""
        model = code.namespace().get(name)
        if not issubclass(type(model), nn.Module) or self.table.entry_of(model) is None:
            return "the notebook has no such model"
        own = model.state_dict()  # type: ignore[union-attr]
        if {key: getattr(each, "shape", None) for key, each in own.items()} != {
            key: getattr(each, "shape", None) for key, each in weights.items()
        } or any(getattr(each, "is_meta", False) for each in own.values()):
            return "the notebook's has another structure"
        model.load_state_dict(weights)  # type: ignore[union-attr]
        self.table.agree(self.table.survey([model]).entries)
        self._up_to_date.add(name)
        return None

    def take_copy(self, name: str, changes: messages.Changes, segment: Segment) -> None:
        """Another rank's value. It does not count as a change of the notebook's, so each rank keeps its own."""
        if not isinstance(changes.delta, tuple):
            raise ValueError(changes.delta)
        own = self._variables.held([name])  # which other variables of the ranks, sent or yet to be, may refer to
        if name in self._variables:
            self._replaced.setdefault(name, code.namespace()[name])
        delta.unpack(self.table, segment, changes.delta, copy=True).apply()
        self.table.agree(entry for entry in self.table.survey(names=[name]).entries if not entry.shared)
        self._variables.agree(name, dict.fromkeys([*self.table.entries_of([code.namespace()[name]]), *own]))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            code.namespace().pop(name, None)
            self._variables.forget(name)

    def leave_on_ranks(self, name: str, stays: messages.Stays) -> bool:
        """Put a placeholder under the name. False if it had one already."""
        namespace = code.namespace()
        self.table.make_single(keys := set(stays.keys))
        held = self.table.singly(filter(None, map(self.table.entry_for, keys)))
        old = namespace.get(name, NOTHING)
        was_there = _is_placeholder(name, old) and name in self._variables
        older = old._nbddp_older if was_there else old
        namespace[name] = Placeholder(name, stays, older if any(entry.obj is older for entry in held) else NOTHING)
        self._variables.agree(name, held)
        return not was_there

    def restore_older(self, name: str) -> bool:
        """Give the notebook its own object back in place of a placeholder, if it had one."""
        held = self.placeholders().get(name)
        if held is None or held._nbddp_older is NOTHING:
            return False
        code.namespace()[name] = held._nbddp_older
        self._variables.agree(name)
        return True

    def close(self) -> tuple[list[str], list[str]]:
        """The ranks are gone. Gives the variables that only they had, and those of which they had a newer value."""
        lost, outdated = [], set(self.behind.values()) - self._up_to_date
        carried.forget_hidden_variables()
        for name, held in self.placeholders().items():
            if self.restore_older(name):
                outdated.add(name)
            else:
                placeholder.mark_lost(held)
                lost.append(name)
        self._variables, self.kept = Variables(self.table), Kept()
        self.table.clear()
        return lost, sorted(map(slots.shown, outdated.difference(lost)))


def _is_placeholder(name: str, value: Any) -> bool:
    return type(value) is Placeholder and value._nbddp_name == name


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
