"""Blocks as bytes. Those of one container are written together, so that a string which they share stays one string."""

from __future__ import annotations

import io
import itertools
import marshal
import pickle
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import xxhash

from nbddp._transfer.bulk.block import Block
from nbddp._transfer.bulk.columns import Arrays, Tensors

_HEADER = struct.Struct("<?QQ")  # whether the items are marshalled, and the lengths of the description and of the items


def outside_of(blocks: Sequence[Block]) -> list[Any]:
    return list({id(each): each for block in blocks for each in block.outside}.values())


def _given(place: int) -> Any:
    raise pickle.UnpicklingError("this pickle needs nbddp's own unpickler")


class _Pickler(pickle.Pickler):
    """It calls no Python for builtin types, as a `persistent_id` would."""

    def __init__(self, file: Any, given: Sequence[Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = dict(zip(map(id, given), itertools.count()))

    def reducer_override(self, obj: Any) -> Any:
        place = self._places.get(id(obj))
        return NotImplemented if place is None else (_given, (place,))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: memoryview, given: list[Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._given = given

    def find_class(self, module: str, name: str) -> Any:
        is_given = (module, name) == (__name__, _given.__name__)
        return self._given.__getitem__ if is_given else super().find_class(module, name)


def _description(blocks: Sequence[Block], outside: Sequence[Any]) -> list[Any]:
    places = {id(each): place for place, each in enumerate(outside)}
    return [
        (
            block.depth,
            [
                (type(each) is Tensors, each.layout(), list(map(places.get, map(id, each.bases))), each.sizes)
                for each in block.columns
            ],
        )
        for block in blocks
    ]


def _pickled(blocks: Sequence[Block], outside: Sequence[Any], *, by_value: bool = False) -> bytes:
    leaves = (node for block in blocks for each in block.columns for node in each.nodes)
    pickler = _Pickler(file := io.BytesIO(), [*outside, *leaves])
    pickler.fast = by_value  # no memo
    pickler.dump([tuple(block.items) for block in blocks])
    return file.getvalue()


def dump(blocks: Sequence[Block], outside: Sequence[Any]) -> tuple[int, Iterator[bytes]]:
    """The length, and the bytes in pieces. The blocks must be unchanged."""
    description, items = pickle.dumps(_description(blocks, outside), pickle.HIGHEST_PROTOCOL), None
    if all(block.can_marshal for block in blocks):
        try:
            items = marshal.dumps([block.items for block in blocks])
        except ValueError:  # a string of 2 GiB
            items = None
    is_marshalled, items = items is not None, items or _pickled(blocks, outside)
    head = _HEADER.pack(is_marshalled, len(description), len(items)) + description
    buffers = (b"".join(each.buffers) for block in blocks for each in block.columns)
    return len(head) + len(items) + sum(block.nbytes for block in blocks), itertools.chain([head, items], buffers)


def load(data: memoryview, outside: Sequence[Any]) -> list[Block]:
    is_marshalled, *lengths = _HEADER.unpack_from(data)
    start = _HEADER.size + lengths[0]
    description, items = pickle.loads(data[_HEADER.size : start]), data[start : (start := start + lengths[1])]
    given = list(outside)
    for _, columns in description:
        for are_tensors, layout, places, sizes in columns:
            edges = list(itertools.accumulate(sizes, initial=start))
            pieces, start = map(data.__getitem__, map(slice, edges, edges[1:])), edges[-1]
            bases = [None if place is None else outside[place] for place in places]
            given += (Tensors if are_tensors else Arrays).build(layout, bases, pieces)
    loaded = marshal.loads(items) if is_marshalled else _Unpickler(items, given).load()
    blocks = [Block(each, lambda _: True, depth) for each, (depth, _) in zip(loaded, description, strict=True)]
    for block in blocks:
        block.can_marshal = is_marshalled  # it has not looked at all its values
    return blocks


def digest(block: Block) -> int:
    """Of the values in it, and not of what is outside. Which of them are one object makes no difference."""
    columns = [(each.layout(), each.hashes) for each in block.columns]
    return xxhash.xxh3_64_intdigest(_pickled([block], block.outside, by_value=True) + repr(columns).encode())
