"""A DTensor's part on this rank. Nothing here imports torch's DTensor where there is none."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from nbddp._compat import internals


def is_sharded(value: Any) -> bool:
    return hasattr(type(value), "full_tensor")


def local(tensor: Any) -> torch.Tensor:
    """The values that this rank has: its shard, or all of a plain tensor. Writing to them changes the tensor."""
    with torch.no_grad():
        part: torch.Tensor = tensor.to_local() if is_sharded(tensor) else tensor
        return part.detach()


def nbytes(tensors: Iterable[torch.Tensor]) -> int:
    """Of the wholes."""
    return sum(each.numel() * each.element_size() for each in tensors)


def offsets(tensor: Any) -> tuple[int, ...]:
    """Where `local(tensor)` begins in the whole."""
    if not is_sharded(tensor):
        return (0,) * tensor.dim()  # type: ignore[no-any-return]
    compute = internals.find(
        sys.modules.get("torch.distributed.tensor._utils"), "compute_local_shape_and_global_offset"
    )
    if compute is None:  # the public way imports all of torch.distributed.checkpoint
        return tuple(tensor.__create_chunk_list__()[0].offsets)
    return tuple(compute(tensor.shape, tensor.device_mesh, tensor.placements)[1])


def box(starts: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def grid(tensor: Any) -> torch.Tensor:
    """The mesh's ranks, with only the first of those that hold replicas."""
    ranks: torch.Tensor = tensor.device_mesh.mesh
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            ranks = ranks.narrow(axis, 0, 1)
    return ranks


def holders(tensor: Any) -> tuple[int, ...]:
    """The ranks whose parts make up the whole."""
    return tuple(grid(tensor).flatten().tolist())


def have_one_layout(first: Any, second: Any) -> bool:
    if not is_sharded(first) or not is_sharded(second) or first.shape != second.shape:
        return False
    return bool(first.placements == second.placements and first.device_mesh == second.device_mesh)


def whole(value: Any) -> Any:
    """A collective for a sharded tensor, and the only one here. Anything else is given back as it is."""
    if not is_sharded(value):
        return value
    value = value.detach()
    if value.device.type != (kind := value.device_mesh.device_type):  # FSDP keeps it on the CPU
        value = value.to(kind)
    return value.full_tensor()


def copy_part(target: Any, values: torch.Tensor) -> None:
    """Give a tensor, sharded or not, its values from a whole one. Only this rank's part of that is read."""
    if (part := local(target)).numel():
        part.copy_(values.detach()[box(offsets(target), part.shape)])
