"""Tells the kernel what a cell changed, and decides what goes to the notebook and what stays here."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from nbddp._protocol import messages
from nbddp._rank import context, usage
from nbddp._rank.distributed import ddp
from nbddp._rank.jobs import digests, remote_values, return_bar, unsendable
from nbddp._rank.jobs.unsendable import is_pending
from nbddp._rank.link import Link
from nbddp._rank.loop import models
from nbddp._rank.sharded import optimizer_shards, sharder
from nbddp._sync.replica import ChangeSet, Replica
from nbddp._transfer.pickling import metric_states, per_process, wrappers
from nbddp._transfer.state import code, settings, slots
from nbddp._transfer.table import delta, kinds, paths
from nbddp._transfer.table.entries import Entry, Survey, below, bytes_in, held_by

MOST_DATA = 256 << 20  # bytes of a variable's tensors and arrays, not counting models and optimizers


def _is_own(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


class ChangeReporter:
    def __init__(self, replica: Replica, link: Link) -> None:
        assert context.current is not None
        self.kept: Collection[str] = ()  # variables that stay on the ranks until they are pulled
        self._kept_entries: set[Entry] = set()
        self._is_main = context.current.rank == 0
        self._table, self._replica = replica.table, replica
        self._link = link
        self._said: set[str] = set()
        self._dropped_a_model = False
        self._staying: set[str] = set()  # the notebook has a placeholder for these
        self._last_assigned: list[str] = []

    def accept(self, delivery: delta.Delivery) -> None:
        self._replica.accept(delivery)
        self._staying.difference_update(delivery.bindings)

    def forget(self, name: str) -> None:
        self._replica.forget(name)
        self._staying.discard(name)

    def collect_garbage(self) -> bool:
        """Drop what no variable holds. Says whether that included a model or an optimizer."""
        self._collect()
        found, self._dropped_a_model = self._dropped_a_model, False
        return found

    def _collect(self) -> None:
        per_process.forget(garbage := self._table.collect())
        self._dropped_a_model |= any(kinds.is_stateful(type(obj)) for obj in garbage)

    def survey(self, objects: list[Any], reached: Iterable[str]) -> Survey:
        namespace = code.namespace()
        rebound = [name for name in namespace if not _is_own(name) and self._replica.is_rebound(name)]
        table, names = self._table, sorted({*reached, *rebound})
        kept = [namespace[name] for name in self.kept if name in namespace]
        if kept:
            found = table.survey(kept, read=False).entries
            table.singly(entry for entry in found if entry.kind is kinds.BULK and entry.obj.nbytes)
        table.resting = self._kept_entries = set(held_by(table.entries_of(kept)))
        try:
            return table.survey(objects, names)
        finally:
            table.resting = ()

    def _holds_kept(self, entries: Iterable[Entry]) -> bool:
        """Their bytes were not read, so they count as changed."""
        kept = self._kept_entries
        return bool(kept) and any(entry.kind is kinds.BYTES and entry in kept for entry in entries)

    def report(
        self,
        objects: list[Any],
        reached: list[str],
        found: models.Models,
        notes: list[str],
        *,
        why_no_weights: str | None = None,
        lists_stored: bool = False,
    ) -> None:
        table, replica = self._table, self._replica
        meter = return_bar.meter(self._link, table) if self._is_main else None
        survey = self.survey(objects, reached)
        if (lines := unsendable.leave_out_attributes(table, survey.entries, survey.names)) is not None:
            notes += [line for line in lines if line not in self._said]
            self._said.update(lines)
            survey = self.survey(objects, reached)
        if self._kept_entries and self._holds_kept(
            set(survey.entries) - set(below(table.entries_of(survey.names.values())))
        ):
            survey = self.survey(objects, [*reached, *self.kept])  # the cell may have changed them by a route now gone
        closures = {name: below(table.entries_of([value])) for name, value in survey.names.items() if not _is_own(name)}
        keeping = {name for name, entries in closures.items() if self._holds_kept(entries)}
        changed = [
            name
            for name, entries in closures.items()
            if name in keeping or replica.must_be_sent(name) or any(entry.dirty for entry in entries)
        ]
        summary: dict[str, int | None] = {
            name: 0 if name in keeping else digests.digest(table, survey.names[name]) for name in changed
        }
        for name in replica:
            if name not in code.namespace():
                summary[name] = None
                self.forget(name)
        changes = messages.Changes(summary, set(), set(), usage.memory(), notes=notes, gpu_peak=usage.gpu_peak())
        changes.weight_digests = digests.of_weights(
            table, {name: survey.names[name] for name in closures if name not in keeping}
        )
        changes.sharded = sharder.as_asked(survey.names)
        changes.wrapped_in = ddp.held_by_objects(entry for entry in survey.entries if is_pending(entry))
        with delta.Outbox(table) if self._is_main else contextlib.nullcontext() as outbox:
            if outbox is not None:
                to_send = {name: closures[name] for name in changed}
                outbox.show_on(meter)
                if self._pack(outbox, changes, survey, to_send, MOST_DATA):
                    changes.weights = why_no_weights or self._pack_weights(outbox, found)
                changes.stored = outbox.pack(remote_values.stored()) if lists_stored else None
            else:
                pending = [entry for entry in survey.entries if is_pending(entry) and entry not in self._kept_entries]
                states = metric_states.read([entry.obj for entry in pending], in_cells=True)
                changes.metric_states = {pending[at].key: state for at, state in states.items()}
                replica.commit(ChangeSet(survey, new=survey.entries))  # as far as this rank can tell
            for name in changed:
                replica.agree(name)
            self._collect()  # the kernel must know what this rank has dropped before it packs the next cell
            self._send(changes, outbox)
        self._kept_entries = set()

    def settle(self, name: str) -> None:
        if name in code.namespace():
            self._replica.overlook(self._table.survey([code.namespace()[name]]).entries)
            self._replica.agree(name)

    def pull(self, name: str, steps: Sequence[tuple[bool, Any]]) -> None:
        table, changes = self._table, messages.Changes({}, set(), set(), usage.memory(), gpu_peak=usage.gpu_peak())
        with delta.Outbox(table) as outbox:
            outbox.show_on(return_bar.meter(self._link, table))
            if name not in code.namespace():
                changes.delta = "the rank has no such variable"
            elif steps:
                changes.delta = self._pack_part(outbox, code.namespace()[name], steps)
            elif self._is_main:
                value = code.namespace()[name]
                table.survey([value])
                entries = below(table.entries_of([value]))
                self._staying.add(name)
                self._pack(outbox, changes, Survey(entries, {name: value}), {name: entries}, None)
                self._replica.agree(name)
            else:
                try:
                    changes.delta = outbox.pack(bindings={name: code.namespace()[name]}, has=delta.is_shared_code)
                except Exception as error:
                    changes.delta = paths.why_not(table, {name: code.namespace()[name]}, error)
            self._send(changes, outbox)

    def _pack_part(self, outbox: delta.Outbox, value: Any, steps: Sequence[tuple[bool, Any]]) -> messages.Span | str:
        try:
            for is_attribute, key in steps:
                value = getattr(value, key) if is_attribute else value[key]
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        try:
            return outbox.pack(value, has=delta.is_shared_code)
        except Exception as error:
            return paths.why_not(self._table, {"it": value}, error)

    def retract(self) -> None:
        self._staying.update(self._last_assigned)
        self._replica.rollback()

    def _send(self, changes: messages.Changes, outbox: delta.Outbox | None) -> None:
        table = self._table
        changes.added, changes.dropped, table.added, table.dropped = table.added, table.dropped, set(), set()
        changes.on_meta = remote_values.on_meta(table)
        changes.moved, table.moved = table.moved, set()
        if outbox is not None:
            outbox.show_on(None)
        self._link.send(changes, None if outbox is None else outbox.segment)

    def _pack(
        self,
        outbox: delta.Outbox,
        changes: messages.Changes,
        survey: Survey,
        changed: dict[str, list[Entry]],
        limit: int | None,
    ) -> bool:
        """Says whether it could."""
        table = self._table
        stuck = unsendable.stuck_among(survey.entries)
        of_models = set(held_by(entry for entry in survey.entries if kinds.is_stateful(type(entry.obj))))
        assigned, withheld = [], set(stuck)
        for name, entries in changed.items():
            value, root = survey.names[name], table.entry_of(survey.names[name])
            data = [entry for entry in entries if is_pending(entry) and entry not in of_models]
            if root in stuck and not root.shared:
                changes.stays[name] = _stays(value, entries, self._why(name, value, stuck[root]), can_pull=False)
            elif self._holds_kept(entries):
                changes.stays[name] = _stays(value, entries, "under --keep", can_pull=True, is_unread=True)
                withheld.update(held_by(entries[:1]), self._kept_entries.intersection(entries))
            elif limit is not None and (size := bytes_in(data)) > limit:
                changes.stays[name] = _stays(value, entries, f"{size / 2**20:,.0f} MiB", can_pull=True)
                withheld.update(data)
            elif limit is not None and (own := _new_sharded_optimizers(root, entries)):
                changes.stays[name] = _stays(value, entries, "sharded", can_pull=True)
                withheld.update(each for each in held_by(own) if not each.shared)
            elif name in self._staying or self._replica.must_be_sent(name):
                assigned.append(name)
            if wrappers.inner_of(value) is not None:
                sharded = sharder.as_asked({name: wrappers.unwrap(value)})
                changes.wrapped[name] = sharded[name] if sharded else ddp.plain_options(value)
        for name, entries in changed.items():
            value, stale = survey.names[name], self._stale_among(entries, withheld)
            if stale or name in changes.stays:
                changes.withheld[name] = [entry.key for entry in stale]
            if name not in changes.stays:
                changes.notes += (self._half_sent(name, value, stuck[entry]) for entry in stale if entry in stuck)

        sent = self._replica.diff(survey, assigned, withheld=withheld)
        try:
            sent.new = outbox.new_entries(sent.bindings.values(), sent.updates)
            outbox.expect(survey.names, [*sent.updates, *sent.new])
            counter = settings.read_hook_counter()
            changes.delta = outbox.pack(counter, bindings=sent.bindings, updates=sent.updates, new=sent.new)
        except Exception as error:  # such as nesting too deep; the kernel then asks name by name
            changes.delta = f"{type(error).__name__}: {error}"
            self._staying.update(assigned, changes.stays)
            sent = ChangeSet(Survey())
        else:
            self._staying = self._staying.difference(assigned).union(changes.stays)
        changes.new_bytes, self._last_assigned = bytes_in(sent.new), list(sent.bindings)
        self._replica.commit(sent)
        return not isinstance(changes.delta, str)

    def _stale_among(self, entries: list[Entry], withheld: set[Entry]) -> list[Entry]:
        """The notebook's objects that have changed here and are not sent. Memory that was not read counts."""
        if not withheld:
            return []
        shared = (entry for entry in entries if entry.shared and entry in withheld)
        return [entry for entry in shared if entry.dirty or (entry.kind is kinds.BYTES and entry in self._kept_entries)]

    def _pack_weights(self, outbox: delta.Outbox, found: models.Models) -> messages.Weights | str | None:
        def is_at_home(entry: Entry) -> bool:
            """A frozen backbone is not sent again."""
            if entry.kind is kinds.BYTES:
                return entry.shared and not entry.dirty and not outbox.has_written(entry.obj)
            return delta.is_shared_code(entry)

        trained = found.trained
        if kept := [
            name for model, name in trained.items() if self._holds_kept(below(self._table.entries_of([model])))
        ]:
            return f"{kept[0]} is kept on the ranks. `%ddp pull {kept[0]}` brings it"
        if not trained and not found.retired:
            return None
        states = models.states_of(trained, list(trained), retired=found.retired)
        if not isinstance(states, str):
            states = states._replace(by_name=remote_values.in_place_of_proxies(states.by_name))
        return models.pack_weights(outbox, states, is_at_home)

    def _why(self, name: str, value: Any, cause: Entry) -> str:
        return paths.explain(self._table, {slots.shown(name): value}, cause)

    def _half_sent(self, name: str, value: Any, cause: Entry) -> str:
        why = self._why(name, value, cause)
        return f"Part of {slots.shown(name)} stays on the ranks, so the notebook's is behind: {why}."


def _new_sharded_optimizers(root: Entry | None, entries: list[Entry]) -> list[Entry]:
    """Their state is twice the model's size, and the notebook seldom wants it."""
    if root is None or root.shared:
        return []
    return [entry for entry in entries if not entry.shared and optimizer_shards.has_shards(entry.obj)]


def _stays(value: Any, entries: list[Entry], why: str, *, can_pull: bool, is_unread: bool = False) -> messages.Stays:
    """It names what the value holds by links that the notebook has not seen, so that changes to those still arrive."""
    pending = [entry for entry in entries if is_pending(entry)]
    # A changed list's blocks are mostly those that the notebook's has too, and naming them would split them.
    linked = (
        child for entry in pending for child in entry.children if not entry.shared or child.kind is not kinds.BULK
    )
    keys = [entry.key for entry in dict.fromkeys([*entries[:1], *linked]) if entry.shared]
    reads = {read for entry in entries for read in entry.kind.reads(entry.obj)}
    return messages.Stays(type(value).__name__, why, can_pull, keys, sorted(reads), is_unread)
