"""Each rank writes its parts of some tensors, in the format of torch.distributed.checkpoint.

`dcp.save` itself needs a disk that all ranks see, and collectives on unsigned pickles. These functions need neither, so
they also serve a thread beside a job that goes on. The caller brings the ranks' `Parts` together.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import os
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from nbddp._compat import dtensors, internals
from nbddp._devices import checksum, copies
from nbddp._storage import disk, shard_folders, stored_tensors
from nbddp._storage.shard_folders import Place
from nbddp._storage.stored_tensors import POOL, Piece, Root, StoredTensor, TreePath
from nbddp._transfer import state_dicts

# By key: the whole tensor's shape and dtype, and this rank's Piece or None. As plain data, which ranks may exchange.
Parts = dict[Any, tuple[tuple[int, ...], torch.dtype, tuple[Any, ...] | None]]

# By key: the checksum of a frozen tensor when it was first written, and its piece. One that changes, as an average of
# weights does, is pooled no more.
_first_written: dict[Any, tuple[int, Piece]] = {}
_numbers = itertools.count()


def write(
    tensors: Mapping[Any, torch.Tensor],
    frozen: Collection[Any],
    place: Place,
    rank: int,
    progress: Callable[[], None] = tuple,  # type: ignore[assignment]
) -> Parts:
    """Rank 0 writes those that are not sharded. Of the keys in `frozen`, the pool gets only what it lacks."""
    file, end, parts = f"{place.folder}/__{rank}_{next(_numbers)}.distcp", 0, Parts()
    written: dict[Any, Piece] = {}  # tied weights are written once
    for key, tensor in tensors.items():
        own, piece = dtensors.local(tensor), None
        if own.numel() and rank in (dtensors.holders(tensor) if dtensors.is_sharded(tensor) else [0]):
            identity = own.device, own.data_ptr(), own.shape, own.stride(), own.dtype
            piece = written.get(identity)
            if piece is None and key in frozen and place.pool is not None:
                piece = _pooled(key, own, dtensors.offsets(tensor), place, rank)
            if piece is None:
                data = _serialized(own)
                disk.current.append(os.path.join(place.root, file), data)
                piece = Piece(file, end, len(data), dtensors.offsets(tensor), tuple(own.shape), disk.checksum_of(data))
                end += len(data)
            written[identity] = piece
            progress()
        parts[key] = tuple(tensor.shape), tensor.dtype, piece and tuple(piece)
    if end and place.pool is not None:
        disk.current.sync(os.path.join(place.root, file))
    return parts


def _serialized(part: torch.Tensor) -> memoryview:
    values = copies.to_cpu(part)
    if values.untyped_storage().nbytes() != values.nbytes or not values.is_contiguous():
        values = values.clone(memory_format=torch.contiguous_format)  # or all that it is a view of would be saved
    torch.save(values, file := io.BytesIO())
    return file.getbuffer()


def _pooled(key: Any, part: torch.Tensor, offsets: tuple[int, ...], place: Place, rank: int) -> Piece | None:
    assert place.pool is not None
    now, known = checksum.of(copies.flat_bytes(part.contiguous())), (place.pool, key, offsets, part.shape, part.dtype)
    first, piece = _first_written.get(known, (now, None))
    if first != now:
        return None
    if piece is None or not _is_in_the_pool(piece, place.pool):
        data = _serialized(part)
        name = disk.checksum_of(data)
        piece = Piece(f"{POOL}/{name}", 0, len(data), offsets, tuple(part.shape), name)
        if not _is_in_the_pool(piece, place.pool):
            disk.current.append(unfinished := os.path.join(place.path, f"{name}.{rank}"), data)
            disk.current.sync(unfinished)
            disk.current.move(unfinished, os.path.join(place.pool, name))
        _first_written[known] = now, piece
    return piece


def _is_in_the_pool(piece: Piece, pool: str) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return disk.current.checksum(os.path.join(pool, str(piece.checksum)), 0, piece.length) == piece.checksum
    return False


def merge(everyones: Sequence[Parts], place: Place) -> dict[Any, StoredTensor]:
    """Those that rank 0 has."""
    root, merged = Root(place.root), {}
    for key, (shape, dtype, _) in everyones[0].items():
        pieces = [Piece(*piece) for parts in everyones if (piece := parts.get(key, (None,))[-1]) is not None]
        if sum(math.prod(piece.sizes) for piece in pieces) != math.prod(shape):
            raise RuntimeError(
                f"The ranks' shards of {name_of(key)} do not add up. All ranks must give the same state."
            )
        merged[key] = StoredTensor(root, shape, dtype, pieces)
    return merged


def name_of(path: TreePath) -> str:
    return ".".join(map(str, path))


def write_metadata(stored: Mapping[TreePath, StoredTensor], place: Place) -> None:
    """For `dcp.load` and torch's converters. nbddp never reads it, since it is a pickle that can run any code."""
    from torch.distributed.checkpoint import filesystem, metadata

    if (storage_info := internals.find(filesystem, "_StorageInfo")) is None:
        return
    content = metadata.Metadata({}, planner_data={}, storage_data={})
    for path, tensor in stored.items():
        name = name_of(path)
        content.state_dict_metadata[name] = tensor.metadata()
        content.planner_data[name] = tuple(map(str, path))
        for piece in tensor.pieces:
            home = place.pool if piece.file.startswith(POOL) else place.path
            file = os.path.relpath(os.path.join(str(home), os.path.basename(piece.file)), place.path)
            index = metadata.MetadataIndex(name, piece.offsets)
            content.storage_data[index] = storage_info(file, piece.start, piece.length)
    disk.current.append(os.path.join(place.path, ".metadata"), pickle.dumps(content))


def with_frozen_pooled(
    states: dict[str, Any], frozen: Mapping[str, Collection[str]], find_place: Callable[[], Place | None]
) -> dict[str, Any]:
    """For rank 0 alone. The states, in which large frozen weights that are not sharded have gone to the pool."""
    tensors = {
        (name, key): tensor
        for name, keys in frozen.items()
        for key in keys
        if type(tensor := states.get(name, {}).get(key)) is torch.Tensor and not tensor.is_meta
        if tensor.layout is torch.strided and not tensor.is_quantized
    }
    size = sum(each.nbytes for each in tensors.values())
    if size < shard_folders.LEAST_FROZEN or (place := find_place()) is None or size < place.least_frozen:
        return states
    stored = {}
    for key, tensor in tensors.items():  # one at a time, since a proxy's values are gathered
        stored.update(merge([write({key: state_dicts.filled(tensor)}, [key], place, 0)], place))
    return stored_tensors.mapped(states, lambda item, path: stored.get(path, item))  # type: ignore[no-any-return]
