"""A delta is what one side sends to bring the other up to date: variables, changes in place, and a value."""

from __future__ import annotations

import contextlib
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nbddp._transfer.bulk import block as blocks
from nbddp._transfer.bulk import bundle
from nbddp._transfer.bulk.block import Block
from nbddp._transfer.memory import free_memory
from nbddp._transfer.memory.buffers import CPU, Memory, nested
from nbddp._transfer.memory.segment import Segment, Span
from nbddp._transfer.pickling import sentinels, wrappers
from nbddp._transfer.pickling.pickler import Pickler, call_loader
from nbddp._transfer.state import code
from nbddp._transfer.table import kinds
from nbddp._transfer.table.bundling import Bundle, Bundler, Filling, Loader
from nbddp._transfer.table.entries import Entry, below, without_gc
from nbddp._transfer.table.largest import Meter, largest
from nbddp._transfer.table.object_table import ObjectTable
from nbddp._transfer.table.paths import Unsendable

_PIECE = 64 << 20
_DEEPEST = 10_000


def is_shared(entry: Entry) -> bool:
    return entry.shared


def is_shared_code(entry: Entry) -> bool:
    return entry.shared and entry.kind in (kinds.CLASS, kinds.FUNCTION)


class Outbox:
    """A segment under construction. Memory goes in once, however many deltas need it."""

    def __init__(
        self, table: ObjectTable, *, as_sent: Mapping[Memory, Span] | None = None, file: Segment | None = None
    ) -> None:
        """`as_sent` is memory that the receiver finds in the segment that it sent, so it is not written."""
        self.segment = file or Segment()
        self._table = table
        self._as_sent = as_sent or {}
        self.referred_to: list[Span] = []  # of those
        self._written: dict[Memory, Span] = {}
        self._expected: set[Memory] = set()
        self._done = self._total = 0
        self.imports: dict[str, None] = {}  # as in `Pickler`
        self.progress: Callable[[int, int], None] | None = None  # told the bytes written and those to write
        self.tokens: list[str] = []  # of the bundles in it that the table's cache has too
        self._meter: Meter | None = None
        self._bundles: dict[tuple[Block, ...], tuple[Span, str | None]] = {}

    def __enter__(self) -> Outbox:
        return self

    def __exit__(self, *_: object) -> None:
        self.segment.close()
        self._written.clear()
        self._expected.clear()
        self._bundles.clear()
        self.show_on(None)

    def show_on(self, meter: Meter | None) -> None:
        """The table's surveys, and what is written. The meter that it had is closed."""
        old, self._meter, self.progress = self._meter, meter, meter.written if meter else None
        if meter is not None or old is not None:
            self._table.progress = meter.looking_at if meter else None
        if old is not None:
            old.close()

    def expect(self, variables: Mapping[str, Any], entries: Iterable[Entry]) -> None:
        """These will be written, for the sake of these variables."""
        entries = [entry for entry in entries if entry.obj is not None]
        buffers = (entry.obj for entry in entries if entry.kind is kinds.BYTES and entry.obj not in self._as_sent)
        self._expected.update(buffers)
        self._total = self._done + sum(memory.nbytes for memory in self._expected if memory not in self._written)
        if self._meter is not None:
            self._meter.name_with(lambda: largest(self._table, variables, entries))

    def new_entries(
        self, objects: Iterable[Any], updates: Sequence[Entry], has: Callable[[Entry], bool] = is_shared
    ) -> list[Entry]:
        """What must go whole with these surveyed objects and updates. Raises `Unsendable`."""
        starts = [*self._table.entries_of(objects), *(child for entry in updates for child in entry.children)]
        new = below(starts, lambda entry: not has(entry))
        for entry in (*updates, *new):
            if entry.error is not None:
                raise Unsendable(entry)
        if self._table.in_kernel:
            return new
        return [entry for entry in new if entry.kind is not kinds.WRAPPER]  # these stay on the rank

    def pack(
        self,
        value: Any = None,
        *,
        bindings: Mapping[str, Any] | None = None,
        updates: Sequence[Entry] = (),
        new: Sequence[Entry] = (),
        has: Callable[[Entry], bool] = is_shared,
    ) -> Span:
        """Write a delta. What the receiver `has` goes as a key; it will know the `new` entries by theirs."""
        bindings = bindings or {}
        file = _Pieces()
        buffers = (entry.obj for entry in (*updates, *new) if entry.kind is kinds.BYTES)
        size = sum(memory.nbytes for memory in buffers if memory not in self._written and memory not in self._as_sent)
        free_memory.check(size)
        with without_gc(), torch.inference_mode(False), _within_the_stack():
            bundler = Bundler(self._table, [*updates, *new], has)
            states = [(entry.key, self._state(entry, bundler)) for entry in updates]
            content = dict(bindings), states, value, [entry.key for entry in new], [entry.obj for entry in new]
            pickler = self._pickler_class()(file, self, bindings, has, bundler)
            pickler.nested = self._nested(new, has)
            pickler.dump((() if updates else bundler.opening(), *content))
        self.imports.update(pickler.imports)
        self._total += (length := sum(map(len, file)))
        return self.segment.write(length, self._counted(file))

    def _pickler_class(self) -> type[DeltaPickler]:
        return DeltaPickler

    def _nested(self, new: Sequence[Entry], has: Callable[[Entry], bool]) -> dict[Memory, tuple[Memory, int]]:
        own = [entry.obj for entry in new if entry.kind is kinds.BYTES and not entry.obj.belongs_on_gpu]

        def there() -> list[Memory]:
            known = (entry.obj for entry in self._table.entries() if entry.kind is kinds.BYTES and has(entry))
            return [*own, *(each for each in known if not each.belongs_on_gpu and not each.moved_on_ranks)]

        return nested(own, there)

    def _state(self, entry: Entry, bundler: Bundler) -> Any:
        if entry.kind is kinds.BYTES:
            return self._write(entry.obj)
        filling = bundler.of_entry(entry) if entry.layout is not None and type(entry.obj) is list else None
        return filling or entry.kind.state(entry.obj)

    def pack_small(self, value: Any, most_objects: int, most_bytes: int) -> Span:
        """A copy of a value. Raises as soon as it proves larger."""
        file = io.BytesIO()
        _BoundedPickler(file, self, most_objects, most_bytes).dump(((), {}, [], value, [], []))
        return self.segment.write(file.tell(), [file.getbuffer()])

    def has_written(self, memory: Memory) -> bool:
        return memory in self._written

    def _write(self, memory: Memory) -> Span:
        if memory not in self._written:
            free_memory.check(memory.nbytes)
            self._written[memory] = self.segment.write(memory.nbytes, self._counted(memory.chunks()))
        return self._written[memory]

    def _write_bundle(self, together: Bundle, outside: Sequence[Any]) -> tuple[Span, str | None]:
        """Also gives its token, if the cache has it."""
        if (key := tuple(together.blocks)) in self._bundles:
            return self._bundles[key]
        cache, entry = self._table.cache, together.container
        kept = cache.use(entry.obj, together.blocks) if cache is not None and entry is not None else None
        pieces: Iterable[bytes | memoryview]
        if kept is None:
            length, pieces = bundle.dump(together.blocks, outside)
            free_memory.check(length)
            if cache is not None and entry is not None and entry.look and entry.layout and cache.has_room_for(length):
                index = self._table.index_of(together.blocks)
                kept = cache.add(entry.obj, entry.look.parts, entry.layout, together.blocks, index, length, pieces)
        if kept is not None:
            length, pieces = kept.length, [kept.segment.view((0, kept.length))]
            self.tokens.append(kept.token)
        self._total += length
        span = self.segment.write(length, self._counted(map(memoryview, pieces)))
        return self._bundles.setdefault(key, (span, kept.token if kept else None))

    def _counted(self, chunks: Iterable[memoryview]) -> Iterator[memoryview]:
        for chunk in chunks:
            for start in range(0, len(chunk), _PIECE):
                yield (piece := chunk[start : start + _PIECE])
                self._done += len(piece)
                if self.progress is not None:
                    self.progress(self._done, max(self._done, self._total))

    def _locate(self, memory: Memory) -> tuple[str, Span]:
        if memory in self._as_sent:
            self.referred_to.append(self._as_sent[memory])
            return "memory_as_sent", self._as_sent[memory]
        return "memory_here", self._write(memory)


