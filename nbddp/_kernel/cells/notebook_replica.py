"""The notebook's side of what it shares with the live ranks. It alone changes the variables' states."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from nbddp._devices import accelerator
from nbddp._kernel.capture import carried, history, rewrapping, sending
from nbddp._kernel.cells.cell_diff import CellDiff, Needs
from nbddp._kernel.cells.remote_weights import MetaVariables
from nbddp._kernel.options import Options
from nbddp._kernel.returns import writeback
from nbddp._protocol import messages
from nbddp._sync import placeholder
from nbddp._sync.placeholder import NOTHING, Placeholder, stands_for
from nbddp._sync.rank_keys import RankKeys
from nbddp._sync.reach import Reach
from nbddp._sync.replica import ChangeSet, Replica
from nbddp._sync.variable_states import Newest, VariableState, VariableStates
from nbddp._transfer.bulk.block import Block
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.payload import Preamble
from nbddp._transfer.state import code, settings, slots
from nbddp._transfer.table import delta, kinds
from nbddp._transfer.table.entries import Entry, below, held_by
from nbddp._transfer.table.object_table import ObjectTable

_OUTPUT_HISTORY = re.compile(r"_{1,3}|_\d+|_oh|Out")


@dataclasses.dataclass
class CellInputs:
    """What goes to the ranks with a cell or a push."""

    changes: ChangeSet
    preamble: Preamble
    notes: list[str]
    sent: dict[int, list[Entry]] = dataclasses.field(default_factory=dict)  # what each rank gets whole


class Losses(NamedTuple):
    """The variables that are the worse for the ranks' end."""

    lost: list[str]  # only they had these
    differed: list[str]
    with_equal_weights: list[str]  # of those that differed, the ones that lose nothing worth naming
    outdated: list[str]  # they had a newer value
    wrapped: list[str]


