"""Tensors that lie on disk in pieces, and are read on use: a sharded model's, a frozen base's, a safetensors file's.

A checkpoint or a result keeps them outside its `.pt` file. Under such a name that file has a pair: a notice for whoever
loads it with torch alone, and the state, in which plain data says where each tensor's pieces are.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import io
import math
import os
import re
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from nbddp._compat import dtensors
from nbddp._storage import disk, scratch

LARGE = 32 << 20  # bytes, from which a state is kept in pieces and read on use
SHARDS = "shards-"  # begins the name of the folder with the pieces of one checkpoint or result
POOL = "frozen"  # the folder in which each piece is named by its checksum, and so is there once
POOL_HOMES = (".", "../checkpoints", "../..")  # where that may be, from a `.pt` file: in its run, or in its sweep
ON_DISK = "_nbddp_on_disk"  # on a tensor on the meta device: the StoredTensor that has its values

_NOTICE = (
    "This state is large, so its tensors are in files beside this one. "
    "nbddp.load_run(run_dir).checkpoints.load() reads them, and so does the run's .weights."
)
_TAG = "_nbddp_pieces"
_FILE = re.compile(rf"({SHARDS}\w+|{POOL})/\w[\w.]*")

TreePath = tuple[Any, ...]


class Piece(NamedTuple):
    file: str  # from the root
    start: int
    length: int
    offsets: tuple[int, ...]  # of its values in the whole tensor
    sizes: tuple[int, ...]
    checksum: str | None  # of what `torch.save` wrote. None for bare values, of which any rows can be read.


class Root:
    """The folder that pieces are found from."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._scratch = scratch.at(path)  # which lasts as long as this
        self._found: dict[str, str] = {}
        self._open: dict[str, int] = {}
        weakref.finalize(self, _close, self._open)

    def __reduce__(self) -> tuple[Any, ...]:
        return Root, (self.path,)

    def find(self, file: str) -> str:
        if not file.startswith(f"{POOL}/"):
            return os.path.join(self.path, file)
        for home in () if file in self._found else POOL_HOMES:
            with contextlib.suppress(FileNotFoundError):
                disk.current.stamp(path := os.path.normpath(os.path.join(self.path, home, file)))
                return self._found.setdefault(file, path)
        if file not in self._found:
            raise FileNotFoundError(
                f"The frozen weights of {self.path} are missing ({file}). The trials of a sweep share them, so move or "
                f"copy the sweep's whole folder, or copy its {POOL}/ into the trial's checkpoints/."
            )
        return self._found[file]

    def hold(self, file: str) -> None:
        """Keep a file open, so that it can be read after a later save has removed it."""
        if file not in self._open and not file.startswith(f"{POOL}/"):
            self._open[file] = os.open(self.find(file), os.O_RDONLY)

    def read(self, file: str, start: int, length: int) -> bytearray:
        if file in self._open:
            return disk.read_at(self._open[file], start, length, self.find(file))
        return disk.current.read(self.find(file), start, length)


def _close(descriptors: dict[str, int]) -> None:
    for fd in descriptors.values():
        os.close(fd)