class _Pieces(list[memoryview]):
    """A file that copies nothing. Pickle hands it large buffers, such as Arrow's, as they are."""

    def write(self, data: Any) -> None:
        self.append(data.raw() if type(data) is pickle.PickleBuffer else memoryview(data))


class DeltaPickler(Pickler):
    def __init__(
        self,
        file: Any,
        outbox: Outbox,
        bindings: Mapping[str, Any],
        has: Callable[[Entry], bool],
        bundler: Bundler | None,
    ) -> None:
        self._outbox = outbox
        self._entry = outbox._table._by_id.get
        self._inside, self._block_at = outbox._table._inside, outbox._table.block_at
        self._bundler = bundler
        self._has = has
        self.nested: dict[Memory, tuple[Memory, int]] = {}
        super().__init__(file, to_ranks=outbox._table.in_kernel, bindings=bindings)

    def persistent_id(self, obj: Any) -> Any:
        if (cls := type(obj)) is str or cls is int:
            return sentinels.SUPPRESS_BY_NAME if obj is sentinels.SUPPRESS else None
        if (entry := self._entry(id(obj))) is not None:
            if self._has(entry):
                return entry.key
        elif id(obj) in self._inside and (block := self._block_at(id(obj))) is not None:
            if self._has(block):
                return block.key + 1 + block.obj.places[id(obj)]
            if self._bundler is not None and block.obj in self._bundler.whole:
                return block.obj, block.obj.places[id(obj)]
        if (cls is list or cls is dict) and len(obj) >= blocks.LONG // 2 and self._bundler is not None:
            return self._bundler.filling(obj)
        return None

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Filling:
            return obj.reduce()
        if type(obj) is Block and self._bundler is not None:
            return self._bundler.reduce_block(obj)
        if type(obj) is Bundle:
            outside = tuple(bundle.outside_of(obj.blocks))
            return call_loader("bundle", *self._outbox._write_bundle(obj, outside), outside)
        return super().reducer_override(obj)

    def locate(self, buffer: Memory) -> tuple[str, Any]:
        if buffer in self.nested:
            return "memory_within", (*self.nested[buffer], buffer.nbytes)
        return self._outbox._locate(buffer)


