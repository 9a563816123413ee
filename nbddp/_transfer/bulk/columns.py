"""The tensors and the arrays of a block, with one list for each of their properties.

One that is small and has its buffer to itself is *packed*: its bytes are the block's to watch and to send. Any other is
a view of a `Memory`, which the table tracks as ever.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import xxhash

from nbddp._transfer.bulk.identity import same_objects
from nbddp._transfer.memory import tensors
from nbddp._transfer.memory.buffers import CPU, HOLLOW, Memory
from nbddp._transfer.memory.segment import MAPPED_FROM, view_of

_Tensor, _Storage = torch.Tensor, torch.UntypedStorage
Snapshot = tuple[tuple[Any, ...], Any]  # the parts and the mark of a look


class NotPlain(Exception):
    """These objects must be tracked singly."""


def require(condition: object) -> None:
    if not condition:
        raise NotPlain


def _column(name: str, objects: Sequence[Any]) -> list[Any]:
    return list(map(operator.attrgetter(name), objects))


def _shared(values: list[Any]) -> list[Any]:
    """Equal ones as one object, which takes less memory and pickles faster."""
    first: dict[Any, Any] = {}
    return list(map(first.setdefault, values, values))


class Columns:
    """`pointers`, `sizes`, `owners` and `hashes` are of the packed ones. `bases` has None for those."""

    nodes: list[Any]
    bases: list[Memory | None]
    pointers: list[int]
    sizes: list[int]
    owners: list[Any]

    def _pack(self, packed: list[bool], *columns: list[Any]) -> None:
        self.owners, self.pointers, self.sizes = (list(itertools.compress(each, packed)) for each in columns)

    def _watch(self, buffers: list[Any]) -> None:
        self.buffers = buffers
        self.hashes = list(map(xxhash.xxh3_128_intdigest, buffers))
        self.memories = [each for each in dict.fromkeys(self.bases) if each is not None]
        require(self._memories_are_plain())

    def _memories_are_plain(self) -> bool:
        return all(each.valid and not each.belongs_on_gpu and not each.moved_on_ranks for each in self.memories)

    def _bytes_are_unchanged(self) -> bool:
        return self._memories_are_plain() and self.hashes == list(map(xxhash.xxh3_128_intdigest, self.buffers))

    def packed_memory(self) -> Iterator[Memory | None]:
        """None for a buffer that is empty, or that was resized."""
        for owner, pointer, size in zip(self.owners, self.pointers, self.sizes, strict=True):
            memory = Memory.of(owner) if size else None
            yield memory if memory is not None and (memory.pointer, memory.nbytes) == (pointer, size) else None

    def _memory_of_each(self, packed: Sequence[Memory | None]) -> Iterator[Memory | None]:
        own = iter(packed)
        return (next(own) if base is None else base for base in self.bases)

    def is_unchanged(self) -> bool:
        raise NotImplementedError

    def snapshots(self, packed: Sequence[Memory | None]) -> Iterator[Snapshot]:
        """What `kinds.py` would have seen of each."""
        raise NotImplementedError

    def layout(self) -> tuple[list[Any], ...]:
        """The columns that `build` takes."""
        raise NotImplementedError


class Tensors(Columns):
    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes
        with tensors.plain_torch():
            require(all(_column("is_cpu", nodes)) and set(_column("layout", nodes)) == {torch.strided})
            require(not any(_column("is_nested", nodes)) and not any(_column("is_quantized", nodes)))
            require(self._are_bare() and not any(map(_Tensor.is_conj, nodes)) and not any(map(_Tensor.is_neg, nodes)))
            require(not any(any(_column(name, nodes)) for name in tensors.HOOKS if hasattr(_Tensor, name)))
            storages = list(map(_Tensor.untyped_storage, nodes))
            self._starts = list(map(_Tensor.data_ptr, nodes))
            self._dtypes, self._shapes = _column("dtype", nodes), _shared(list(map(tuple, _column("shape", nodes))))
            self._strides = _shared(list(map(_Tensor.stride, nodes)))
            self._offsets = list(map(_Tensor.storage_offset, nodes))
            sizes = list(map(_Storage.nbytes, storages))
            whole = map(operator.eq, sizes, _column("nbytes", nodes))
            fits = zip(whole, map(_Tensor.is_contiguous, nodes), map(MAPPED_FROM.__gt__, sizes), strict=True)
            packed = list(map(all, fits))
        # The other side's copy of a conjugate's or a device's memory would not be these bytes.
        require(not any(each.is_complex for each in set(self._dtypes)))
        for mark in ("_nbddp_from_gpu", HOLLOW):
            require(not any(map(getattr, storages, itertools.repeat(mark), itertools.repeat(False))))
        self._pack(packed, storages, self._starts, sizes)
        others = {id(each): each for each in itertools.compress(storages, map(operator.not_, packed))}
        require(all(map(_Storage.nbytes, others.values())))
        memories = {key: Memory.of(storage) for key, storage in others.items()}
        require(not any(itertools.compress(map(memories.__contains__, map(id, storages)), packed)))
        self.bases = list(map(memories.get, map(id, storages)))
        self._watch([view_of(*each) if each[1] else b"" for each in zip(self.pointers, self.sizes, strict=True)])

    def _are_bare(self) -> bool:
        nodes = self.nodes
        if set(map(type, nodes)) != {_Tensor} or any(_column("requires_grad", nodes)) or any(map(vars, nodes)):
            return False
        return set(map(type, _column("grad", nodes))) == {type(None)}

    def is_unchanged(self) -> bool:
        nodes = self.nodes
        with tensors.plain_torch():
            return (
                self._are_bare()
                and list(map(_Storage.nbytes, self.owners)) == self.sizes
                and list(map(_Tensor.data_ptr, nodes)) == self._starts  # so the buffers can still be read
                and _column("dtype", nodes) == self._dtypes
                and _column("shape", nodes) == self._shapes
                and list(map(_Tensor.stride, nodes)) == self._strides
                and self._bytes_are_unchanged()
            )

    def snapshots(self, packed: Sequence[Memory | None]) -> Iterator[Snapshot]:
        for memory, dtype, shape, stride, offset in zip(self._memory_of_each(packed), *self.layout(), strict=True):
            yield (memory, None, _Tensor), (tensors.View(dtype, shape, stride, offset, False, False, False), False)

    def layout(self) -> tuple[list[Any], ...]:
        return self._dtypes, self._shapes, self._strides, self._offsets

    @staticmethod
    def build(layout: tuple[list[Any], ...], bases: list[Memory | None], pieces: Iterator[memoryview]) -> list[Any]:
        made, storages = [], {each: each.storage() for each in set(bases) if each is not None}
        with tensors.plain_torch():
            for base, dtype, shape, stride, offset in zip(bases, *layout, strict=True):
                if base is None:
                    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=CPU)
                    if piece := next(pieces):
                        view_of(tensor.data_ptr(), len(piece))[:] = piece
                else:
                    tensor = torch.empty(0, dtype=dtype, device=CPU).set_(storages[base], offset, shape, stride)
                made.append(tensor)
        return made


class Arrays(Columns):
    def __init__(self, nodes: list[Any]) -> None:
        self.nodes = nodes
        self._dtypes = _column("dtype", nodes)
        distinct = {id(each): each for each in self._dtypes}.values()
        require(all(each.kind in "biufcSU" and each.metadata is None for each in distinct))
        self._shapes, self._strides = _shared(_column("shape", nodes)), _shared(_column("strides", nodes))
        sizes, flags, parents = _column("nbytes", nodes), _column("flags", nodes), _column("base", nodes)
        require(all(sizes) and all(_column("writeable", flags)))
        self._starts = _data_pointers(nodes)
        own = map(operator.is_, parents, itertools.repeat(None))
        fits = zip(own, _column("c_contiguous", flags), map(MAPPED_FROM.__gt__, sizes), strict=True)
        packed = list(map(all, fits))
        self._pack(packed, nodes, self._starts, sizes)
        memories: dict[int, Memory] = {}
        self.bases = [None] * len(nodes)
        for at in itertools.compress(range(len(nodes)), map(operator.not_, packed)):
            key = id(nodes[at] if parents[at] is None else parents[at])
            if key not in memories:
                if (parts := tensors.take_array_apart(nodes[at])) is None:
                    raise NotPlain
                memories[key] = parts[0]
            self.bases[at] = memories[key]
        self._offsets = [
            start - base.pointer if base else 0 for start, base in zip(self._starts, self.bases, strict=True)
        ]
        self._watch(self.owners)

    def is_unchanged(self) -> bool:
        nodes = self.nodes
        return (
            _column("shape", nodes) == self._shapes
            and _column("strides", nodes) == self._strides
            and same_objects(_column("dtype", nodes), self._dtypes)
            and all(_column("flags.writeable", nodes))
            and self._bytes_are_unchanged()
        )

    def snapshots(self, packed: Sequence[Memory | None]) -> Iterator[Snapshot]:
        for memory, dtype, shape, strides, offset in zip(self._memory_of_each(packed), *self.layout(), strict=True):
            yield (memory,), (shape, dtype, offset, strides, True)

    def layout(self) -> tuple[list[Any], ...]:
        return self._dtypes, self._shapes, self._strides, self._offsets

    @staticmethod
    def build(layout: tuple[list[Any], ...], bases: list[Memory | None], pieces: Iterator[memoryview]) -> list[Any]:
        import numpy

        wholes = {each: each.array() for each in set(bases) if each is not None}
        return [
            numpy.ndarray(shape, dtype, next(pieces)).copy()
            if base is None
            else numpy.ndarray(shape, dtype, wholes[base], offset, strides)
            for base, dtype, shape, strides, offset in zip(bases, *layout, strict=True)
        ]


def _data_pointers(arrays: list[Any]) -> list[int]:
    """`ctypes.data` is ten times slower than reading the first field of NumPy's struct."""
    if sys.implementation.name == "cpython":
        fields = map(object.__basicsize__.__add__, map(id, arrays))
        pointers = _column("value", list(map(ctypes.c_size_t.from_address, fields)))
        if pointers[0] == arrays[0].ctypes.data:
            return pointers
    return _column("ctypes.data", arrays)
