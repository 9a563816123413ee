"""Where each rank's object table differs from the kernel's. Ranks that took other branches have other objects."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from nbddp._transfer.bulk.block import MOST_NODES
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.object_table import ObjectTable


class RankKeys:
    def __init__(self, table: ObjectTable, size: int) -> None:
        self._table = table
        self._lacking: list[set[int]] = [set() for _ in range(size)]  # keys that a rank does not know
        self._extra: list[set[int]] = [set() for _ in range(size)]  # keys that it knows and the kernel does not

    def lacking(self, entries: Iterable[Entry]) -> list[frozenset[int]]:
        """For each rank, the keys of those entries that it does not know."""
        keys = {entry.key for entry in entries} if any(self._lacking) else set()
        return [frozenset(each & keys) for each in self._lacking]

    def follow_splits(self) -> None:
        for keys in (*self._lacking, *self._extra):
            self._table.make_single(keys)

    def note_sent(self, rank: int, entries: Iterable[Entry]) -> None:
        self._lacking[rank].difference_update(entry.key for entry in entries)

    def note_received(self, keys: Collection[int]) -> None:
        """The kernel has got these from rank 0."""
        for lacking, extra in zip(self._lacking, self._extra, strict=True):
            # A rank that has a block has its nodes.
            lacking.update(key for key in keys if key not in extra and key & ~MOST_NODES not in extra)
            extra.difference_update(keys)

    def note_dropped(self, keys: set[int]) -> None:
        """The kernel has dropped these. A rank has them until it says that it dropped them too."""
        for lacking, extra in zip(self._lacking, self._extra, strict=True):
            extra |= keys - lacking
            lacking -= keys

    def note_report(self, rank: int, added: set[int], dropped: set[int]) -> None:
        for keys in (added, dropped):
            self._table.make_single(keys)
        self._lacking[rank] |= {key for key in dropped - added if self._table.entry_for(key)}
        self.follow_splits()
        self._extra[rank] |= added
        self._extra[rank] -= dropped | {key & ~MOST_NODES for key in dropped}