class _BoundedPickler(DeltaPickler):
    def __init__(self, file: Any, outbox: Outbox, objects: int, size: int) -> None:
        super().__init__(file, outbox, {}, is_shared_code, None)
        self._objects_left, self._bytes_left = objects, size

    def persistent_id(self, obj: Any) -> Any:
        self._objects_left -= 1
        self._bytes_left -= obj.nbytes if type(obj) is Memory else len(obj) if type(obj) in (str, bytes) else 0
        if min(self._objects_left, self._bytes_left) < 0:
            raise OverflowError("too large to copy")
        return super().persistent_id(obj)


@dataclass
class Delivery:
    """A delta that is loaded, but has changed no object yet."""

    table: ObjectTable
    loader: Loader
    bindings: dict[str, Any]
    updates: list[tuple[Entry, Any]]
    value: Any
    new: tuple[list[int], list[Any]]

    def apply(self, then: Callable[[], None] = lambda: None) -> None:
        """Change the objects in place and set the variables: all of them or, if this raises, none.

        `then` is a last step that may fail too.
        """
        memories = [(entry.obj, span) for entry, span in self.updates if entry.kind is kinds.BYTES]
        for memory, span in memories:
            memory.check_writable(span[1])
        # Simple objects come first, because a __setstate__ may read them.
        others = sorted(self.updates, key=lambda update: isinstance(update[0].kind, kinds.Opaque))
        with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
            for entry, state in others:
                if entry.kind is not kinds.BYTES:
                    undo.callback(entry.kind.apply, entry.obj, entry.kind.backup(entry.obj), self.loader)
                    entry.kind.apply(entry.obj, state, self.loader)
            then()
            undo.pop_all()
            # Bytes cannot be put back, so they go last, when nothing can fail any more.
            for memory, span in memories:
                memory.overwrite(self.loader.segment, span[0])
        namespace = code.namespace()
        for name, value in self.bindings.items():
            namespace[name] = wrappers.keep_wrapper(namespace.get(name), value)

    def enter(self) -> None:
        """Put what arrived into the table."""
        table, layouts = self.table, self.loader.layouts
        for index in self.loader.indexes:
            table.borrow(index)
        entries = [*table.adopt(*self.new), *(entry for entry, _ in self.updates)]
        layouts.update({id(entry.obj): layouts[id(state)] for entry, state in self.updates if id(state) in layouts})
        table.ran_code = self.loader.has_itemized or any(map(_may_have_run_code, entries))
        table.settle(entries, layouts)
        for value in self.bindings.values():  # a variable holds an entry
            if (block := table.block_around(value)) is not None:
                table.split(block)

    def enter_code(self) -> None:
        """Only the classes and functions, with no snapshots. That is enough to send values back."""
        pairs = [pair for pair in zip(*self.new, strict=True) if issubclass(type(pair[1]), (type, types.FunctionType))]
        self.table.adopt([key for key, _ in pairs], [obj for _, obj in pairs])


