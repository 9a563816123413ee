"""One pass over a graph of objects, which enters the new ones in the table and marks those that changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._compat.interruptible import uninterrupted
from nbddp._transfer.bulk import block as blocks
from nbddp._transfer.bulk.block import Block, Index
from nbddp._transfer.bulk.identity import is_at
from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.buffers import CPU, UNTOUCHED, Memory
from nbddp._transfer.state import code
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.classify import Classifier
from nbddp._transfer.table.entries import Entry, Survey
from nbddp._transfer.table.kinds import ATOMS, Look
from nbddp._transfer.table.rows import Rows

_STALE = "stale"  # the mark of memory that has changed, and of memory that was not read
Layouts = Mapping[int, list[Block | None]]  # by the container's id


class Walk:
    """It uses no recursion, and enters each object once."""

    def __init__(self, table: Rows, *, only_new: bool, read: bool = True, arrived: Layouts | None = None) -> None:
        self._table = table
        self._reads_bytes = read
        self._only_new = only_new  # take first snapshots, and enter nothing that has one
        self._classifier = Classifier()
        self._survey = Survey()
        self._seen: set[Entry] = set()
        self._arrived = arrived or {}
        self._fresh: set[Entry] = set()  # blocks that are known to be unchanged
        self._roots: set[Entry] = set()
        self._pointers: set[int] | None = None  # of the memory that has an entry
        # Opaque objects wait for the others, since what they show depends on what the table holds.
        self._queues: tuple[deque[Entry], deque[Entry]] = deque(), deque()

    def run(self, objects: Iterable[Any], names: Iterable[str]) -> Survey:
        for index, obj in enumerate(objects):
            self._root(obj, index)
        self._read(names)
        plain, hidden = self._queues
        while plain or hidden:
            entry = (plain or hidden).popleft()
            if self._table.was_split(entry):
                continue
            if entry not in self._table.resting:
                self._refresh(entry)
            for child in entry.children:
                if child not in self._seen and not (self._only_new and child.look is not None):
                    self._visit(child)
            if not self._only_new:
                self._read(entry.kind.reads(entry.obj))
            if self._table.progress is not None:
                self._table.progress(entry.obj)
        self._classifier.forget()
        if self._table._split:
            self._survey.entries = [entry for entry in self._survey.entries if not self._table.was_split(entry)]
        return self._survey

    def _read(self, names: Iterable[str]) -> None:
        namespace = code.namespace()
        for name in names:
            if (
                name not in self._survey.names
                and name in namespace
                and not _ranks_have_their_own(name, namespace[name])
            ):
                self._survey.names[name] = namespace[name]
                self._root(namespace[name], name)

    def _root(self, obj: Any, seed: Any) -> None:
        entry = self._table.entry_of(obj)
        if entry is None and type(obj) is Block:  # it was split
            return self._visit_all(self._table.entries_of(obj.contents()))
        if entry is None and (entry := self._meet(obj, seed)) is not None:
            self._table._loose.append(entry)
        if entry is not None:
            self._roots.add(entry)
            self._visit_all([entry])

    def _meet(self, obj: Any, *seed: Any) -> Entry | None:
        """An object that has no entry."""
        table = self._table
        if (kind := self._classifier.kind_of(obj)) is None:
            return None
        if table._inside and (block := table.block_around(obj)) is not None:
            self._split(block)
            if (entry := table.entry_of(obj)) is not None:
                return entry
        if kind is kinds.BYTES and self._pointers is not None:
            self._pointers.add(obj.pointer)
        return table._enter(obj, kind, *seed)

    def _split(self, block: Entry) -> None:
        table = self._table
        claims = dict(table._claims[block])
        table.split(block)
        if self._pointers is not None:
            self._pointers.update(pointer for each in block.obj.columns for pointer in each.pointers)
        reached = [node for holder, nodes in claims.items() if holder in self._seen for node in nodes]
        entries = table.entries_of(block.obj.contents() if block in self._roots else reached)
        self._visit_all(entry for entry in entries if not self._only_new or entry.look is None)

    def _visit_all(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if entry not in self._seen:
                self._visit(entry)

    def _visit(self, entry: Entry) -> None:
        self._seen.add(entry)
        self._survey.entries.append(entry)
        self._queues[isinstance(entry.kind, kinds.Opaque)].append(entry)

    def _refresh(self, entry: Entry) -> None:
        old = entry.look
        if entry.kind is kinds.BULK:
            is_as_seen = entry in self._fresh or (self._only_new and old is None and not self._table.ran_code)
            if not is_as_seen and not self._is_unchanged(entry.obj):
                return self._split(entry)
        elif old is not None:
            entry.kind = self._classifier.kind_of(entry.obj) or entry.kind
        new = self._look(entry)
        if old is not None and (old is new or old.matches(new)):
            return
        self._link(entry, new.parts)
        if old is None or self._only_new:
            entry.dirty = True
        elif entry.error is None and entry.kind is opaque.REDUCED:
            self._table._changed(entry, opaque.can_follow(old, new))
        else:
            self._table._changed(entry, entry.kind.in_place)
        entry.look = new  # last, so that after an interrupt the change is found again

    def _is_unchanged(self, block: Block) -> bool:
        return all(map(self._classifier.is_plain, block.classes)) and block.is_unchanged()

    def _look(self, entry: Entry) -> Look:
        table, obj, kind = self._table, entry.obj, entry.kind
        entry.error = None
        if type(obj) is list and len(obj) >= blocks.LONG:
            kept = table.cache.find(obj) if table.cache is not None else None
            known = entry.look or (kept and Look(kept.parts))
            if known and is_at(obj, known.parts, 0, len(known.parts) - 1):
                return known
        try:
            if kind is kinds.BYTES:
                if not obj.valid:
                    return entry.look or Look(())  # its tensors were resized, and have other memory now
                if not self._reads_bytes:
                    return entry.look or Look((), _STALE)
                if obj.hollow is not None:
                    return Look((), obj.hollow.mark)
                if not table.watch_new and entry.look is not None and entry.look.mark == UNTOUCHED:
                    return entry.look if obj.is_untouched() else Look((), _STALE)  # no hash would match
                # What is too large to send is refused without being read.
                watched = entry.shared or (
                    not table.in_kernel and entry.look is not None and entry.look.mark is not None
                )
                watched = watched or (table.watch_new and (not table.in_kernel or free_memory.fits(obj.nbytes)))
                is_new = self._only_new and entry.look is None
                return Look((), obj.digest(has_just_arrived=is_new) if table.watch and watched else None)
            if isinstance(kind, kinds.Opaque):
                return opaque.look(obj, self._is_tracked, to_ranks=table.in_kernel, hash_memory=table.watch)
            if kind is kinds.WRAPPER and table.in_kernel and type(obj).__module__.startswith("accelerate"):
                raise TypeError("it belongs to the process that made it")
            look = kind.look(obj)
        except Exception as error:
            entry.error = opaque.failure(obj, error)
            # What stays on a rank still leads to objects that the notebook shares.
            return Look(() if table.in_kernel else opaque.members(obj))
        if kind is kinds.DENSE and entry.look is not None and self._follow_move(entry.look, look):
            return kind.look(obj)
        return look

    def _is_tracked(self, obj: Any) -> bool:
        table = self._table
        return id(obj) in table._by_id or table.block_around(obj) is not None or self._classifier.always_tracked(obj)

    def _follow_move(self, old: Look, new: Look) -> bool:
        """`model.to(gpu)` gives each parameter new memory. Let the old memory's entry stand for the new.

        Then a frozen backbone is seen to be unchanged, and trained weights are written in place.
        """
        table = self._table
        if table.in_kernel or not old.mark or old.mark[0] != new.mark[0]:
            return False
        before, after = old.parts[0], new.parts[0]
        entry = table.entry_of(before)
        if entry is None or after is None or table.entry_of(after) or before.nbytes != after.nbytes:
            return False
        if before.hollow is not None or after.hollow is not None or not _is_unused(before):
            return False
        is_copy = after.is_copy_of(before)
        if before.device == after.device and not is_copy:
            return False
        if entry.look is not None and entry.look.mark is not None:
            # The old mark was made on another device, or says only that the old memory was never written.
            is_as_seen = is_copy and entry.look.mark == before.digest()
            entry.look = Look((), after.digest() if is_as_seen else _STALE)
        if after.device != CPU:
            table.moved.add(entry.key)
        before.move_into(after.owner)
        return True

    def _link(self, entry: Entry, parts: Sequence[Any]) -> None:
        table, children = self._table, []
        layout, claims, runs = None, dict[Entry, list[Any]](), [range(len(parts))]
        if len(parts) >= blocks.LONG and table.uses_blocks and (count := items_among(entry, parts)):
            layout, runs = self._lay_out(entry, parts, count, claims)
        elif len(parts) >= 32 and ATOMS.issuperset(map(type, parts)):
            runs = []
        for run in runs:
            previous: Any = parts[run.start - 1] if run.start else None
            for index in run:
                if type(part := parts[index]) not in ATOMS:
                    child = table._by_id.get(id(part))
                    if child is None and layout is not None and (block := table.block_at(id(part))) is not None:
                        claims.setdefault(block, []).append(part)
                    elif child := child or self._meet(part, entry.key, previous if type(previous) is str else index):
                        children.append(child)
                previous = part
        if layout is None and entry.layout is None:
            return self._hold(entry, children)
        with uninterrupted():
            table._drop_claims(entry)
            for block, nodes in claims.items():
                if table.was_split(block):
                    children += table.entries_of(nodes)
                else:
                    table._claims[block][entry] = nodes
            # The blocks go first, where a split finds them quickly.
            self._hold(entry, [*(block for block in claims if not table.was_split(block)), *children])
            entry.layout = layout

    def _hold(self, entry: Entry, children: list[Entry]) -> None:
        for child in children:
            child.holders += 1
        if entry.children:
            for child in entry.children:
                child.holders -= 1
            self._table._loose += set(entry.children).difference(children)
        entry.children = children

    def _lay_out(
        self, entry: Entry, parts: Sequence[Any], count: int, claims: dict[Entry, list[Any]]
    ) -> tuple[list[Block | None], list[range]]:
        """Find a block for each run of a long container's items. Also gives the places that are in none."""
        table = self._table
        kept = table.cache.find(entry.obj) if table.cache is not None else None
        earlier = self._arrived.get(id(entry.obj)) or entry.layout or (kept.layout if kept else [])
        layout, runs = list[Block | None](), [range(count, len(parts))]
        # As long as each run has its old block, no other has taken the nodes of those to come.
        all_free = kept is not None and earlier is kept.layout and kept.is_whole and self._are_free(kept.index)
        if kept is not None and all_free:
            table.borrow(kept.index)
        for number, start in enumerate(range(0, count, blocks.ITEMS)):
            length = min(blocks.ITEMS, count - start)
            block = earlier[number] if number < len(earlier) else None
            if block is not None and not is_at(block.items, parts, start, length):
                block = None
            own = table.entry_of(block)
            if own is None and not (block and (all_free or self._is_free(block)) and self._is_unchanged(block)):
                block, all_free = self._new_block(parts[start : start + length]), False
            layout.append(block)
            if block is None:
                runs.append(range(start, start + length))
            elif block.nodes or block.outside:
                if own is None:
                    with uninterrupted():
                        self._fresh.add(own := table._enter(block, kinds.BULK, entry.key, number))
                        table._loose.append(own)
                claims[own] = list(block.items)
            if table.progress is not None and not number % 16:
                table.progress(entry.obj)
        return layout, runs

    def _new_block(self, items: Sequence[Any]) -> Block | None:
        if any(map(self._table.entry_of, items[:2])) or any(map(self._table.block_at, map(id, items[:2]))):
            return None  # without reading them all
        block = blocks.block_of(items, self._classifier.is_plain)
        return block if block is not None and self._is_free(block) else None

    def _is_free(self, block: Block) -> bool:
        """Whether the table knows none of its nodes in another way."""
        table, addresses = self._table, block.addresses
        if block.nbytes and not self._known_pointers().isdisjoint(addresses):
            return False
        if not table._by_id.keys().isdisjoint(addresses):
            return False
        return table._inside.keys().isdisjoint(addresses) or not any(map(table.block_at, addresses))

    def _are_free(self, index: Index) -> bool:
        known = self._table._by_id.keys(), self._table._inside.keys(), self._known_pointers()
        return all(map(index.keys().isdisjoint, known))

    def _known_pointers(self) -> set[int]:
        if self._pointers is None:
            self._pointers = {each.obj.pointer for each in self._table._by_id.values() if each.kind is kinds.BYTES}
        return self._pointers


def items_among(entry: Entry, parts: Sequence[Any]) -> int:
    """How many of a container's parts are its items, or its keys and values. They come first."""
    if entry.error is not None:
        return 0
    if entry.kind is kinds.SEQUENTIAL or entry.kind is kinds.FROZEN:
        return len(parts) - 1
    return min(len(parts), 2 * len(entry.obj)) if entry.kind is kinds.KEYED else 0


_MODULE_ATTRIBUTES = frozenset(["__builtins__", "__name__", "__spec__", "__loader__", "get_ipython"])


def _ranks_have_their_own(name: str, value: Any) -> bool:
    """IPython puts `exit` and `quit` among the variables. A rank finds Python's in the builtins."""
    return name in _MODULE_ATTRIBUTES or (name in ("exit", "quit") and type(value).__module__.startswith("IPython."))


def _is_unused(memory: Memory) -> bool:
    """No tensor lives in it any more."""
    count, address = internals.find(torch, "_C._storage_Use_Count"), internals.find(memory.owner, "_cdata")
    return count is not None and address is not None and count(address) == 1
