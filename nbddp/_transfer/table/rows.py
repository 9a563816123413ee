"""The entries of an `ObjectTable`: their keys, who holds them, and the blocks that stand for many of them.

A block's key ends in zeros, and its nodes have the keys that follow. So either side can *split* a block into an entry
for each node without telling the other, which does the same when it meets one of those keys.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from nbddp._compat.interruptible import uninterrupted
from nbddp._transfer.bulk.block import MOST_NODES, Block, Index, Sort, index_of
from nbddp._transfer.bulk.cache import Cache
from nbddp._transfer.bulk.columns import Tensors
from nbddp._transfer.memory.buffers import Memory
from nbddp._transfer.table import kinds, opaque
from nbddp._transfer.table.entries import Entry, Survey, below
from nbddp._transfer.table.kinds import Kind, Look

_KINDS = {
    **{Sort.LIST: kinds.SEQUENTIAL, Sort.SET: kinds.SEQUENTIAL, Sort.DICT: kinds.KEYED},
    **{Sort.TUPLE: kinds.FROZEN, Sort.NAMED_TUPLE: kinds.FROZEN, Sort.INSTANCE: kinds.INSTANCE},
}


class Rows:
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
        self.uses_blocks = True
        self.ran_code = True  # whether loading the last delta may have changed what it brought
        self.progress: Callable[[Any], None] | None = None  # told now and then what a survey is looking at
        self.cache: Cache | None = None  # has the blocks of earlier launches
        self._inside: Index = {}  # it may have blocks that have no entry: see `borrow`
        self._claims: dict[Entry, dict[Entry, Collection[Any]]] = {}  # each block's holders, and the nodes they hold
        self._split: dict[int, int] = {}  # the keys of the blocks that were split here, and how many keys follow each
        self._clock = 0
        self._last_replacement = -1

    def entry_of(self, obj: Any) -> Entry | None:
        return self._by_id.get(id(obj))

    def entries_of(self, objects: Iterable[Any]) -> list[Entry]:
        return [entry for obj in objects if (entry := self._by_id.get(id(obj))) is not None]

    def entry_for(self, key: int) -> Entry | None:
        if key not in self._by_key and (block := self._block_for(key)) is not None:
            self.split(block)
        return self._by_key.get(key)

    def object_for(self, key: int) -> Any:
        if key in self._by_key:
            return self._by_key[key].obj
        if (block := self._block_for(key)) is None:
            return self._singletons[key]
        if (place := key - block.key - 1) < len(block.obj.nodes):
            return block.obj.nodes[place]
        self.split(block)
        return self._by_key[key].obj

    def _block_for(self, key: int) -> Entry | None:
        entry = self._by_key.get(key & ~MOST_NODES) if self._claims else None
        return entry if entry in self._claims else None

    def block_around(self, obj: Any) -> Entry | None:
        return self.block_at(obj.pointer if type(obj) is Memory else id(obj))

    def block_at(self, address: int) -> Entry | None:
        return None if (block := self._inside.get(address)) is None else self._by_id.get(id(block))

    def borrow(self, index: Index) -> None:
        """Of blocks that are about to get entries. Copying a whole index is far quicker than making it."""
        self._inside.update(index)

    def index_of(self, found: list[Block]) -> Index:
        """Of blocks that have entries."""
        is_all = len(self._inside) == sum(len(block.addresses) for block in found)
        return self._inside.copy() if is_all else index_of(found)

    def follow_splits(self, survey: Survey) -> None:
        """A later survey may have split blocks that this one reached."""
        if self._split and any(map(self.was_split, survey.entries)):
            survey.entries = below(entry for entry in survey.entries if not self.was_split(entry))

    def make_single(self, keys: set[int]) -> None:
        """Put those of its nodes in place of the key of each block that was split here."""
        for key in keys.intersection(self._split) if keys else ():
            keys.remove(key)
            keys.update(range(key + 1, key + 1 + self._split[key]))

    def singly(self, entries: Iterable[Entry]) -> list[Entry]:
        """With its nodes' entries in place of each block's."""
        found: list[Entry] = []
        for entry in list(entries):
            if entry in self._claims:
                self.split(entry)
            found += self.after_splits([entry])
        return found

    def after_splits(self, entries: Iterable[Entry]) -> Iterator[Entry]:
        """The same, but only for the blocks that were split since."""
        for entry in entries:
            if self.was_split(entry):
                yield from self.entries_of(entry.obj.contents())
            else:
                yield entry

    def was_split(self, entry: Entry) -> bool:
        return entry.kind is kinds.BULK and entry not in self._claims

    @uninterrupted()
    def split(self, block: Entry) -> list[Entry]:
        """Give each node the entry that it would have had all along. Gives the block's former holders."""
        claims, entries = self._claims[block], []
        for key, (obj, kind, look) in enumerate(_snapshots(block.obj), block.key + 1):
            if obj is not None and id(obj) not in self._by_id:
                entry = self._by_id[id(obj)] = self._by_key[key] = Entry(obj, key, kind)
                if block.look is not None:  # or else their first snapshot is still to come, as the block's was
                    entry.look = look if self.watch or kind is not kinds.BYTES else Look(())
                entry.shared, entry.dirty, entry.synced_at = block.shared, block.dirty, block.synced_at
                entries.append(entry)
        for entry in entries:
            entry.children = self._hold_all(entry.look.parts) if entry.look is not None else ()
        for holder, nodes in claims.items():
            if isinstance(holder.children, list) and block in holder.children:
                holder.children.remove(block)
                holder.children += self._hold_all(nodes)
        for child in block.children:
            self.release(child)
        self._loose += (entry for entry in entries if not entry.holders)
        self._remove(block)
        block.children, self._split[block.key] = (), block.obj.count()
        if block.key in self.added:
            self.added.remove(block.key)
            self.added.update(entry.key for entry in entries)
        return list(claims)

    def _hold_all(self, objects: Iterable[Any]) -> list[Entry]:
        entries = list(filter(None, map(self._by_id.get, map(id, objects))))
        for entry in entries:
            entry.holders += 1
        return entries

    def _insert(self, entry: Entry) -> Entry:
        self._by_id[id(entry.obj)] = self._by_key[entry.key] = entry
        if entry.kind is kinds.BULK:
            self._claims[entry] = {}
            if entry.obj.addresses and self._inside.get(entry.obj.addresses[0]) is not entry.obj:
                self._inside.update(zip(entry.obj.addresses, itertools.repeat(entry.obj)))
        return entry

    def _remove(self, entry: Entry) -> None:
        del self._by_id[id(entry.obj)], self._by_key[entry.key]
        if entry.layout is not None:
            self._drop_claims(entry)
            entry.layout = None
        if self._claims.pop(entry, None) is not None:
            for address in entry.obj.addresses:
                if self._inside.get(address) is entry.obj:
                    del self._inside[address]

    def _drop_claims(self, holder: Entry) -> None:
        for child in holder.children:
            if child in self._claims:
                self._claims[child].pop(holder, None)

    def entries(self) -> list[Entry]:
        return list(self._by_key.values())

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
            self._remove(entry)
            self._note_dropped(entry.key)
            for child in entry.children:
                child.holders -= 1
            entry.children = ()
        return [entry.obj for entry in garbage]

    def take_out(self, entry: Entry) -> None:
        """Let go of an entry's object now. Those that hold the entry must do the same."""
        self._remove(entry)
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
        self._inside, self._claims, self._split = {}, {}, {}

    def _note_dropped(self, key: int) -> None:
        self.added.discard(key)
        self.dropped.add(key)

    def _free_key(self, kind: Kind, *seed: Any) -> int:
        # Keys follow from where an object was found, so ranks that built the same structure give
        # its parts the same keys, and the kernel can later address them all at once.
        mask = ~MOST_NODES if kind is kinds.BULK else -1
        key = hash((self.in_kernel, self.round, *seed)) & mask
        while key in self._by_key or key in self._split:
            key = hash((key, len(self._by_key))) & mask
        self.added.add(key)
        return key

    def _enter(self, obj: Any, kind: Kind, *seed: Any) -> Entry:
        size = obj.nbytes if kind is kinds.BYTES else obj.shape if kind is kinds.BULK else 0
        return self._insert(Entry(obj, self._free_key(kind, type(obj).__name__, size, *seed), kind))

    def _rekey(self, entry: Entry) -> None:
        del self._by_key[entry.key]
        self._note_dropped(entry.key)
        entry.key = self._free_key(entry.kind, entry.key)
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


def _snapshots(block: Block) -> Iterator[tuple[Any, Kind, Look]]:
    """In the order of their keys."""
    for group in block.containers:
        yield from (
            (obj, _KINDS[group.sort], Look(parts)) for obj, parts in zip(group.nodes, group.parts(), strict=True)
        )
    packed = [list(each.packed_memory()) for each in block.columns]
    for columns, memories in zip(block.columns, packed, strict=True):
        kind = kinds.DENSE if type(columns) is Tensors else kinds.ARRAY
        for obj, snapshot in zip(columns.nodes, columns.snapshots(memories), strict=True):
            yield obj, kind, Look(*snapshot)
    for columns, memories in zip(block.columns, packed, strict=True):
        yield from (
            (memory, kinds.BYTES, Look((), mark)) for memory, mark in zip(memories, columns.hashes, strict=True)
        )