class NotebookReplica:
    def __init__(self, size: int) -> None:
        self.table = ObjectTable(in_kernel=True)
        self._replica = Replica(self.table)
        self.meta = MetaVariables(self._replica)
        self._states = VariableStates()
        self._rank_keys = RankKeys(self.table, size)
        self._hidden = carried.HiddenVariables()
        self._cache_clears = history.current().cache_clears
        self._reach: Reach | None = None  # made when it is needed, and dropped when a cell has run
        self._reach_is_of: list[str] = []

    # What is where.

    def state_of(self, name: str) -> VariableState:
        return dataclasses.replace(self._states[name])

    def kept(self) -> list[str]:
        return self._states.names(lambda state: state.is_kept)

    def on_ranks(self) -> list[str]:
        """The variables whose newest value can be pulled."""
        return self._states.names(lambda state: state.newest is Newest.ON_RANKS)

    def uneven(self) -> list[str]:
        """The variables of which some rank has another value than the notebook, although both are current."""
        return self._states.names(lambda state: state.differs or state.is_wrapped)

    def behind(self) -> list[str]:
        return self._states.names(lambda state: state.stale)

    def needed_by(self, names: Iterable[str]) -> list[str]:
        """The variables to pull before the notebook uses these, the smallest first."""
        if not (remote := self.on_ranks()):
            return []
        remote.sort(key=lambda name: len(self._states[name].stale))
        if self._reach is None or self._reach_is_of != remote:
            stale = {name: self._entries(self._states[name].stale) for name in remote}
            self._reach = Reach(stale) if self._reach is None else self._reach.after_a_pull(stale)
            self._reach_is_of = remote
        needed = self._reach.of(names)
        return [name for name in remote if name in needed]

    def _entries(self, keys: Iterable[int]) -> list[Entry]:
        return list(filter(None, map(self.table.entry_for, keys)))

    def _held_otherwise(self, leaving: Collection[str]) -> list[str]:
        """Of variables that are about to go, those with stale objects that only the notebook will still hold."""
        remote = self.on_ranks()
        staying = [self._states[name].stale for name in remote if name not in leaving]
        own = {name: self._states[name].stale.difference(*staying) for name in remote if name in leaving}
        if not any(own.values()):
            return []
        reach = Reach({name: self._entries(keys) for name, keys in own.items()}, counts_placeholders=False)
        return sorted(reach.of(name for name in code.namespace().copy() if not _OUTPUT_HISTORY.fullmatch(name)))

    def dropped_while_needed(self) -> list[str]:
        """The variables that the notebook has assigned or deleted, but whose stale objects it holds in another way."""
        return self._held_otherwise(list(filter(self._replica.is_rebound, self.on_ranks())))

    def newer_on_ranks(self, objects: Iterable[Any]) -> list[str]:
        """The variables that stayed there with a newer value of any of these."""
        if not (stale := self._states.stale_keys()):
            return []
        each_alone = (one for obj in objects for one in (obj.contents() if type(obj) is Block else [obj]))
        names = {stale[entry.key] for entry in self.table.entries_of(each_alone) if entry.key in stale}
        return sorted(name for name in names if self._states[name].newest is not Newest.HERE)

    # From the notebook to the ranks.

    def keep(self, names: Iterable[str], *, wanted: bool = True) -> None:
        for name in names:
            self._states.edit(name).is_kept = wanted

    def tidy(self, assigned: Collection[str] = ()) -> messages.Forget | None:
        """Let go of the variables that the notebook has assigned or deleted. The ranks must do the same."""
        replica = self._replica
        names = [name for name in replica if name in assigned or replica.is_rebound(name)]
        differing = self._states.names(lambda state: state.differs)
        names += [name for name in differing if name not in replica and name in code.namespace()]
        for name in names:
            self._forget(name)
        rewrapping.forget_variables(names)
        self.table.collect()
        self._rank_keys.follow_splits()
        keys, self.table.dropped, self.table.added = self.table.dropped, set(), set()
        self._states.note_current(keys)
        self._rank_keys.note_dropped(keys)
        return messages.Forget(names, list(keys)) if names or keys else None

    def _forget(self, name: str) -> None:
        self._replica.forget(name)
        self._states.forget(name)

    def diff(self, needs: Needs, *, push: bool = False) -> CellInputs:
        """Raises if the cell cannot run. With `push`, the notebook's values go whether they changed or not."""
        self.table.round += 1
        finder = CellDiff(self._replica, self._states, self._rank_keys)
        changes = finder.for_push(needs) if push else finder.for_cell(self._with_old_values(needs), self._hidden)
        clears, self._cache_clears = self._cache_clears, history.current().cache_clears
        to_wrap = rewrapping.attributes(entry.obj for entry in changes.survey.entries if not entry.shared)
        notes = finder.notes
        if overwritten := sorted(slots.shown(name) for name in changes.bindings if self._states[name].differs):
            notes.append(f"All ranks now have the notebook's {', '.join(overwritten)}, since it was changed here.")
        preamble = Preamble(carried.imports(), to_wrap, clears != self._cache_clears, carried.submodules())
        return CellInputs(changes, preamble, notes)

    def _with_old_values(self, needs: Needs) -> Needs:
        """A rank that fails first keeps a number's old value, and a stale object that loses its name comes back."""
        namespace = code.namespace()
        unread = sorted(name for name in needs.stores if name in namespace and name not in needs.reads)
        numbers = [name for name in unread if type(namespace[name]) in kinds.ATOMS]
        return dataclasses.replace(needs, guesses=[*needs.guesses, *numbers, *self._held_otherwise(unread)])

    def pack(self, inputs: CellInputs, outbox: delta.Outbox, value: Any) -> list[Span]:
        """Write a delta for each rank. They are one and the same unless a rank lacks something."""
        changes, spans = inputs.changes, []
        names = changes.survey.names
        unassigned = [name for name in self._states.names(lambda state: state.lacked_by) if name in names]
        unassigned = [name for name in unassigned if self._states[name].newest is Newest.HERE]
        packed: dict[object, tuple[Span, list[Entry]]] = {}
        for rank, lacking in enumerate(self._rank_keys.lacking(changes.survey.entries)):
            extra = {name: names[name] for name in unassigned if rank in self._states[name].lacked_by}
            if (key := (lacking, *extra)) not in packed:

                def has(entry: Entry, lacking: frozenset[int] = lacking) -> bool:
                    return entry.shared and entry.key not in lacking

                bindings, updates = {**extra, **changes.bindings}, list(filter(has, changes.updates))
                new = outbox.new_entries(bindings.values(), updates, has)
                outbox.expect(names, [*updates, *new])
                packed[key] = sending.pack(outbox, value, bindings=bindings, updates=updates, new=new, has=has), new
                changes.new += new
            span, inputs.sent[rank] = packed[key]
            spans.append(span)
        return spans

    def commit(self, inputs: CellInputs) -> None:
        """The ranks have loaded their deltas."""
        changes = inputs.changes
        self._replica.commit(changes)
        for rank, new in inputs.sent.items():
            self._rank_keys.note_sent(rank, new)
        self._states.note_current([entry.key for entry in changes.updates])
        for name in changes.bindings:
            self._states.note_arrived(name)
            if self._states[name].differs or self._states[name].displaced is not NOTHING:
                state = self._states.edit(name)
                state.differs, state.displaced = False, NOTHING
        for name in self._states.names(lambda state: state.lacked_by and state.newest is Newest.HERE):
            if name in changes.survey.names:
                self._states.edit(name).lacked_by = set()
        self._reach = None

    # From the ranks to the notebook.

    def note_report(self, rank: int, changes: messages.Changes) -> None:
        for entry in filter(None, map(self.table.entry_for, changes.moved)):
            entry.obj.moved_on_ranks = True
        if rank == 0:
            self.meta.note(changes.on_meta)
        self._rank_keys.note_report(rank, changes.added, changes.dropped)

    def compare(self, reports: list[messages.Changes]) -> list[str]:
        """Before `apply`: note which of the variables that a cell changed differ between the ranks, and give those."""
        differ = []
        for name in sorted({name for report in reports for name in report.digests}):
            skipped = {rank for rank, report in enumerate(reports) if name not in report.digests}
            differs = len({report.digests.get(name, "unchanged") for report in reports}) > 1
            weights = {report.weight_digests.get(name) for report in reports}
            if differs or self._states[name].differs:
                state = self._states.edit(name)
                state.has_equal_weights = None not in weights and len(weights) == 1
                was_unsent = name in code.namespace() and name not in self._replica
                state.differs, state.lacked_by = differs, skipped if was_unsent else skipped & state.lacked_by
            if differs and not self._states[name].has_equal_weights:
                differ.append(name)
        return differ

    def note_merged(self, names: Iterable[str]) -> None:
        """The notebook has put all ranks' values of these together."""
        for name in names:
            self._states.edit(name).differs = False

    def apply(self, changes: messages.Changes, segment: Segment, ranks: Options, *, assigns: bool = True) -> list[str]:
        """Bring rank 0's changes into the notebook: all of them or, if this raises, none. Gives lines to show.

        Without `assigns`, only objects change, and the notebook keeps what it has put under their names.
        """
        if not isinstance(changes.delta, tuple):
            raise ValueError(changes.delta)
        table, states = self.table, self._states
        delivery = delta.unpack(table, segment, changes.delta, copy=True)
        arrived = delivery.bindings
        delivery.bindings = delivery.bindings if assigns else {}
        may_move = delivery.loader.new_memory and (ranks.gpus is not None or accelerator.is_in_use())
        owners = [entry.obj for entry in table.entries() if kinds.is_stateful(type(entry.obj))] if may_move else []
        notes = writeback.apply(delivery, owners, ranks, changes.gpu_peak)
        self._replica.accept(delivery)
        settings.write(delivery.value or {})
        self._rank_keys.note_received(delivery.new[0])
        states.note_current([entry.key for entry, _ in delivery.updates])
        for name, value in arrived.items():
            if states[name].newest is not Newest.HERE:  # the rank has read it all, so what was not sent is unchanged
                states.note_current([entry.key for entry in below(table.entries_of([value]))])
            if stands_for(name, states[name].displaced):
                states.edit(name).displaced = NOTHING if assigns else value
            states.note_arrived(name)
        self._note_wrappers(changes, delivery.bindings)
        for name in states.names(lambda state: state.displaced is not NOTHING):
            if name in changes.digests:
                state = states.edit(name)
                own, state.displaced = state.displaced, NOTHING
                if name not in delivery.bindings and name in code.namespace():
                    code.namespace()[name] = own  # which has just taken rank 0's changes
                    self._replica.agree(name)
        return notes

    def note_withheld(self, changes: messages.Changes) -> None:
        """Note the objects that rank 0 has changed and not sent, whether or not the rest could be applied."""
        for name, keys in changes.withheld.items():
            self.table.make_single(stale := set(keys))
            state = self._states.edit(name)
            state.stale = {key for key in stale if self.table.entry_for(key) is not None}  # which splits their blocks
            self._reach = None

    def _note_wrappers(self, changes: messages.Changes, assigned: Collection[str]) -> None:
        for name in {*assigned, *changes.wrapped}:
            if self._states[name].is_wrapped != (name in changes.wrapped):
                self._states.edit(name).is_wrapped = name in changes.wrapped
        rewrapping.forget_variables(assigned)
        rewrapping.note_variables(changes.wrapped)
        rewrapping.note_sharded(changes.sharded)
        for key, attribute, options in changes.wrapped_in:
            if (holder := self.table.entry_for(key)) is not None:
                rewrapping.note_attribute(holder.obj, attribute, options)

    def update_modules(self, names: Iterable[str]) -> None:
        """Put what has arrived in hidden variables into the user's modules."""
        self._hidden.take(names, self._states.names(lambda state: state.differs))

    def take_copy(self, name: str, changes: messages.Changes, segment: Segment) -> None:
        """Assign another rank's value. It does not count as a change of the notebook's, so each rank keeps its own."""
        if not isinstance(changes.delta, tuple):
            raise ValueError(changes.delta)
        own = self._replica.held([name])  # which other variables of the ranks, sent or yet to be, may refer to
        before = code.namespace().get(name, NOTHING)
        delta.unpack(self.table, segment, changes.delta, copy=True).apply()
        if name in self._replica and self._states[name].displaced is NOTHING:
            self._states.edit(name).displaced = before
        self._replica.overlook(entry for entry in self.table.survey(names=[name]).entries if not entry.shared)
        self._replica.agree(name, dict.fromkeys([*self.table.entries_of([code.namespace()[name]]), *own]))

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            code.namespace().pop(name, None)
            old = self._states[name]
            self._forget(name)
            if old.differs or old.is_kept:  # another rank may still have it, and a later cell may make it again
                state = self._states.edit(name)
                state.differs, state.is_kept = old.differs, old.is_kept

    def did_not_arrive(self, name: str, why: str) -> messages.Stays:
        """Describe a changed variable that could not be loaded. If only memory was short, a later pull may succeed."""
        held = self._replica.held([name])
        if can_pull := why.startswith(MemoryError.__name__):
            self._states.edit(name).stale = {entry.key for entry in held_by(held) if entry.kind is not kinds.BULK}
        return messages.Stays("value", why, can_pull, [entry.key for entry in held if can_pull], [])

    def leave_on_ranks(self, name: str, stays: messages.Stays) -> bool:
        """Put a placeholder under the name. Says whether that is news."""
        state, old = self._states.edit(name), code.namespace().get(name, NOTHING)
        self.table.make_single(keys := set(stays.keys))
        held = self.table.singly(filter(None, map(self.table.entry_for, keys | state.stale)))
        was_there = stands_for(name, old) and name in self._replica
        older = old._nbddp_older if was_there else old
        older = older if any(entry.obj is older for entry in held) else NOTHING
        code.namespace()[name] = Placeholder(name, stays, older)
        self._replica.agree(name, held)
        state.newest = Newest.ON_RANKS if stays.can_pull else Newest.ONLY_ON_RANKS
        self._states.watch_versions(name, held_by(held) if stays.is_unread else ())
        self._reach = None
        return not was_there

    def restore_older(self, name: str) -> bool:
        """Give the notebook its own object back in place of a placeholder. Says whether it has a value now."""
        value = code.namespace().get(name)
        if not stands_for(name, value) or name not in self._replica:
            return True
        if (older := value._nbddp_older) is not NOTHING:  # type: ignore[union-attr]
            code.namespace()[name] = older
            self._replica.agree(name)
        return older is not NOTHING

    def close(self) -> Losses:
        """The ranks are gone."""
        states, lost = self._states, []
        outdated = set(states.names(lambda state: state.stale)).union(self.meta.unsaved())
        carried.forget_hidden_variables()
        for name in self._replica:
            if stands_for(name, value := code.namespace().get(name)):
                if self.restore_older(name):
                    outdated.add(name)
                else:
                    placeholder.mark_lost(value)  # type: ignore[arg-type]
                    lost.append(name)
        differed = [name for name in states.names(lambda state: state.differs) if name not in lost and name[0] != "_"]
        equal = [name for name in differed if states[name].has_equal_weights]
        self._states, self._reach = VariableStates(), None
        self._replica.clear()
        wrapped = states.names(lambda state: state.is_wrapped)
        return Losses(lost, differed, equal, sorted(map(slots.shown, outdated.difference(lost))), wrapped)
