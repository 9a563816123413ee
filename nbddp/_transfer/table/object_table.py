"""One process's table of the objects that it shares with another process.

Every object with an identity has an entry, under a key that both sides know. An entry holds a shallow
snapshot of its object, so a *survey* finds exactly the objects that are new or changed, however the
change was made. `delta.py` sends those, names the rest by key, and changes the other side's objects in
place. The kernel and the ranks use the same table, in opposite directions.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

from nbddp._compat import internals
from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.buffers import CPU, Memory
from nbddp._transfer.state import code
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.classify import Classifier
from nbddp._transfer.table.entries import CODE, Entry, Survey, below, without_gc
from nbddp._transfer.table.kinds import ATOMS, Kind, Look

_STALE = "stale"  # the mark of memory that has changed, and of memory that was not read


class ObjectTable:
    def __init__(self, *, in_kernel: bool, watch: bool = True) -> None:
        """Without `watch`, changes to the bytes of tensors go unseen, which saves hashing them."""
        self.in_kernel = in_kernel
        self.watch = watch
        self.watch_new = True  # False for a last survey, after which nothing will be compared
        self.resting: Collection[Entry] = ()  # these keep their snapshots, and are not looked at
        self.round = 0  # part of each new key; the same on all ranks
        self.added: set[int] = set()  # keys, since the owner last cleared these
        self.dropped: set[int] = set()
        self.moved: set[int] = set()  # of memory that went to a device
        self._by_id: dict[int, Entry] = {}
        self._by_key: dict[int, Entry] = {}
        self._singletons: dict[int, Any] = {}  # arrived under a key, but are not this table's to track
        self._loose: list[Entry] = []
        self._clock = 0
        self._last_replacement = -1

    def entry_of(self, obj: Any) -> Entry | None:
        return self._by_id.get(id(obj))

    def entries_of(self, objects: Iterable[Any]) -> list[Entry]:
        return [entry for obj in objects if (entry := self._by_id.get(id(obj))) is not None]

    def entry_for(self, key: int) -> Entry | None:
        return self._by_key.get(key)

    def object_for(self, key: int) -> Any:
        return self._by_key[key].obj if key in self._by_key else self._singletons[key]

    def entries(self) -> list[Entry]:
        return list(self._by_key.values())

    def only_code(self) -> ObjectTable:
        """A table that knows this one's classes and functions, and keeps none of its data alive."""
        table = ObjectTable(in_kernel=self.in_kernel, watch=False)
        table._singletons = {key: each.obj for key, each in self._by_key.items() if each.kind in CODE}
        return table

    def survey(self, objects: Iterable[Any] = (), names: Iterable[str] = (), *, read: bool = True) -> Survey:
        """Look at all that these objects and these variables of the notebook reach, and mark what changed.

        Without `read`, changes to the bytes of tensors are left for a later survey to find.
        """
        self._clock += 1
        with without_gc():
            survey = _Walk(self, only_new=False, read=read).run(objects, names)
        self._spread_replacements(survey.entries)
        return survey

    def adopt(self, keys: Sequence[int], objects: Sequence[Any]) -> list[Entry]:
        """Enter objects that have just arrived. `settle` takes their first snapshot."""
        classifier, adopted = Classifier(), []
        for key, obj in zip(keys, objects, strict=True):
            entry, kind = self.entry_of(obj), classifier.kind_of(obj)
            if kind is None or entry is not None:
                self._singletons[key] = obj  # such as an enum's member, which loading merely looks up
                continue
            if key in self._by_key:
                self._rekey(self._by_key[key])
            entry = self._by_id[id(obj)] = self._by_key[key] = Entry(obj, key, kind)
            entry.shared = True
            self.dropped.discard(key)
            adopted.append(entry)
        self._loose += adopted
        classifier.forget()
        return adopted

    def settle(self, entries: Sequence[Entry]) -> None:
        """Take these objects, as they are now, to be what the other side has."""
        with without_gc():
            self.agree(_Walk(self, only_new=True).run([entry.obj for entry in entries], ()).entries)

    def agree(self, entries: Iterable[Entry]) -> None:
        """The other side has what the last survey saw of these."""
        for entry in entries:
            entry.dirty = False
            entry.synced_at = self._clock

    def touch(self, entries: Iterable[Entry]) -> None:
        """Have these sent again although they did not change, since the other side's may differ."""
        for entry in entries:
            self._changed(entry, updatable(entry))

    @property
    def clock(self) -> int:
        return self._clock

    def hold(self, entry: Entry) -> None:
        entry.holders += 1

    def release(self, entry: Entry) -> None:
        entry.holders -= 1
        self._loose.append(entry)

    def collect(self) -> list[Any]:
        """Drop the entries that nothing holds, and give their objects. The cost follows what was let go."""
        suspects = below(entry for entry in self._loose if self._by_key.get(entry.key) is entry)
        self._loose = []
        from_suspects = Counter(child for entry in suspects for child in entry.children)
        held = set(below(entry for entry in suspects if entry.holders > from_suspects[entry]))
        garbage = [entry for entry in suspects if entry not in held]
        for entry in garbage:
            del self._by_id[id(entry.obj)], self._by_key[entry.key]
            self._note_dropped(entry.key)
            for child in entry.children:
                child.holders -= 1
            entry.children = ()
        return [entry.obj for entry in garbage]

    def take_out(self, entry: Entry) -> None:
        """Let go of an entry's object now. Those that hold the entry must do the same."""
        del self._by_id[id(entry.obj)], self._by_key[entry.key]
        self._note_dropped(entry.key)
        for child in entry.children:
            self.release(child)
        entry.obj, entry.children, entry.holders, entry.error = None, (), 0, None
        entry.look = entry.look if entry.kind is kinds.BYTES else Look((None,))

    def put_back(self, entry: Entry, obj: Any) -> None:
        """The object of an entry that was taken out is still in use."""
        if id(obj) not in self._by_id and entry.key not in self._by_key:
            entry.obj, entry.holders = obj, 0
            self._by_id[id(obj)] = self._by_key[entry.key] = entry
            self.dropped.discard(entry.key)
            self._loose.append(entry)

    def clear(self) -> None:
        """Let go of all objects now, without waiting for the garbage collector."""
        for entry in self._by_key.values():
            entry.children = ()
        self._by_id, self._by_key, self._singletons, self._loose = {}, {}, {}, []

    def _note_dropped(self, key: int) -> None:
        self.added.discard(key)
        self.dropped.add(key)

    def _free_key(self, *seed: Any) -> int:
        # Keys follow from where an object was found, so ranks that built the same structure give
        # its parts the same keys, and the kernel can later address them all at once.
        key = hash((self.in_kernel, self.round, *seed))
        while key in self._by_key:
            key = hash((key, len(self._by_key)))
        self.added.add(key)
        return key

    def _enter(self, obj: Any, kind: Kind, *seed: Any) -> Entry:
        size = obj.nbytes if kind is kinds.BYTES else 0
        entry = Entry(obj, self._free_key(type(obj).__name__, size, *seed), kind)
        self._by_id[id(obj)] = self._by_key[entry.key] = entry
        return entry

    def _rekey(self, entry: Entry) -> None:
        del self._by_key[entry.key]
        self._note_dropped(entry.key)
        entry.key = self._free_key(entry.key)
        self._by_key[entry.key] = entry
        entry.shared = False

    def _changed(self, entry: Entry, in_place: bool) -> None:
        entry.dirty = True
        if not in_place and entry.shared:
            self._rekey(entry)
        if not entry.shared:
            entry.replaced_at = self._last_replacement = self._clock

    def _spread_replacements(self, entries: list[Entry]) -> None:
        """An object that goes as a new one changes its holders too."""
        spreading = self._last_replacement >= 0
        while spreading:
            spreading = False
            for entry in reversed(entries):
                if entry.dirty or entry.synced_at >= self._last_replacement:
                    continue
                if any(child.replaced_at > entry.synced_at for child in entry.children):
                    self._changed(entry, updatable(entry))
                    spreading |= not entry.shared


