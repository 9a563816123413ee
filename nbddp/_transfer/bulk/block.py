"""A few hundred items of a long container, with all that they hold, looked at level by level in C's loops.

The *nodes* of a block are the objects in it that have an identity. Both sides find them in the same order, so a node is
known by its block and its place, and needs no entry in the table until it changes or something else refers to it.
"""

from __future__ import annotations

import datetime
import decimal
import enum
import functools
import itertools
import operator
import pathlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from nbddp._transfer.bulk.columns import Arrays, Columns, NotPlain, Tensors, require
from nbddp._transfer.bulk.identity import same_objects
from nbddp._transfer.memory import tensors
from nbddp._transfer.memory.buffers import Memory
from nbddp._transfer.pickling import per_process, wrappers

LONG = 128  # items, from which a container is split into blocks
ITEMS = 512  # in a block
MOST_NODES = (1 << 24) - 1
_DEEPEST = 12

MARSHALLED = frozenset([type(None), bool, int, float, complex, str, bytes])
_VALUES = MARSHALLED | {range, datetime.date, datetime.timedelta, decimal.Decimal, pathlib.PosixPath, torch.dtype}
_OF_ONE_PROCESS = frozenset([*per_process.MARKS, wrappers.LOCAL])


class Sort(enum.IntEnum):
    VALUE, OUTSIDE, LIST, SET, DICT, TUPLE, NAMED_TUPLE, INSTANCE, TENSOR, ARRAY = range(10)


_SORTS = {
    **dict.fromkeys([*_VALUES, datetime.datetime], Sort.VALUE),
    **{list: Sort.LIST, set: Sort.SET, dict: Sort.DICT, tuple: Sort.TUPLE, torch.Tensor: Sort.TENSOR},
}


def _sort_of(cls: type) -> Sort:
    """By the bases alone, since a class that is being loaded has no attributes yet."""
    if cls in _SORTS:
        return _SORTS[cls]
    if issubclass(cls, enum.Enum):
        return Sort.OUTSIDE
    if cls.__module__ == "numpy" and any(base.__name__ in ("number", "bool", "bool_", "str_") for base in cls.__mro__):
        return Sort.VALUE
    if tensors.is_array_type(cls):
        return Sort.ARRAY
    return Sort.NAMED_TUPLE if issubclass(cls, tuple) else Sort.INSTANCE


def _joined(containers: Iterable[Iterable[Any]]) -> list[Any]:
    return functools.reduce(operator.iadd, containers, [])


def _of_types(items: Sequence[Any], wanted: set[type], present: set[type]) -> list[Any]:
    if wanted == present:
        return list(items)
    return list(itertools.compress(items, map(wanted.__contains__, map(type, items))))


class Containers:
    """Those of one sort on one level, and what they held."""

    def __init__(self, sort: Sort, nodes: list[Any]) -> None:
        self.sort, self.nodes = sort, nodes
        self.lengths, self.keys, self.items, self.classes = self._read()

    def _read(self) -> tuple[list[int], list[Any], list[Any], list[Any]]:
        nodes = self.nodes
        classes = list(map(type, nodes)) if self.sort in (Sort.INSTANCE, Sort.NAMED_TUPLE) else []
        if self.sort is Sort.INSTANCE:
            nodes = list(map(vars, nodes))
        if self.sort in (Sort.DICT, Sort.INSTANCE):
            return list(map(len, nodes)), _joined(nodes), _joined(map(dict.values, nodes)), classes
        if self.sort is Sort.NAMED_TUPLE:  # whose class may have a __len__ or an __iter__ of its own
            return list(map(tuple.__len__, nodes)), [], _joined(map(tuple.__iter__, nodes)), classes
        return list(map(len, nodes)), [], _joined(nodes), classes

    def is_unchanged(self) -> bool:
        if self.sort is Sort.TUPLE:
            return True
        lengths, *now = self._read()
        return lengths == self.lengths and all(map(same_objects, now, (self.keys, self.items, self.classes)))

    def parts(self) -> Iterator[tuple[Any, ...]]:
        """What `kinds.py` would have seen of each."""
        start = 0
        for at, end in enumerate(itertools.accumulate(self.lengths)):
            parts: Iterable[Any] = self.items[start:end]
            if self.sort in (Sort.DICT, Sort.INSTANCE):
                parts = itertools.chain.from_iterable(zip(self.keys[start:end], parts, strict=True))
            cls = self.classes[at] if self.classes else type(self.nodes[at])
            yield tuple(parts) if self.sort is Sort.DICT else (*parts, cls)
            start = end