class StoredTensor:
    def __init__(self, root: Root, shape: Sequence[int], dtype: torch.dtype, pieces: Sequence[Piece]) -> None:
        self.root, self.shape, self.dtype, self.pieces = root, torch.Size(shape), dtype, list(pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_plain, (self.root, _plain(self))

    def __repr__(self) -> str:
        return f"<{str(self.dtype).removeprefix('torch.')} {list(self.shape)}, read from disk on use>"

    def read(self) -> torch.Tensor:
        """All of it, on the CPU."""
        if len(self.pieces) == 1:
            return self._part(self.pieces[0], (0,) * len(self.shape), self.shape)
        self.copy_into(whole := torch.empty(self.shape, dtype=self.dtype, device="cpu"))
        return whole

    def blocks(self) -> Iterator[torch.Tensor]:
        """Its values, about a million at a time. Only for one that is in one piece."""
        (piece,) = self.pieces
        if not self.shape or piece.checksum is not None:
            yield self.read()
            return
        rows, *rest = self.shape
        step = max(1, (1 << 20) // max(1, math.prod(rest)))
        for first in range(0, rows, step):
            yield self._part(piece, (first, *[0] * len(rest)), (min(step, rows - first), *rest))

    def copy_into(self, target: torch.Tensor) -> None:
        """For a sharded tensor, only the pieces that overlap with this rank's part are read."""
        if not (own := dtensors.local(target)).numel():
            return
        if len(self.pieces) == 1:
            own.copy_(self._part(self.pieces[0], dtensors.offsets(target), own.shape))
            return
        if not dtensors.is_sharded(target):
            for piece in self.pieces:
                values = self._part(piece, (0,) * own.dim(), piece.sizes)
                own[dtensors.box(piece.offsets, piece.sizes)].copy_(values)
            return
        from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

        for item in create_read_items_for_chunk_list("", self.metadata(), target.__create_chunk_list__()):  # type: ignore[attr-defined]
            values = self._part(self.pieces[item.storage_index.index or 0], item.storage_offsets, item.lengths)
            own[dtensors.box(item.dest_offsets, item.lengths)].copy_(values)

    def metadata(self) -> Any:
        """As torch.distributed.checkpoint describes a tensor."""
        from torch.distributed.checkpoint import metadata

        chunks = [
            metadata.ChunkStorageMetadata(torch.Size(each.offsets), torch.Size(each.sizes)) for each in self.pieces
        ]
        return metadata.TensorStorageMetadata(metadata.TensorProperties(self.dtype), self.shape, chunks)

    def _part(self, piece: Piece, starts: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        if piece.checksum is None:
            return self._bare_part(piece, starts, sizes)
        data = self.root.read(piece.file, piece.start, piece.length)
        if disk.checksum_of(data) != piece.checksum:
            raise ValueError(f"{self.root.find(piece.file)} is damaged: a checksum is wrong. Put back a good copy.")
        values: torch.Tensor = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
        return values[dtensors.box(starts, sizes)]

    def _bare_part(self, piece: Piece, starts: Sequence[int], sizes: Sequence[int]) -> torch.Tensor:
        first, count = (starts[0], sizes[0]) if sizes else (0, 1)
        row = math.prod(piece.sizes[1:]) * self.dtype.itemsize
        rows = torch.frombuffer(self.root.read(piece.file, piece.start + first * row, count * row), dtype=self.dtype)
        if not sizes:
            return rows.view(())
        return rows.view(count, *piece.sizes[1:])[dtensors.box((0, *starts[1:]), sizes)]


def _plain(tensor: StoredTensor) -> dict[str, Any]:
    return {_TAG: list(map(tuple, tensor.pieces)), "shape": tuple(tensor.shape), "dtype": tensor.dtype}


def _from_plain(root: Root, plain: dict[str, Any]) -> StoredTensor:
    return StoredTensor(root, plain["shape"], plain["dtype"], [Piece(*each) for each in plain[_TAG]])


def mapped(tree: Any, change: Callable[[Any, TreePath], Any], path: TreePath = ()) -> Any:
    """A copy of nested dicts, lists and tuples, with each other item changed."""
    if type(tree) in (list, tuple):
        return type(tree)(mapped(each, change, (*path, at)) for at, each in enumerate(tree))
    if not isinstance(tree, dict) or _TAG in tree:
        return change(tree, path)
    changed = copy.copy(tree) if type(tree) in (collections.OrderedDict, collections.Counter) else {}  # with _metadata
    for key, value in tree.items():
        changed[key] = mapped(value, change, (*path, key))
    return changed


def leaves(tree: Any, kind: type) -> dict[TreePath, Any]:
    if type(tree) not in (list, tuple) and not isinstance(tree, dict):
        return {(): tree} if isinstance(tree, kind) else {}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {(key, *path): leaf for key, item in items for path, leaf in leaves(item, kind).items()}


def pieces_in(tree: Any) -> Iterator[tuple[Root, Piece]]:
    return ((tensor.root, piece) for tensor in leaves(tree, StoredTensor).values() for piece in tensor.pieces)


def encode(state: Any) -> Any:
    """What a `.pt` file has for one name."""
    if not leaves(state, StoredTensor):
        return state
    return _NOTICE, mapped(state, lambda item, _: _plain(item) if isinstance(item, StoredTensor) else item)


def is_encoded(entry: Any) -> bool:
    return type(entry) is tuple and len(entry) == 2 and type(entry[0]) is str and entry[0][:40] == _NOTICE[:40]


def decode(entry: Any, root: Root) -> Any:
    known: dict[Any, StoredTensor] = {}  # tied weights are one

    def tensor(item: Any, _: TreePath) -> Any:
        if not isinstance(item, dict):
            return item
        made = _from_plain(root, item)
        if not all(_FILE.fullmatch(piece.file) and piece.checksum for piece in made.pieces):
            raise ValueError(f"A file in {root.path} names tensors outside its run, so it was not written by nbddp.")
        is_pooled = all(piece.file.startswith(POOL) for piece in made.pieces)  # where equal ones are one too
        return made if is_pooled else known.setdefault(tuple(made.pieces), made)

    return mapped(entry[1], tensor) if is_encoded(entry) else entry


def is_unread(value: Any) -> bool:
    """A StoredTensor, or what becomes one when it is first used."""
    return hasattr(type(value), "copy_into")


def on_use(state: Any) -> Any:
    """A state for the user. If it is small it has tensors, and else its dicts read each one when it is asked for."""
    unread = {id(each): each for each in leaves(state, object).values() if is_unread(each)}
    if not unread:
        return state
    if sum(each.shape.numel() * each.dtype.itemsize for each in unread.values()) >= LARGE:
        return _lazily(state)
    tensors = {key: each.read() for key, each in unread.items()}
    return mapped(state, lambda item, _: tensors.get(id(item), item))


def _lazily(item: Any) -> Any:
    if is_unread(item):
        return item.read()
    if type(item) in (list, tuple):
        return type(item)(map(_lazily, item))
    return LazyState(item) if isinstance(item, dict) and any(map(is_unread, leaves(item, object).values())) else item


class LazyState(dict[Any, Any]):
    """A state dict that reads a tensor from disk each time that it is asked for one, and keeps none."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        super().__init__(state.unread() if isinstance(state, LazyState) else state)
        vars(self).update(getattr(state, "__dict__", {}))

    def unread(self) -> dict[Any, Any]:
        return dict(dict.items(self))

    def __getitem__(self, key: Any) -> Any:
        return _lazily(super().__getitem__(key))

    def __iter__(self) -> Iterator[Any]:  # with its own, `dict(state)` and `{**state}` use __getitem__
        return super().__iter__()

    def pop(self, key: Any, *default: Any) -> Any:
        return _lazily(super().pop(key, *default))

    def copy(self) -> LazyState:
        return LazyState(self)

    __copy__ = copy
    get, items, values = Mapping.get, Mapping.items, Mapping.values  # type: ignore[assignment]

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """`torch.save` and `deepcopy` give an ordinary state dict."""
        return collections.OrderedDict, (), vars(self) or None, None, iter(self.items())