def _may_have_run_code(entry: Entry) -> bool:
    """As it was loaded. A `__setstate__` may change the data that it is given."""
    cls = type(entry.obj)
    if entry.kind is kinds.INSTANCE:
        return not getattr(getattr(cls, "__setstate__", torch.nn.Module), "__module__", "").startswith("torch.")
    return isinstance(entry.kind, kinds.Opaque) and cls.__module__ not in ("builtins", "dataclasses", "types", "typing")


def unpack(
    table: ObjectTable,
    segment: Segment,
    span: Span,
    *,
    gpu: torch.device = CPU,
    copy: bool = False,
    earlier: Segment | None = None,
    is_first: bool = False,
) -> Delivery:
    """`is_first` says that this process has none of the user's objects yet."""
    file = segment.open(span)
    loader = Loader(file, segment, gpu=gpu, copy=copy, known=table.object_for, earlier=earlier)
    loader.freezes = is_first
    with without_gc(), torch.inference_mode(False), code.namespace_kept():
        _, bindings, states, value, keys, objects = loader.load()
    loader.memo.clear()
    updates = []
    for key, state in states:
        entry = table.entry_for(key)
        if entry is not None:
            updates.append((entry, state))
    return Delivery(table, loader, bindings, updates, value, (keys, objects))


@contextlib.contextmanager
def _within_the_stack() -> Iterator[None]:
    """Pickle recurses in C. With a recursion limit that the user has raised, it would crash the process."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(min(limit, _DEEPEST))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def dumps(obj: Any) -> bytes:
    """An object with all the notebook's code and variables that it needs, for a process with no table."""
    table = ObjectTable(in_kernel=True, watch=False)
    with Outbox(table) as outbox:
        span = outbox.pack(obj, bindings=table.survey([obj]).names)
        return pickle.dumps((span, outbox.segment.whole()))


def loads(data: bytes) -> Any:
    span, content = pickle.loads(data)
    with Segment() as segment:
        segment.write(len(content), [content])
        delivery = unpack(ObjectTable(in_kernel=False, watch=False), segment, span)
        delivery.apply()
        return delivery.value