class Block:
    """A snapshot, which never changes. So several tables may hold the same one."""

    def __init__(self, items: Sequence[Any], is_plain: Callable[[type], bool], depth: int | None = None) -> None:
        """Raises `NotPlain`. `depth` is that of the block which these items are a copy of, and saves the last level."""
        self.items = items
        self.containers: list[Containers] = []
        self.columns: list[Columns] = []
        self.outside: list[Any] = []  # the classes, enum members and memory that it refers to
        self.classes: set[type] = set()  # of its instances and named tuples
        self.can_marshal = True
        self.depth = 0
        self.nodes: list[Any] = []
        self.addresses: list[int] = []  # of the nodes, and of the packed buffers
        self.nbytes = 0  # of those buffers
        if depth != 0:
            self._read(is_plain, depth)

    def _read(self, is_plain: Callable[[type], bool], depth: int | None) -> None:
        level, leaves, seen = self.items, dict[Sort, list[Any]](), set[int]()
        while self.depth != depth and (found := self._sorted(level, is_plain)):
            self.depth, level = self.depth + 1, []
            for sort, nodes in found.items():
                if sort is Sort.OUTSIDE:
                    self.outside += {id(each): each for each in nodes}.values()
                    continue
                self.addresses += (addresses := list(map(id, nodes)))
                if depth is None:
                    seen.update(addresses)
                    require(len(seen) == len(self.addresses) and self.depth <= _DEEPEST)  # no alias, and no cycle
                if sort in (Sort.TENSOR, Sort.ARRAY):
                    leaves.setdefault(sort, []).extend(nodes)
                    continue
                self.containers.append(group := Containers(sort, nodes))
                self.outside += dict.fromkeys(group.classes)
                if depth is None:
                    require(self._are_keys(group.items if sort is Sort.SET else group.keys))
                    require(sort is not Sort.INSTANCE or _OF_ONE_PROCESS.isdisjoint(group.keys))
                if sort is not Sort.SET:
                    level = [*level, *group.items] if level else group.items
        self.columns = [(Tensors if sort is Sort.TENSOR else Arrays)(leaves[sort]) for sort in sorted(leaves)]
        self.nodes = _joined([*(each.nodes for each in self.containers), *(each.nodes for each in self.columns)])
        self.outside += (memory for each in self.columns for memory in each.memories)
        self.outside = list({id(each): each for each in self.outside}.values())
        self.can_marshal &= not self.outside and not self.nodes  # marshal is slow with what has other references
        self.nbytes = sum(sum(each.sizes) for each in self.columns)
        pointers = [pointer for each in self.columns for pointer in each.pointers if pointer]
        viewed = {memory.pointer for each in self.columns for memory in each.memories}
        require(
            len(set(pointers)) == len(pointers) and viewed.isdisjoint(pointers) and 2 * len(self.nodes) < MOST_NODES
        )
        self.addresses += pointers

    def _sorted(self, level: Sequence[Any], is_plain: Callable[[type], bool]) -> dict[Sort, list[Any]]:
        """All but the values."""
        types = set(map(type, level))
        if types <= MARSHALLED:
            return {}
        by_sort: dict[Sort, set[type]] = {}
        for cls in types:
            by_sort.setdefault(sort := _sort_of(cls), set()).add(cls)
            if sort in (Sort.INSTANCE, Sort.NAMED_TUPLE):
                require(is_plain(cls))
                self.classes.add(cls)
        self._note_values(level, by_sort.pop(Sort.VALUE, set()))
        found = {sort: _of_types(level, by_sort[sort], types) for sort in sorted(by_sort)}
        if Sort.TUPLE in found and not (nodes := self._holding_nodes(found[Sort.TUPLE])):
            del found[Sort.TUPLE]
        elif Sort.TUPLE in found:
            found[Sort.TUPLE] = nodes
        return found

    def _note_values(self, items: Sequence[Any], types: set[type]) -> None:
        self.can_marshal &= types <= MARSHALLED
        if datetime.datetime in types:  # a time zone may be any object
            zones = {type(each.tzinfo) for each in items if type(each) is datetime.datetime}
            require(zones <= {type(None), datetime.timezone})

    def _holding_nodes(self, tuples: list[Any]) -> list[Any]:
        """A tuple of values is a value."""
        types = set(map(type, items := _joined(tuples)))
        values = {cls for cls in types if _sort_of(cls) is Sort.VALUE}
        self._note_values(items, values)
        return [] if values == types else [each for each in tuples if not values.issuperset(map(type, each))]

    def _are_keys(self, keys: list[Any]) -> bool:
        """A node among them would be hashed as it loads, and a set has another order on the other side."""
        return not self._sorted(keys, lambda _: False)

    def is_unchanged(self) -> bool:
        try:
            return all(each.is_unchanged() for each in self.containers) and all(
                each.is_unchanged() for each in self.columns
            )
        except Exception:  # looking at each alone will tell what it has become
            return False

    @functools.cached_property
    def shape(self) -> int:
        """Equal for blocks whose nodes are alike, place by place, in any process."""
        containers = [(int(each.sort), *each.lengths) for each in self.containers]
        return hash((*containers, *((len(each.nodes), type(each) is Tensors, *each.sizes) for each in self.columns)))

    @functools.cached_property
    def places(self) -> dict[int, int]:
        """By the node's id."""
        return dict(zip(map(id, self.nodes), itertools.count()))

    def count(self) -> int:
        """Of the entries that it stands for: its nodes, and then its packed buffers."""
        return len(self.nodes) + sum(len(each.sizes) for each in self.columns)

    def contents(self) -> list[Any]:
        memories: Iterator[Memory | None] = (memory for each in self.columns for memory in each.packed_memory())
        return [*self.nodes, *filter(None, memories)]


Index = dict[int, Block]  # by the address of each of their nodes and packed buffers


def index_of(found: Iterable[Block]) -> Index:
    index: Index = {}
    for block in found:
        index.update(zip(block.addresses, itertools.repeat(block)))
    return index


def block_of(items: Sequence[Any], is_plain: Callable[[type], bool]) -> Block | None:
    try:
        return Block(items, is_plain)
    except (NotPlain, RuntimeError):  # the latter from a tensor with no storage, or a dict that a thread is changing
        return None
