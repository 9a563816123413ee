"""Joins the shards of a DTensor on one rank, over the default group.

`DTensor.full_tensor` gives it to every rank, and uses the mesh's groups, which the job may have destroyed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbddp._compat import dtensors
from nbddp._devices import backends, copies


class MissingShards(RuntimeError):
    """A rank of a tensor's mesh does not have its part."""


def join(tensor: Any, shapes: Mapping[int, Sequence[int]], nbytes: int, target: int) -> torch.Tensor | None:
    """A collective, which gives rank `target` the whole on the CPU.

    `tensor` is None on a rank that has no part. `shapes` are those of the parts, by rank; the largest has `nbytes`.
    """
    device, rank = backends.device_for(torch.device("cpu")), dist.get_rank()
    own = torch.empty(nbytes + 1, dtype=torch.uint8, device=device)  # the last byte says that the rank has its part
    own[-1:].fill_(tensor is not None)
    if tensor is not None and rank in shapes and (part := dtensors.local(tensor).contiguous()).numel():
        own[: part.nbytes].copy_(copies.flat_bytes(part))
    parts = [torch.empty_like(own) for _ in range(dist.get_world_size())] if rank == target else None
    dist.gather(own, parts, dst=target)
    if parts is None:
        return None
    pieces = {}
    for holder, shape in shapes.items():
        if not (received := copies.to_cpu(parts[holder]))[-1]:
            raise MissingShards(f"rank {holder} no longer has its shard")
        pieces[holder] = received[: torch.Size(shape).numel() * tensor.dtype.itemsize].view(tensor.dtype).view(shape)
    return _assemble(pieces, dtensors.grid(tensor), tensor.placements)


def _assemble(pieces: Mapping[int, torch.Tensor], grid: torch.Tensor, placements: Sequence[Any]) -> torch.Tensor:
    """Undo the splits, from the last that was made. A strided one, as FSDP's over tensor parallelism, came later."""
    if not placements:
        return pieces[int(grid)]
    axis = next((at for at, each in enumerate(placements) if not hasattr(each, "split_factor")), 0)
    inner = [*placements[:axis], *placements[axis + 1 :]]
    parts = [_assemble(pieces, part, inner) for part in grid.unbind(axis)]
    filled = [part for part in parts if part.numel()] or parts[:1]  # an empty shard may have lost its other sizes
    return torch.cat(filled, placements[axis].dim) if len(filled) > 1 else filled[0].clone()
