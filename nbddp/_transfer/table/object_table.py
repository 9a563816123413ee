"""One process's table of the objects that it shares with another process.

Every object with an identity has an entry, under a key that both sides know. An entry holds a shallow
snapshot of its object, so a *survey* finds exactly the objects that are new or changed, however the
change was made. `delta.py` sends those, names the rest by key, and changes the other side's objects in
place. The kernel and the ranks use the same table, in opposite directions.

The plain data in a long container has one entry for each few hundred items: see `bulk/block.py` and `rows.py`.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from nbddp._transfer.table.classify import Classifier
from nbddp._transfer.table.entries import CODE, Entry, Survey, without_gc
from nbddp._transfer.table.rows import Rows
from nbddp._transfer.table.walk import Layouts, Walk


class ObjectTable(Rows):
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
            survey = Walk(self, only_new=False, read=read).run(objects, names)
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
            for taken in range(key, key + 1 + self._split.pop(key, 0)):
                if (older := self.entry_for(taken)) is not None:
                    self._rekey(older)
            entry = self._insert(Entry(obj, key, kind))
            entry.shared = True
            self.dropped.discard(key)
            adopted.append(entry)
        self._loose += adopted
        classifier.forget()
        return adopted

    def settle(self, entries: Sequence[Entry], arrived: Layouts | None = None) -> None:
        """Take these objects, as they are now, to be what the other side has."""
        with without_gc():
            self.agree(Walk(self, only_new=True, arrived=arrived).run([entry.obj for entry in entries], ()).entries)
