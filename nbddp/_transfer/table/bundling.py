"""How long containers and their blocks go into a delta, and come out of it."""

from __future__ import annotations

import gc
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nbddp._transfer.bulk import block as blocks
from nbddp._transfer.bulk import bundle, offers
from nbddp._transfer.bulk.block import Block, Index
from nbddp._transfer.bulk.columns import Tensors
from nbddp._transfer.memory import tensors
from nbddp._transfer.memory.segment import Span
from nbddp._transfer.pickling.pickler import Arrival, Unpickler, call_loader
from nbddp._transfer.table import kinds
from nbddp._transfer.table.entries import Entry
from nbddp._transfer.table.rows import Rows
from nbddp._transfer.table.walk import items_among


@dataclass(eq=False)
class Bundle:
    blocks: list[Block]
    container: Entry | None = None


@dataclass(eq=False)
class Filling:
    """Stands, in a pickle, for a list or a dict. That is made empty first, since its items may lead back to it."""

    cls: type
    runs: list[Block | tuple[Any, ...]]

    def reduce(self) -> tuple[Any, ...]:
        return self.cls, (), (_Call("filler"), tuple(self.runs)), None, None, _fill


class _Call:
    def __init__(self, method: str) -> None:
        self._method = method

    def __reduce__(self) -> tuple[Any, ...]:
        return call_loader(self._method)


def _fill(container: Any, state: tuple[Any, ...]) -> None:
    state[0](container, state[1])


class Bundler:
    """For one pickle. `surveyed` are the entries that it brings up to date, whose snapshots are therefore current."""

    def __init__(self, table: Rows, surveyed: Sequence[Entry], has: Callable[[Entry], bool]) -> None:
        self._table = table
        self._places: dict[Block, tuple[Bundle, int]] = {}
        self._fillings: dict[int, tuple[Any, Filling | None]] = {}  # by the container's id
        self._laid_out = {entry for entry in surveyed if entry.layout is not None}
        self.whole = {entry.obj for entry in surveyed if entry.kind is kinds.BULK and not has(entry)}
        for entry in (entry for entry in surveyed if entry.layout is not None):
            self._add([each for each in entry.layout or () if each and self._goes_whole(entry, each)], entry)
        self._add([entry.obj for entry in surveyed if entry.kind is kinds.BULK and entry.obj in self.whole])

    def _goes_whole(self, container: Entry, block: Block) -> bool:
        return block in self.whole if block.nodes or block.outside else type(container.obj) in (list, dict)

    def _add(self, found: list[Block], container: Entry | None = None) -> None:
        together = Bundle([each for each in found if each not in self._places], container)
        self._places.update({each: (together, place) for place, each in enumerate(together.blocks)})

    def opening(self) -> tuple[Any, ...]:
        """For the start of a pickle: the bundles that need nothing else, then those that need only classes."""
        bundles = dict.fromkeys(together for together, _ in self._places.values())
        needs = {each: bundle.outside_of(each.blocks) for each in bundles}
        closed = [each for each in bundles if not needs[each]]
        of_classes = [each for each in bundles if needs[each] and all(isinstance(one, type) for one in needs[each])]
        return tuple(step for group in (closed, of_classes) if group for step in (*group, _Call("opened")))

    def reduce_block(self, block: Block) -> tuple[Any, ...]:
        return operator.getitem, self._places[block]

    def filling(self, container: Any) -> Filling | None:
        """Of a long list or dict."""
        if id(container) not in self._fillings:
            entry = self._table.entry_of(container)
            made = self.of_entry(entry) if entry is not None and entry in self._laid_out else self._of_values(container)
            self._fillings[id(container)] = container, made
        return self._fillings[id(container)][1]

    def of_entry(self, entry: Entry) -> Filling | None:
        assert entry.layout is not None and entry.look is not None
        if not any(each in self._places for each in entry.layout):
            return None
        parts, runs = entry.look.parts, list[Block | tuple[Any, ...]]()
        count = len(parts) if type(entry.obj) is dict else items_among(entry, parts)
        for start, block in zip(range(0, count, blocks.ITEMS), entry.layout, strict=True):
            is_bundled = block is not None and block in self._places
            runs.append(block if block and is_bundled else tuple(parts[start : min(count, start + blocks.ITEMS)]))
        return Filling(type(entry.obj), runs)

    def _of_values(self, container: Any) -> Filling | None:
        """Such as a value that is returned, or the strings in an array."""
        if type(container) is not list or len(container) < 2 * blocks.ITEMS:
            return None
        if type(container[0]) not in (*blocks.MARSHALLED, tuple):
            return None
        found = []
        for start in range(0, len(container), blocks.ITEMS):
            block = blocks.block_of(container[start : start + blocks.ITEMS], lambda _: False)
            if block is None or block.nodes or block.outside:
                return None
            found.append(block)
        self._add(found)
        return Filling(list, list(found))


class Loader(Unpickler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.layouts: dict[int, list[Block | None]] = {}  # by the container's id
        self.indexes: list[Index] = []  # of the bundles that this rank had loaded as a spare
        self.has_itemized = False
        self.freezes = False
        self._module_count = len(sys.modules)
        self._bundles: dict[Span, list[Block]] = {}
        self._filled: list[Any] = []  # so that no other object gets one of those ids

    def persistent_load(self, key: Any) -> Any:
        if type(key) is int:
            return super().persistent_load(key)
        return key[0].nodes[key[1]] if type(key) is tuple else key

    def bundle(self, span: Span, token: str | None, outside: Sequence[Any]) -> list[Block]:
        if span not in self._bundles:
            ready = offers.loaded.pop(token or "", None)
            self._bundles[span] = ready[0] if ready else bundle.load(self.segment.view(span), outside)
            self.indexes += ready[1:] if ready else ()
        return self._bundles[span]

    def opened(self) -> None:
        """Collections would go through all that data, again and again.

        But a rank finds its models and open files through the collector, and a class may have brought some along.
        """
        if self.freezes and not self.arrivals and len(sys.modules) == self._module_count:
            gc.freeze()

    def filler(self) -> Callable[[Any, Sequence[Any]], None]:
        return self._fill

    def _fill(self, container: Any, runs: Sequence[Any]) -> None:
        each_run: Iterable[Any] = (run.items if type(run) is Block else run for run in runs)
        if type(container) is list:
            for run in each_run:
                container += run
        else:
            parts = itertools.chain.from_iterable(each_run)
            container.update(zip(parts, parts, strict=True))
        self._filled.append(container)
        self.layouts[id(container)] = [run if type(run) is Block else None for run in runs]

    def itemize(self) -> None:
        """Enter the tensors of blocks among the arrivals too, since some of them may have to move to a device."""
        columns = (each for found in self._bundles.values() for block in found for each in block.columns)
        for each in () if self.has_itemized else (each for each in columns if type(each) is Tensors):
            self.has_itemized = True
            for tensor in each.nodes:
                memory, view, *_ = tensors.take_apart(tensor)
                self.arrivals[id(tensor)] = Arrival(tensor, memory, view, False)
            self.new_memory.update({memory: (0, 0) for memory in each.packed_memory() if memory is not None})
