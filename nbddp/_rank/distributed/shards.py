"""Joins the shards of DTensors, over the default group.

`DTensor.full_tensor` uses the mesh's groups, in which a job that was cut short may have left a collective pending,
and which are dead once the default group was replaced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp._devices import backends, copies, object_collectives

Progress = Callable[[], None]
Join = Callable[[Mapping[str, Any], Progress, bool], Iterator[tuple[str, torch.Tensor]]]


class MissingShards(RuntimeError):
    """Raised on all ranks alike, before any shard is sent."""


def join(tensors: Mapping[str, Any], progress: Progress, keep: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each DTensor whole, on the CPU. A collective, in which a rank that does not `keep` them only helps.

    The ranks of a tensor's mesh must give it under one key. Ranks of other meshes may give other tensors, or none.
    """
    own = {(key, _holders(tensor)): tensor for key, tensor in tensors.items()}
    everyones = object_collectives.gather({name: _outline(tensor) for name, tensor in own.items()})
    names = list(dict.fromkeys(name for outlines in everyones for name in outlines))
    for key, holders in names:
        if absent := [rank for rank in holders if (key, holders) not in everyones[rank]]:
            raise MissingShards(f"rank {absent[0]} has no shard of {key}")
    for name in names:
        key, holders = name
        is_kept, pieces = keep and name in own, {}
        for rank in holders:
            shape, dtype = everyones[rank][name]
            piece = _broadcast(own.get(name), shape, dtype, rank)
            if is_kept:
                pieces[rank] = copies.to_cpu(piece)
            progress()
        if is_kept:
            yield key, _assemble(pieces, _grid(own[name]), own[name].placements)


def join_over_meshes(tensors: Mapping[str, Any], progress: Progress, keep: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """As `join`, after a job that has finished on all ranks. A rank that has no shards takes no part."""
    for key, tensor in tensors.items():
        whole = tensor.full_tensor()
        progress()
        if keep:
            yield key, copies.to_cpu(whole)


def _grid(tensor: Any) -> torch.Tensor:
    """The mesh's ranks, with only the first of those that hold replicas."""
    grid: torch.Tensor = tensor.device_mesh.mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            grid = grid.narrow(axis, 0, 1)
    return grid


def _holders(tensor: Any) -> tuple[int, ...]:
    return tuple(_grid(tensor).flatten().tolist())


def _outline(tensor: Any) -> tuple[torch.Size, torch.dtype]:
    return tensor.to_local().shape, tensor.dtype


def _broadcast(tensor: Any, shape: torch.Size, dtype: torch.dtype, source: int) -> torch.Tensor:
    device = backends.device_for(torch.device("cpu"))
    if dist.get_rank() == source:
        piece: torch.Tensor = tensor.to_local().detach().to(device).contiguous()
    else:
        piece = torch.empty(shape, dtype=dtype, device=device)
    if piece.numel():
        dist.broadcast(copies.flat_bytes(piece), src=source)
    return piece


def _assemble(pieces: Mapping[int, torch.Tensor], grid: torch.Tensor, placements: Sequence[Any]) -> torch.Tensor:
    """Undo the splits, from the last that was made. A strided one, as FSDP's over tensor parallelism, came later."""
    if not placements:
        return pieces[int(grid)]
    axis = next((at for at, each in enumerate(placements) if not hasattr(each, "split_factor")), 0)
    inner = [*placements[:axis], *placements[axis + 1 :]]
    parts = [_assemble(pieces, part, inner) for part in grid.unbind(axis)]
    filled = [part for part in parts if part.numel()] or parts[:1]  # an empty shard may have lost its other sizes
    return torch.cat(filled, placements[axis].dim) if len(filled) > 1 else filled[0].clone()