def updatable(entry: Entry) -> bool:
    if entry.kind is opaque.REDUCED:
        return entry.look is not None and opaque.can_follow(entry.look, entry.look)
    return entry.kind.in_place


class _Walk:
    """One pass over a graph of objects. It uses no recursion, and enters each object once."""

    def __init__(self, table: ObjectTable, *, only_new: bool, read: bool = True) -> None:
        self._table = table
        self._reads_bytes = read
        self._only_new = only_new  # take first snapshots, and enter nothing that has one
        self._classifier = Classifier()
        self._survey = Survey()
        self._seen: set[Entry] = set()
        # Opaque objects wait for the others, since what they show depends on what the table holds.
        self._queues: tuple[deque[Entry], deque[Entry]] = deque(), deque()

    def run(self, objects: Iterable[Any], names: Iterable[str]) -> Survey:
        for index, obj in enumerate(objects):
            self._root(obj, index)
        self._read(names)
        plain, hidden = self._queues
        while plain or hidden:
            entry = (plain or hidden).popleft()
            if entry not in self._table.resting:
                self._refresh(entry)
            for child in entry.children:
                if child not in self._seen and not (self._only_new and child.look is not None):
                    self._visit(child)
            if not self._only_new:
                self._read(entry.kind.reads(entry.obj))
        self._classifier.forget()
        return self._survey

    def _read(self, names: Iterable[str]) -> None:
        namespace = code.namespace()
        for name in names:
            if name not in self._survey.names and name in namespace and name not in _MODULE_ATTRIBUTES:
                self._survey.names[name] = namespace[name]
                self._root(namespace[name], name)

    def _root(self, obj: Any, seed: Any) -> None:
        entry = self._table.entry_of(obj)
        if entry is None and (kind := self._classifier.kind_of(obj)) is not None:
            entry = self._table._enter(obj, kind, seed)
            self._table._loose.append(entry)
        if entry is not None and entry not in self._seen:
            self._visit(entry)

    def _visit(self, entry: Entry) -> None:
        self._seen.add(entry)
        self._survey.entries.append(entry)
        self._queues[isinstance(entry.kind, kinds.Opaque)].append(entry)

    def _refresh(self, entry: Entry) -> None:
        old = entry.look
        if old is not None:
            entry.kind = self._classifier.kind_of(entry.obj) or entry.kind
        entry.look = new = self._look(entry)
        if old is not None and old.matches(new):
            return
        self._link(entry, new.parts)
        if old is None or self._only_new:
            entry.dirty = True
        elif entry.error is None and entry.kind is opaque.REDUCED:
            self._table._changed(entry, opaque.can_follow(old, new))
        else:
            self._table._changed(entry, entry.kind.in_place)

    def _look(self, entry: Entry) -> Look:
        table, obj, kind = self._table, entry.obj, entry.kind
        entry.error = None
        try:
            if kind is kinds.BYTES:
                if not obj.valid:
                    return entry.look or Look(())  # its tensors were resized, and have other memory now
                if not self._reads_bytes:
                    return entry.look or Look((), _STALE)
                # What is too large to send is refused without being read.
                watched = entry.shared or (
                    not table.in_kernel and entry.look is not None and entry.look.mark is not None
                )
                watched = watched or (table.watch_new and (not table.in_kernel or free_memory.fits(obj.nbytes)))
                return Look((), obj.digest() if table.watch and watched else None)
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
        return id(obj) in self._table._by_id or self._classifier.always_tracked(obj)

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
        if not _is_unused(before):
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
        if len(parts) < 32 or not ATOMS.issuperset(map(type, parts)):
            known, kind_of = table._by_id, self._classifier.kind_of
            previous: Any = None
            for index, part in enumerate(parts):
                if type(part) not in ATOMS:
                    child = known.get(id(part))
                    if child is None and (kind := kind_of(part)) is not None:
                        child = table._enter(part, kind, entry.key, previous if type(previous) is str else index)
                    if child is not None:
                        child.holders += 1
                        children.append(child)
                previous = part
        if entry.children:
            for child in entry.children:
                child.holders -= 1
            table._loose += set(entry.children).difference(children)
        entry.children = children


_MODULE_ATTRIBUTES = frozenset(["__builtins__", "__name__", "__spec__", "__loader__", "get_ipython"])


def _is_unused(memory: Memory) -> bool:
    """No tensor lives in it any more."""
    count, address = internals.find(torch, "_C._storage_Use_Count"), internals.find(memory.owner, "_cdata")
    return count is not None and address is not None and count(address) == 1
